//! What happens to executed, unacknowledged writes when the master changes.

use super::{DeliveryState, Environment, failure::FailedAttempt};
use crate::{
    delivery::{
        Request,
        pending_acks::{AckCondition, PendingAck},
        reconciliation::{Inheritance, OffsetSpan, RolledBackAttempt},
        retry::{ExecutionStatus, Failure},
    },
    error::{Error, TransientError},
    snapshot::{MasterInfo, Position},
};

impl DeliveryState {
    /// Compares every write that a master has executed with the history of `master`.
    pub(super) fn reconcile(
        &mut self,
        master: &MasterInfo,
        is_same_process: bool,
        env: &Environment<'_>,
    ) {
        for mut batch in self.pending_acks.take_batches() {
            let AckCondition::Replicated { span, .. } = &mut batch.condition else {
                self.pending_acks.restore(batch);
                continue;
            };
            if is_same_process {
                *span = OffsetSpan::starting_at(Some(&Position {
                    offset: 0,
                    ..master.position.clone()
                }));
            }
            match span.reconcile(master) {
                Inheritance::Inherited => self.pending_acks.restore(batch),
                Inheritance::RolledBack => {
                    let attempt = RolledBackAttempt::new(span.clone(), master);
                    batch
                        .writes
                        .into_iter()
                        .for_each(|it| self.roll_back(it, attempt.clone(), env));
                }
                Inheritance::Unknown => {
                    let cause = "the master has changed, and its offsets do not show whether \
                                 it has the write";
                    batch
                        .writes
                        .into_iter()
                        .for_each(|it| self.handle_unknown_inheritance(it, cause, env));
                }
            }
        }
        let may_have_returned = |request: &mut Request| {
            request.history().is_some()
                && !request.history_mut().rolled_back.iter_mut().all(|it| it.confirm_absent(master))
        };
        if !is_same_process {
            for request in self.send_queue.extract(may_have_returned) {
                let cause = "a second failover may have restored an earlier attempt of the write";
                self.fail(request, Error::not_replicated(cause.into(), None, Vec::new()));
            }
        }
    }

    fn roll_back(&mut self, write: PendingAck, attempt: RolledBackAttempt, env: &Environment<'_>) {
        let PendingAck { mut request, result } = write;
        // A request with an envelope needs no history: a later failover that restores the attempt
        // also restores its idempotency record, which deduplicates the resend.
        if request.payload().envelope().is_none() {
            request.history_mut().rolled_back.push(attempt);
        }
        // Later reads have not seen the rejected part of a pipeline, so it must not succeed now.
        let rejection = result.as_ref().err().and_then(Error::server_reply);
        let failure = match rejection.and_then(TransientError::from_reply) {
            Some(_) => Failure::Permanent,
            None => Failure::MasterReplaced,
        };
        let cause = "the new master lacks the write, and it is not safe to resend".into();
        let error = Error::not_replicated(cause, result.ok(), Vec::new());
        let status = ExecutionStatus::RolledBack;
        self.handle_failure(
            request,
            FailedAttempt { status, failure, error, follows_write: true },
            env,
        );
    }

    /// For a write that a former master executed, and that the present one may or may not have.
    #[cold]
    pub(super) fn handle_unknown_inheritance(
        &mut self,
        write: PendingAck,
        cause: &'static str,
        env: &Environment<'_>,
    ) {
        let error = Error::not_replicated(cause.into(), write.result.ok(), Vec::new());
        let (status, failure) = (ExecutionStatus::Unknown, Failure::MasterReplaced);
        let attempt = FailedAttempt { status, failure, error, follows_write: true };
        self.handle_failure(write.request, attempt, env);
    }
}
