//! What the passing of time changes.

use std::time::{Duration, Instant};

use super::{DeliveryState, Environment, Phase};
use crate::{
    delivery::{ConnectionMode, Request, Target},
    error::Error,
    snapshot::{Health, Topology},
};

/// How often requests are checked for timeouts. No request has a timer of its own.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// A check visits every request, so the interval grows by this for each pending request.
const CHECK_INTERVAL_PER_REQUEST: Duration = Duration::from_nanos(200);

/// Nothing signals the end of another connection's cancellation.
const FENCE_CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// How long a server has to close a connection whose blocking command was cancelled.
const CANCELLATION_TIMEOUT: Duration = Duration::from_millis(200);

/// How long a barrier may stay unanswered before it is repeated on a new connection.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(1);

/// The queues keep this capacity after a burst.
const IDLE_CAPACITY: usize = 256;

impl DeliveryState {
    /// The time by which to call [`Self::handle_timeout`]. A later result postpones no earlier one.
    pub(crate) fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let is_only_blocked =
            self.send_queue.is_empty() && self.blocking_call().is_some() && !self.is_cancelling();
        let next_check = if is_only_blocked {
            // Thousands of consumers may be blocked, and none has anything to check meanwhile.
            self.in_flight.requests().filter_map(|request| request.get_reply_deadline(now)).min()
        } else if self.send_queue.is_front_fenced() {
            Some(now + FENCE_CHECK_INTERVAL)
        } else {
            let count = u32::try_from(self.len()).unwrap_or(u32::MAX);
            (count > 0).then(|| now + CHECK_INTERVAL + CHECK_INTERVAL_PER_REQUEST * count)
        };
        let barrier_retry = self.barriers.retry_at.filter(|retry_at| now < *retry_at);
        let heartbeat = self.tracker.as_ref().and_then(|tracker| tracker.poll_timeout(now));
        [next_check, barrier_retry, heartbeat, self.shutdown_deadline].into_iter().flatten().min()
    }

    /// Whether a shutdown has run out of time. The driver must then disconnect and `abort`.
    pub(crate) fn is_past_shutdown_deadline(&self, now: Instant) -> bool {
        self.shutdown_deadline.is_some_and(|deadline| deadline <= now)
    }

    pub(crate) fn is_stalled(&self, now: Instant) -> bool {
        self.in_flight.is_stalled(now)
    }

    /// Whether queued requests wait for a failover to end. A replica may be able to take the reads.
    pub(crate) fn is_waiting_for_failover(&self, topology: &Topology) -> bool {
        self.target == Target::Master
            && self.has_queued_requests()
            && (topology.may_have_new_master() || topology.master_is_demoted)
    }

    pub(crate) fn handle_timeout(&mut self, env: &Environment<'_>) -> Result<(), Error> {
        let now = env.now;
        for request in self.send_queue.extract(|it| it.is_expired_or_abandoned(now)) {
            self.expire_unsent(request, env);
        }
        self.expire_in_flight(env);
        self.resolve_pending_acks(env);
        self.expire_pending_acks(env);
        if self.send_queue.is_empty() && !self.in_flight.has_requests() {
            self.throttled_until = None;
        }
        self.send_queue.shrink_to(IDLE_CAPACITY);
        self.in_flight.shrink_to(IDLE_CAPACITY);
        self.outputs.completions.shrink_to(IDLE_CAPACITY);
        self.check_for_stranded_input(now);
        self.check_connection(now)
    }

    fn expire_in_flight(&mut self, env: &Environment<'_>) {
        let is_over = |request: &Request| {
            // A long timeout that nobody waits for must not keep a stalled connection open.
            let is_abandoned_and_overdue = request.payload().block_time().is_none()
                && request.get_elapsed(env.now) >= env.config.timeout
                && request.call().is_abandoned();
            is_abandoned_and_overdue
                || request.get_reply_deadline(env.now).is_some_and(|it| it <= env.now)
        };
        for request in self.in_flight.expire(is_over) {
            self.session.mark_dirty();
            let call = request.call();
            let error = Error::no_reply(call.timeout).with_may_have_executed(call.has_effect);
            self.fail(request, error);
        }
    }

    fn check_connection(&mut self, now: Instant) -> Result<(), Error> {
        let Some(connection) = &self.connection else { return Ok(()) };
        if let Phase::Cancelling { since } = connection.phase
            && now - since > CANCELLATION_TIMEOUT
        {
            return Err(Error::connection_lost(
                "the connection was closed to cancel a blocking command",
            ));
        }
        let has_only_expired = !self.in_flight.has_unexpired_request();
        let is_barrier_overdue = self.in_flight.get_idle_time(now) > BARRIER_TIMEOUT
            && (self.mode != ConnectionMode::Leased || self.pending_acks.is_empty());
        if self.in_flight.is_stalled(now)
            && has_only_expired
            && (self.in_flight.has_requests() || is_barrier_overdue)
        {
            return Err(Error::connection_lost("the connection stalled"));
        }
        self.leave_former_endpoint(now)
    }

    /// Fails an unsent request that has timed out, or whose caller has gone.
    #[cold]
    pub(super) fn expire_unsent(&mut self, request: Request, env: &Environment<'_>) {
        let topology = env.topology;
        let reason = match (&self.last_error, &topology.health) {
            _ if request.call().is_abandoned() => return self.discard(request),
            (Some(rejection), _) if rejection.code().is_some() => {
                return self.fail(request, rejection.clone());
            }
            (_, Health::Down(error)) if topology.master.is_none() => {
                return self.fail(request, error.clone());
            }
            _ if self.target == Target::Deferred => "no replica was eligible",
            _ if !self.is_on_replica() && topology.is_holding_writes() => {
                "a failover was holding writes"
            }
            (Some(error), _) | (None, Health::Down(error)) => error.cause(),
            (None, Health::Ready | Health::Degraded(_)) => {
                "the node was not answering, or had not caught up"
            }
        };
        let error = Error::not_sent(request.call().timeout, reason);
        let error = self.last_error.iter().fold(error, Error::with_source_of);
        self.fail(request, error);
    }

    /// Ends a request whose result nobody reads.
    fn discard(&mut self, request: Request) {
        self.complete(request, Ok(redis::Value::Nil));
    }
}
