//! Opening data connections, with backoff.

use std::{
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};

use crate::{
    address::Role,
    delivery::{ConnectionInfo, Endpoint, STALL_THRESHOLD},
    error::Error,
    message::CursorNodeId,
    routing::SharedState,
    transport::{self, Backoff, Connection, OpenedConnection, Peer},
};

pub(crate) const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(250);

/// A connection that has completed its handshake with the expected node.
pub(crate) struct DataConnection {
    pub(crate) connection: Connection,
    pub(crate) info: ConnectionInfo,
    /// Whether the server's hash fields can expire. Known only with tracking.
    pub(crate) has_field_ttls: bool,
}

impl DataConnection {
    pub(crate) async fn open(
        shared: Arc<SharedState>,
        endpoint: Endpoint,
    ) -> Result<Box<Self>, Error> {
        let peer = get_peer(&endpoint);
        let opened = transport::open(&shared.config, &endpoint.address, peer).await?;
        let run_id = opened.run_id.as_ref();
        if !endpoint.accepts_run_id(run_id) {
            return Err(Error::connection_lost("the replica has restarted"));
        }
        let cursor_node = run_id.map_or_else(
            || CursorNodeId::from_address(&endpoint.address),
            CursorNodeId::from_run_id,
        );
        let OpenedConnection { connection, round_trip, is_valkey_9, .. } = opened;
        let info =
            ConnectionInfo { endpoint, cursor_node, round_trip, can_strand_input: is_valkey_9 };
        Ok(Box::new(Self { connection, info, has_field_ttls: false }))
    }

    /// Opens a connection that fills the client-side cache.
    async fn open_with_tracking(
        shared: Arc<SharedState>,
        endpoint: Endpoint,
    ) -> Result<Box<Self>, Error> {
        let mut opened = Self::open(Arc::clone(&shared), endpoint.clone()).await?;
        let (peer, connection) = (get_peer(&endpoint), &mut opened.connection);
        opened.has_field_ttls =
            transport::enable_tracking(&shared.config, &endpoint.address, peer, connection).await?;
        Ok(opened)
    }
}

fn get_peer(endpoint: &Endpoint) -> Peer {
    match endpoint.role() {
        Role::Master => Peer::Master,
        Role::Replica => Peer::Replica,
    }
}

#[derive(Default)]
pub(super) struct Dialer {
    attempt: Option<Attempt>,
    /// Set from a failure until a node gives a useful reply.
    backoff: Option<Backoff>,
    retry_at: Option<Instant>,
}

struct Attempt {
    started_at: Instant,
    /// Never locked. The mutex makes `blocking::Connection` `Sync`.
    future: Mutex<BoxFuture<'static, Result<Box<DataConnection>, Error>>>,
}

impl Dialer {
    /// Starts an attempt, unless one is in progress or the backoff has not elapsed.
    pub(super) fn start(
        &mut self,
        endpoint: &Endpoint,
        uses_tracking: bool,
        shared: &Arc<SharedState>,
        now: Instant,
    ) {
        if self.attempt.is_none() && self.retry_at.is_none_or(|retry_at| retry_at <= now) {
            let (shared, endpoint) = (Arc::clone(shared), endpoint.clone());
            let future = match uses_tracking {
                true => DataConnection::open_with_tracking(shared, endpoint).boxed(),
                false => DataConnection::open(shared, endpoint).boxed(),
            };
            (self.attempt, self.retry_at) =
                (Some(Attempt { started_at: now, future: Mutex::new(future) }), None);
        }
    }

    /// Ready when an attempt has just ended.
    pub(super) fn poll_attempt(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Box<DataConnection>, Error>> {
        let Some(attempt) = &mut self.attempt else { return Poll::Pending };
        let future = attempt.future.get_mut().unwrap_or_else(PoisonError::into_inner);
        let result = ready!(future.as_mut().poll(cx));
        self.attempt = None;
        Poll::Ready(result)
    }

    /// The first failure in a row is retried without delay.
    pub(super) fn record_failure(&mut self, now: Instant) {
        self.retry_at = self.backoff.as_mut().map(|backoff| now + backoff.next_delay());
        self.backoff.get_or_insert_with(|| Backoff::with_max_delay(MAX_RECONNECT_DELAY));
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Whether a request would wait here for longer than a healthy node takes.
    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        self.retry_at.is_some_and(|retry_at| now < retry_at)
            || self.attempt.as_ref().is_some_and(|it| now - it.started_at > STALL_THRESHOLD)
    }
}
