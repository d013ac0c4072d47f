//! The connection that an entry was read on, and until when its entries may be served.

use std::{
    ops::Add,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use crate::address::Address;

/// Nanoseconds since the cache was created. Unlike an `Instant`, it fits in an atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Timestamp(pub(super) u64);

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// A period in which one connection has received every invalidation for what it has read.
///
/// Only the connection's tracker writes it. The alignment keeps those fields apart from the
/// reference count, which every fill and eviction writes.
#[repr(align(64))]
pub(crate) struct Source {
    /// `None` for the master.
    pub(crate) replica: Option<Address>,
    pub(super) has_field_ttls: bool,
    valid_until: AtomicU64,
    passed_fence_count: AtomicU32,
}

/// Where and when a tracking connection executed a request.
#[derive(Clone)]
pub(crate) struct FillOrigin {
    pub(crate) source: Arc<Source>,
    /// The request was not sent before this time.
    pub(crate) started_at: Instant,
}

impl Source {
    /// Its entries are not served until [`Self::renew`].
    pub(crate) fn new(replica: Option<Address>, has_field_ttls: bool) -> Arc<Self> {
        let (valid_until, passed_fence_count) = Default::default();
        Arc::new(Self { replica, has_field_ttls, valid_until, passed_fence_count })
    }

    pub(crate) fn renew(&self, valid_until: Timestamp) {
        self.valid_until.store(valid_until.0, SeqCst);
    }

    pub(crate) fn pass_fence(&self, count: u32) {
        self.passed_fence_count.store(count, SeqCst);
    }

    /// Invalidates its entries. It must not be renewed afterwards.
    pub(crate) fn close(&self) {
        self.renew(Timestamp::default());
    }

    #[inline]
    pub(super) fn is_valid(&self, now: Timestamp) -> bool {
        now.0 < self.valid_until.load(SeqCst)
    }

    #[inline]
    pub(super) fn get_passed_fence_count(&self) -> u32 {
        self.passed_fence_count.load(SeqCst)
    }
}
