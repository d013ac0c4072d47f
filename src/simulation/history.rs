//! The record of every call, and of every execution of a write.

use std::{fmt, ops::Index, time::Instant};

use redis::Value;

use super::{Simulation, limits::Acknowledgement, network::get_index};
use crate::{delivery::CallResult, resp::as_text};

/// The value of each key lists the ids of the writes to it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Key {
    /// Written with `APPEND`, so that a second execution shows.
    String(u8),
    /// Written with an idempotent `SADD`.
    Set,
    /// Stands for the lists that `BLPOP` takes from, each of which is named by the id of its write.
    Queue,
}

/// An index into the history's writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WriteId(usize);

#[derive(Default)]
pub(super) struct History {
    pub(super) calls: Vec<CallRecord>,
    writes: Vec<WriteRecord>,
}

pub(super) struct CallRecord {
    pub(super) client: usize,
    pub(super) operation: Operation,
    /// It is neither blocking nor leased, so guarantee 6 applies.
    pub(super) is_ordered: bool,
    pub(super) is_leased: bool,
    pub(super) is_cache_hit: bool,
    pub(super) started_at: Instant,
    pub(super) deadline: Instant,
    pub(super) outcome: Option<Outcome>,
}

#[derive(Debug)]
pub(super) enum Operation {
    Read(Key),
    Write(Vec<WriteId>),
}

pub(super) struct Outcome {
    pub(super) ended_at: Instant,
    /// `None` if the caller dropped the call.
    pub(super) result: Option<CallResult>,
}

pub(super) struct WriteRecord {
    pub(super) key: Key,
    /// The reply to each execution.
    pub(super) replies: Vec<Value>,
    /// A node has executed it while its data already had it.
    pub(super) is_repeated: bool,
    pub(super) acknowledgement: Acknowledgement,
}

impl Key {
    pub(super) fn parse(text: &str) -> Self {
        text.parse().map_or(Self::Set, Self::String)
    }

    pub(super) fn encode_values(self, ids: impl Iterator<Item = WriteId>) -> Value {
        let texts = ids.map(|id| id.to_string());
        match self {
            Self::Set => Value::Array(texts.map(|it| Value::BulkString(it.into())).collect()),
            _ => Value::BulkString(String::from_iter(texts).into()),
        }
    }

    /// `None` if `value` has the wrong type for this key.
    pub(super) fn decode_values(self, value: &Value) -> Option<Vec<WriteId>> {
        match (self, value) {
            (Self::Set, Value::Array(ids)) => {
                ids.iter().map(|id| as_text(id).map(WriteId::parse)).collect()
            }
            (Self::String(_), Value::BulkString(ids)) => ids
                .chunks(WriteId::WIDTH)
                .map(|id| str::from_utf8(id).ok()?.parse().ok().map(WriteId))
                .collect(),
            _ => None,
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::String(index) = self { index.fmt(f) } else { f.write_str("set") }
    }
}

impl WriteId {
    pub(super) const WIDTH: usize = 5;

    pub(super) fn parse(text: &str) -> Self {
        Self(text.parse().unwrap())
    }
}

impl fmt::Display for WriteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:01$}", self.0, Self::WIDTH)
    }
}

impl Operation {
    pub(super) fn list_writes(&self) -> &[WriteId] {
        if let Self::Write(ids) = self { ids } else { &[] }
    }
}

impl CallRecord {
    pub(super) fn get_result(&self) -> Option<&CallResult> {
        self.outcome.as_ref()?.result.as_ref()
    }
}

impl History {
    pub(super) fn add_write(&mut self, key: Key) -> WriteId {
        let (replies, is_repeated, acknowledgement) = Default::default();
        self.writes.push(WriteRecord { key, replies, is_repeated, acknowledgement });
        WriteId(self.writes.len() - 1)
    }
}

impl Index<WriteId> for History {
    type Output = WriteRecord;

    fn index(&self, id: WriteId) -> &WriteRecord {
        &self.writes[id.0]
    }
}

impl Simulation {
    pub(super) fn record_execution(
        &mut self,
        node: usize,
        id: WriteId,
        reply: &Value,
        is_repeated: bool,
    ) {
        self.trace(format_args!(
            "node {node} executes {id:?} after offset {}",
            self.nodes[node].log.len()
        ));
        let acknowledgement = self.describe_acknowledgement(node);
        let write = &mut self.history.writes[id.0];
        write.replies.push(reply.clone());
        write.is_repeated |= is_repeated;
        write.acknowledgement = acknowledgement;
    }

    pub(super) fn record_result(&mut self, index: usize, result: Option<CallResult>) {
        self.trace(format_args!(
            "call {index} ends: {:?}",
            result.as_ref().map(|it| it.as_ref().map(drop))
        ));
        let client = self.history.calls[index].client;
        if let Some(master) = self.clients[client].data.shared.topology().master() {
            let latest = self.describe_acknowledgement(get_index(master));
            for id in self.history.calls[index].operation.list_writes() {
                self.history.writes[id.0].acknowledgement.merge(latest);
            }
        }
        self.history.calls[index].outcome = Some(Outcome { ended_at: self.now, result });
    }
}
