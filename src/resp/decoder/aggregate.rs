//! Partially received arrays, sets, maps, pushes and attributes.

use std::iter;

use redis::{PushKind, Value};

use super::DecodeError;

pub(super) const MAX_DEPTH: usize = 128;
const MAX_ELEMENTS: usize = 500_000_000;
/// The maximum allocation for a declared element count, before the elements arrive.
const MAX_PREALLOCATION_ELEMENTS: usize = 1024;

/// An array, set, map, push or attribute, some of whose items have arrived.
pub(super) struct Aggregate {
    marker: u8,
    pub(super) len: usize,
    pub(super) items: Vec<Value>,
}

impl Aggregate {
    pub(super) fn new(marker: u8, declared: usize, depth: usize) -> Result<Self, DecodeError> {
        if depth == MAX_DEPTH {
            return Err(DecodeError("a reply nested over 128 deep"));
        }
        if declared > MAX_ELEMENTS {
            return Err(DecodeError("a reply of over 500 million elements"));
        }
        let len = match marker {
            b'%' => declared * 2,
            // The value that the attributes describe follows them.
            b'|' => declared * 2 + 1,
            _ => declared,
        };
        // Halved at each level, so that nesting does not multiply the preallocation.
        let max_capacity = MAX_PREALLOCATION_ELEMENTS >> depth.min(7);
        Ok(Self { marker, len, items: Vec::with_capacity(len.min(max_capacity)) })
    }

    pub(super) fn finish(self) -> Result<Value, DecodeError> {
        let Self { marker, mut items, .. } = self;
        Ok(match marker {
            b'*' => Value::Array(items),
            b'~' => Value::Set(items),
            b'%' => Value::Map(collect_pairs(items)),
            b'|' => {
                let data = Box::new(items.pop().unwrap_or(Value::Nil));
                Value::Attribute { data, attributes: collect_pairs(items) }
            }
            _ if items.is_empty() => Value::Push { kind: parse_push_kind(b""), data: items },
            _ => match items.remove(0) {
                Value::BulkString(kind) => {
                    Value::Push { kind: parse_push_kind(&kind), data: items }
                }
                Value::SimpleString(kind) => {
                    Value::Push { kind: parse_push_kind(kind.as_bytes()), data: items }
                }
                _ => return Err(DecodeError("a push with no kind")),
            },
        })
    }
}

fn collect_pairs(items: Vec<Value>) -> Vec<(Value, Value)> {
    let mut pairs = Vec::with_capacity(items.len() / 2);
    let mut items = items.into_iter();
    pairs.extend(iter::from_fn(|| items.next().zip(items.next())));
    pairs
}

fn parse_push_kind(name: &[u8]) -> PushKind {
    match name {
        b"message" => PushKind::Message,
        b"pmessage" => PushKind::PMessage,
        b"smessage" => PushKind::SMessage,
        b"subscribe" => PushKind::Subscribe,
        b"psubscribe" => PushKind::PSubscribe,
        b"ssubscribe" => PushKind::SSubscribe,
        b"unsubscribe" => PushKind::Unsubscribe,
        b"punsubscribe" => PushKind::PUnsubscribe,
        b"sunsubscribe" => PushKind::SUnsubscribe,
        b"invalidate" => PushKind::Invalidate,
        other => PushKind::Other(String::from_utf8_lossy(other).into_owned()),
    }
}
