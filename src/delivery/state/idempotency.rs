//! Sends requests that have an envelope, and gives them deadlines on the server's clock.

use std::time::Instant;

use redis::Value;

use super::{DeliveryState, Environment, admission::Admission, failure::RETRY_DELAY};
use crate::{
    delivery::{
        Request,
        in_flight::{Entry, InFlightRequest},
        scripts::ScriptDigest,
        server_clock::{ClockSample, TIME_COMMAND},
    },
    error::{Error, ErrorKind},
    message::{Envelope, IDEMPOTENCY_SCRIPT},
    transport::WriteBuffer,
};

/// A script blocks its server, so one call has at most this many requests, and bytes of commands.
const MAX_SCRIPT_REQUESTS: usize = 64;
const MAX_SCRIPT_BYTES: usize = 16 << 10;

/// What one connection knows of its server's clock.
#[derive(Default)]
pub(super) struct ClockState {
    sample: Option<ClockSample>,
    /// When the `TIME` in flight was sent.
    requested_at: Option<Instant>,
    retry_at: Option<Instant>,
}

impl DeliveryState {
    /// Sets the deadline of a request that needs one. Returns false if that needs a clock sample.
    pub(super) fn try_set_server_deadline(&self, request: &Request, now: Instant) -> bool {
        let Some(envelope) = request.payload().envelope() else { return true };
        let lifetime = match envelope.ttl {
            _ if envelope.deadline.get().is_some() => return true,
            None => request.call().timeout,
            // The record of an earlier attempt lasts at least this long.
            Some(ttl) if request.history().is_some_and(|it| it.may_have_executed) => ttl,
            Some(_) => return true,
        };
        let sample = self.connection.as_ref().and_then(|connection| connection.clock.sample);
        let started_at = request.started_at.unwrap_or(now);
        let deadline = sample.and_then(|sample| sample.estimate_deadline(started_at, lifetime));
        deadline.is_some_and(|deadline| envelope.deadline.set(deadline).is_ok())
    }

    pub(super) fn request_clock_sample(&mut self, output: &mut WriteBuffer, now: Instant) {
        if let Some(clock) = self.connection.as_mut().map(|connection| &mut connection.clock)
            && clock.requested_at.is_none()
            && clock.retry_at.is_none_or(|retry_at| retry_at <= now)
        {
            clock.requested_at = Some(now);
            output.push(TIME_COMMAND);
            self.in_flight.push(Entry::ClockSample, TIME_COMMAND.len(), now);
        }
    }

    pub(super) fn handle_clock_reply(&mut self, reply: Value, env: &Environment<'_>) {
        let Some(clock) = self.connection.as_mut().map(|it| &mut it.clock) else { return };
        let Some(requested_at) = clock.requested_at.take() else { return };
        match ClockSample::parse(reply, requested_at, env.now) {
            Ok(sample) => clock.sample = Some(sample),
            Err(error) if error.kind() == ErrorKind::Server => {
                clock.retry_at = Some(env.now + RETRY_DELAY);
                self.last_error = Some(error);
            }
            Err(error) => {
                self.fail_queued_by_state(&error, |state, it| {
                    !state.try_set_server_deadline(it, env.now)
                });
            }
        }
    }

    /// Sends `first` and the envelopes behind it as one script call, which costs the servers far
    /// less than one for each. The first on a connection is an `EVAL`, which also loads the script.
    #[inline(never)]
    pub(super) fn send_envelopes(
        &mut self,
        first: Request,
        needs_confirmation: bool,
        output: &mut WriteBuffer,
        env: &Environment<'_>,
    ) {
        let is_exclusive = self.must_send_alone(&first);
        let requests = if is_exclusive { vec![first] } else { self.take_envelopes(first, env) };
        let digest = ScriptDigest::parse(IDEMPOTENCY_SCRIPT.digest.as_bytes());
        let is_script_loaded = digest
            .zip(self.connection.as_mut())
            .is_some_and(|(digest, connection)| !connection.loaded_scripts.insert(digest));
        let envelopes = requests.iter().filter_map(|request| request.payload().envelope());
        let command = Envelope::encode_batch(envelopes, is_script_loaded);
        output.push(&command);

        let bytes = self.in_flight.get_next_range(command.len());
        self.in_flight.push(Entry::Batch { request_count: requests.len() }, 0, env.now);
        for request in requests {
            let sent = InFlightRequest { request, needs_confirmation, bytes: bytes.clone() };
            self.in_flight.push_request(sent, is_exclusive, env.now);
        }
    }

    fn take_envelopes(&mut self, first: Request, env: &Environment<'_>) -> Vec<Request> {
        let (durability, mut byte_count) = (first.get_durability(), first.payload().bytes.len());
        let mut requests = vec![first];
        while requests.len() < MAX_SCRIPT_REQUESTS
            && let Some(next) = self.send_queue.front()
            && byte_count + next.payload().bytes.len() <= MAX_SCRIPT_BYTES
            && next.payload().envelope().is_some()
            && next.get_durability() == durability
            && !self.must_send_alone(next)
            && matches!(self.admit(next, None, env), Admission::Send)
        {
            byte_count += next.payload().bytes.len();
            requests.extend(self.send_queue.pop_front());
        }
        requests
    }

    /// A reply that is not one element per request, such as `NOSCRIPT`, applies to each of them.
    pub(super) fn handle_batch_reply(
        &mut self,
        request_count: usize,
        reply: Value,
        env: &Environment<'_>,
    ) -> Result<(), Error> {
        #[expect(clippy::wildcard_enum_match_arm, reason = "`Value` is non-exhaustive")]
        let replies = match reply {
            Value::Array(replies) if replies.len() == request_count => replies,
            reply => vec![reply; request_count],
        };
        replies.into_iter().try_for_each(|reply| self.handle_reply(reply, env).map(drop))
    }

    /// An attempt that is refused while its caller still waits indicates an inaccurate sample.
    pub(super) fn discard_clock_sample_if_late(&mut self, reply: &Value) {
        if let Some(connection) = self.connection.as_mut().filter(|_| Envelope::is_late(reply)) {
            connection.clock.sample = None;
        }
    }
}
