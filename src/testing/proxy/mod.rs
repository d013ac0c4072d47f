//! A TCP proxy with fault injection.

mod connection;

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    thread,
    time::Duration,
};

use tokio::{
    runtime,
    sync::{oneshot, watch},
    task::AbortHandle,
};

use super::{port::Port, wait::wait_until};
use crate::{address::Address, mutex::lock};

/// A TCP proxy in front of one server, whose faults can be changed while a test runs.
///
/// It has a dedicated thread, so it works with any runtime or none. Dropping it closes its
/// connections.
///
/// ```no_run
/// # use actix_redis_sentinel::testing::{Lab, Proxy};
/// # fn main() -> std::io::Result<()> {
/// let lab = Lab::start()?;
/// let proxy = Proxy::start(&lab.master()?)?;
/// let config = lab.config_with(&format!("address_map={}", proxy.mapping()))?;
/// proxy.cut_after_request("INCR"); // The next INCR is executed, and its reply lost.
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Proxy {
    address: Address,
    shared: Arc<SharedState>,
    acceptor: Mutex<Option<Acceptor>>,
    runtime: runtime::Handle,
    thread: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
    port: Port,
}

#[derive(Debug)]
struct SharedState {
    target: Address,
    faults: watch::Sender<Faults>,
    /// Also the index of the next connection.
    accepted: AtomicU64,
    open: AtomicU64,
    request_bytes: AtomicU64,
    reply_bytes: AtomicU64,
}

#[derive(Debug, Default)]
struct Faults {
    request_delay: Duration,
    reply_delay: Duration,
    black_hole: bool,
    cut_marker: Option<Vec<u8>>,
    /// Connections with an index below these limits are half-open or closed, respectively.
    half_open_below: u64,
    cut_below: u64,
}

impl Proxy {
    /// Listens on a free port of `127.0.0.1` and forwards to `target`.
    pub fn start(target: &Address) -> io::Result<Self> {
        let port = Port::reserve(Ipv4Addr::LOCALHOST.into())?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("lab-proxy".to_owned()).spawn(move || {
            let _ = runtime.block_on(stopped);
        })?;
        let proxy = Self {
            address: Address::new("127.0.0.1", port.number()),
            shared: Arc::new(SharedState {
                target: target.clone(),
                faults: watch::Sender::default(),
                accepted: AtomicU64::new(0),
                open: AtomicU64::new(0),
                request_bytes: AtomicU64::new(0),
                reply_bytes: AtomicU64::new(0),
            }),
            acceptor: Mutex::new(None),
            runtime: handle,
            thread: Some((stop, thread)),
            port,
        };
        proxy.listen()?;
        Ok(proxy)
    }

    /// Where the proxy listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Where it forwards to.
    pub fn target(&self) -> &Address {
        &self.shared.target
    }

    /// `target=address`: the `address_map` entry that sends a client through this proxy.
    pub fn mapping(&self) -> String {
        format!("{}={}", self.target(), self.address)
    }

    /// Adds this much latency to what clients send from now on.
    pub fn delay_requests(&self, delay: Duration) {
        self.shared.faults.send_modify(|faults| faults.request_delay = delay);
    }

    /// Adds this much latency to what the server sends from now on.
    pub fn delay_replies(&self, delay: Duration) {
        self.shared.faults.send_modify(|faults| faults.reply_delay = delay);
    }

    /// Forwards nothing, not even a close, on existing or new connections. As with TCP during a
    /// network outage, the data sent meanwhile arrives after [`heal`](Self::heal).
    pub fn black_hole(&self) {
        self.shared.faults.send_modify(|faults| faults.black_hole = true);
    }

    /// Permanently discards the traffic of existing connections, without closing them. New
    /// connections work.
    pub fn half_open(&self) {
        self.shared.faults.send_modify(|faults| faults.half_open_below = self.accepted());
    }

    /// Loses one reply. The next request to contain these bytes reaches the server, and its
    /// connection is closed when the server next answers. Empty bytes match any request.
    pub fn cut_after_request(&self, containing: impl AsRef<[u8]>) {
        let marker = containing.as_ref().to_vec();
        self.shared.faults.send_modify(|faults| faults.cut_marker = Some(marker));
    }

    /// Closes the existing connections. New connections work.
    pub fn cut_all(&self) {
        self.shared.faults.send_modify(|faults| faults.cut_below = self.accepted());
    }

    /// Stops listening, so that new connections are refused. Existing connections continue.
    pub fn refuse(&self) {
        *lock(&self.acceptor) = None;
    }

    /// Ends every fault. Connections that were cut or half open stay so.
    pub fn heal(&self) -> io::Result<()> {
        self.shared.faults.send_modify(|faults| {
            let Faults { half_open_below, cut_below, .. } = *faults;
            *faults = Faults { half_open_below, cut_below, ..Faults::default() };
        });
        self.listen()
    }

    /// How many connections it has accepted.
    pub fn accepted(&self) -> u64 {
        self.shared.accepted.load(SeqCst)
    }

    /// How many of those have not ended.
    pub fn open(&self) -> u64 {
        self.shared.open.load(SeqCst)
    }

    /// How many bytes it has passed to the server.
    pub fn request_bytes(&self) -> u64 {
        self.shared.request_bytes.load(SeqCst)
    }

    /// How many bytes it has passed to clients.
    pub fn reply_bytes(&self) -> u64 {
        self.shared.reply_bytes.load(SeqCst)
    }

    fn listen(&self) -> io::Result<()> {
        let mut acceptor = lock(&self.acceptor);
        if acceptor.is_some() {
            return Ok(());
        }
        // A child that another thread is spawning holds the last listener for a moment.
        let address = (Ipv4Addr::LOCALHOST, self.port.number());
        let listener = wait_until("the proxy's port", || TcpListener::bind(address))?;
        listener.set_nonblocking(true)?;
        let socket = {
            let _context = self.runtime.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        let (alive, ended) = mpsc::channel();
        let serving = connection::serve(Listener { socket, _alive: alive }, self.shared.clone());
        *acceptor = Some(Acceptor { task: self.runtime.spawn(serving).abort_handle(), ended });
        Ok(())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.refuse();
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

struct Listener {
    socket: tokio::net::TcpListener,
    /// Declared after the socket, so that its drop tells the [`Acceptor`] that the port is closed.
    _alive: mpsc::Sender<()>,
}

/// The task that owns the listener. Once this is dropped, the port is closed.
#[derive(Debug)]
struct Acceptor {
    task: AbortHandle,
    ended: mpsc::Receiver<()>,
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.task.abort();
        let _ = self.ended.recv();
    }
}
