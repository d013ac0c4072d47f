//! Whether a new master has inherited a write that a former master executed.

use smallvec::SmallVec;

use crate::snapshot::{MasterInfo, Offset, Position, ReplicationId};

/// The part of a replication stream that contains a batch of writes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct OffsetSpan {
    /// The history that executed the batch, then each that is known to have inherited it.
    histories: SmallVec<ReplicationId, 1>,
    /// The batch began at or after this offset.
    start: Offset,
    /// The batch ended at or before this offset. `None` until an `INFO` has followed it.
    pub(super) end: Option<Offset>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Inheritance {
    Inherited,
    RolledBack,
    Unknown,
}

/// An attempt that a failover has rolled back. A later failover can promote a replica that has it.
#[derive(Clone)]
pub(super) struct RolledBackAttempt {
    span: OffsetSpan,
    /// The latest history that is known to lack it.
    absent_from: ReplicationId,
}

impl OffsetSpan {
    /// `start` is the master's last known position before the batch, if any.
    pub(super) fn starting_at(start: Option<&Position>) -> Self {
        Self {
            histories: start.map(|it| it.replication_id.clone()).into_iter().collect(),
            start: start.map_or(0, |it| it.offset),
            end: None,
        }
    }

    pub(super) fn is_in_history_of(&self, master: &MasterInfo) -> bool {
        self.histories.contains(&master.position.replication_id)
    }

    /// Compares the span with `master`, and remembers its history if that has inherited the batch.
    pub(super) fn reconcile(&mut self, master: &MasterInfo) -> Inheritance {
        if self.is_in_history_of(master) {
            let has_batch = self.end.unwrap_or(self.start) <= master.position.offset;
            return if has_batch { Inheritance::Inherited } else { Inheritance::Unknown };
        }
        let promoted_at = master.promoted_at.as_ref();
        let Some(fork) = promoted_at.filter(|it| self.histories.contains(&it.replication_id))
        else {
            return Inheritance::Unknown;
        };
        if self.end.is_some_and(|end| end <= fork.offset) {
            self.histories.push(master.position.replication_id.clone());
            Inheritance::Inherited
        } else if self.start >= fork.offset {
            Inheritance::RolledBack
        } else {
            Inheritance::Unknown
        }
    }
}

impl RolledBackAttempt {
    pub(super) fn new(span: OffsetSpan, master: &MasterInfo) -> Self {
        Self { span, absent_from: master.position.replication_id.clone() }
    }

    /// Whether `master` certainly lacks this attempt too.
    pub(super) fn confirm_absent(&mut self, master: &MasterInfo) -> bool {
        let mut lineage = master.promoted_at.iter().chain([&master.position]);
        let is_absent = lineage.any(|it| it.replication_id == self.absent_from)
            || self.span.clone().reconcile(master) == Inheritance::RolledBack;
        if is_absent {
            self.absent_from = master.position.replication_id.clone();
        }
        is_absent
    }
}

#[cfg(test)]
mod tests {
    use super::{Inheritance::*, *};

    fn build_master(id: &str, promoted_at: Option<(&str, Offset)>) -> MasterInfo {
        let position = |(id, offset): (&str, _)| Position { replication_id: id.into(), offset };
        MasterInfo {
            sync_count: None,
            position: position((id, 500)),
            promoted_at: promoted_at.map(position),
            replicas: Vec::new(),
        }
    }

    fn build_span(end: Option<Offset>) -> OffsetSpan {
        let start = Position { replication_id: "a".into(), offset: 100 };
        OffsetSpan { end, ..OffsetSpan::starting_at(Some(&start)) }
    }

    #[test]
    fn a_batch_is_inherited_or_rolled_back_only_as_a_whole() {
        let reconcile =
            |end, fork| build_span(end).reconcile(&build_master("b", Some(("a", fork))));
        let forks = [99, 100, 101, 199, 200];
        assert_eq!(
            forks.map(|it| reconcile(Some(200), it)),
            [RolledBack, RolledBack, Unknown, Unknown, Inherited]
        );
        assert_eq!(
            forks.map(|it| reconcile(None, it)),
            [RolledBack, RolledBack, Unknown, Unknown, Unknown]
        );
    }

    #[test]
    fn an_unrelated_history_proves_nothing() {
        for master in [build_master("x", None), build_master("x", Some(("y", 0)))] {
            assert_eq!(build_span(Some(200)).reconcile(&master), Unknown);
        }
    }

    #[test]
    fn an_inherited_batch_is_followed_through_a_second_failover() {
        let mut span = build_span(Some(200));
        assert_eq!(span.reconcile(&build_master("b", Some(("a", 300)))), Inherited);
        assert_eq!(span.clone().reconcile(&build_master("c", Some(("b", 400)))), Inherited);
        assert_eq!(span.reconcile(&build_master("d", Some(("a", 50)))), RolledBack);
    }

    #[test]
    fn a_rolled_back_attempt_can_return_with_a_later_master() {
        let attempt = RolledBackAttempt::new(build_span(Some(200)), &build_master("b", None));
        let is_absent = |id, fork| attempt.clone().confirm_absent(&build_master(id, fork));
        assert!(is_absent("c", Some(("b", 400))) && is_absent("c", Some(("a", 100))));
        assert!(!is_absent("c", Some(("a", 300))) && !is_absent("a", None));
    }
}
