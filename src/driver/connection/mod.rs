//! Moves bytes between a socket and a `DeliveryState`. It has no timer, so it also runs on a
//! blocking socket.

mod outputs;

use std::{
    mem,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use super::{DataConnection, DataPlane, dialer::Dialer};
use crate::{
    address::Role,
    delivery::{
        ConnectionMode, DeliveryState, Disconnect, Environment, MAX_BATCH_REQUESTS, Request,
        STALL_THRESHOLD, Target,
    },
    error::Error,
    routing::TopologyCache,
    snapshot::{Health, Topology},
    telemetry::ConnectionMetrics,
    transport::{Connection, PendingInput},
};

/// A smaller batch of replies would not be worth the system call for its callers' next requests.
const MIN_REPLY_BATCH: usize = 32;

pub(crate) struct ConnectionDriver {
    pub(crate) state: DeliveryState,
    context: DriverContext,
    connection: Option<Connection>,
    dialer: Dialer,
    /// The time of the last read, while some of its replies are unhandled.
    buffered_since: Option<Instant>,
    is_write_half_closed: bool,
    /// This thread was blocked while input arrived. One timeout check is skipped, so that the input
    /// is read first.
    is_catching_up: bool,
    metrics: ConnectionMetrics,
}

/// The sources of an [`Environment`].
struct DriverContext {
    data: Arc<DataPlane>,
    snapshots: TopologyCache,
    topology: Arc<Topology>,
    now: Instant,
}

/// The result of one [`ConnectionDriver::poll_step`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Progress {
    /// No progress is possible until the socket is ready or the timer fires.
    Idle,
    /// Another step may make progress.
    Continue,
    /// Replies remain buffered, but the task should yield so that the woken callers can submit
    /// their next requests. Otherwise the client and the server would alternate instead of working
    /// concurrently.
    Yield,
}

impl DriverContext {
    #[inline]
    fn get_environment(&self) -> Environment<'_> {
        self.data.build_environment(&self.topology, self.now)
    }
}

impl ConnectionDriver {
    pub(crate) fn new(data: Arc<DataPlane>, target: Target, mode: ConnectionMode) -> Self {
        Self {
            metrics: ConnectionMetrics::new(target.role()),
            state: DeliveryState::new(target, mode),
            context: DriverContext {
                snapshots: data.shared.topology_cache(),
                // Not the present snapshot, so that the first refresh handles that like any other.
                topology: Arc::new(Topology::unknown()),
                now: Instant::now(),
                data,
            },
            connection: None,
            dialer: Dialer::default(),
            buffered_since: None,
            is_write_half_closed: false,
            is_catching_up: false,
        }
    }

    pub(crate) fn for_lease(data: Arc<DataPlane>, opened: DataConnection) -> Self {
        let target = Target::Pinned(opened.info.endpoint.clone());
        let mut driver = Self::new(data, target, ConnectionMode::Leased);
        driver.attach(opened);
        driver
    }

    pub(crate) fn data(&self) -> &Arc<DataPlane> {
        &self.context.data
    }

    pub(crate) fn topology(&self) -> &Topology {
        &self.context.topology
    }

    /// The time of the last refresh or read.
    pub(crate) fn now(&self) -> Instant {
        self.context.now
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    /// Costs a system call.
    pub(crate) fn is_closed_by_server(&mut self) -> bool {
        loop {
            match self.connection.as_ref().map(Connection::peek_input) {
                // An unread reply would hide a close behind it.
                Some(PendingInput::Data) if self.state.in_flight_count() > 0 => {
                    self.poll_receive(&mut Context::from_waker(Waker::noop()), usize::MAX);
                }
                input => return input.is_none_or(|it| it == PendingInput::Closed),
            }
        }
    }

    /// Takes requests whose pending bytes are reserved. Refreshes the clock and the snapshot first,
    /// so that no request is admitted by a time or a snapshot from before its creation.
    #[inline]
    pub(crate) fn enqueue(&mut self, requests: impl Iterator<Item = Request>) {
        self.refresh();
        self.context.data.shared.record_activity();
        self.state.enqueue(requests, &self.context.get_environment());
    }

    /// Reads the clock and the snapshot.
    pub(crate) fn refresh(&mut self) {
        let previous = mem::replace(&mut self.context.now, Instant::now());
        let was_blocked = self.context.now - previous > STALL_THRESHOLD;
        if was_blocked && self.state.in_flight_count() > 0 && self.has_input() {
            self.state.record_progress(self.context.now);
            self.is_catching_up = true;
        }
        self.refresh_topology();
    }

    fn refresh_topology(&mut self) {
        if let Some(tracker) = &mut self.state.tracker {
            tracker.refresh(self.context.data.shared.is_idle());
        }
        let latest = self.context.snapshots.load();
        if !Arc::ptr_eq(latest, &self.context.topology) {
            let latest = Arc::clone(latest);
            self.apply_topology(latest);
        }
    }

    #[cold]
    fn apply_topology(&mut self, latest: Arc<Topology>) {
        // Replies are judged by the snapshot of the time when they were read.
        self.handle_all_buffered();
        self.context.topology = latest;
        if self.state.is_stalled(self.context.now) && self.has_input() {
            self.state.record_progress(self.context.now);
        }
        let endpoint = self.state.endpoint().cloned();
        let result = self.state.handle_topology(&self.context.get_environment());
        if let Err(error) = result {
            self.disconnect(error, false);
        }
        if self.state.endpoint() != endpoint.as_ref() {
            self.dialer = Dialer::default();
        }
    }

    /// Connects, writes and reads once, as of the last refresh.
    pub(crate) fn poll_step(&mut self, cx: &mut Context<'_>) -> Progress {
        if self.state.is_past_shutdown_deadline(self.context.now) {
            self.abort(&Error::closed());
            return Progress::Idle;
        }
        if self.connection.is_none() {
            return self.poll_connect(cx);
        }
        if let Err(error) = self.poll_transmit(cx) {
            // What the server answered before it closed the connection still counts.
            self.handle_all_buffered();
            self.poll_receive(cx, usize::MAX);
            self.disconnect(error, false);
            return Progress::Continue;
        }
        // A blocking socket would wait until its timeout, because no reply is due.
        if self.has_waiting_read()
            && self.state.in_flight_count() == 0
            && self.connection.as_ref().is_some_and(Connection::is_blocking)
        {
            return Progress::Idle;
        }
        self.poll_receive(cx, self.get_reply_batch_size())
    }

    /// Whether the last step left a read waiting for a replica on probation. Call it before
    /// [`Self::flush_outputs`].
    pub(crate) fn has_waiting_read(&self) -> bool {
        self.state.outputs.waiting_read_at.is_some()
    }

    /// Half of the replies, so that the server works on the first half's next requests meanwhile.
    fn get_reply_batch_size(&self) -> usize {
        (self.state.in_flight_count() / 2).clamp(MIN_REPLY_BATCH, MAX_BATCH_REQUESTS)
    }

    fn poll_connect(&mut self, cx: &mut Context<'_>) -> Progress {
        let env = self.context.get_environment();
        let uses_tracking = self.state.tracker.is_some();
        if let Some(endpoint) = self.state.poll_connect(&env) {
            self.dialer.start(endpoint, uses_tracking, &self.context.data.shared, env.now);
        }
        match self.dialer.poll_attempt(cx) {
            Poll::Pending => return Progress::Idle,
            Poll::Ready(Ok(opened)) => self.attach(*opened),
            Poll::Ready(Err(error)) => {
                // The probe's connection may predate the fault, and then nothing else reports it.
                if error.kind().is_misconfiguration()
                    && self.state.target().role() == Role::Master
                    && !matches!(env.topology.health, Health::Down(_))
                    && self.state.last_error() != Some(&error)
                {
                    log::warn!("cannot open a connection for calls: {error}");
                }
                self.dialer.record_failure(env.now);
                self.state.handle_connect_failure(error);
            }
        }
        Progress::Continue
    }

    fn attach(&mut self, opened: DataConnection) {
        self.metrics.set_node(&opened.info.endpoint.address);
        if let Some(tracker) = &mut self.state.tracker {
            tracker.handle_connected(opened.info.endpoint.clone(), opened.has_field_ttls);
        }
        self.state.handle_connected(opened.info);
        (self.connection, self.is_write_half_closed) = (Some(opened.connection), false);
    }

    fn poll_transmit(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let env = self.context.get_environment();
        let unwritten_len = connection.unwritten_len();
        let flushed = connection.poll_flush(cx)?;
        if connection.unwritten_len() < unwritten_len {
            self.state.record_progress(env.now);
        }
        if flushed.is_pending() {
            return Ok(());
        }
        if self.state.needs_liveness_check(&env) {
            match connection.peek_input() {
                PendingInput::None => {}
                PendingInput::Data => return Ok(()),
                PendingInput::Closed => return Err(Error::closed_by_server()),
            }
        }
        loop {
            self.state.poll_transmit(connection.write_buffer(), &env);
            if connection.unwritten_len() == 0 || connection.poll_flush(cx)?.is_pending() {
                break;
            }
        }
        if self.state.blocking_call().is_some_and(|call| call.poll_abandoned(cx).is_ready()) {
            self.state.cancel_blocking_call(env.now);
        }
        if self.state.is_cancelling() && !self.is_write_half_closed {
            self.is_write_half_closed = connection.poll_shutdown(cx)?.is_ready();
        }
        Ok(())
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>, max_count: usize) -> Progress {
        let Some(connection) = &mut self.connection else { return Progress::Continue };
        if self.buffered_since.is_none() {
            match connection.poll_fill(cx) {
                Poll::Pending => return Progress::Idle,
                Poll::Ready(Ok(0)) => self.disconnect(Error::closed_by_server(), true),
                Poll::Ready(Err(error)) => self.disconnect(error, false),
                Poll::Ready(Ok(_)) => {
                    // A reply is judged by a snapshot no older than itself.
                    self.context.now = Instant::now();
                    self.state.record_progress(self.context.now);
                    self.refresh_topology();
                    self.buffered_since = self.connection.is_some().then_some(self.context.now);
                }
            }
        }
        self.handle_buffered(max_count)
    }

    fn handle_all_buffered(&mut self) {
        self.handle_buffered(usize::MAX);
    }

    /// Handles the replies to at most `max_count` requests.
    fn handle_buffered(&mut self, max_count: usize) -> Progress {
        let (Some(connection), Some(read_at)) = (&mut self.connection, self.buffered_since.take())
        else {
            return Progress::Continue;
        };
        let env = Environment { now: read_at, ..self.context.get_environment() };
        let mut count = 0;
        let result = loop {
            if count == max_count && self.state.in_flight_count() > 0 {
                self.buffered_since = Some(read_at);
                self.state.record_progress(self.context.now);
                return Progress::Yield;
            }
            match connection.next_reply() {
                Ok(Some(reply)) => match self.state.handle_reply(reply, &env) {
                    Ok(is_request) => count += usize::from(is_request),
                    Err(error) => break Err(error),
                },
                Ok(None) => break Ok(()),
                Err(error) => break Err(error),
            }
        };
        match result {
            Err(error) => self.disconnect(error, false),
            Ok(()) if count > 0 && self.state.last_error().is_none() => {
                self.dialer = Dialer::default()
            }
            Ok(()) => {}
        }
        Progress::Continue
    }

    /// The time by which to call [`Self::handle_timeout`].
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let now = self.context.now;
        let retry_at = self.dialer.retry_at().filter(|it| now < *it && !self.state.is_idle());
        self.state.poll_timeout(now).into_iter().chain(retry_at).min()
    }

    pub(crate) fn handle_timeout(&mut self) {
        self.refresh();
        self.handle_all_buffered();
        if !mem::take(&mut self.is_catching_up)
            && let Err(error) = self.state.handle_timeout(&self.context.get_environment())
        {
            self.disconnect(error, false);
        }
    }

    /// Costs a system call.
    fn has_input(&self) -> bool {
        self.connection.as_ref().is_some_and(|it| it.peek_input() != PendingInput::None)
    }

    /// Whether a request would wait here for longer than a healthy node takes.
    pub(crate) fn is_stalled(&self) -> bool {
        let now = self.context.now;
        self.state.endpoint().is_none()
            || self.dialer.is_stalled(now)
            || self.state.is_waiting_for_failover(self.topology())
            || self.state.is_stalled(now) && !self.has_input()
    }

    #[cold]
    fn disconnect(&mut self, error: Error, is_end_of_stream: bool) {
        let Some(connection) = self.connection.take() else { return };
        if let Some(node) = self.state.node() {
            log::debug!("closing the connection to {node}: {}", error.cause());
        }
        let unwritten_len = connection.unwritten_len();
        connection.abort();
        self.buffered_since = None;
        if !self.state.is_cancelling() {
            self.dialer.record_failure(self.context.now);
        }
        let disconnect = Disconnect { error, unwritten_len, is_end_of_stream };
        self.state.handle_disconnect(disconnect, &self.context.get_environment());
    }

    /// Closes the connection, and fails every request.
    pub(crate) fn abort(&mut self, error: &Error) {
        self.disconnect(error.clone(), false);
        self.state.abort(error);
        (self.state.outputs.has_node_failed, self.dialer) = (false, Dialer::default());
    }

    /// Moves to the calling thread's runtime. A connection attempt belongs to the former one.
    pub(super) fn register_with_runtime(&mut self) {
        self.dialer = Dialer::default();
        if let Some(Err(error)) = self.connection.as_mut().map(Connection::register_with_runtime) {
            self.disconnect(error, false);
        }
    }
}
