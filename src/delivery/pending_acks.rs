//! Writes that a master has executed, and whose callers must not rely on them yet.

use std::time::Instant;

use super::{CallResult, Request, reconciliation::OffsetSpan};
use crate::{
    config::Durability,
    snapshot::{Offset, Term},
};

#[derive(Default)]
pub(super) struct PendingAcks {
    /// Oldest first.
    batches: Vec<PendingBatch>,
}

/// Writes that were executed between the same two `INFO` commands.
pub(super) struct PendingBatch {
    pub(super) condition: AckCondition,
    /// The master had executed the batch, and reached the end of its span, by this time.
    pub(super) executed_at: Instant,
    pub(super) writes: Vec<PendingAck>,
}

pub(super) enum AckCondition {
    /// The replicas that `durability` names have reached the end of `span`.
    Replicated { durability: Durability, span: OffsetSpan },
    /// The failover has ended with the master of this term still the master. It applies to writes
    /// that need no replica, and that were executed late in a write pause.
    MasterUnchanged(Term),
}

pub(super) struct PendingAck {
    pub(super) request: Request,
    pub(super) result: CallResult,
}

impl PendingAcks {
    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.batches.iter().map(|batch| batch.writes.len()).sum()
    }

    /// The batches that wait for replicas, oldest first.
    pub(super) fn iter_unreplicated(
        &self,
    ) -> impl Iterator<Item = (Durability, &OffsetSpan, Instant)> {
        self.batches.iter().filter_map(|batch| match &batch.condition {
            AckCondition::Replicated { durability, span } => {
                Some((*durability, span, batch.executed_at))
            }
            AckCondition::MasterUnchanged(_) => None,
        })
    }

    pub(super) fn has_unreplicated(&self) -> bool {
        self.iter_unreplicated().next().is_some()
    }

    /// Adds `write` to the last batch if `can_join` accepts that batch, and else to a new one.
    #[inline]
    pub(super) fn push(
        &mut self,
        write: PendingAck,
        can_join: impl FnOnce(&AckCondition) -> bool,
        build_condition: impl FnOnce() -> AckCondition,
        now: Instant,
    ) {
        match self.batches.last_mut().filter(|batch| can_join(&batch.condition)) {
            Some(batch) => batch.writes.push(write),
            None => self.batches.push(PendingBatch {
                condition: build_condition(),
                executed_at: now,
                writes: vec![write],
            }),
        }
    }

    /// Ends the spans that no `INFO` has followed yet.
    pub(super) fn close_spans(&mut self, end: Offset, now: Instant) {
        for batch in &mut self.batches {
            if let AckCondition::Replicated { span, .. } = &mut batch.condition
                && span.end.is_none()
            {
                (span.end, batch.executed_at) = (Some(end), now);
            }
        }
    }

    /// Removes all batches. Those that stay pending go back through [`Self::restore`], in order.
    pub(super) fn take_batches(&mut self) -> Vec<PendingBatch> {
        std::mem::take(&mut self.batches)
    }

    pub(super) fn restore(&mut self, batch: PendingBatch) {
        if !batch.writes.is_empty() {
            self.batches.push(batch);
        }
    }
}
