//! The metrics of the client-side cache.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use metrics::{Counter, Gauge, Unit, counter, describe_counter, describe_gauge, gauge};
use thread_local::ThreadLocal;

use crate::mutex::lock;

const HITS: &str = "redis_sentinel_cache_hits_total";
const MISSES: &str = "redis_sentinel_cache_misses_total";
const INVALIDATIONS: &str = "redis_sentinel_cache_invalidations_total";
const BYTES: &str = "redis_sentinel_cache_bytes";

pub(crate) struct CacheMetrics {
    hits: Counter,
    misses: Counter,
    invalidations: Counter,
    bytes: Gauge,
    hit_counts: ThreadLocal<HitCount>,
    published: Mutex<Totals>,
}

/// One thread's hits. Aligned, so that no two threads write one cache line.
#[derive(Default)]
#[repr(align(128))]
struct HitCount(AtomicUsize);

#[derive(Default)]
struct Totals {
    hit_count: usize,
    byte_count: usize,
}

impl CacheMetrics {
    pub(crate) fn new(master_name: Option<&Arc<str>>) -> Self {
        describe_counter!(HITS, "Keys that were read from the client-side cache.");
        describe_counter!(MISSES, "Keys of cacheable reads that had no valid entry.");
        describe_counter!(INVALIDATIONS, "Keys that a server reported as changed.");
        describe_gauge!(BYTES, Unit::Bytes, "The memory of the client-side cache.");
        let labels = [("master_name", master_name.cloned().unwrap_or_default())];
        Self {
            hits: counter!(HITS, &labels),
            misses: counter!(MISSES, &labels),
            invalidations: counter!(INVALIDATIONS, &labels),
            bytes: gauge!(BYTES, &labels),
            hit_counts: ThreadLocal::new(),
            published: Mutex::default(),
        }
    }

    /// The recorder sees them at the next [`Self::publish`].
    #[inline]
    pub(crate) fn count_hits(&self, count: usize) {
        let HitCount(total) = self.hit_counts.get_or_default();
        total.store(total.load(Relaxed).wrapping_add(count), Relaxed);
    }

    pub(crate) fn count_misses(&self, count: usize) {
        self.misses.increment(count as u64);
    }

    pub(crate) fn count_invalidations(&self, count: usize) {
        self.invalidations.increment(count as u64);
    }

    /// Reports differences, so that the clients of one deployment add up.
    pub(crate) fn publish(&self, byte_count: usize) {
        let mut published = lock(&self.published);
        let hit_counts = self.hit_counts.iter().map(|HitCount(total)| total.load(Relaxed));
        let hit_count = hit_counts.fold(0, usize::wrapping_add);
        self.hits.increment(hit_count.wrapping_sub(published.hit_count) as u64);
        self.bytes.increment(byte_count as f64 - published.byte_count as f64);
        *published = Totals { hit_count, byte_count };
    }
}

impl Drop for CacheMetrics {
    fn drop(&mut self) {
        self.publish(0);
    }
}
