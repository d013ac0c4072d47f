//! One proxied connection, with faults applied to its bytes.

use std::{
    future, io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use memchr::memmem;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::mpsc,
    time::{self, Instant},
};

use super::{Faults, Listener, SharedState};

const CHUNK_BYTES: usize = 64 * 1024;
/// The sender gets backpressure beyond this many buffered chunks.
const CHUNKS_IN_FLIGHT: usize = 1024;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

pub(super) async fn serve(listener: Listener, shared: Arc<SharedState>) {
    loop {
        match listener.socket.accept().await {
            Ok((client, _)) => {
                drop(tokio::spawn(ProxiedConnection::new(shared.clone()).run(client)))
            }
            Err(_) => time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

struct ProxiedConnection {
    index: u64,
    shared: Arc<SharedState>,
    /// Whether it has forwarded the request whose reply must be dropped.
    drops_reply: AtomicBool,
}

/// Bytes buffered in the proxy.
struct Chunk {
    bytes: Vec<u8>,
    arrived: Instant,
    delay: Duration,
}

impl ProxiedConnection {
    fn new(shared: Arc<SharedState>) -> Self {
        shared.open.fetch_add(1, SeqCst);
        Self { index: shared.accepted.fetch_add(1, SeqCst), shared, drops_reply: false.into() }
    }

    async fn run(self, mut client: TcpStream) {
        tokio::select! {
            biased;
            () = self.wait_for(|faults| self.index < faults.cut_below) => {}
            _ = self.relay(&mut client) => {}
        }
    }

    async fn relay(&self, client: &mut TcpStream) -> io::Result<()> {
        self.wait_for(|faults| !faults.black_hole).await;
        let target = &self.shared.target;
        let mut server = TcpStream::connect((target.host(), target.port())).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;

        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let (requests, requests_in_flight) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let (replies, replies_in_flight) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let reading = async {
            tokio::join!(
                self.read(from_client, requests, |faults| faults.request_delay),
                self.read(from_server, replies, |faults| faults.reply_delay),
            );
            future::pending().await
        };
        tokio::select! {
            () = reading => {}
            outcome = self.forward_requests(requests_in_flight, to_server) => outcome?,
            outcome = self.forward_replies(replies_in_flight, to_client) => outcome?,
        }
        if self.drops_reply.load(SeqCst) {
            // The server closes after executing the request; only then may the client see the
            // close.
            server.shutdown().await?;
            tokio::io::copy(&mut server, &mut tokio::io::sink()).await?;
        }
        Ok(())
    }

    async fn read(
        &self,
        mut source: ReadHalf<'_>,
        in_flight: mpsc::Sender<Chunk>,
        delay: fn(&Faults) -> Duration,
    ) {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = source.read(&mut buffer).await {
            let delay = delay(&self.shared.faults.borrow());
            let chunk = Chunk { bytes: buffer[..length].to_vec(), arrived: Instant::now(), delay };
            if in_flight.send(chunk).await.is_err() {
                break;
            }
        }
    }

    /// The next bytes to deliver, once the faults allow, or `None` when their source has closed.
    async fn next_chunk(&self, in_flight: &mut mpsc::Receiver<Chunk>) -> Option<Vec<u8>> {
        loop {
            let chunk = in_flight.recv().await;
            if let Some(wait) =
                chunk.as_ref().and_then(|c| c.delay.checked_sub(c.arrived.elapsed()))
            {
                time::sleep(wait).await;
            }
            self.wait_for(|faults| !faults.black_hole && self.index >= faults.cut_below).await;
            let bytes = chunk?.bytes;
            if !self.is_half_open() {
                return Some(bytes);
            }
        }
    }

    async fn forward_requests(
        &self,
        mut in_flight: mpsc::Receiver<Chunk>,
        mut server: WriteHalf<'_>,
    ) -> io::Result<()> {
        let mut recent = Vec::new();
        while let Some(bytes) = self.next_chunk(&mut in_flight).await {
            self.match_cut_marker(&mut recent, &bytes);
            self.shared.request_bytes.fetch_add(bytes.len() as u64, SeqCst);
            server.write_all(&bytes).await?;
        }
        if self.is_half_open() {
            return Ok(());
        }
        // Replies may still be in flight. The server's close ends the connection.
        server.shutdown().await?;
        future::pending().await
    }

    async fn forward_replies(
        &self,
        mut in_flight: mpsc::Receiver<Chunk>,
        mut client: WriteHalf<'_>,
    ) -> io::Result<()> {
        while let Some(bytes) = self.next_chunk(&mut in_flight).await {
            if self.drops_reply.load(SeqCst) {
                return Ok(());
            }
            self.shared.reply_bytes.fetch_add(bytes.len() as u64, SeqCst);
            client.write_all(&bytes).await?;
        }
        if self.is_half_open() {
            future::pending::<()>().await;
        }
        Ok(())
    }

    /// `recent` carries the end of the last chunk, as the marker may straddle two.
    fn match_cut_marker(&self, recent: &mut Vec<u8>, bytes: &[u8]) {
        self.shared.faults.send_if_modified(|faults| {
            match &faults.cut_marker {
                Some(marker) if !self.drops_reply.load(SeqCst) => {
                    recent.drain(..recent.len().saturating_sub(marker.len()));
                    recent.extend_from_slice(bytes);
                    if memmem::find(recent, marker).is_some() {
                        faults.cut_marker = None;
                        self.drops_reply.store(true, SeqCst);
                    }
                }
                _ => recent.clear(),
            }
            false
        });
    }

    fn is_half_open(&self) -> bool {
        self.index < self.shared.faults.borrow().half_open_below
    }

    async fn wait_for(&self, condition: impl FnMut(&Faults) -> bool) {
        // The sender is in `shared`, so the channel cannot close.
        let _ = self.shared.faults.subscribe().wait_for(condition).await;
    }
}

impl Drop for ProxiedConnection {
    fn drop(&mut self) {
        self.shared.open.fetch_sub(1, SeqCst);
    }
}
