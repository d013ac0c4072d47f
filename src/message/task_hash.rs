//! Identifies the task that creates or sends a message.

use std::{hash::BuildHasher, num::NonZeroU32};

/// A hash of a tokio task's id. All callers outside a task count as one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TaskHash(NonZeroU32);

impl TaskHash {
    #[inline]
    pub(crate) fn current() -> Self {
        let hash = foldhash::quality::FixedState::default().hash_one(tokio::task::try_id());
        Self(NonZeroU32::new(hash as u32).unwrap_or(NonZeroU32::MAX))
    }

    /// An index below `len`.
    #[inline]
    pub(crate) fn get_index(self, len: usize) -> usize {
        self.0.get() as usize % len
    }
}
