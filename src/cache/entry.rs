//! One cached reply.

use std::sync::Arc;

use redis::Value;
use smallvec::SmallVec;

use super::{
    Source, Timestamp,
    versions::{Version, Versions},
};
use crate::{
    command::Commands,
    config::{Consistency, ReadFrom},
    routing::ReadCriteria,
};

/// The header and the granularity of an allocation, in common allocators.
const ALLOCATION_OVERHEAD_BYTES: usize = 16;

/// Inline for keys of ordinary length, which saves a hit one CPU cache miss.
pub(super) type CommandBytes = SmallVec<u8, 56>;

#[derive(Clone)]
pub(crate) struct Entry {
    /// The encoded command that `value` answers.
    pub(super) command: CommandBytes,
    pub(crate) value: Value,
    pub(super) freshness: Freshness,
    /// Recorded before the fill was sent.
    pub(super) version: Version,
    pub(super) expires_at: Timestamp,
    pub(super) source: Arc<Source>,
    /// The memory of its allocations.
    pub(super) byte_count: usize,
}

/// What a read requires of its node. An entry serves reads that require no more than its fill did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Freshness {
    Eventual,
    InSync,
    Master,
}

impl Freshness {
    #[inline]
    pub(crate) fn from_criteria(criteria: &ReadCriteria) -> Self {
        match (criteria.read_from, criteria.consistency) {
            (ReadFrom::Master, _) => Self::Master,
            (_, Consistency::Eventual) => Self::Eventual,
            (_, Consistency::ReadYourWrites) => Self::InSync,
        }
    }
}

impl Entry {
    /// The memory of an entry for `command` and a clone of `value`.
    pub(super) fn estimate_bytes(command: &[u8], value: &Value) -> usize {
        let reference_counts = 2 * size_of::<usize>();
        let is_inline = command.len() <= CommandBytes::inline_size();
        estimate_allocation(reference_counts + size_of::<Self>())
            + if is_inline { 0 } else { estimate_allocation(command.len()) }
            + estimate_heap_bytes(value)
    }

    #[inline]
    pub(super) fn can_answer(
        &self,
        command: &[u8],
        freshness: Freshness,
        versions: &Versions,
        now: Timestamp,
    ) -> bool {
        *self.command == *command
            && self.freshness >= freshness
            && now < self.expires_at
            && self.source.is_valid(now)
            && versions.is_current(self.version, self.source.get_passed_fence_count())
    }

    pub(crate) fn get_command_name(&self) -> &'static str {
        Commands(&self.command).flatten().next().map_or("the command", |command| command.name())
    }
}

fn estimate_heap_bytes(value: &Value) -> usize {
    match value {
        Value::BulkString(bytes) => estimate_allocation(bytes.len()),
        Value::SimpleString(text) | Value::VerbatimString { text, .. } => {
            estimate_allocation(text.len())
        }
        Value::Array(items) | Value::Set(items) => {
            estimate_allocation(size_of_val(&**items))
                + items.iter().map(estimate_heap_bytes).sum::<usize>()
        }
        Value::Map(pairs) => {
            let items = pairs.iter().flat_map(|(key, value)| [key, value]);
            estimate_allocation(size_of_val(&**pairs))
                + items.map(estimate_heap_bytes).sum::<usize>()
        }
        _ => 0,
    }
}

fn estimate_allocation(len: usize) -> usize {
    len.next_multiple_of(ALLOCATION_OVERHEAD_BYTES) + ALLOCATION_OVERHEAD_BYTES
}
