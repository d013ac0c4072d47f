//! From a reply to a completion, a pending acknowledgement or a retry.

use std::time::Instant;

use redis::Value;

use super::{
    DeliveryState, Environment, Phase, connection::describe_disconnect, failure::FailedAttempt,
};
use crate::{
    delivery::{
        Access, Request,
        in_flight::{Entry, InFlightRequest},
        retry::{ExecutionStatus, Failure, RetryDecision},
        scripts::ScriptDigest,
    },
    error::{Error, TransientError, contains_phrase},
};

impl DeliveryState {
    /// Records that bytes arrived, or that a full socket accepted more. Bytes that an empty socket
    /// accepts are no progress: the kernel takes them whether or not the server is alive.
    #[inline]
    pub(crate) fn record_progress(&mut self, now: Instant) {
        self.in_flight.record_progress(now);
    }

    /// `env` must be as of the read that brought `reply`. Returns whether it ended a request.
    #[inline(always)]
    pub(crate) fn handle_reply(
        &mut self,
        mut reply: Value,
        env: &Environment<'_>,
    ) -> Result<bool, Error> {
        if matches!(reply, Value::Push { .. }) {
            self.tracker.iter_mut().for_each(|tracker| tracker.handle_push(&reply));
            return Ok(false);
        }
        let is_request = match self.in_flight.match_reply(&mut reply)? {
            None => {
                if self.in_flight.is_exclusive() {
                    self.suspect_stranded_input();
                }
                return Ok(false);
            }
            Some(Entry::Request(request)) => {
                if let Some(tracker) = &self.tracker {
                    tracker.record_origin(&request.request);
                }
                if self.is_final_reply(&request.request, &reply) {
                    self.complete(request.request, Ok(reply));
                } else {
                    self.handle_request_reply(request, reply, env)?;
                }
                true
            }
            Some(Entry::Batch { request_count }) => {
                self.handle_batch_reply(request_count, reply, env)?;
                true
            }
            Some(Entry::Barrier(command)) => {
                self.handle_barrier_reply(command, reply, env)?;
                false
            }
            Some(Entry::ClockSample) => {
                self.handle_clock_reply(reply, env);
                false
            }
            Some(Entry::Heartbeat(heartbeat)) => {
                self.tracker.iter().for_each(|it| it.handle_heartbeat_reply(&heartbeat, &reply));
                false
            }
            Some(Entry::Expired { .. } | Entry::Ignored) => false,
        };
        if self.connection.as_ref().is_some_and(|it| it.phase != Phase::Open)
            && !self.has_unread_outcome()
        {
            let rejection = self.last_error.clone().filter(|error| error.code().is_some());
            return Err(
                rejection.unwrap_or_else(|| Error::connection_lost("the connection was drained"))
            );
        }
        Ok(is_request)
    }

    /// Whether `reply` is the result of a read as it is, and says nothing about the connection.
    #[inline]
    fn is_final_reply(&self, request: &Request, reply: &Value) -> bool {
        matches!(reply, Value::BulkString(_) | Value::Int(_) | Value::Nil)
            && matches!(request.access, Access::Read(_))
            && request.payload().is_ordinary()
            && self.last_error.is_none()
    }

    #[inline(never)]
    fn handle_request_reply(
        &mut self,
        sent: InFlightRequest,
        mut reply: Value,
        env: &Environment<'_>,
    ) -> Result<(), Error> {
        let InFlightRequest { mut request, needs_confirmation, .. } = sent;
        let is_blocking = request.payload().block_time().is_some();
        if is_blocking {
            request.record_unblocked(env.now);
        }
        let mut took_effect = request.call().has_effect;
        let mut failure = Failure::Permanent;
        if request.payload().has_error(&reply) {
            let find_source = |sha: &[u8]| env.scripts.get_load_command(ScriptDigest::parse(sha)?);
            took_effect &= !request.payload().was_rejected(&reply, find_source);
            if let Some(attempt) = self.classify_error(&request, &reply, took_effect, env) {
                failure = attempt.failure;
                if let Failure::ProtocolViolation = failure {
                    self.handle_failure(request, attempt, env);
                    return Err(Error::connection_lost(
                        "the server rejected a request as malformed",
                    ));
                } else if self.decide_request_retry(&request, &attempt) != RetryDecision::Fail {
                    self.handle_failure(request, attempt, env);
                    return Ok(());
                }
            }
        } else if is_blocking
            && matches!(reply, Value::Nil)
            && !request.payload().flags.has_unlisted
        {
            took_effect = false;
        }
        if request.payload().flags.has_script || request.payload().flags.is_opaque {
            self.forget_missing_scripts(&request, &reply);
        }
        if is_blocking {
            request.call().end_blocking();
        }

        // A single script that failed with a transient error has an unknown outcome. It does not
        // count as executed, so the earlier writes in the send queue may still be resent.
        let has_succeeded = failure == Failure::Permanent || request.payload().command_count > 1;
        if self.send_queue.has_earlier_than(&request) {
            if matches!(request.access, Access::OrderedRead(..)) {
                self.send_queue.reinsert(request);
                return Ok(());
            } else if took_effect && has_succeeded {
                self.fail_overtaken_writes(&request);
            }
        } else if self.last_error.is_some()
            && has_succeeded
            && (self.throttled_until.is_none() || request.history().is_some() || took_effect)
        {
            (self.last_error, self.throttled_until) = (None, None);
        }

        let Some(connection) = &self.connection else { return Ok(()) };
        let node = connection.cursor_node;
        let result = if let Some(envelope) = request.payload().envelope() {
            self.discard_clock_sample_if_late(&reply);
            envelope.convert_reply(reply, node)
        } else {
            match request.payload().convert_reply(&mut reply, node) {
                Ok(()) => Ok(reply),
                Err(error) => Err(Error::server(error).with_may_have_executed(took_effect)),
            }
        };
        if took_effect {
            self.acknowledge(request, result, needs_confirmation, env);
        } else {
            self.complete(request, result);
        }
        Ok(())
    }

    /// Describes a reply that has an error, and applies what it says about the connection. `None`
    /// for an error that is simply the request's result.
    #[cold]
    fn classify_error(
        &mut self,
        request: &Request,
        reply: &Value,
        took_effect: bool,
        env: &Environment<'_>,
    ) -> Option<FailedAttempt> {
        let payload = request.payload();
        if !payload.session_commands().is_empty() {
            self.session.mark_dirty();
        }
        let status =
            if took_effect { ExecutionStatus::Unknown } else { ExecutionStatus::NotExecuted };
        // The server closes the connection after this error.
        if let Value::ServerError(error) = reply
            && request.may_exceed_server_limit()
            && contains_phrase(error, "Protocol error")
        {
            let error = describe_disconnect(&Error::server(error.clone()), request);
            let (status, failure) = (ExecutionStatus::NotExecuted, Failure::ProtocolViolation);
            return Some(FailedAttempt { status, failure, error, follows_write: false });
        }

        let (transient, error) = payload.find_transient_error(reply)?;
        let is_read = request.access.read_criteria().is_some();
        let failure = match transient {
            TransientError::ReadOnly if self.is_on_replica() => {
                let has_started = contains_phrase(error, "script:");
                if payload.flags.has_script && !has_started {
                    Failure::ScriptRequiresMaster
                } else {
                    Failure::Permanent
                }
            }
            TransientError::ReadOnly => {
                self.start_draining();
                if is_read && error.code() != "UNBLOCKED" {
                    Failure::Permanent
                } else {
                    Failure::MasterReplaced
                }
            }
            TransientError::Unavailable => {
                self.outputs.has_node_failed |= self.is_replica_pool();
                Failure::Unavailable
            }
            TransientError::NoScript => {
                self.forget_missing_scripts(request, reply);
                let mut digests = payload.script_digests().map(ScriptDigest::parse);
                let is_cached =
                    digests.all(|it| it.and_then(|it| env.scripts.get_load_command(it)).is_some());
                let has_reloaded = request.history().is_some_and(|it| it.has_reloaded_scripts);
                Failure::MissingScript { can_reload: is_cached && !has_reloaded }
            }
        };
        Some(FailedAttempt {
            status,
            failure,
            error: Error::server(error.clone()),
            follows_write: true,
        })
    }

    /// After `SCRIPT FLUSH`, what this connection has loaded is gone.
    fn forget_missing_scripts(&mut self, request: &Request, reply: &Value) {
        if let Some(connection) = &mut self.connection
            && request.payload().has_missing_script(reply)
        {
            connection.loaded_scripts.clear();
        }
    }

    /// If they were resent, the rejected writes before `executed` would now run after it.
    #[cold]
    fn fail_overtaken_writes(&mut self, executed: &Request) {
        let is_overtaken =
            |it: &mut Request| it.sequence < executed.sequence && it.call().has_effect;
        for mut request in self.send_queue.extract(is_overtaken) {
            let rejection = request.history_mut().rejection.take();
            self.fail(
                request,
                rejection
                    .unwrap_or_else(|| Error::connection_lost("a later write was executed first")),
            );
        }
    }
}
