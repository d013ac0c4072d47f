//! Which reads are cached, and how `MGET` is split by key.

use redis::Value;
use smallvec::SmallVec;

use super::CacheLookup;
use crate::{
    command::Command,
    message::Payload,
    resp::{write_bulk, write_header},
};

/// A fill copies its command, and an entry stores it.
const MAX_COMMAND_BYTES: usize = 256 << 10;

/// A command whose reply changes only if the server invalidates one of its keys, or a TTL passes.
#[derive(Clone, Copy)]
pub(crate) struct CacheableRead<'a> {
    pub(super) command: Command<'a>,
    pub(super) kind: ReadKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadKind {
    Plain,
    /// `MGET`. Each key has the entry of its `GET`.
    MultiGet,
    /// The reply depends on the TTLs of the hash fields that the command names.
    NamedFields,
    /// The reply lists hash fields, and depends on their TTLs.
    FieldList,
    /// As `FieldList`, with the value of each field.
    FieldMap,
    /// `WITHSCORES` gives an array of pairs under RESP3, and a flat one under RESP2.
    ScoredRange,
}

/// What the cache lacks of a read.
pub(crate) struct Miss<'a> {
    pub(super) read: CacheableRead<'a>,
    pub(super) keys: SmallVec<&'a [u8], 1>,
    /// For `MGET`, the cached value of each key. Otherwise empty.
    pub(crate) cached_values: Vec<Option<Value>>,
}

impl<'a> CacheableRead<'a> {
    pub(crate) fn parse(payload: &'a Payload) -> Option<Self> {
        let command = payload.commands().next()?;
        // `EXISTS`, `TYPE`, `HLEN` and `HVALS` depend on the TTLs of fields that they do not show.
        let kind = match command.name() {
            "GET" | "GETRANGE" | "STRLEN" | "GETBIT" | "BITCOUNT" | "BITPOS" | "BITFIELD_RO"
            | "LINDEX" | "LLEN" | "LPOS" | "LRANGE" | "SCARD" | "SISMEMBER" | "SMEMBERS"
            | "SMISMEMBER" | "ZCARD" | "ZCOUNT" | "ZLEXCOUNT" | "ZMSCORE" | "ZRANGEBYLEX"
            | "ZRANK" | "ZREVRANGEBYLEX" | "ZREVRANK" | "ZSCORE" => ReadKind::Plain,
            "MGET" => ReadKind::MultiGet,
            "HGET" | "HMGET" | "HEXISTS" | "HSTRLEN" => ReadKind::NamedFields,
            "HKEYS" => ReadKind::FieldList,
            "HGETALL" => ReadKind::FieldMap,
            "ZRANGE" | "ZRANGEBYSCORE" | "ZREVRANGE" | "ZREVRANGEBYSCORE" => ReadKind::ScoredRange,
            _ => return None,
        };
        let has_key = command.iter_arguments_from(1).next().is_some();
        (has_key && payload.bytes.len() <= MAX_COMMAND_BYTES).then_some(Self { command, kind })
    }

    pub(crate) fn is_multi_get(&self) -> bool {
        self.kind == ReadKind::MultiGet
    }

    /// For a read of one key that has no valid entry.
    pub(crate) fn into_miss(self) -> Miss<'a> {
        let keys = self.command.iter_arguments_from(1).take(1).collect();
        Miss { read: self, keys, cached_values: Vec::new() }
    }

    /// Looks up each key of an `MGET`.
    pub(crate) fn find_each_key(self, lookup: &mut CacheLookup<'_>) -> Miss<'a> {
        let (mut keys, mut get) = (SmallVec::new(), SmallVec::<u8, 128>::new());
        let arguments = self.command.iter_arguments_from(1);
        let mut cached_values = Vec::with_capacity(arguments.clone().count());
        for key in arguments {
            get.clear();
            encode_command("GET", [key], &mut get);
            let hash = lookup.cache.hash_command(&get);
            let entry = lookup.find_local(&get, hash).or_else(|| lookup.find_shared(&get, hash));
            if entry.is_none() {
                keys.push(key);
            }
            cached_values.push(entry.map(|entry| entry.value.clone()));
        }
        Miss { read: self, keys, cached_values }
    }
}

impl Miss<'_> {
    pub(crate) fn key_count(&self) -> usize {
        self.keys.len()
    }

    pub(crate) fn count_cached_keys(&self) -> usize {
        self.cached_values.len().saturating_sub(self.keys.len())
    }
}

/// The reply to a read, from [`Miss::cached_values`] and the reply for the other keys.
pub(crate) fn merge_values(cached_values: Vec<Option<Value>>, fetched: Value) -> Value {
    if cached_values.is_empty() {
        return fetched;
    }
    let mut fetched = fetched.into_sequence().unwrap_or_default().into_iter();
    let values = cached_values.into_iter().map(|it| it.or_else(|| fetched.next()));
    Value::Array(values.map(Option::unwrap_or_default).collect())
}

pub(super) fn encode_command<'a>(
    name: &'a str,
    arguments: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>,
    output: &mut impl Extend<u8>,
) {
    let arguments = [name.as_bytes()].into_iter().chain(arguments);
    write_header(output, b'*', arguments.clone().count());
    arguments.for_each(|argument| write_bulk(output, argument));
}
