//! Counts what the histories contain, so that no check passes for lack of cases.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Counter {
    AcknowledgedWrites,
    AcknowledgedLeaseWrites,
    AcknowledgedPops,
    /// Acknowledged writes that a failover rolled back, and that the client resent.
    ResentWrites,
    RepeatedIdempotentWrites,
    UnknownOutcomes,
    UnexecutedWrites,
    DroppedCalls,
    CheckedReads,
    MasterReads,
    ReplicaReads,
    Rejections,
    PartialWrites,
    FullResyncs,
    Promotions,
    SecondPromotions,
    CacheHits,
    CacheInvalidations,
    /// Requests for callers that joined a fill after it was sent.
    CacheRevalidations,
    PermittedLosses,
    PermittedStaleReads,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Coverage(BTreeMap<Counter, usize>);

impl Coverage {
    pub(super) fn add(&mut self, counter: Counter, count: usize) {
        *self.0.entry(counter).or_default() += count;
    }

    pub(super) fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(counter, count)| self.add(counter, count));
    }

    /// Asserts that each counter has reached its minimum, and that the limits exempt few calls.
    pub(super) fn assert_minimums(&self, minimums: &[(Counter, usize)]) {
        let get_count = |counter| self.0.get(&counter).copied().unwrap_or_default();
        for &(counter, minimum) in minimums {
            assert!(get_count(counter) >= minimum, "expected {counter:?} >= {minimum}: {self:?}");
        }
        for (exempt, total) in [
            (Counter::PermittedLosses, Counter::AcknowledgedWrites),
            (Counter::PermittedStaleReads, Counter::CheckedReads),
        ] {
            assert!(
                get_count(exempt) * 10 < get_count(total),
                "expected {exempt:?} < 10% of {total:?}: {self:?}"
            );
        }
    }
}
