//! The state machine of one connection.
//!
//! | Input | Method |
//! |---|---|
//! | Requests | [`DeliveryState::enqueue`] |
//! | A connection opened, or failed to | `handle_connected`, `handle_connect_failure` |
//! | A reply | `handle_reply` |
//! | The connection closed | `handle_disconnect` |
//! | A new snapshot | `handle_topology` |
//! | Time passed | `handle_timeout` |
//!
//! After any input, the driver calls `poll_connect` or `poll_transmit`, drains [`Outputs`], and
//! sets its timer by `poll_timeout`. An input that returns `Err` asks it to close the connection.

mod acknowledge;
mod admission;
mod barrier;
mod connection;
mod failure;
mod idempotency;
mod receive;
mod reconcile;
mod stranded_input;
mod timeout;
mod transmit;

use std::{mem, time::Instant};

use foldhash::HashSet;

pub(crate) use self::{
    connection::{ConnectionInfo, Disconnect, build_lease_ended_error},
    transmit::{MAX_BATCH_REQUESTS, MIN_IDLE_TIME_FOR_CHECK},
};
use super::{
    CallResult, CancellationCounts, ConnectionMode, Endpoint, Request, ScriptCache, Target,
    Tracker, barrier::Barriers, in_flight::InFlightQueue, pending_acks::PendingAcks,
    scripts::ScriptDigest, send_queue::SendQueue, session::SessionState,
};
use crate::{
    address::Address,
    config::Config,
    error::Error,
    message::CursorNodeId,
    snapshot::{StalledWrite, Term, Topology},
};

/// Every request that it holds is in exactly one of `send_queue`, `in_flight` and `pending_acks`.
pub(crate) struct DeliveryState {
    send_queue: SendQueue,
    in_flight: InFlightQueue,
    pending_acks: PendingAcks,

    mode: ConnectionMode,
    target: Target,
    /// Where the snapshot says that `target` is.
    endpoint: Option<Endpoint>,
    connection: Option<ConnectionState>,
    /// The node that errors name.
    node: Option<Address>,
    barriers: Barriers,
    session: SessionState,
    /// Set from a transient rejection until a retry succeeds. Meanwhile retries are sent one at a
    /// time and no earlier than this, so that the end of the condition cannot reorder a batch.
    throttled_until: Option<Instant>,
    /// Why the node is unusable, for the errors of requests that time out unsent.
    last_error: Option<Error>,
    /// When a shutdown stops waiting for accepted requests.
    shutdown_deadline: Option<Instant>,

    /// Only on a connection that fills the client-side cache.
    pub(crate) tracker: Option<Box<Tracker>>,
    pub(crate) outputs: Outputs,
}

struct ConnectionState {
    endpoint: Endpoint,
    cursor_node: CursorNodeId,
    loaded_scripts: HashSet<ScriptDigest>,
    clock: idempotency::ClockState,
    phase: Phase,
    can_strand_input: bool,
    is_resume_due: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Nothing more is sent, and it closes once its requests are answered.
    Draining,
    /// The write half is closed to end a blocking command. If the server then closes without a
    /// reply, the command took nothing.
    Cancelling {
        since: Instant,
    },
}

/// What the state machine may read of the world, at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Environment<'a> {
    pub(crate) now: Instant,
    pub(crate) topology: &'a Topology,
    pub(crate) config: &'a Config,
    pub(crate) scripts: &'a ScriptCache,
    pub(crate) cancellations: CancellationCounts,
    /// The latest master that this client's subscribers have moved to.
    pub(crate) subscribed_term: Option<Term>,
}

/// What the driver must act on.
#[derive(Default)]
pub(crate) struct Outputs {
    pub(crate) completions: Vec<Completion>,
    /// Reads to route again.
    pub(crate) reroutes: Vec<Request>,
    /// The node has failed: avoid the replica, or ask the sentinels about the master.
    pub(crate) has_node_failed: bool,
    /// A read waits for a newer measurement of a replica.
    pub(crate) needs_probe: bool,
    /// A read that began at this time waits for a replica on probation.
    pub(crate) waiting_read_at: Option<Instant>,
    pub(crate) stalled_write: Option<StalledWrite>,
}

pub(crate) struct Completion {
    pub(crate) request: Request,
    pub(crate) result: CallResult,
}

impl DeliveryState {
    /// Call [`Self::handle_topology`] before anything else.
    pub(crate) fn new(target: Target, mode: ConnectionMode) -> Self {
        Self {
            send_queue: SendQueue::default(),
            in_flight: InFlightQueue::default(),
            pending_acks: PendingAcks::default(),
            mode,
            target,
            endpoint: None,
            connection: None,
            node: None,
            barriers: Barriers::default(),
            session: SessionState::default(),
            throttled_until: None,
            last_error: None,
            shutdown_deadline: None,
            tracker: None,
            outputs: Outputs::default(),
        }
    }

    #[inline]
    pub(crate) fn enqueue(
        &mut self,
        requests: impl Iterator<Item = Request>,
        env: &Environment<'_>,
    ) {
        self.send_queue.extend(requests, env.cancellations, env.now);
    }

    pub(crate) fn target(&self) -> &Target {
        &self.target
    }

    pub(crate) fn mode(&self) -> ConnectionMode {
        self.mode
    }

    /// Where it connects to, if the snapshot has such a node.
    pub(crate) fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref()
    }

    pub(crate) fn connected_endpoint(&self) -> Option<&Endpoint> {
        self.connection.as_ref().map(|connection| &connection.endpoint)
    }

    /// The node of the present connection or attempt, or else of the last one.
    pub(crate) fn node(&self) -> Option<&Address> {
        self.node.as_ref()
    }

    pub(crate) fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// An upper bound on the requests that it holds.
    pub(crate) fn len(&self) -> usize {
        self.send_queue.len() + self.in_flight.len() + self.pending_acks.len()
    }

    /// Unlike [`Self::len`], leaves out the client's own commands, such as barriers.
    pub(crate) fn request_count(&self) -> usize {
        self.send_queue.len() + self.in_flight.request_count() + self.pending_acks.len()
    }

    pub(crate) fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether every request has been completed or rerouted.
    pub(crate) fn is_idle(&self) -> bool {
        self.send_queue.is_empty()
            && self.pending_acks.is_empty()
            && !self.in_flight.has_unexpired_request()
    }

    /// Whether a leased connection is as its next borrower expects it.
    pub(crate) fn is_reusable(&self) -> bool {
        self.is_open() && self.session.is_clean() && self.is_idle()
    }

    pub(crate) fn has_queued_requests(&self) -> bool {
        !self.send_queue.is_empty()
    }

    /// Reroutes the unsent requests that satisfy `predicate`.
    pub(crate) fn reroute_queued(&mut self, mut predicate: impl FnMut(&Request) -> bool) {
        let reads = self.send_queue.extract(|request| predicate(request));
        self.outputs.reroutes.extend(reads);
    }

    /// The requests in flight, for hedging.
    pub(crate) fn in_flight_requests(&mut self) -> impl Iterator<Item = &mut Request> {
        self.in_flight.requests_mut()
    }

    #[inline(always)]
    fn complete(&mut self, request: Request, result: CallResult) {
        match result {
            Ok(_) => self.outputs.completions.push(Completion { request, result }),
            Err(error) => self.fail(request, error),
        }
    }

    #[cold]
    fn fail(&mut self, request: Request, mut error: Error) {
        if request.history().is_some_and(|history| history.may_have_executed) {
            error = error.with_may_have_executed(true);
        }
        if let Some(node) = &self.node {
            error = error.with_node(node);
        }
        self.outputs.completions.push(Completion { request, result: Err(error) });
    }

    fn fail_queued(&mut self, error: &Error, mut predicate: impl FnMut(&Request) -> bool) {
        for request in self.send_queue.extract(|request| predicate(request)) {
            self.fail(request, error.clone());
        }
    }

    /// As [`Self::fail_queued`], for a `predicate` that reads any state but the send queue.
    fn fail_queued_by_state(&mut self, error: &Error, predicate: impl Fn(&Self, &Request) -> bool) {
        let mut queue = mem::take(&mut self.send_queue);
        let failed = queue.extract(|request| predicate(self, request));
        self.send_queue = queue;
        failed.into_iter().for_each(|request| self.fail(request, error.clone()));
    }
}
