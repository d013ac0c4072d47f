//! Feeds bytes to the decoder as a socket would, for tests and fuzzing.

use redis::Value;

use super::{DecodeError, Decoder};

impl Decoder {
    /// One read, as from a socket that holds `bytes`. Returns how many it took.
    pub(super) fn read(&mut self, bytes: &[u8]) -> usize {
        let buffer = self.get_read_buffer();
        let count = bytes.len().min(buffer.capacity() - buffer.len());
        assert!(count > 0, "a read with no spare capacity would look like the end of the stream");
        buffer.extend_from_slice(&bytes[..count]);
        self.record_read(count);
        count
    }

    /// Decodes `chunks`, and calls `inspect` after each read.
    pub(super) fn feed<'a>(
        &mut self,
        chunks: impl IntoIterator<Item = &'a [u8]>,
        mut inspect: impl FnMut(&mut Self),
    ) -> Result<Vec<Value>, DecodeError> {
        let mut replies = Vec::new();
        for mut chunk in chunks {
            while !chunk.is_empty() {
                chunk = &chunk[self.read(chunk)..];
                while let Some(reply) = self.next()? {
                    replies.push(reply);
                }
                inspect(self);
            }
        }
        Ok(replies)
    }
}

pub(crate) fn decode<'a>(
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Vec<Value>, DecodeError> {
    Decoder::default().feed(chunks, |_| {})
}
