//! A fill: what to send for a miss, and what to store of its replies.

use std::{slice, sync::Arc, time::Duration};

use redis::Value;
use smallvec::SmallVec;

use super::{
    Cache, Entry, FillOrigin, Freshness, Miss, Source, Timestamp,
    read::{ReadKind, encode_command},
    versions::Version,
};
use crate::{
    command::Commands,
    message::{KeyHash, Query, Shape},
    resp::Arguments,
};

/// The replies of `PTTL` and `HPTTL` that are not a TTL.
const NO_TTL: i64 = -1;
const NOT_FOUND: i64 = -2;

/// The request for one miss: a `PTTL` for each key, and then the read.
///
/// In that order, a key that expires in between gives an entry that has already expired. Any other
/// change in between is invalidated, since `PTTL` makes the server track its key.
pub(crate) struct FillPlan {
    pipeline: Vec<u8>,
    /// Where the read starts in `pipeline`.
    command_offset: usize,
    kind: ReadKind,
    pub(crate) freshness: Freshness,
    versions: SmallVec<Version, 1>,
}

/// A fill's value, and what decides whether it can be stored.
pub(crate) struct FillReply {
    pub(crate) value: Value,
    pub(crate) source: Arc<Source>,
    /// For each key. `None` if its value cannot be cached.
    expiries: SmallVec<Option<Timestamp>, 1>,
}

impl FillPlan {
    /// Must precede the routing of the fill. Then each write of this client either changes a
    /// version that this records, or is on the node that the fill is sent to.
    pub(crate) fn new(miss: &Miss<'_>, freshness: Freshness, cache: &Cache) -> Self {
        let (command, keys) = (miss.read.command.packed(), miss.keys.iter().copied());
        let mut pipeline = Vec::with_capacity(2 * command.len() + 16 * keys.len());
        keys.clone().for_each(|key| encode_command("PTTL", [key], &mut pipeline));
        let command_offset = pipeline.len();
        match miss.read.kind {
            ReadKind::MultiGet => encode_command("MGET", keys.clone(), &mut pipeline),
            _ => pipeline.extend_from_slice(command),
        }
        let versions = keys.map(|key| cache.versions.get_version(KeyHash::from_key(key))).collect();
        Self { pipeline, command_offset, kind: miss.read.kind, freshness, versions }
    }

    pub(crate) fn get_command(&self) -> &[u8] {
        &self.pipeline[self.command_offset..]
    }

    pub(crate) fn build_query(&self) -> Query {
        Query::from_packed(&self.pipeline, Shape::RawPipeline)
    }

    /// Whether `other` is the same read, with no invalidation between the two.
    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        self.pipeline == other.pipeline && self.versions == other.versions
    }

    /// Whether none of its keys has been invalidated since it was made.
    pub(crate) fn is_unchanged(&self, cache: &Cache) -> bool {
        !self.versions.iter().any(|version| cache.versions.is_invalidated(*version))
    }

    /// `None` if the server answered the read with an error.
    pub(crate) fn parse_reply(
        &self,
        replies: Value,
        origin: FillOrigin,
        cache: &Cache,
    ) -> Option<FillReply> {
        let mut replies = replies.into_sequence().ok()?;
        let mut value = replies.pop()?.extract_error().ok()?;
        if cache.uses_resp2 {
            value = convert_to_resp2(value, self.kind);
        }
        let started_at = cache.to_timestamp(origin.started_at);
        let get_expiry = |(index, ttl): (usize, &Value)| match ttl {
            Value::Int(NOT_FOUND) => Some(started_at + cache.ttl),
            // `MGET` gives nil for a key of another type, where `GET` gives an error.
            _ if matches!(self.get_key_value(&value, index)?, Value::Nil)
                && self.kind == ReadKind::MultiGet =>
            {
                None
            }
            ttl => Some(started_at + parse_ttl(ttl)?.min(cache.ttl)),
        };
        let expiries = replies.iter().enumerate().map(get_expiry).collect();
        Some(FillReply { value, source: origin.source, expiries })
    }

    /// The `HPTTL` that must be sent to the same source before `reply` can be stored, if any.
    pub(crate) fn build_field_ttl_query(&self, reply: &FillReply, cache: &Cache) -> Option<Query> {
        if !reply.source.has_field_ttls
            || !matches!(
                self.kind,
                ReadKind::NamedFields | ReadKind::FieldList | ReadKind::FieldMap
            )
        {
            return None;
        }
        let mut arguments = self.iter_arguments();
        let key = arguments.next()?;
        let fields = list_existing_fields(self.kind, arguments, &reply.value);
        if fields.is_empty() || get_storable_size(self.get_command(), &reply.value, cache).is_none()
        {
            return None;
        }
        let (count, mut command) = (fields.len().to_string(), Vec::new());
        let arguments = [key, b"FIELDS", count.as_bytes()].into_iter().chain(fields);
        encode_command("HPTTL", arguments, &mut command);
        Some(Query::from_packed(&command, Shape::RawCommand))
    }

    /// Stores an entry for each key that has not been invalidated.
    pub(crate) fn store_reply(&self, reply: &FillReply, cache: &Cache) {
        let keys = self.iter_arguments().zip(&self.versions).zip(&reply.expiries);
        for (index, ((key, &version), &expiry)) in keys.enumerate() {
            let mut command = SmallVec::<u8, 128>::new();
            match self.kind {
                ReadKind::MultiGet => encode_command("GET", [key], &mut command),
                _ => command.extend(self.get_command()),
            }
            if let Some(expires_at) = expiry
                && let Some(value) = self.get_key_value(&reply.value, index)
                && let Some(byte_count) = get_storable_size(&command, value, cache)
                && !cache.versions.is_invalidated(version)
            {
                cache.store.insert(Entry {
                    command: command.as_slice().into(),
                    value: value.clone(),
                    freshness: self.freshness,
                    version,
                    expires_at,
                    source: Arc::clone(&reply.source),
                    byte_count,
                });
            }
        }
    }

    fn iter_arguments(&self) -> Arguments<'_> {
        let command = Commands(self.get_command()).flatten().next();
        command.map_or(Arguments(&[]), |command| command.iter_arguments_from(1))
    }

    /// The part of `value` that belongs to the key at `index`.
    fn get_key_value<'a>(&self, value: &'a Value, index: usize) -> Option<&'a Value> {
        if self.kind == ReadKind::MultiGet { value.as_sequence()?.get(index) } else { Some(value) }
    }
}

impl FillReply {
    /// Applies the reply to [`FillPlan::build_field_ttl_query`], which was sent after `started_at`.
    pub(crate) fn apply_field_ttls(&mut self, ttls: &Value, started_at: Timestamp) {
        // A field that is no longer found has expired since the read.
        let ttls = ttls.as_sequence().unwrap_or_default().iter().map(parse_ttl);
        let field_expiry = ttls.min().flatten().map(|ttl| started_at + ttl);
        self.expiries.iter_mut().for_each(|expiry| *expiry = field_expiry.min(*expiry));
    }

    pub(crate) fn is_unexpired(&self, now: Timestamp) -> bool {
        self.expiries.iter().all(|expiry| Some(now) < *expiry)
    }
}

fn get_storable_size(command: &[u8], value: &Value, cache: &Cache) -> Option<usize> {
    Some(Entry::estimate_bytes(command, value))
        .filter(|it| *it <= cache.store.get_max_entry_bytes())
}

/// `None` for what does not exist, and for an error.
fn parse_ttl(reply: &Value) -> Option<Duration> {
    match *reply {
        Value::Int(NO_TTL) => Some(Duration::MAX),
        Value::Int(milliseconds) => milliseconds.try_into().ok().map(Duration::from_millis),
        _ => None,
    }
}

/// The hash fields whose expiry would change `value`.
fn list_existing_fields<'a>(
    kind: ReadKind,
    named_fields: Arguments<'a>,
    value: &'a Value,
) -> Vec<&'a [u8]> {
    let get_bytes = |field: &'a Value| match field {
        Value::BulkString(bytes) => Some(bytes.as_slice()),
        _ => None,
    };
    let values = if let Value::Array(values) = value { values } else { slice::from_ref(value) };
    match (kind, value) {
        (_, Value::Map(pairs)) => pairs.iter().filter_map(|(field, _)| get_bytes(field)).collect(),
        (ReadKind::FieldMap, _) => values.iter().step_by(2).filter_map(get_bytes).collect(),
        (ReadKind::FieldList, _) => values.iter().filter_map(get_bytes).collect(),
        _ => (named_fields.zip(values))
            .filter(|(_, value)| !matches!(value, Value::Nil | Value::Int(0)))
            .map(|(field, _)| field)
            .collect(),
    }
}

/// Tracking needs RESP3. The decoder has already kept doubles as the strings that RESP2 has.
fn convert_to_resp2(value: Value, kind: ReadKind) -> Value {
    match value {
        Value::Set(items) => Value::Array(items),
        Value::Map(pairs) => Value::Array(pairs.into_iter().flat_map(<[_; 2]>::from).collect()),
        Value::Array(items)
            if kind == ReadKind::ScoredRange && matches!(items[..], [Value::Array(_), ..]) =>
        {
            let pairs = items.into_iter().filter_map(|pair| pair.into_sequence().ok());
            Value::Array(pairs.flatten().collect())
        }
        value => value,
    }
}
