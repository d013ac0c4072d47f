//! Partially received bulk strings, verbatim strings and blob errors.

use redis::{Value, VerbatimFormat};

use super::{DecodeError, parse_server_error};
use crate::resp::read_buffer::ReadBuffer;

/// About four times what a server stores in one string by default.
const MAX_BLOB_BYTES: usize = 2_000_000_000;
/// The maximum allocation for a declared length, before the data arrives.
pub(super) const MAX_PREALLOCATION_BYTES: usize = 1 << 20;
/// From this size on, a separate read into the blob costs less than a copy.
const MIN_DIRECT_READ_BYTES: usize = 32 << 10;
/// How far such a read may run past its blob: enough for the header of the next, so that a
/// pipeline of large values takes one read each and no copy.
pub(super) const LOOKAHEAD_BYTES: usize = 64;

/// A string of declared length, part of which has arrived.
pub(super) struct Blob {
    marker: u8,
    pub(super) len: usize,
    pub(super) bytes: Vec<u8>,
}

impl Blob {
    pub(super) fn new(marker: u8, len: usize) -> Result<Self, DecodeError> {
        if len > MAX_BLOB_BYTES {
            return Err(DecodeError("a string of over 2 GB"));
        }
        Ok(Self { marker, len, bytes: Vec::new() })
    }

    pub(super) fn missing_len(&self) -> usize {
        self.len - self.bytes.len()
    }

    pub(super) fn reads_directly(&self, input: &ReadBuffer) -> bool {
        self.len >= MIN_DIRECT_READ_BYTES
            && self.bytes.len() < self.len
            && input.unread().is_empty()
    }

    /// Reserves capacity for at least `additional` bytes.
    ///
    /// Capacity stays within eight times what has arrived. Its steps are counted down from the
    /// final size, so that moving to a larger vector copies a seventh of the blob at most.
    pub(super) fn reserve(&mut self, additional: usize) -> &mut Vec<u8> {
        let needed = self.bytes.len() + additional;
        if needed > self.bytes.capacity() {
            let mut capacity = self.len;
            while capacity > MAX_PREALLOCATION_BYTES && capacity / 8 >= needed {
                capacity /= 8;
            }
            let lookahead = if self.len >= MIN_DIRECT_READ_BYTES { LOOKAHEAD_BYTES } else { 0 };
            self.bytes.reserve_exact(capacity + lookahead - self.bytes.len());
        }
        &mut self.bytes
    }

    pub(super) fn finish(self) -> Result<Value, DecodeError> {
        match self.marker {
            b'$' => Ok(Value::BulkString(self.bytes)),
            b'!' => parse_server_error(&self.bytes),
            _ => {
                let text = String::from_utf8_lossy(&self.bytes);
                let (format, text) =
                    text.split_once(':').ok_or(DecodeError("a verbatim string with no format"))?;
                let format = match format {
                    "txt" => VerbatimFormat::Text,
                    "mkd" => VerbatimFormat::Markdown,
                    other => VerbatimFormat::Unknown(other.to_owned()),
                };
                Ok(Value::VerbatimString { format, text: text.to_owned() })
            }
        }
    }
}
