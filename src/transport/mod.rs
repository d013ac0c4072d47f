//! One connection to one server: written once, for pools, probes, sentinels and subscribers.

mod attempt;
mod backoff;
mod detect_protocol;
mod dial;
mod handshake;
mod open;
mod socket;
mod stream;
#[cfg(feature = "tls")]
mod tls;
mod tracking;
mod write_buffer;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use redis::{Cmd, Value};
use tokio::io::{AsyncReadExt, AsyncWrite};

use self::stream::convert_io_error;
pub(crate) use self::{
    backoff::Backoff,
    open::{OpenedConnection, Peer, open, open_sentinel_at, resolve},
    socket::{PendingInput, Socket},
    stream::Stream,
    tracking::enable_tracking,
    write_buffer::WriteBuffer,
};
use crate::{error::Error, resp::Decoder};

/// Limits a reply in a handshake, to a probe or from a sentinel. Typical ones are under 10 KiB.
const MAX_CONTROL_REPLY_BYTES: usize = 1 << 20;

/// A socket with its buffers. It knows nothing of requests: replies come in the server's order.
///
/// A server's error is a [`Value::ServerError`]. After any `Err` the connection is of no more use.
pub(crate) struct Connection {
    stream: Stream,
    output: WriteBuffer,
    decoder: Decoder,
}

impl Connection {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, output: WriteBuffer::default(), decoder: Decoder::default() }
    }

    /// Appends to what the next flush writes.
    #[inline]
    pub(crate) fn queue_bytes(&mut self, bytes: &[u8]) {
        self.output.push(bytes);
    }

    pub(crate) fn queue_command(&mut self, command: &Cmd) {
        self.queue_bytes(&command.get_packed_command());
    }

    #[inline]
    pub(crate) fn write_buffer(&mut self) -> &mut WriteBuffer {
        &mut self.output
    }

    /// How many queued bytes the stream has not taken. The server has certainly seen none of them.
    #[inline]
    pub(crate) fn unwritten_len(&self) -> usize {
        self.output.len()
    }

    /// Writes all that is queued.
    #[inline]
    pub(crate) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.output.poll_write_to(&mut self.stream, cx).map_err(convert_io_error)
    }

    /// Reads once, for [`Self::next_reply`] to decode. `Ok(0)` is the end of the stream.
    pub(crate) fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize, Error>> {
        self.stream.socket_mut().allow_read();
        // Unlike `try_read`, this takes a short read to mean that the socket is drained, which
        // saves the system call that would only say so.
        let read = ready!(pin!(self.stream.read_buf(self.decoder.get_read_buffer())).poll(cx));
        let count = read.map_err(convert_io_error)?;
        self.decoder.record_read(count);
        Poll::Ready(Ok(count))
    }

    /// As [`Self::poll_fill`], but the end of the stream is an error.
    pub(crate) fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize, Error>> {
        Poll::Ready(match ready!(self.poll_fill(cx))? {
            0 => Err(Error::closed_by_server()),
            count => Ok(count),
        })
    }

    /// The next whole reply or push among what has been read.
    #[inline]
    pub(crate) fn next_reply(&mut self) -> Result<Option<Value>, Error> {
        Ok(self.decoder.next()?)
    }

    /// Costs a system call, and sees input that a blocked runtime has not reported yet.
    pub(crate) fn peek_input(&self) -> PendingInput {
        self.stream.socket().peek()
    }

    /// Tells the server that nothing more will come. Replies can still be read, and what is still
    /// queued is not written.
    pub(crate) fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Pin::new(&mut self.stream).poll_shutdown(cx).map_err(convert_io_error)
    }

    /// Moves to the calling thread's runtime.
    pub(crate) fn register_with_runtime(&mut self) -> Result<(), Error> {
        self.stream.socket_mut().register_with_runtime().map_err(convert_io_error)
    }

    /// From now on each `poll_` method blocks for up to `timeout`, and needs no runtime.
    pub(crate) fn make_blocking(&mut self, timeout: Duration) -> Result<(), Error> {
        self.stream.socket_mut().make_blocking(timeout).map_err(convert_io_error)
    }

    pub(crate) fn is_blocking(&self) -> bool {
        matches!(self.stream.socket(), Socket::Blocking { .. })
    }

    /// Closes with a reset, so that the kernel does not deliver later what it has yet to send.
    pub(crate) fn abort(self) {
        self.stream.socket().reset_on_close();
    }

    pub(crate) async fn flush(&mut self) -> Result<(), Error> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub(crate) async fn send(&mut self, command: &Cmd) -> Result<(), Error> {
        self.queue_command(command);
        self.flush().await
    }

    /// Reads one control reply, of at most [`MAX_CONTROL_REPLY_BYTES`]. Replies to users' commands
    /// have no such limit, so they must come from [`Self::next_reply`].
    ///
    /// Cancel-safe: a partial reply is kept for the next call.
    pub(crate) async fn receive(&mut self) -> Result<Value, Error> {
        loop {
            if let Some(reply) = self.decoder.next_limited(MAX_CONTROL_REPLY_BYTES)? {
                return Ok(reply);
            }
            poll_fn(|cx| self.poll_more(cx)).await?;
        }
    }

    pub(crate) async fn call(&mut self, packed_command: &[u8]) -> Result<Value, Error> {
        self.queue_bytes(packed_command);
        self.flush().await?;
        self.receive().await
    }
}
