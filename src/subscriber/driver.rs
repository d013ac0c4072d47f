//! The task on the data thread that connects [`SubscriberState`] to sockets and timers.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    select,
    sync::{mpsc, watch},
    task::yield_now,
    time::{Instant, MissedTickBehavior, interval, sleep},
};

use super::{
    node::{NodeId, NodeRole, TICK_INTERVAL},
    protocol::Frame,
    state::{Command, SubscriberState},
};
use crate::{
    address::Address,
    error::{Error, ErrorKind},
    routing::SharedState,
    snapshot::Health,
    transport::{Backoff, Connection, Peer, open},
};

const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(500);
/// Publishers resume about a second after the promotion, so a standby must retry frequently.
const MAX_STANDBY_RECONNECT_DELAY: Duration = Duration::from_millis(20);
/// A connection that lasts this long resets the backoff.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(1);
/// After a read of this size the task yields, so that a high message rate delays no failover.
const YIELD_AFTER_BYTES: usize = 16 << 10;

pub(super) struct Driver {
    shared: Arc<SharedState>,
    changes: watch::Receiver<()>,
    /// `None` stops the task.
    commands: mpsc::UnboundedReceiver<Option<Command>>,
    /// Why the master is not connected, for the error of a request that times out.
    last_error: watch::Sender<Option<Error>>,
    state: SubscriberState,
    sockets: Vec<Socket>,
}

impl Driver {
    pub(super) fn new(
        shared: Arc<SharedState>,
        commands: mpsc::UnboundedReceiver<Option<Command>>,
        last_error: watch::Sender<Option<Error>>,
    ) -> Self {
        let (changes, state) =
            (shared.subscribe_to_changes(), SubscriberState::new(shared.config.timeout));
        Self { shared, changes, commands, last_error, state, sockets: Vec::new() }
    }

    /// Runs until the client shuts down, or the subscribers are closed or all dropped.
    pub(super) async fn run(mut self) {
        let mut ticks = interval(TICK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.changes.mark_changed();
        loop {
            select! {
                biased;
                _ = self.changes.changed() => {
                    let topology = self.shared.topology();
                    if topology.closing {
                        return;
                    }
                    self.state.apply_topology(&topology);
                    self.update_last_error();
                }
                command = self.commands.recv() => {
                    let Some(command) = command.flatten() else { return };
                    self.state.apply_command(command);
                    self.update_last_error();
                }
                _ = ticks.tick() => {
                    for id in self.state.handle_tick() {
                        let cause = "the pub/sub connection did not answer PING within `timeout`";
                        self.handle_failure(id, Error::new(ErrorKind::ConnectionLost, cause));
                    }
                }
                (id, event) = poll_fn(|cx| poll_sockets(&mut self.sockets, cx)) => {
                    if let Err(error) = self.handle_event(id, event).await {
                        self.handle_failure(id, error);
                    }
                }
            }
            self.state.flush_notices();
            self.reconcile_sockets();
            if let Some(term) = self.state.get_subscribed_term() {
                self.shared.set_subscribed_term(Some(term));
            }
        }
    }

    /// Opens and closes sockets to match the state's nodes, and queues their commands.
    fn reconcile_sockets(&mut self) {
        let nodes = self.state.list_nodes();
        self.sockets.retain(|socket| nodes.iter().any(|node| node.id == socket.id));
        for node in nodes {
            if self.sockets.iter().all(|socket| socket.id != node.id) {
                self.sockets.push(Socket {
                    id: node.id,
                    phase: begin_connect(&self.shared, &node.address, Duration::ZERO),
                    backoff: Backoff::with_max_delay(MAX_RECONNECT_DELAY),
                });
            }
        }
        for socket in &mut self.sockets {
            if let Phase::Open { connection, .. } = &mut socket.phase {
                connection.queue_bytes(&self.state.take_output(socket.id));
            }
        }
    }

    async fn handle_event(&mut self, id: NodeId, event: Result<Event, Error>) -> Result<(), Error> {
        match event? {
            Event::Connected => {
                self.state.handle_connect(id);
                self.update_last_error();
            }
            Event::Read(byte_count) => {
                self.state.record_input(id);
                self.decode_frames(id)?;
                if byte_count >= YIELD_AFTER_BYTES {
                    self.state.flush_notices();
                    yield_now().await;
                }
            }
        }
        Ok(())
    }

    fn decode_frames(&mut self, id: NodeId) -> Result<(), Error> {
        let socket = self.sockets.iter_mut().find(|socket| socket.id == id);
        if let Some(Socket { phase: Phase::Open { connection, .. }, .. }) = socket {
            while let Some(value) = connection.next_reply()? {
                self.state.handle_frame(id, Frame::parse(value)?)?;
            }
        }
        Ok(())
    }

    fn handle_failure(&mut self, id: NodeId, error: Error) {
        self.state.handle_disconnect(id);
        let Some(node) = self.state.list_nodes().iter().find(|node| node.id == id) else { return };
        let Some(socket) = self.sockets.iter_mut().find(|socket| socket.id == id) else { return };
        if let Phase::Open { since, .. } = socket.phase
            && since.elapsed() > BACKOFF_RESET_AFTER
        {
            socket.backoff.reset();
        }
        let mut delay = socket.backoff.next_delay();
        if node.role == NodeRole::Standby && !error.kind().is_misconfiguration() {
            delay = delay.min(MAX_STANDBY_RECONNECT_DELAY);
        }
        socket.phase = begin_connect(&self.shared, &node.address, delay);
        if node.is_primary() {
            let name = self.shared.config.master_name();
            let error = error.with_node(&node.address).with_master_name(name);
            self.shared.sentinel_query_signal.notify();
            self.report_error(error);
        }
    }

    /// Clears `last_error` while the master is connected, and sets it while no master is known.
    fn update_last_error(&mut self) {
        if self.state.list_nodes().iter().any(|it| it.is_primary() && it.connection.is_some()) {
            self.last_error.send_replace(None);
            return;
        }
        let topology = self.shared.topology();
        if let (None, Health::Down(error)) = (&topology.master, &topology.health) {
            self.report_error(error.clone());
        }
    }

    fn report_error(&mut self, error: Error) {
        if error.kind().is_misconfiguration() {
            self.state.fail_queued_requests(&error);
        }
        if self.last_error.send_replace(Some(error.clone())).as_ref() != Some(&error) {
            log::debug!("the pub/sub connection is down: {error}");
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.shared.set_subscribed_term(None);
    }
}

struct Socket {
    id: NodeId,
    phase: Phase,
    backoff: Backoff,
}

enum Phase {
    Connecting(BoxFuture<'static, Result<Box<Connection>, Error>>),
    Open { connection: Box<Connection>, since: Instant },
}

enum Event {
    Connected,
    /// This many bytes were read.
    Read(usize),
}

impl Socket {
    /// After an error, `phase` must be replaced or the socket dropped.
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event, Error>> {
        match &mut self.phase {
            Phase::Connecting(connecting) => {
                let connection = ready!(connecting.poll_unpin(cx))?;
                self.phase = Phase::Open { connection, since: Instant::now() };
                Poll::Ready(Ok(Event::Connected))
            }
            Phase::Open { connection, .. } => {
                let _ = connection.poll_flush(cx)?;
                connection.poll_more(cx).map_ok(Event::Read)
            }
        }
    }
}

/// The handshake verifies that the node is a master, so it repeats no other node's messages.
fn begin_connect(shared: &Arc<SharedState>, address: &Address, delay: Duration) -> Phase {
    let (shared, address) = (Arc::clone(shared), address.clone());
    Phase::Connecting(Box::pin(async move {
        if !delay.is_zero() {
            sleep(delay).await;
        }
        Ok(Box::new(open(&shared.config, &address, Peer::Master).await?.connection))
    }))
}

/// Polls in round-robin order, so that a busy socket does not starve another.
fn poll_sockets(
    sockets: &mut [Socket],
    cx: &mut Context<'_>,
) -> Poll<(NodeId, Result<Event, Error>)> {
    for index in 0..sockets.len() {
        if let Poll::Ready(event) = sockets[index].poll_event(cx) {
            let id = sockets[index].id;
            sockets.rotate_left(index + 1);
            return Poll::Ready((id, event));
        }
    }
    Poll::Pending
}
