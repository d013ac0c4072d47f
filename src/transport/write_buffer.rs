//! The bytes that wait to be written.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use smallvec::SmallVec;
use tokio::io::AsyncWrite;

/// A buffer that has held more than this is freed once it is written.
const MAX_RETAINED_BYTES: usize = 128 << 10;
/// The limit for one vectored write.
const MAX_IO_SLICES: usize = 64;

/// Small commands are copied to `tail`. A shared payload is not copied: the current `tail` and then
/// the payload are appended to `sealed`, which is written before `tail`.
#[derive(Default)]
pub(crate) struct WriteBuffer {
    sealed: VecDeque<Bytes>,
    sealed_len: usize,
    tail: BytesMut,
    is_oversized: bool,
    /// TLS can take bytes and keep them until it is flushed.
    needs_flush: bool,
}

impl WriteBuffer {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.sealed_len + self.tail.len()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    pub(crate) fn push_shared(&mut self, bytes: Bytes) {
        self.is_oversized |= self.tail.len() > MAX_RETAINED_BYTES;
        for chunk in [self.tail.split().freeze(), bytes] {
            if !chunk.is_empty() {
                self.sealed_len += chunk.len();
                self.sealed.push_back(chunk);
            }
        }
    }

    #[inline]
    pub(crate) fn poll_write_to(
        &mut self,
        stream: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !self.is_empty() {
            ready!(self.poll_write_some(Pin::new(stream), cx))?;
        }
        if self.needs_flush {
            ready!(Pin::new(stream).poll_flush(cx))?;
            self.needs_flush = false;
            if self.is_oversized {
                *self = Self::default();
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write_some(
        &mut self,
        stream: Pin<&mut impl AsyncWrite>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        self.is_oversized |= self.tail.len() > MAX_RETAINED_BYTES;
        let written = if self.sealed.is_empty() {
            ready!(stream.poll_write(cx, &self.tail))?
        } else {
            let chunks = self.sealed.iter().map(|chunk| &chunk[..]).chain([&self.tail[..]]);
            let slices: SmallVec<_, MAX_IO_SLICES> =
                chunks.take(MAX_IO_SLICES).map(IoSlice::new).collect();
            ready!(stream.poll_write_vectored(cx, &slices))?
        };
        if written == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        self.needs_flush = true;
        self.discard(written);
        Poll::Ready(Ok(()))
    }

    fn discard(&mut self, mut count: usize) {
        while let Some(chunk) = self.sealed.front_mut() {
            let taken = count.min(chunk.len());
            chunk.advance(taken);
            self.sealed_len -= taken;
            count -= taken;
            if !chunk.is_empty() {
                return;
            }
            self.sealed.pop_front();
        }
        if count == self.tail.len() { self.tail.clear() } else { self.tail.advance(count) }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test]
    async fn copied_and_shared_bytes_leave_in_order_through_short_writes() {
        let (mut output, mut expected) = (WriteBuffer::default(), Vec::new());
        for number in 0..=255 {
            let bytes = vec![number; usize::from(number) * 7 % 100];
            expected.extend(&bytes);
            if number % 3 == 1 { output.push_shared(bytes.into()) } else { output.push(&bytes) }
        }
        assert_eq!(output.len(), expected.len());

        let (mut writer, mut reader) = duplex(37);
        let mut written = vec![0; expected.len()];
        let write = poll_fn(|cx| output.poll_write_to(&mut writer, cx));
        tokio::try_join!(write, reader.read_exact(&mut written)).unwrap();
        assert_eq!((written, output.len()), (expected, 0));
    }

    #[tokio::test]
    async fn a_large_buffer_is_freed_once_written() {
        let mut output = WriteBuffer::default();
        output.push(&[0; MAX_RETAINED_BYTES + 1]);
        poll_fn(|cx| output.poll_write_to(&mut Vec::new(), cx)).await.unwrap();
        assert_eq!(output.tail.capacity(), 0);
    }
}
