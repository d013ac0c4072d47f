//! A connection that does its I/O on the caller's thread, and the r2d2 pool of them.

use std::{
    convert::Infallible,
    fmt, iter,
    sync::Arc,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use r2d2::PooledConnection;
use scheduled_thread_pool::ScheduledThreadPool;

use super::{
    DedicatedConnections,
    checkout::{Acquired, Checkout},
    node_pool::NodePool,
};
use crate::{
    address::{Address, Role},
    config::Options,
    delivery::{CallResult, Endpoint, MIN_IDLE_TIME_FOR_CHECK},
    driver::{ConnectionDriver, build_overloaded_error},
    error::{Error, ErrorKind},
    message::Query,
    mutex::lock,
};

/// How long one read or write blocks before timeouts and the snapshot are checked.
const SOCKET_TIMEOUT: Duration = Duration::from_millis(10);

/// A read that awaits a probe polls for it. The interval doubles up to `SOCKET_TIMEOUT`.
const MIN_PROBE_POLL_INTERVAL: Duration = Duration::from_micros(100);

/// A blocking connection. [`redis::Commands`], pipelines and [`redis::transaction`] work on it.
pub struct Connection {
    /// Absent until a checkout opens the socket, and after that has closed.
    driver: Option<Box<ConnectionDriver>>,
    /// Present from checkout to return.
    borrower: Option<Borrower>,
}

struct Borrower {
    checkout: Checkout,
    options: Options,
    /// Keeps the client running while this connection is its only handle.
    _client: Arc<dyn Send + Sync>,
}

/// The [`r2d2::ManageConnection`] behind a [`Pool`](crate::blocking::Pool).
///
/// A connection keeps its socket between checkouts. The checkout that first needs the socket opens
/// it, so that the caller gets the real error at once, where r2d2 would retry until its timeout.
#[derive(Debug)]
pub struct Manager(());

impl r2d2::ManageConnection for Manager {
    type Connection = Connection;
    type Error = Infallible;

    fn connect(&self) -> Result<Connection, Infallible> {
        Ok(Connection { driver: None, borrower: None })
    }

    fn is_valid(&self, _: &mut Connection) -> Result<(), Infallible> {
        Ok(())
    }

    /// r2d2's one call on a connection that is being returned. Only the socket is ever discarded,
    /// because r2d2 does not wake a waiter when it discards a connection.
    fn has_broken(&self, connection: &mut Connection) -> bool {
        connection
            .driver
            .take_if(|it| !it.state.is_reusable() || it.data().shared.topology().closing);
        connection.borrower = None;
        false
    }
}

impl DedicatedConnections {
    pub(crate) async fn check_out_blocking(
        self: &Arc<Self>,
        role: Role,
        options: Options,
        client: Arc<dyn Send + Sync>,
    ) -> Result<PooledConnection<Manager>, Error> {
        let (checkout, acquired) =
            self.check_out(role, &options, NodePool::take_idle_blocking).await?;
        let mut connection = match acquired {
            Acquired::Idle(connection) => connection,
            Acquired::Opened(mut opened) => {
                opened.connection.make_blocking(SOCKET_TIMEOUT)?;
                let pool = checkout.pool.blocking.get_or_init(|| self.build_r2d2_pool());
                let exhausted = |_| Error::new(ErrorKind::Timeout, "r2d2 had no free connection");
                let mut connection = pool.get().map_err(exhausted)?;
                connection.driver =
                    Some(Box::new(ConnectionDriver::for_lease(Arc::clone(&self.data), *opened)));
                connection
            }
        };
        connection.borrower = Some(Borrower { checkout, options, _client: client });
        Ok(connection)
    }

    fn build_r2d2_pool(&self) -> r2d2::Pool<Manager> {
        let mut shared_thread = lock(&self.r2d2_thread);
        let thread = shared_thread.upgrade().unwrap_or_else(|| {
            Arc::new(
                ScheduledThreadPool::builder()
                    .num_threads(1)
                    .thread_name_pattern("redis-r2d2")
                    .build(),
            )
        });
        *shared_thread = Arc::downgrade(&thread);
        let config = &self.data.shared.config;
        r2d2::Pool::builder()
            .max_size(config.pool_size)
            .min_idle(Some(0))
            .connection_timeout(config.timeout)
            .idle_timeout(None)
            .max_lifetime(None)
            .test_on_check_out(false)
            .thread_pool(thread)
            .build_unchecked(Manager(()))
    }
}

impl Connection {
    /// The node at the other end.
    pub fn address(&self) -> Option<&Address> {
        self.borrower.as_ref().map(|borrower| &borrower.checkout.endpoint.address)
    }

    pub(crate) fn get_database(&self) -> u32 {
        self.driver.as_ref().map_or(0, |driver| driver.data().shared.config.database)
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.driver.as_ref().zip(self.borrower.as_ref()).is_some_and(|(driver, borrower)| {
            let topology = driver.data().shared.topology();
            driver.is_connected()
                && !topology.closing
                && borrower.checkout.endpoint.is_current(&topology)
        })
    }

    /// Sends `query`, and drives the connection until it has a result.
    pub(crate) fn call(&mut self, query: Query) -> CallResult {
        let (Some(driver), Some(Borrower { checkout, options, .. })) =
            (&mut self.driver, &self.borrower)
        else {
            return Err(Error::closed());
        };
        let request = checkout.create_request(query, options, driver.data())?;
        let call = Arc::clone(request.responder.call());
        if driver.data().pending_bytes.try_reserve(request.pending_bytes()) {
            driver.enqueue(iter::once(request));
        } else {
            driver.data().reject(request, build_overloaded_error());
        }
        let mut cx = Context::from_waker(Waker::noop());
        let (mut deadline, mut poll_interval) = (None::<Instant>, MIN_PROBE_POLL_INTERVAL);
        loop {
            driver.poll_step(&mut cx);
            let has_waiting_read = driver.has_waiting_read();
            driver.flush_outputs();
            if let Poll::Ready(result) = call.poll_result(&cx) {
                return result;
            }
            if has_waiting_read {
                thread::sleep(poll_interval);
                poll_interval = SOCKET_TIMEOUT.min(poll_interval * 2);
            }
            deadline = deadline.into_iter().chain(driver.poll_timeout()).min();
            driver.refresh();
            if deadline.take_if(|deadline| *deadline <= driver.now()).is_some() {
                driver.handle_timeout();
            }
        }
    }

    /// Whether this idle connection has a socket to `endpoint` that the server has not closed.
    pub(super) fn check_idle_socket(&mut self, endpoint: &Endpoint) -> bool {
        self.driver.take_if(|it| {
            it.now().elapsed() >= MIN_IDLE_TIME_FOR_CHECK && it.is_closed_by_server()
        });
        self.close_unless(|own, _| own == endpoint)
    }

    /// Closes the socket unless `keep` accepts its endpoint and the time of its last use. Returns
    /// whether it is open.
    pub(super) fn close_unless(&mut self, keep: impl FnOnce(&Endpoint, Instant) -> bool) -> bool {
        self.driver.take_if(|it| {
            !it.state.connected_endpoint().is_some_and(|endpoint| keep(endpoint, it.now()))
        });
        self.driver.is_some()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connection").field(&self.address()).finish()
    }
}
