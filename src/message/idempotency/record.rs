//! Stored format version 1: a fingerprint, a RESP version, and each reply's Lua value in
//! MessagePack.

use redis::Value;
use rmpv::{ValueRef, decode::read_value_ref};

use super::{Envelope, script::runs_in_resp3};
use crate::{
    command::Command,
    error::{Error, ErrorKind},
    resp,
};

/// Lua numbers are doubles, so 2^53 may be a rounded 2^53 + 1.
const MAX_EXACT_INTEGER: u64 = (1 << 53) - 1;

/// Bounds the allocation for an array whose nils a record omits.
const MAX_SPARSE_INDEX: u64 = 1 << 20;

type Table<'a> = Vec<(ValueRef<'a>, ValueRef<'a>)>;

impl Envelope {
    pub(super) fn encode_record_header(&self) -> [u8; 17] {
        let mut header = [if self.uses_resp3 { b'3' } else { b'2' }; 17];
        header[..16].copy_from_slice(&self.fingerprint.0);
        header
    }

    /// Returns one reply per command, in the protocol of the attempt that executed.
    pub(super) fn decode_record(&self, record: &[u8]) -> Result<Vec<Value>, Error> {
        let Some(([fingerprint @ .., version @ (b'2' | b'3')], mut replies)) =
            record.split_first_chunk::<17>()
        else {
            return Err(build_malformed_error());
        };
        if *fingerprint != self.fingerprint.0 {
            let cause = "the idempotency key has already been used with a different command";
            return Err(Error::new(ErrorKind::IdempotencyConflict, cause));
        }
        let decode_reply = |command| {
            let value = read_value_ref(&mut replies).map_err(|_| build_malformed_error())?;
            let is_resp3 = runs_in_resp3(&command, *version == b'3');
            let mut reply = decode_value(value, is_resp3)?;
            if is_resp3 {
                restore_trailing_nils(&command, &mut reply);
            }
            Ok(reply)
        };
        self.original.list_enveloped_commands().map(decode_reply).collect()
    }
}

/// Reverses the server's conversion of a reply to a Lua value.
fn decode_value(value: ValueRef<'_>, is_resp3: bool) -> Result<Value, Error> {
    Ok(match value {
        ValueRef::Boolean(boolean) if is_resp3 => Value::Boolean(boolean),
        ValueRef::Nil | ValueRef::Boolean(_) => Value::Nil,
        ValueRef::Integer(integer) => {
            let exact = integer.as_i64().filter(|it| it.unsigned_abs() <= MAX_EXACT_INTEGER);
            Value::Int(exact.ok_or_else(build_inexact_error)?)
        }
        // An integer that was rounded to 2^63.
        ValueRef::F32(_) | ValueRef::F64(_) => return Err(build_inexact_error()),
        ValueRef::String(string) => Value::BulkString(string.into_bytes()),
        ValueRef::Array(items) => {
            let items = items.into_iter().map(|item| decode_value(item, is_resp3));
            Value::Array(items.collect::<Result<_, _>>()?)
        }
        ValueRef::Map(mut table) => match table.as_slice() {
            [(ValueRef::String(tag), _)] => {
                let tag = *tag;
                decode_tagged(tag.as_bytes(), table.remove(0).1)?
            }
            _ => decode_sparse_array(table)?,
        },
        ValueRef::Binary(_) | ValueRef::Ext(..) => return Err(build_malformed_error()),
    })
}

/// Decodes a table whose one field names the reply's type.
fn decode_tagged(tag: &[u8], content: ValueRef<'_>) -> Result<Value, Error> {
    let decode = |value| decode_value(value, true);
    match (tag, content) {
        (b"ok", ValueRef::String(text)) => Ok(match text.as_bytes() {
            b"OK" => Value::Okay,
            text => Value::SimpleString(String::from_utf8_lossy(text).into_owned()),
        }),
        (b"err", ValueRef::String(text)) => parse_blob('!', text.as_bytes().trim_ascii_end()),
        (b"double", ValueRef::F64(double)) => Ok(Value::Double(double)),
        (b"double", ValueRef::F32(double)) => Ok(Value::Double(double.into())),
        (b"double", ValueRef::Integer(integer)) => {
            integer.as_f64().map(Value::Double).ok_or_else(build_malformed_error)
        }
        (b"big_number", ValueRef::String(digits)) => parse_big_number(digits.as_bytes()),
        (b"map", table) => {
            let pairs = list_entries(table)?.into_iter();
            let pairs = pairs.map(|(key, value)| Ok((decode(key)?, decode(value)?)));
            pairs.collect::<Result<_, _>>().map(Value::Map)
        }
        (b"set", table) => {
            let members = list_entries(table)?.into_iter().map(|(member, _)| decode(member));
            members.collect::<Result<_, _>>().map(Value::Set)
        }
        (b"verbatim_string", ValueRef::Map(fields)) => {
            let get_field = |name: &str| {
                let field = fields.iter().find(|(key, _)| *key == ValueRef::from(name));
                if let Some((_, ValueRef::String(text))) = field { text.as_bytes() } else { b"" }
            };
            parse_blob('=', &[get_field("format"), b":", get_field("string")].concat())
        }
        _ => Err(build_malformed_error()),
    }
}

/// A Lua table is packed as an array if its keys are 1 to n, which includes the empty table.
fn list_entries(table: ValueRef<'_>) -> Result<Table<'_>, Error> {
    match table {
        ValueRef::Map(entries) => Ok(entries),
        ValueRef::Array(values) => Ok((1u64..).map(ValueRef::from).zip(values).collect()),
        _ => Err(build_malformed_error()),
    }
}

/// A RESP3 array that contains nils is a table of the other elements, by index.
fn decode_sparse_array(table: Table<'_>) -> Result<Value, Error> {
    let mut items = Vec::new();
    for (index, item) in table {
        let index = index.as_u64().filter(|it| (1..=MAX_SPARSE_INDEX).contains(it));
        let index = index.ok_or_else(build_malformed_error)? as usize;
        items.resize(items.len().max(index), Value::Nil);
        items[index - 1] = decode_value(item, true)?;
    }
    Ok(Value::Array(items))
}

/// For the commands that need RESP3's types, and have arrays that can end in nil.
fn restore_trailing_nils(command: &Command<'_>, reply: &mut Value) {
    match (command.name(), reply) {
        ("ZMSCORE" | "GEOPOS", Value::Array(items)) => {
            items.resize(command.argument_count().saturating_sub(2), Value::Nil);
        }
        // A pending entry that has been deleted is its id and nil.
        ("XREADGROUP", Value::Map(streams)) => {
            for (_, entries) in streams {
                let Value::Array(entries) = entries else { continue };
                for entry in entries {
                    if let Value::Array(parts) = entry {
                        parts.resize(parts.len().max(2), Value::Nil);
                    }
                }
            }
        }
        _ => {}
    }
}

fn parse_blob(marker: char, content: &[u8]) -> Result<Value, Error> {
    resp::parse_blob(marker, content).map_err(|_| build_malformed_error())
}

/// Only the redis crate can construct a big number.
fn parse_big_number(digits: &[u8]) -> Result<Value, Error> {
    redis::parse_redis_value(&[b"(", digits, b"\r\n"].concat()).map_err(|_| build_malformed_error())
}

fn build_inexact_error() -> Error {
    let cause = "the write executed, but its reply has an integer of magnitude 2^53 or more, which \
                 `idempotency_key` and `exactly_once` cannot record exactly";
    Error::new(ErrorKind::Conversion, cause).with_may_have_executed(true)
}

pub(super) fn build_malformed_error() -> Error {
    Error::new(ErrorKind::Protocol, "the idempotency record is incomplete or malformed")
        .with_may_have_executed(true)
}
