//! The RESP wire format: the reply decoder, and helpers for encoded commands.

mod bulk;
mod decoder;
mod encode;
mod read_buffer;

use redis::{RedisResult, Value};

#[cfg(fuzzing)]
pub(crate) use self::decoder::replay::decode;
pub(crate) use self::{
    bulk::{Arguments, parse, split_bulk, split_header},
    decoder::Decoder,
    encode::{write_bulk, write_header},
};

/// The content of a UTF-8 string reply.
pub(crate) fn as_text(value: &Value) -> Option<&str> {
    match value {
        Value::BulkString(bytes) => str::from_utf8(bytes).ok(),
        Value::SimpleString(text) => Some(text),
        _ => None,
    }
}

/// The text of a reply to `INFO`, which RESP3 sends as a verbatim string.
pub(crate) fn as_info_text(reply: &Value) -> Option<&str> {
    match reply {
        Value::VerbatimString { text, .. } => Some(text),
        reply => as_text(reply),
    }
}

/// The value of the field `name` in a reply to `INFO`. `InfoDict` would allocate every field.
pub(crate) fn find_info_field<'a>(reply: &'a Value, name: &str) -> Option<&'a str> {
    as_info_text(reply)?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// The value of the field `name` in a RESP3 map, or in a RESP2 array of names and values.
pub(crate) fn find_field<'a>(map: &'a Value, name: &str) -> Option<&'a Value> {
    map.as_map_iter()?.find(|(key, _)| as_text(key) == Some(name)).map(|(_, value)| value)
}

/// Builds a value that only the redis crate can construct. `marker` is `!` for a server error, or
/// `=` for a verbatim string.
pub(crate) fn parse_blob(marker: char, content: &[u8]) -> RedisResult<Value> {
    let header = format!("{marker}{}\r\n", content.len());
    redis::parse_redis_value(&[header.as_bytes(), content, b"\r\n"].concat())
}
