//! Opening, replacing and losing the connection.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{ConnectionState, DeliveryState, Environment, Phase, failure::FailedAttempt};
use crate::{
    address::Role,
    delivery::{
        Call, ConnectionMode, Endpoint, Request, Target,
        barrier::Barriers,
        in_flight::{Entry, InFlightQueue, InFlightRequest},
        retry::{DISCONNECTS_BEFORE_ISOLATION, ExecutionStatus, Failure},
    },
    error::{Error, ErrorKind},
    message::{Cost, CursorNodeId},
    snapshot::Health,
};

/// What the handshake has found.
pub(crate) struct ConnectionInfo {
    pub(crate) endpoint: Endpoint,
    pub(crate) cursor_node: CursorNodeId,
    pub(crate) round_trip: Duration,
    /// See `stranded_input`.
    pub(crate) can_strand_input: bool,
}

pub(crate) struct Disconnect {
    pub(crate) error: Error,
    /// How many bytes from `poll_transmit` the socket never accepted.
    pub(crate) unwritten_len: usize,
    /// The server closed the connection in an orderly way.
    pub(crate) is_end_of_stream: bool,
}

impl DeliveryState {
    /// The endpoint to connect to, if there is no connection and a request needs one.
    pub(crate) fn poll_connect(&mut self, env: &Environment<'_>) -> Option<&Endpoint> {
        if self.mode == ConnectionMode::Leased {
            let cause = self.last_error.as_ref().map_or("it closed", Error::cause);
            self.fail_queued(&build_lease_ended_error(cause), |_| true);
            return None;
        }
        if self.is_replica_pool() && self.get_readable_replica(env).is_none() {
            self.reroute_from_unreadable_replica();
        }
        if let (None, Health::Down(error)) = (&env.topology.master, &env.topology.health)
            && error.kind().is_misconfiguration()
        {
            self.fail_queued(error, |_| true);
        }
        let is_needed = !self.send_queue.is_empty() || self.pending_acks.has_unreplicated();
        self.endpoint.as_ref().filter(|_| is_needed)
    }

    pub(crate) fn handle_connected(&mut self, info: ConnectionInfo) {
        let ConnectionInfo { endpoint, cursor_node, round_trip, can_strand_input } = info;
        self.node = Some(endpoint.address.clone());
        self.in_flight = InFlightQueue::new(round_trip);
        let (loaded_scripts, clock) = Default::default();
        self.connection = Some(ConnectionState {
            endpoint,
            cursor_node,
            loaded_scripts,
            clock,
            phase: Phase::Open,
            can_strand_input,
            is_resume_due: false,
        });
    }

    pub(crate) fn handle_connect_failure(&mut self, error: Error) {
        self.outputs.has_node_failed = true;
        if self.is_replica_pool() {
            self.reroute_queued(|_| true);
        } else if error.kind().is_misconfiguration() {
            self.fail_queued(&error, |_| true);
        }
        self.last_error = Some(error);
    }

    pub(crate) fn handle_topology(&mut self, env: &Environment<'_>) -> Result<(), Error> {
        if env.topology.closing && self.shutdown_deadline.is_none() {
            let is_shared = self.mode == ConnectionMode::Shared;
            let grace_period = if is_shared { env.config.timeout } else { Duration::ZERO };
            self.shutdown_deadline = Some(env.now + grace_period);
        }
        let endpoint = self.target.resolve(env.topology);
        if endpoint != self.endpoint {
            self.endpoint = endpoint;
            if self.connection.is_none() {
                self.adopt_endpoint();
            }
        }
        if let Some(tracker) = &mut self.tracker {
            tracker.handle_topology(self.endpoint.as_ref(), env.topology);
        }
        self.resolve_pending_acks(env);
        self.leave_former_endpoint(env.now)
    }

    /// A replaced master that still answers is drained, because its replies tell what to resend.
    pub(super) fn leave_former_endpoint(&mut self, now: Instant) -> Result<(), Error> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        if self.endpoint.as_ref() == Some(&connection.endpoint) {
            return Ok(());
        }
        match (&self.target, self.mode) {
            (Target::Master, ConnectionMode::Blocking) if self.in_flight.has_requests() => {
                self.cancel_blocking_call(now);
            }
            (Target::Master, _) if !self.in_flight.is_stalled(now) && self.has_unread_outcome() => {
                self.start_draining();
            }
            _ => return Err(Error::connection_lost("the node has lost its role")),
        }
        Ok(())
    }

    /// Whether a reply is still to come that decides a request's outcome.
    pub(super) fn has_unread_outcome(&self) -> bool {
        self.in_flight.has_unexpired_request()
            || !self.in_flight.is_empty()
                && self.pending_acks.iter_unreplicated().any(|(_, span, _)| span.end.is_none())
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| it.phase == Phase::Open)
    }

    pub(super) fn is_draining(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| it.phase == Phase::Draining)
    }

    pub(super) fn start_draining(&mut self) {
        if let Some(connection) = self.connection.as_mut().filter(|it| it.phase == Phase::Open) {
            connection.phase = Phase::Draining;
        }
    }

    /// The blocking call in flight, whose caller the driver watches.
    pub(crate) fn blocking_call(&self) -> Option<&Call> {
        let request = self.in_flight.is_exclusive().then(|| self.in_flight.requests().last())??;
        request.payload().block_time().map(|_| request.call())
    }

    pub(crate) fn cancel_blocking_call(&mut self, now: Instant) {
        if !self.is_cancelling()
            && let Some(connection) = &mut self.connection
        {
            connection.phase = Phase::Cancelling { since: now };
        }
    }

    /// Whether the driver must close the write half of the socket.
    pub(crate) fn is_cancelling(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| matches!(it.phase, Phase::Cancelling { .. }))
    }

    pub(crate) fn handle_disconnect(&mut self, disconnect: Disconnect, env: &Environment<'_>) {
        let Disconnect { error, unwritten_len, is_end_of_stream } = disconnect;
        let was_cancelling = self.is_cancelling();
        if let Some(tracker) = &mut self.tracker {
            tracker.handle_disconnect();
        }
        let Some(connection) = self.connection.take() else { return };
        let is_former_endpoint = self.endpoint.as_ref() != Some(&connection.endpoint);
        self.outputs.has_node_failed |= !was_cancelling && !is_former_endpoint;
        (self.barriers, self.throttled_until) = (Barriers::default(), None);

        let in_flight = mem::take(&mut self.in_flight);
        let written_len = in_flight.total_bytes() - unwritten_len as u64;
        let mut follows_write = false;
        // The index of the last request that the reply being read belongs to.
        let mut last_front_index = 0;
        for (index, entry) in in_flight.into_entries().enumerate() {
            if let (0, &Entry::Batch { request_count }) = (index, &entry) {
                last_front_index = request_count;
            }
            let Entry::Request(InFlightRequest { mut request, bytes, .. }) = entry else {
                continue;
            };
            request.record_unblocked(env.now);
            let payload = request.payload();
            let is_atomic = payload.command_count == 1 || payload.flags.is_transaction;
            let is_unsent = written_len <= bytes.start;
            // A module's command can continue on a background thread after its connection closes.
            let was_cancelled = was_cancelling
                && is_end_of_stream
                && payload.command_count == 1
                && !(payload.flags.has_unlisted && request.call().has_effect);
            let status = if is_unsent || was_cancelled || is_atomic && written_len < bytes.end {
                ExecutionStatus::NotExecuted
            } else {
                ExecutionStatus::Unknown
            };
            let is_unbounded_read = request.access.read_criteria().is_some()
                && payload.flags.cost == Cost::Unbounded
                && payload.block_time().is_none();
            let may_be_cause = is_unbounded_read || request.may_exceed_server_limit();
            let history = request.history_mut();
            history.disconnect_count =
                history.disconnect_count.saturating_add(u8::from(!is_unsent && !was_cancelling));
            let failure = if index <= last_front_index && error.kind() == ErrorKind::Protocol {
                Failure::ProtocolViolation
            } else {
                Failure::Disconnected { count: history.disconnect_count, may_be_cause }
            };
            let error = describe_disconnect(&error, &request);
            let is_write = request.access.write_policy().is_some();
            let attempt = FailedAttempt { status, failure, error, follows_write };
            self.handle_failure(request, attempt, env);
            follows_write |= is_write;
        }

        if self.mode == ConnectionMode::Leased {
            self.fail_pending_acks(error.cause());
        }
        if self.is_replica_pool() {
            self.reroute_queued(|_| true);
        }
        self.last_error = Some(error);
        if is_former_endpoint {
            self.adopt_endpoint();
        }
    }

    /// Fails every request. Call it after `handle_disconnect`, if there was a connection.
    pub(crate) fn abort(&mut self, error: &Error) {
        self.fail_pending_acks(error.cause());
        self.fail_queued(error, |_| true);
        for request in mem::take(&mut self.outputs.reroutes) {
            self.fail(request, error.clone());
        }
    }

    /// From here on, errors are about the present endpoint.
    fn adopt_endpoint(&mut self) {
        if let Some(endpoint) = &self.endpoint {
            (self.node, self.last_error) = (Some(endpoint.address.clone()), None);
        }
    }

    pub(super) fn is_replica_pool(&self) -> bool {
        matches!(self.target, Target::Replica(_))
    }

    pub(super) fn is_on_replica(&self) -> bool {
        self.target.role() == Role::Replica
    }
}

/// Adds the likely cause, where the request itself may have made the server close the connection.
pub(super) fn describe_disconnect(error: &Error, request: &Request) -> Error {
    let disconnect_count = request.history().map_or(0, |history| history.disconnect_count);
    let advice = if request.may_exceed_server_limit() {
        format!(
            "the request has {} bytes: check the server's `proto-max-bulk-len` and \
             `client-query-buffer-limit`",
            request.payload().bytes.len()
        )
    } else if disconnect_count > DISCONNECTS_BEFORE_ISOLATION {
        format!(
            "{disconnect_count} connections closed on this request: check the size of its reply \
             against the server's `client-output-buffer-limit`"
        )
    } else {
        return error.clone();
    };
    error.clone().with_advice(&advice)
}

pub(crate) fn build_lease_ended_error(cause: &str) -> Error {
    Error::connection_lost(format!("the leased connection has ended ({cause}): take a new lease"))
}
