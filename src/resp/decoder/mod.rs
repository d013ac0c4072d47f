//! RESP2 and RESP3, decoded as they arrive into the values that the redis crate would give.
//!
//! Only an incomplete line stays in the input buffer. Everything else is moved into the partial
//! reply, so decoding takes linear time however the input is split.

mod aggregate;
mod blob;
#[cfg(any(test, fuzzing))]
pub(super) mod replay;
#[cfg(test)]
mod tests;

use std::str::FromStr;

use redis::Value;

use self::{aggregate::Aggregate, blob::Blob};
use super::read_buffer::ReadBuffer;
use crate::{
    error::{Error, ErrorKind},
    resp::{parse, parse_blob, split_bulk},
};

const MAX_LINE_BYTES: usize = 8 << 20;
/// A type byte, a sign, 19 digits and CRLF, with a margin.
const MAX_NUMBER_LINE_BYTES: usize = 32;
/// The encoded size of `_\r\n`.
const MIN_VALUE_BYTES: u64 = 3;

/// Why the input is not a reply. It never quotes the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DecodeError(&'static str);

const MALFORMED_VALUE: DecodeError = DecodeError("a malformed value");

impl From<DecodeError> for Error {
    #[cold]
    fn from(DecodeError(description): DecodeError) -> Self {
        Self::new(ErrorKind::Protocol, format!("the server sent {description}"))
    }
}

#[derive(Default)]
pub(crate) struct Decoder {
    input: ReadBuffer,
    /// The length of the unread prefix that is known to contain no CRLF.
    scanned_len: usize,
    blob: Option<Blob>,
    /// The incomplete aggregates, outermost first.
    open: Vec<Aggregate>,
    /// The encoded size of the partial reply, with the declared length of `blob`. Maintained only
    /// by [`Self::next_limited`].
    partial_reply_bytes: usize,
    decodes_doubles_as_strings: bool,
}

impl Decoder {
    /// From now on a RESP3 double gives the string that RESP2 has, in the server's own format.
    pub(crate) fn decode_doubles_as_strings(&mut self) {
        self.decodes_doubles_as_strings = true;
    }

    /// The vector whose spare capacity the next read goes to. Report it to [`Self::record_read`].
    pub(crate) fn get_read_buffer(&mut self) -> &mut Vec<u8> {
        match &mut self.blob {
            Some(blob) if blob.reads_directly(&self.input) => blob.reserve(1),
            _ => self.input.reserve(),
        }
    }

    pub(crate) fn record_read(&mut self, count: usize) {
        match &mut self.blob {
            Some(blob) if blob.bytes.len() > blob.len => {
                self.input.reserve().extend_from_slice(&blob.bytes[blob.len..]);
                blob.bytes.truncate(blob.len);
            }
            Some(blob) if blob.reads_directly(&self.input) => {}
            _ => self.input.record_read(count),
        }
    }

    /// The next complete reply, or `None` until more has been read.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Value>, DecodeError> {
        if self.open.is_empty() && self.blob.is_none() {
            let unread = self.input.unread();
            if unread.is_empty() {
                return Ok(None);
            }
            if let Some((bytes, rest)) = split_bulk(unread) {
                let reply = Value::BulkString(bytes.to_vec());
                self.consume(unread.len() - rest.len());
                return Ok(Some(reply));
            }
        }
        self.resume_decoding()
    }

    /// As [`Self::next`], but fails as soon as an incomplete reply is known to exceed `max_bytes`.
    pub(crate) fn next_limited(&mut self, max_bytes: usize) -> Result<Option<Value>, Error> {
        let undecoded_before = self.input.unread().len();
        let missing_before = self.blob.as_ref().map_or(0, Blob::missing_len);
        if let Some(reply) = self.next()? {
            self.partial_reply_bytes = 0;
            return Ok(Some(reply));
        }
        let undecoded = self.input.unread().len();
        let missing = self.blob.as_ref().map_or(0, Blob::missing_len);
        self.partial_reply_bytes += undecoded_before - undecoded + missing;
        self.partial_reply_bytes -= missing_before;
        let missing_items = self.open.iter().map(|open| (open.len - open.items.len() - 1) as u64);
        let min_reply_bytes = (self.partial_reply_bytes + undecoded) as u64
            + missing_items.sum::<u64>() * MIN_VALUE_BYTES;
        if min_reply_bytes > max_bytes as u64 {
            let cause = format!("the server's reply exceeds the limit of {max_bytes} bytes");
            return Err(Error::new(ErrorKind::Protocol, cause));
        }
        Ok(None)
    }

    fn resume_decoding(&mut self) -> Result<Option<Value>, DecodeError> {
        loop {
            let value = if self.blob.is_some() {
                let Some(value) = self.finish_blob()? else { return Ok(None) };
                value
            } else if let Some(aggregate) = self.fill_aggregate() {
                aggregate.finish()?
            } else {
                let Some(size) = self.find_line_len()? else { return Ok(None) };
                let Some(value) = self.take_line(size)? else { continue };
                value
            };
            match self.open.last_mut() {
                Some(aggregate) => aggregate.items.push(value),
                None => return Ok(Some(value)),
            }
        }
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        self.input.consume(count);
        self.scanned_len = 0;
    }

    /// Takes a run of bulk strings, which is most of any array, and the aggregate if it is full.
    fn fill_aggregate(&mut self) -> Option<Aggregate> {
        let Aggregate { items, len, .. } = self.open.last_mut()?;
        let mut rest = self.input.unread();
        while items.len() < *len
            && let Some((bytes, after)) = split_bulk(rest)
        {
            items.push(Value::BulkString(bytes.to_vec()));
            rest = after;
        }
        let taken = self.input.unread().len() - rest.len();
        if taken > 0 {
            self.consume(taken);
        }
        self.open.pop_if(|aggregate| aggregate.items.len() == aggregate.len)
    }

    /// The length of the first line, including CRLF, once it is complete.
    fn find_line_len(&mut self) -> Result<Option<usize>, DecodeError> {
        let unread = self.input.unread();
        let (limit, too_long) = match unread.first() {
            None => return Ok(None),
            Some(b'+' | b'-' | b',' | b'(') => (MAX_LINE_BYTES, "a line of over 8 MiB"),
            Some(b'$' | b'*' | b':' | b'_' | b'#' | b'%' | b'~' | b'>' | b'|' | b'=' | b'!') => {
                (MAX_NUMBER_LINE_BYTES, "a malformed number")
            }
            Some(_) => return Err(DecodeError("something other than a Redis reply")),
        };
        let window = &unread[..unread.len().min(limit)];
        let from = self.scanned_len.max(1);
        let mut ends = memchr::memchr_iter(b'\n', &window[from..]).map(|index| from + index);
        match ends.find(|end| window[end - 1] == b'\r') {
            Some(end) => Ok(Some(end + 1)),
            None if window.len() == limit => Err(DecodeError(too_long)),
            None => {
                self.scanned_len = window.len();
                Ok(None)
            }
        }
    }

    /// The value that the first line holds, or `None` if it only begins one.
    fn take_line(&mut self, size: usize) -> Result<Option<Value>, DecodeError> {
        let line = &self.input.unread()[..size];
        let (marker, text) = (line[0], &line[1..size - 2]);
        let value = match marker {
            b'+' if text == b"OK" => Some(Value::Okay),
            b'+' => Some(Value::SimpleString(String::from_utf8_lossy(text).into_owned())),
            b':' => Some(Value::Int(parse_number(text)?)),
            b',' if self.decodes_doubles_as_strings => Some(Value::BulkString(text.to_vec())),
            b',' => Some(Value::Double(parse_number(text)?)),
            b'_' => Some(Value::Nil),
            b'#' if matches!(text, b"t" | b"f") => Some(Value::Boolean(text == b"t")),
            b'#' => return Err(DecodeError("a malformed boolean")),
            b'-' => Some(parse_server_error(text)?),
            b'(' => Some(redis::parse_redis_value(line).map_err(|_| MALFORMED_VALUE)?),
            _ => self.start_value(marker, parse_number(text)?)?,
        };
        self.consume(size);
        Ok(value)
    }

    fn start_value(&mut self, marker: u8, declared: i64) -> Result<Option<Value>, DecodeError> {
        let len = match (marker, declared) {
            (b'$' | b'*', -1) => return Ok(Some(Value::Nil)),
            (_, ..0) => return Err(DecodeError("a negative length")),
            _ => usize::try_from(declared).unwrap_or(usize::MAX),
        };
        match marker {
            b'$' | b'=' | b'!' => self.blob = Some(Blob::new(marker, len)?),
            _ => self.open.push(Aggregate::new(marker, len, self.open.len())?),
        }
        Ok(None)
    }

    fn finish_blob(&mut self) -> Result<Option<Value>, DecodeError> {
        let Some(blob) = &mut self.blob else { return Ok(None) };
        let unread = self.input.unread();
        let (bytes, rest) = unread.split_at(unread.len().min(blob.missing_len()));
        blob.reserve(bytes.len()).extend_from_slice(bytes);
        let taken = bytes.len();
        match rest {
            [b'\r', b'\n', ..] => {
                self.consume(taken + 2);
                self.blob.take().map(Blob::finish).transpose()
            }
            [] | [b'\r'] => {
                self.consume(taken);
                Ok(None)
            }
            _ => Err(DecodeError("a string that is longer than it declared")),
        }
    }
}

fn parse_number<T: FromStr>(text: &[u8]) -> Result<T, DecodeError> {
    parse(text).ok_or(DecodeError("a malformed number"))
}

/// Servers quote binary arguments in errors, which the redis crate accepts only in a blob error.
#[cold]
fn parse_server_error(text: &[u8]) -> Result<Value, DecodeError> {
    parse_blob('!', text).map_err(|_| MALFORMED_VALUE)
}
