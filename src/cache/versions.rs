//! The counters that invalidations increment, and that hits compare.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::{message::KeyHash, routing::AtomicProbeRound, snapshot::ProbeRound};

/// Gives two or more slots to each entry, for 3% of `cache_size`.
const CACHE_BYTES_PER_SLOT: usize = 128;

/// Keys share slots. A collision only invalidates an entry that was still correct.
pub(super) struct Versions {
    by_key: Box<[AtomicU32]>,
    flush_count: AtomicU32,
    fence_count: AtomicU32,
    fence_round: AtomicProbeRound,
}

/// The counters that apply to one key, at one moment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Version {
    slot: u32,
    invalidation_count: u32,
    flush_count: u32,
    fence_count: u32,
}

/// Counts this client's scripts, which can write keys that they do not declare.
///
/// After a script, an older entry is served again once its source has passed the fence: the node
/// had the script's writes and then answered a heartbeat, which follows their invalidations.
#[derive(Clone, Copy, Default)]
pub(crate) struct Fence {
    pub(crate) count: u32,
    /// An in-sync replica has the writes once it has reached this round.
    pub(crate) min_round: ProbeRound,
}

impl Versions {
    pub(super) fn new(cache_size: usize) -> Self {
        let slot_count = (cache_size / CACHE_BYTES_PER_SLOT).clamp(1, u32::MAX as usize);
        Self {
            by_key: (0..slot_count).map(|_| AtomicU32::new(0)).collect(),
            flush_count: AtomicU32::new(0),
            fence_count: AtomicU32::new(0),
            fence_round: AtomicProbeRound::default(),
        }
    }

    pub(super) fn get_byte_count(&self) -> usize {
        size_of_val(&*self.by_key)
    }

    pub(super) fn get_version(&self, key: KeyHash) -> Version {
        let slot = self.find_slot(key);
        Version {
            slot,
            invalidation_count: self.by_key[slot as usize].load(SeqCst),
            flush_count: self.flush_count.load(SeqCst),
            fence_count: self.fence_count.load(SeqCst),
        }
    }

    /// Whether a value read after `version` can never be served again.
    #[inline]
    pub(super) fn is_invalidated(&self, version: Version) -> bool {
        self.by_key[version.slot as usize].load(SeqCst) != version.invalidation_count
            || self.flush_count.load(SeqCst) != version.flush_count
    }

    /// Whether a value read after `version` is current, on a source that had passed the fence
    /// `passed_fence_count` before this call.
    #[inline]
    pub(super) fn is_current(&self, version: Version, passed_fence_count: u32) -> bool {
        !self.is_invalidated(version)
            && [version.fence_count, passed_fence_count].contains(&self.fence_count.load(SeqCst))
    }

    pub(super) fn invalidate_key(&self, key: KeyHash) {
        self.by_key[self.find_slot(key) as usize].fetch_add(1, SeqCst);
    }

    pub(super) fn invalidate_all(&self) {
        self.flush_count.fetch_add(1, SeqCst);
    }

    pub(super) fn raise_fence(&self, min_round: ProbeRound) {
        self.fence_round.raise_to(min_round);
        self.fence_count.fetch_add(1, SeqCst);
    }

    /// The count is loaded first, so that the round covers every script that it counts.
    pub(super) fn get_fence(&self) -> Fence {
        Fence { count: self.fence_count.load(SeqCst), min_round: self.fence_round.load() }
    }

    fn find_slot(&self, key: KeyHash) -> u32 {
        (((key.0 >> 32) * self.by_key.len() as u64) >> 32) as u32
    }
}
