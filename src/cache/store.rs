//! The entries, within `cache_size`: one store for all threads, and a small one for each.

use std::{
    hash::BuildHasher,
    num::NonZero,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use foldhash::quality::RandomState;
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter, sync, unsync};

use super::Entry;

/// What `quick_cache` needs for each entry, when its tables are half empty.
const INDEX_BYTES_PER_ENTRY: usize = 96;

/// Sizes the history of evicted entries.
const TYPICAL_ENTRY_BYTES: usize = 512;

const MIN_SHARD_BYTES: usize = 4 << 20;
const MAX_SHARD_COUNT: usize = 64;

/// The local stores together get at most this fraction of the capacity.
const LOCAL_CAPACITY_DIVISOR: usize = 4;
const MIN_LOCAL_STORE_COUNT: usize = 16;

/// For a larger entry, copying the value costs more than the shared store's lock.
const MAX_LOCAL_ENTRY_BYTES: usize = 16 << 10;

/// Sampling copies hot entries soon, and most others never.
const SHARED_HITS_PER_COPY: u32 = 8;

/// Entries by the hash of their command.
pub(super) struct Store {
    entries: sync::Cache<u64, Arc<Entry>, EntryWeighter>,
    hasher: RandomState,
    capacity: usize,
    local_capacity: usize,
    /// The part of `capacity` that local stores have taken.
    reserved_bytes: AtomicUsize,
}

/// One thread's copies of its hottest entries. A hit on one writes no memory that threads share.
pub(crate) struct LocalStore {
    /// `None` if other threads have taken all the capacity for local stores.
    entries: Option<unsync::Cache<u64, Arc<Entry>, EntryWeighter>>,
    shared_hit_count: u32,
}

#[derive(Clone)]
struct EntryWeighter;

impl Weighter<u64, Arc<Entry>> for EntryWeighter {
    fn weight(&self, _: &u64, entry: &Arc<Entry>) -> u64 {
        (entry.byte_count + INDEX_BYTES_PER_ENTRY) as u64
    }
}

impl Store {
    pub(super) fn new(capacity: usize) -> Self {
        let shard_count = 1 << (capacity / MIN_SHARD_BYTES).clamp(1, MAX_SHARD_COUNT).ilog2();
        let options = OptionsBuilder::new()
            .shards(shard_count)
            .estimated_items_capacity(capacity / TYPICAL_ENTRY_BYTES)
            .weight_capacity(capacity as u64)
            .build()
            .expect("both required options are set");
        let hasher = DefaultHashBuilder::default();
        let cpu_count = thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            entries: sync::Cache::with_options(options, EntryWeighter, hasher, Default::default()),
            hasher: RandomState::default(),
            capacity,
            local_capacity: capacity
                / LOCAL_CAPACITY_DIVISOR
                / MIN_LOCAL_STORE_COUNT.max(cpu_count),
            reserved_bytes: AtomicUsize::new(0),
        }
    }

    #[inline]
    pub(super) fn hash_command(&self, command: &[u8]) -> u64 {
        self.hasher.hash_one(command)
    }

    pub(super) fn get(&self, hash: u64) -> Option<Arc<Entry>> {
        self.entries.get(&hash)
    }

    /// A larger entry would evict too much of its shard.
    pub(super) fn get_max_entry_bytes(&self) -> usize {
        self.capacity / self.entries.num_shards() / 4
    }

    pub(super) fn insert(&self, entry: Entry) {
        self.entries.insert(self.hash_command(&entry.command), Arc::new(entry));
    }

    /// Takes the capacity of the new store from the shared one.
    pub(super) fn create_local(&self) -> LocalStore {
        let reserve = |reserved| {
            Some(reserved + self.local_capacity)
                .filter(|total| *total <= self.capacity / LOCAL_CAPACITY_DIVISOR)
        };
        let entries = self.reserved_bytes.try_update(Relaxed, Relaxed, reserve).ok().map(|_| {
            self.adjust_capacity();
            unsync::Cache::with_weighter(self.local_capacity as u64, EntryWeighter)
        });
        LocalStore { entries, shared_hit_count: 0 }
    }

    pub(super) fn adjust_capacity(&self) {
        let capacity = self.capacity.saturating_sub(self.get_overhead_bytes()) as u64;
        if capacity.abs_diff(self.entries.capacity()) > self.entries.num_shards() as u64 {
            self.entries.set_capacity(capacity);
        }
    }

    /// Counts each local store as full.
    pub(super) fn get_byte_count(&self) -> usize {
        self.entries.weight() as usize + self.get_overhead_bytes()
    }

    /// The memory that no entry's weight counts. The index does not shrink when large entries
    /// replace small ones.
    fn get_overhead_bytes(&self) -> usize {
        let counted_index_bytes = self.entries.len() * INDEX_BYTES_PER_ENTRY;
        self.entries.memory_used().total().saturating_sub(counted_index_bytes)
            + self.reserved_bytes.load(Relaxed)
    }
}

impl LocalStore {
    #[inline]
    pub(super) fn get(&self, hash: u64) -> Option<&Arc<Entry>> {
        self.entries.as_ref()?.get(&hash)
    }

    pub(super) fn record_shared_hit(&mut self, hash: u64, entry: &Entry) {
        self.shared_hit_count = (self.shared_hit_count + 1) % SHARED_HITS_PER_COPY;
        if let Some(entries) = &mut self.entries
            && self.shared_hit_count == 0
            && entry.byte_count <= MAX_LOCAL_ENTRY_BYTES
        {
            entries.insert(hash, Arc::new(entry.clone()));
        }
    }
}
