//! The memory of a client's pending requests, limited by `max_pending`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind};

/// Whoever completes a request releases its bytes, before the caller wakes.
pub(crate) struct PendingBytes {
    reserved: AtomicUsize,
    limit: usize,
}

impl PendingBytes {
    pub(super) fn new(limit: usize) -> Self {
        Self { reserved: AtomicUsize::new(0), limit }
    }

    /// A request that is the only one pending may exceed the limit.
    pub(crate) fn try_reserve(&self, bytes: usize) -> bool {
        let add =
            |reserved| (reserved == 0 || reserved + bytes <= self.limit).then(|| reserved + bytes);
        self.reserved.try_update(Relaxed, Relaxed, add).is_ok()
    }

    /// For a hedged read, whose original was accepted.
    pub(crate) fn reserve_over_limit(&self, bytes: usize) {
        self.reserved.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn release(&self, bytes: usize) {
        if bytes > 0 {
            self.reserved.fetch_sub(bytes, Relaxed);
        }
    }
}

#[cold]
pub(crate) fn build_overloaded_error() -> Error {
    let cause = "pending requests have reached `max_pending`: a node is slow or unreachable";
    Error::new(ErrorKind::Overloaded, cause)
}
