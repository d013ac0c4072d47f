//! Read-your-writes for writes that were acknowledged before every in-sync replica had them.

use std::sync::{
    LazyLock,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use crate::{
    command::KeyCoverage,
    message::{KeyHash, Payload},
    snapshot::ProbeRound,
};

/// 256 KiB. At 1,000 writes a second, under 1% of reads share a slot with a recent write.
const SLOT_COUNT: usize = 1 << 15;

/// A probe round that only increases.
#[derive(Default)]
pub(crate) struct AtomicProbeRound(AtomicU64);

impl AtomicProbeRound {
    #[inline]
    pub(crate) fn load(&self) -> ProbeRound {
        ProbeRound(self.0.load(SeqCst))
    }

    pub(crate) fn raise_to(&self, round: ProbeRound) {
        // A hot key's slot is then written once a round, and its cache line stays shared.
        if self.load() < round {
            self.0.fetch_max(round.0, SeqCst);
        }
    }
}

/// For each key, the first probe round that began after its last such write ended.
///
/// Keys share slots. A collision only makes a read require a later round than it needs.
pub(crate) struct WrittenKeys {
    started_rounds: AtomicU64,
    /// Most clients never need it under the default durability.
    by_key: LazyLock<Box<[AtomicProbeRound]>>,
    /// Raised by a write whose keys are uncertain.
    every_key: AtomicProbeRound,
    /// Raised by every write.
    any_key: AtomicProbeRound,
}

impl WrittenKeys {
    pub(super) fn new() -> Self {
        Self {
            started_rounds: AtomicU64::new(0),
            by_key: LazyLock::new(|| {
                (0..SLOT_COUNT).map(|_| AtomicProbeRound::default()).collect()
            }),
            every_key: AtomicProbeRound::default(),
            any_key: AtomicProbeRound::default(),
        }
    }

    pub(super) fn begin_round(&self) -> ProbeRound {
        ProbeRound(self.started_rounds.fetch_add(1, SeqCst) + 1)
    }

    pub(crate) fn next_round(&self) -> ProbeRound {
        ProbeRound(self.started_rounds.load(SeqCst) + 1)
    }

    pub(crate) fn mark_written(&self, write: &Payload) {
        let round = self.next_round();
        self.any_key.raise_to(round);
        if write.hash_keys(|key| self.get_slot(key).raise_to(round)) == KeyCoverage::Partial {
            self.every_key.raise_to(round);
        }
    }

    /// The round that a replica must have reached to answer `read`. No key is hashed if no write is
    /// later than `reached_by_all`, which every usable replica has reached.
    #[inline]
    pub(crate) fn get_min_round(&self, read: &Payload, reached_by_all: ProbeRound) -> ProbeRound {
        let latest = self.any_key.load();
        if latest <= reached_by_all {
            return latest;
        }
        let mut round = self.every_key.load();
        match read.hash_keys(|key| round = round.max(self.get_slot(key).load())) {
            KeyCoverage::Complete => round,
            KeyCoverage::Partial => latest,
        }
    }

    fn get_slot(&self, key: KeyHash) -> &AtomicProbeRound {
        &self.by_key[key.0 as usize % SLOT_COUNT]
    }
}
