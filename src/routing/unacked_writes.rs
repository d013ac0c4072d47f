//! Which reads must be ordered after a write that their own task has sent but not awaited.
//!
//! Writes are counted by task as well as by key, so that however many are pending, they move no
//! other task's reads to the master.

use std::{
    collections::hash_map::Entry,
    sync::{
        Mutex,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use foldhash::HashMap;

use crate::{
    command::KeyCoverage,
    config::Durability,
    message::{KeyHash, Payload, TaskHash},
    mutex::lock,
};

const SHARD_COUNT: usize = 64;

/// A write with more keys than this counts as a write to every key.
const MAX_TRACKED_KEYS: usize = 3;

/// A shard keeps this capacity after a burst.
const IDLE_CAPACITY: usize = 512;

pub(crate) struct UnackedWrites {
    shards: Box<[Shard; SHARD_COUNT]>,
    /// One bit per durability that any write has had. Each durability uses a separate connection.
    durabilities: AtomicU64,
}

/// The writes of the tasks with one hash. It is aligned so that shards share no cache line.
#[derive(Default)]
#[repr(align(64))]
struct Shard {
    /// The length of `counts`, which spares most reads the lock.
    len: AtomicUsize,
    counts: Mutex<HashMap<Counter, u32>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Counter {
    task: TaskHash,
    durability_bit: u8,
    scope: Scope,
}

/// Which of a task's writes a counter counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scope {
    AllWrites,
    UnknownKeys,
    /// A collision only orders a read that did not need it.
    Key(u16),
}

/// The tasks that a call belongs to. They differ for a message to `Client::addr`.
///
/// actix does not identify a sender. So such messages are ordered by key among all senders, and
/// where their keys are unknown, among the messages that one task has created.
#[derive(Clone, Copy)]
struct Caller {
    dispatcher: TaskHash,
    creator: TaskHash,
}

/// What one write has added to the table.
#[derive(Clone, Copy)]
pub(crate) struct UnackedWrite {
    caller: Caller,
    durability_bit: u8,
    has_unknown_keys: bool,
    key_count: u8,
    keys: [u16; MAX_TRACKED_KEYS],
}

impl Caller {
    #[inline]
    fn new(creator: Option<TaskHash>) -> Self {
        let dispatcher = TaskHash::current();
        Self { dispatcher, creator: creator.unwrap_or(dispatcher) }
    }
}

impl UnackedWrite {
    fn for_each_counter(&self, mut visit: impl FnMut(Counter)) {
        let Self { caller: Caller { dispatcher, creator }, durability_bit, .. } = *self;
        let mut visit = |task, scope| visit(Counter { task, durability_bit, scope });
        visit(dispatcher, Scope::AllWrites);
        if creator != dispatcher {
            visit(creator, Scope::AllWrites);
        }
        if self.has_unknown_keys {
            visit(creator, Scope::UnknownKeys);
        }
        for &key in self.keys.iter().take(self.key_count.into()) {
            visit(dispatcher, Scope::Key(key));
        }
    }
}

impl UnackedWrites {
    pub(crate) fn new() -> Self {
        Self {
            shards: Box::new(std::array::from_fn(|_| Shard::default())),
            durabilities: AtomicU64::new(0),
        }
    }

    /// Records a write of the current task, until the result is passed to [`Self::remove`].
    pub(crate) fn insert(
        &self,
        payload: &Payload,
        durability: Durability,
        creator: Option<TaskHash>,
    ) -> UnackedWrite {
        let durability_bit = encode_durability(durability);
        if self.durabilities.load(Relaxed) & 1 << durability_bit == 0 {
            self.durabilities.fetch_or(1 << durability_bit, Relaxed);
        }
        let (mut keys, mut key_count) = ([0; MAX_TRACKED_KEYS], 0);
        let is_small = payload.command_count <= MAX_TRACKED_KEYS + 2;
        let coverage = is_small.then(|| {
            payload.hash_keys(|key| {
                if let Some(slot) = keys.get_mut(key_count) {
                    *slot = truncate_hash(key);
                }
                key_count += 1;
            })
        });
        let write = UnackedWrite {
            caller: Caller::new(creator),
            durability_bit,
            has_unknown_keys: coverage != Some(KeyCoverage::Complete) || key_count > keys.len(),
            key_count: key_count.min(keys.len()) as u8,
            keys,
        };
        self.get_shard(write.caller).update(|counts| {
            write.for_each_counter(|counter| *counts.entry(counter).or_default() += 1);
        });
        write
    }

    pub(crate) fn remove(&self, write: UnackedWrite) {
        self.get_shard(write.caller).update(|counts| {
            write.for_each_counter(|counter| {
                if let Entry::Occupied(mut count) = counts.entry(counter) {
                    *count.get_mut() -= 1;
                    if *count.get() == 0 {
                        count.remove();
                    }
                }
            });
            if counts.is_empty() {
                counts.shrink_to(IDLE_CAPACITY);
            }
        });
    }

    /// The durability of an unacknowledged write of the current task that `read` could observe.
    #[inline]
    pub(crate) fn find_conflict(
        &self,
        read: &Payload,
        creator: Option<TaskHash>,
    ) -> Option<Durability> {
        let durabilities = self.durabilities.load(Relaxed);
        if durabilities == 0 {
            return None;
        }
        let caller = Caller::new(creator);
        let shard = self.get_shard(caller);
        // `Acquire` pairs with `remove`, which follows the write's mark in `WrittenKeys`.
        (shard.len.load(Acquire) > 0).then(|| shard.find_conflict(read, caller, durabilities))?
    }

    #[inline]
    fn get_shard(&self, caller: Caller) -> &Shard {
        &self.shards[caller.dispatcher.get_index(SHARD_COUNT)]
    }
}

impl Shard {
    fn update(&self, change: impl FnOnce(&mut HashMap<Counter, u32>)) {
        let mut counts = lock(&self.counts);
        change(&mut counts);
        self.len.store(counts.len(), Release);
    }

    fn find_conflict(
        &self,
        read: &Payload,
        Caller { dispatcher, creator }: Caller,
        mut durabilities: u64,
    ) -> Option<Durability> {
        let counts = lock(&self.counts);
        while durabilities != 0 {
            let durability_bit = durabilities.trailing_zeros() as u8;
            let has = |task, scope| counts.contains_key(&Counter { task, durability_bit, scope });
            if has(dispatcher, Scope::AllWrites) {
                let has_unknown_keys = has(creator, Scope::UnknownKeys);
                let mut has_conflict = false;
                let coverage = read.hash_keys(|key| {
                    has_conflict |=
                        has_unknown_keys || has(dispatcher, Scope::Key(truncate_hash(key)));
                });
                if has_conflict
                    || coverage == KeyCoverage::Partial && has(creator, Scope::AllWrites)
                {
                    return Some(decode_durability(durability_bit));
                }
            }
            durabilities &= durabilities - 1;
        }
        None
    }
}

fn truncate_hash(key: KeyHash) -> u16 {
    key.0 as u16
}

/// No deployment has so many replicas that their count reaches the last bit.
fn encode_durability(durability: Durability) -> u8 {
    match durability {
        Durability::InSync => 0,
        Durability::All => 1,
        Durability::Master => 2,
        Durability::Replicas(count) => 2 + count.min(u64::BITS as u16 - 3) as u8,
    }
}

fn decode_durability(bit: u8) -> Durability {
    match bit {
        0 => Durability::InSync,
        1 => Durability::All,
        2 => Durability::Master,
        _ => Durability::Replicas(u16::from(bit) - 2),
    }
}
