//! The client-side cache: what is stored, and when it may be served. No I/O and no clock.
//!
//! An invalidation removes nothing and takes no lock. It increments a counter in [`Versions`], and
//! every hit compares the counters that its [`Entry`] recorded before its fill was sent. So an
//! invalidation that overtakes a fill wins without knowing of it.
//!
//! The server's invalidations for an entry arrive on the connection that read it, its [`Source`].
//! `delivery::tracker` applies them, and `driver::cached_reads` sends the fills.

mod entry;
mod plan;
mod read;
mod source;
mod store;
#[cfg(test)]
mod tests;
mod versions;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use redis::Value;

pub(crate) use self::{
    entry::{Entry, Freshness},
    plan::{FillPlan, FillReply},
    read::{CacheableRead, Miss, merge_values},
    source::{FillOrigin, Source, Timestamp},
    store::LocalStore,
    versions::Fence,
};
use self::{store::Store, versions::Versions};
use crate::{
    command::KeyCoverage,
    config::Config,
    message::{KeyHash, Payload},
    snapshot::ProbeRound,
    telemetry::CacheMetrics,
};

/// One per client.
pub(crate) struct Cache {
    store: Store,
    versions: Versions,
    ttl: Duration,
    uses_resp2: bool,
    created_at: Instant,
    master_can_evict: AtomicBool,
    pub(crate) metrics: CacheMetrics,
}

/// One thread's view of the cache for one read.
pub(crate) struct CacheLookup<'a> {
    pub(crate) cache: &'a Cache,
    pub(crate) local: &'a mut LocalStore,
    pub(crate) freshness: Freshness,
    pub(crate) now: Timestamp,
}

impl Cache {
    /// `None` unless `cache_ttl` is set.
    pub(crate) fn from_config(config: &Config, now: Instant) -> Option<Arc<Self>> {
        let ttl = config.cache_ttl?;
        let versions = Versions::new(config.cache_size);
        Some(Arc::new(Self {
            store: Store::new(config.cache_size - versions.get_byte_count()),
            versions,
            ttl,
            uses_resp2: !config.protocol.supports_resp3(),
            created_at: now,
            master_can_evict: AtomicBool::new(false),
            metrics: CacheMetrics::new(config.master_name()),
        }))
    }

    #[inline]
    pub(crate) fn to_timestamp(&self, time: Instant) -> Timestamp {
        Timestamp::default() + (time - self.created_at)
    }

    pub(crate) fn create_local_store(&self) -> LocalStore {
        self.store.create_local()
    }

    /// Identifies an encoded command. Whoever finds a match must still compare the bytes.
    #[inline]
    pub(crate) fn hash_command(&self, command: &[u8]) -> u64 {
        self.store.hash_command(command)
    }

    /// The valid entry for `command` in the store that all threads share.
    pub(crate) fn find_entry(
        &self,
        command: &[u8],
        hash: u64,
        freshness: Freshness,
        now: Timestamp,
    ) -> Option<Arc<Entry>> {
        self.store.get(hash).filter(|it| it.can_answer(command, freshness, &self.versions, now))
    }

    /// Applies a write of this client that has ended, with any result.
    ///
    /// A replica has the write once it has reached `min_round`. If `declares_all_keys` is set, a
    /// script is known to write only its `KEYS`.
    pub(crate) fn invalidate_write(
        &self,
        write: &Payload,
        min_round: ProbeRound,
        declares_all_keys: bool,
    ) {
        let coverage = write.hash_keys(|key| self.versions.invalidate_key(key));
        let is_lone_script = write.flags.has_script && write.command_count == 1;
        if coverage == KeyCoverage::Complete || declares_all_keys && is_lone_script {
            return;
        }
        // The server reports what a script wrote, but sends nothing for `SWAPDB`.
        if write.flags.has_script && write.commands().all(|command| command.name() != "SWAPDB") {
            self.versions.raise_fence(min_round);
        } else {
            self.versions.invalidate_all();
        }
    }

    /// Applies the keys of an `invalidate` push.
    pub(crate) fn invalidate_keys(&self, keys: &[Value]) {
        for key in keys {
            if let Value::BulkString(key) = key {
                self.versions.invalidate_key(KeyHash::from_key(key));
            }
        }
        self.metrics.count_invalidations(keys.len());
    }

    pub(crate) fn get_fence(&self) -> Fence {
        self.versions.get_fence()
    }

    #[inline]
    pub(crate) fn master_can_evict(&self) -> bool {
        self.master_can_evict.load(Relaxed)
    }

    pub(crate) fn set_master_can_evict(&self, can_evict: bool) {
        if self.master_can_evict() != can_evict {
            self.master_can_evict.store(can_evict, Relaxed);
        }
    }

    /// Corrects the capacity, and reports the metrics. Call it a few times per second.
    pub(crate) fn run_maintenance(&self) {
        self.store.adjust_capacity();
        self.metrics.publish(self.get_byte_count());
    }

    fn get_byte_count(&self) -> usize {
        self.store.get_byte_count() + self.versions.get_byte_count()
    }
}

impl CacheLookup<'_> {
    /// The valid entry for `command` among this thread's copies. It takes no lock.
    #[inline]
    pub(crate) fn find_local(&self, command: &[u8], hash: u64) -> Option<Arc<Entry>> {
        let (entry, versions) = (self.local.get(hash)?, &self.cache.versions);
        entry.can_answer(command, self.freshness, versions, self.now).then(|| Arc::clone(entry))
    }

    /// As [`Cache::find_entry`], and copies a sample of the entries for this thread.
    pub(crate) fn find_shared(&mut self, command: &[u8], hash: u64) -> Option<Arc<Entry>> {
        let entry = self.cache.find_entry(command, hash, self.freshness, self.now)?;
        self.local.record_shared_hit(hash, &entry);
        Some(entry)
    }
}
