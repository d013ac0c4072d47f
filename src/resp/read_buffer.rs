//! The bytes that have been read and not yet decoded.

/// The minimum spare capacity for a read.
const MIN_READ_BYTES: usize = 2 << 10;
/// The read size under load. A larger buffer would evict decoded replies from the CPU cache.
const MAX_READ_BYTES: usize = 64 << 10;
/// How many reads in a row must leave the buffer nearly empty before it shrinks.
const SHRINK_AFTER_READS: u8 = 64;

/// A read buffer that grows while reads fill it, and shrinks when they no longer do.
pub(super) struct ReadBuffer {
    bytes: Vec<u8>,
    consumed: usize,
    target_capacity: usize,
    small_read_count: u8,
}

impl Default for ReadBuffer {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            consumed: 0,
            target_capacity: 2 * MIN_READ_BYTES,
            small_read_count: 0,
        }
    }
}

impl ReadBuffer {
    #[inline]
    pub(super) fn unread(&self) -> &[u8] {
        &self.bytes[self.consumed..]
    }

    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        self.consumed += count;
    }

    /// The vector to append to, with spare capacity.
    pub(super) fn reserve(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..self.consumed);
        self.consumed = 0;
        if self.bytes.is_empty() && self.bytes.capacity() != self.target_capacity {
            self.bytes = Vec::with_capacity(self.target_capacity);
        }
        self.bytes
            .reserve(MIN_READ_BYTES.max(self.target_capacity.saturating_sub(self.bytes.len())));
        &mut self.bytes
    }

    /// Adjusts `target_capacity` after a read of `count` bytes into [`Self::reserve`].
    pub(super) fn record_read(&mut self, count: usize) {
        if self.bytes.len() == self.bytes.capacity() {
            self.target_capacity = (self.target_capacity * 4).min(MAX_READ_BYTES);
        }
        self.small_read_count =
            if count < self.target_capacity / 8 { self.small_read_count + 1 } else { 0 };
        if self.small_read_count == SHRINK_AFTER_READS {
            self.small_read_count = 0;
            self.target_capacity = (self.target_capacity / 4).max(2 * MIN_READ_BYTES);
        }
    }
}
