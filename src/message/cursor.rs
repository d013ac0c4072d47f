//! Cursors that identify the server that issued them.
//!
//! A `SCAN` cursor is a position in one process's hash table. Any other process accepts it, and
//! silently skips keys. So callers get cursors with a hash of the server's id in bits 40 to 62,
//! which no table is large enough to need. Bit 63 stays clear for callers who parse an `i64`.

use std::hash::{BuildHasher, Hash};

use redis::Value;

use crate::address::{Address, RunId};

const CURSOR_BITS: u32 = 40;
const MAX_NODE_ID: u64 = (1 << 23) - 1;

/// Identifies one server process. No server has id 0, which is that of a cursor from elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CursorNodeId(u32);

impl CursorNodeId {
    pub(crate) fn from_run_id(run_id: &RunId) -> Self {
        Self::from_hash(run_id.as_str())
    }

    /// For a server whose ACL hides its run id.
    pub(crate) fn from_address(address: &Address) -> Self {
        Self::from_hash(address)
    }

    fn from_hash(identity: impl Hash) -> Self {
        let hash = foldhash::quality::FixedState::default().hash_one(identity);
        Self((hash % MAX_NODE_ID + 1) as u32)
    }

    /// Splits a caller's nonzero cursor into the node id and the server's own cursor.
    pub(super) fn split_cursor(cursor: u64) -> (Self, u64) {
        (Self((cursor >> CURSOR_BITS) as u32), cursor & ((1 << CURSOR_BITS) - 1))
    }

    /// Adds this id to the cursor in a `[cursor, items]` reply, unless the iteration has ended.
    pub(super) fn add_to_cursor(self, page: &mut Value) {
        if let Value::Array(parts) = page
            && let Some(Value::BulkString(digits)) = parts.first_mut()
            && let Ok(Ok(position @ 1..)) = str::from_utf8(digits).map(str::parse::<u64>)
        {
            *digits = (u64::from(self.0) << CURSOR_BITS | position).to_string().into_bytes();
        }
    }
}
