//! When an executed write is acknowledged, resent or failed as `NotReplicated`.

use std::time::{Duration, Instant};

use super::{DeliveryState, Environment};
use crate::{
    address::Address,
    config::Durability,
    delivery::{
        CallResult, Request,
        pending_acks::{AckCondition, PendingAck, PendingBatch},
        reconciliation::OffsetSpan,
    },
    error::Error,
    snapshot::{MasterInfo, Term},
};

/// Sentinel detaches the selected replica 104 ms after `+try-failover` at the earliest. Without
/// confirmation, a write that is executed later than this may not have reached it.
const SAFE_WRITE_PAUSE_AGE: Duration = Duration::from_millis(100);

const MASTER_REPLACED: &str = "the master that executed the write has been replaced";

impl DeliveryState {
    /// Completes a write that has taken effect, or keeps it until a failover cannot undo it.
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        request: Request,
        result: CallResult,
        needs_confirmation: bool,
        env: &Environment<'_>,
    ) {
        let durability = request.get_durability();
        let write = PendingAck { request, result };
        if needs_confirmation {
            let can_join = |last: &AckCondition| match last {
                AckCondition::Replicated { durability: it, span } => {
                    *it == durability && span.end.is_none()
                }
                AckCondition::MasterUnchanged(_) => false,
            };
            let start = self.barriers.master.as_ref().map(|master| &master.position);
            let build =
                || AckCondition::Replicated { durability, span: OffsetSpan::starting_at(start) };
            return self.pending_acks.push(write, can_join, build, env.now);
        }
        let pause_age = env.topology.write_pause_since.map(|since| env.now - since);
        match self.get_current_term(env) {
            _ if self.is_on_replica() => self.complete(write.request, write.result),
            None => self.handle_unknown_inheritance(write, MASTER_REPLACED, env),
            Some(term) if pause_age > Some(SAFE_WRITE_PAUSE_AGE) => {
                let can_join =
                    |last: &_| matches!(last, AckCondition::MasterUnchanged(it) if *it == term);
                self.pending_acks.push(
                    write,
                    can_join,
                    || AckCondition::MasterUnchanged(term),
                    env.now,
                );
            }
            Some(_) => self.complete(write.request, write.result),
        }
    }

    /// Completes or fails each batch whose condition is now decided.
    pub(super) fn resolve_pending_acks(&mut self, env: &Environment<'_>) {
        let topology = env.topology;
        for batch in self.pending_acks.take_batches() {
            let is_safe = match &batch.condition {
                AckCondition::Replicated { durability, span } => {
                    self.is_replicated(*durability, span, batch.executed_at, env)
                }
                AckCondition::MasterUnchanged(term)
                    if topology.master.as_ref().is_some_and(|it| it.term == *term) =>
                {
                    !topology.is_holding_writes() && !topology.is_failing_over
                }
                AckCondition::MasterUnchanged(_) => {
                    batch
                        .writes
                        .into_iter()
                        .for_each(|it| self.handle_unknown_inheritance(it, MASTER_REPLACED, env));
                    continue;
                }
            };
            if is_safe {
                batch.writes.into_iter().for_each(|it| self.complete(it.request, it.result));
            } else {
                self.pending_acks.restore(batch);
            }
        }
    }

    fn is_replicated(
        &self,
        durability: Durability,
        span: &OffsetSpan,
        executed_at: Instant,
        env: &Environment<'_>,
    ) -> bool {
        let Some((master, end)) = self.get_current_master(env).zip(span.end) else { return false };
        span.is_in_history_of(master)
            && env.topology.in_sync.get_confirmed_offset(durability, master, executed_at, env.now)
                >= Some(end)
    }

    /// Fails the writes that have timed out, or whose callers have gone.
    pub(super) fn expire_pending_acks(&mut self, env: &Environment<'_>) {
        for mut batch in self.pending_acks.take_batches() {
            for write in
                batch.writes.extract_if(.., |it| it.request.is_expired_or_abandoned(env.now))
            {
                let (cause, missing) =
                    self.describe_unconfirmed(&batch.condition, &write.request, env);
                self.fail_unreplicated(write, cause, missing);
            }
            self.pending_acks.restore(batch);
        }
    }

    fn describe_unconfirmed(
        &self,
        condition: &AckCondition,
        request: &Request,
        env: &Environment<'_>,
    ) -> (String, Vec<Address>) {
        let prefix = format!(
            "the master executed the write, but within timeout={:?}",
            request.call().timeout
        );
        let AckCondition::Replicated { durability, span } = condition else {
            return (format!("{prefix} its failover did not end"), Vec::new());
        };
        let Some((master, end)) = self.get_current_master(env).zip(span.end) else {
            let reason = self.last_error.as_ref().map_or("no reply to INFO", Error::cause);
            return (format!("{prefix} no master confirmed it ({reason})"), Vec::new());
        };
        let in_sync = &env.topology.in_sync;
        let missing = in_sync.list_missing(*durability, master, end);
        let cause = match (in_sync.count_required(*durability, master), missing.is_empty()) {
            (0, true) => format!(
                "{prefix} no majority of sentinels confirmed the master, and no replica is in sync"
            ),
            (required, true) => format!("{prefix} fewer than {required} replicas confirmed it"),
            (required, false) => {
                let names: Vec<_> = missing.iter().map(Address::to_string).collect();
                format!(
                    "{prefix} fewer than {required} replicas confirmed it (missing: {})",
                    names.join(", ")
                )
            }
        };
        (cause, missing)
    }

    pub(super) fn fail_pending_acks(&mut self, reason: &str) {
        for batch in self.pending_acks.take_batches() {
            self.fail_batch(
                batch,
                &format!("the master executed the write, but it is unconfirmed: {reason}"),
            );
        }
    }

    fn fail_batch(&mut self, batch: PendingBatch, cause: &str) {
        batch
            .writes
            .into_iter()
            .for_each(|it| self.fail_unreplicated(it, cause.into(), Vec::new()));
    }

    #[cold]
    fn fail_unreplicated(&mut self, write: PendingAck, cause: String, missing: Vec<Address>) {
        self.fail(write.request, Error::not_replicated(cause, write.result.ok(), missing));
    }

    /// The connection's term, unless the snapshot has a later master.
    #[inline]
    pub(super) fn get_current_term(&self, env: &Environment<'_>) -> Option<Term> {
        let endpoint = &self.connection.as_ref()?.endpoint;
        endpoint.term().filter(|_| endpoint.is_current(env.topology))
    }

    /// The latest `INFO` of the snapshot's master, which the in-sync set refers to.
    fn get_current_master(&self, env: &Environment<'_>) -> Option<&MasterInfo> {
        self.get_current_term(env).and(self.barriers.master.as_ref())
    }
}
