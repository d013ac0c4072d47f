//! Carries out the decision of `decide_retry`.

use std::time::Duration;

use super::{DeliveryState, Environment};
use crate::{
    config::ReadFrom,
    delivery::{
        Access, ConnectionMode, Request,
        retry::{ExecutionStatus, Failure, Placement, RetryDecision, decide_retry},
    },
    error::Error,
};

/// The delay before a retry on a node that has rejected a request.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(50);

pub(super) struct FailedAttempt {
    pub(super) status: ExecutionStatus,
    pub(super) failure: Failure,
    /// What the caller gets if there is no retry.
    pub(super) error: Error,
    /// A write before it on the connection is unanswered too.
    pub(super) follows_write: bool,
}

impl DeliveryState {
    pub(super) fn decide_request_retry(
        &self,
        request: &Request,
        attempt: &FailedAttempt,
    ) -> RetryDecision {
        let is_movable = match request.access {
            Access::Read(_) => true,
            Access::OrderedRead(..) => {
                !attempt.follows_write
                    && self.pending_acks.is_empty()
                    && !self.send_queue.has_earlier_than(request)
            }
            Access::Write(_) => false,
        };
        let placement = Placement {
            mode: self.mode,
            role: self.target.role(),
            is_movable: is_movable && self.mode == ConnectionMode::Shared,
            accepts_master: request.access.read_criteria().is_some_and(|it| it.accepts_master()),
        };
        decide_retry(attempt.status, request.get_idempotency(), attempt.failure, placement)
    }

    /// Every unsuccessful attempt ends here.
    #[cold]
    pub(super) fn handle_failure(
        &mut self,
        mut request: Request,
        attempt: FailedAttempt,
        env: &Environment<'_>,
    ) {
        let decision = self.decide_request_retry(&request, &attempt);
        let has_effect = request.call().has_effect;
        let history = request.history_mut();
        history.may_have_executed |= has_effect && attempt.status != ExecutionStatus::NotExecuted;
        match decision {
            RetryDecision::Resend => {
                if let Failure::MissingScript { .. } = attempt.failure {
                    history.has_reloaded_scripts = true;
                    history.rejection = Some(attempt.error);
                } else if attempt.error.code().is_some() {
                    history.rejection = Some(attempt.error.clone());
                    self.throttled_until = Some(env.now + RETRY_DELAY);
                    self.last_error = Some(attempt.error);
                }
                self.send_queue.reinsert(request);
            }
            RetryDecision::Reroute => self.outputs.reroutes.push(request),
            RetryDecision::RerouteToMaster => {
                if let Access::Read(criteria) = &mut request.access {
                    criteria.read_from = ReadFrom::Master;
                }
                self.outputs.reroutes.push(request);
            }
            RetryDecision::Fail if request.would_skip_stream_entries() => {
                let advice = "a retry of XREAD from `$` or `+` could skip entries: grant the user \
                              +xrevrange, and pipeline no write with it";
                self.fail(request, attempt.error.with_advice(advice));
            }
            RetryDecision::Fail => self.fail(request, attempt.error),
        }
    }
}
