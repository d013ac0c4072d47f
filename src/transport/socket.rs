//! A TCP socket that is polled by a runtime, or that blocks its caller's thread.

use std::{
    io::{self, IoSlice, Read, Write},
    mem::MaybeUninit,
    net::{self, Shutdown},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

pub(crate) enum Socket {
    Async(TcpStream),
    /// Its `poll_` methods block, and return `Pending` at the socket's timeout. They wake nobody.
    Blocking {
        tcp: net::TcpStream,
        /// TLS reads until `Pending`, which would block after the reply has arrived.
        has_read: bool,
    },
}

/// What the kernel holds for a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PendingInput {
    None,
    Data,
    Closed,
}

impl Socket {
    pub(super) fn peek(&self) -> PendingInput {
        let (socket, is_blocking) = (self.as_sock_ref(), matches!(self, Self::Blocking { .. }));
        let peek = || socket.peek(&mut [MaybeUninit::uninit()]);
        let peeked = if is_blocking {
            let peeked = socket.set_nonblocking(true).and_then(|()| peek());
            socket.set_nonblocking(false).and(peeked)
        } else {
            peek()
        };
        match peeked {
            Ok(1..) => PendingInput::Data,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => PendingInput::None,
            Ok(0) | Err(_) => PendingInput::Closed,
        }
    }

    pub(super) fn reset_on_close(&self) {
        // This fails only on a socket that is already closed.
        let _ = self.as_sock_ref().set_linger(Some(Duration::ZERO));
    }

    /// A socket is bound to the runtime that first polled it, so this registers a duplicate.
    pub(super) fn register_with_runtime(&mut self) -> io::Result<()> {
        *self = Self::Async(TcpStream::from_std(self.as_sock_ref().try_clone()?.into())?);
        Ok(())
    }

    pub(super) fn make_blocking(&mut self, timeout: Duration) -> io::Result<()> {
        let tcp = net::TcpStream::from(self.as_sock_ref().try_clone()?);
        tcp.set_nonblocking(false)?;
        tcp.set_read_timeout(Some(timeout))?;
        tcp.set_write_timeout(Some(timeout))?;
        *self = Self::Blocking { tcp, has_read: false };
        Ok(())
    }

    /// Lets the next read block.
    pub(super) fn allow_read(&mut self) {
        if let Self::Blocking { has_read, .. } = self {
            *has_read = false;
        }
    }

    fn as_sock_ref(&self) -> SockRef<'_> {
        match self {
            Self::Async(tcp) => tcp.into(),
            Self::Blocking { tcp, .. } => tcp.into(),
        }
    }
}

fn map_timeout_to_pending<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    match result {
        // On Unix, `TimedOut` means that keepalive has given up on the peer.
        Err(error) if cfg!(windows) && error.kind() == TimedOut => Poll::Pending,
        Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Poll::Pending,
        result => Poll::Ready(result),
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        /// The buffer must be zeroed before each read, so a read of unknown size is kept small.
        const MAX_BLOCKING_READ: usize = 256 << 10;
        match self.get_mut() {
            Self::Async(tcp) => Pin::new(tcp).poll_read(cx, buffer),
            Self::Blocking { has_read: true, .. } => Poll::Pending,
            Self::Blocking { tcp, has_read } => {
                *has_read = true;
                let target =
                    buffer.initialize_unfilled_to(buffer.remaining().min(MAX_BLOCKING_READ));
                map_timeout_to_pending(tcp.read(target)).map_ok(|count| buffer.advance(count))
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Async(tcp) => Pin::new(tcp).poll_write(cx, bytes),
            Self::Blocking { tcp, .. } => map_timeout_to_pending(tcp.write(bytes)),
        }
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match self.get_mut() {
            Self::Async(tcp) => Pin::new(tcp).poll_write_vectored(cx, slices),
            Self::Blocking { tcp, .. } => map_timeout_to_pending(tcp.write_vectored(slices)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.as_sock_ref().shutdown(Shutdown::Write))
    }
}
