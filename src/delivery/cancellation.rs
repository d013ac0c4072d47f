//! Keeps a cancelled blocking command from consuming what this client writes next.
//!
//! The server serves a blocked connection until it notices that the connection has closed. So a
//! write waits until the server has closed the connection of every call cancelled before it.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
};

use crate::mutex::lock;

/// Numbers a client's cancelled calls, and knows which of them a server may still serve.
#[derive(Default)]
pub(crate) struct Cancellations {
    in_progress: Mutex<BTreeSet<u64>>,
    /// Both change only under the lock, and are read without it.
    begun: AtomicU64,
    ended: AtomicU64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct CancellationCounts {
    /// How many calls have been cancelled.
    pub(crate) begun: u64,
    /// How many of those, counting from the first, no server will serve.
    pub(crate) ended: u64,
}

/// Belongs to one blocking call. Dropping it ends the cancellation.
pub(crate) struct CancellationGuard {
    cancellations: Arc<Cancellations>,
    /// Whether the command takes data, so that writes must wait for its cancellation.
    has_effect: bool,
    state: Mutex<GuardState>,
}

enum GuardState {
    /// The waker is that of the connection's task.
    Blocking(Option<Waker>),
    Cancelling(Option<u64>),
    Ended,
}

impl Cancellations {
    pub(crate) fn create_guard(self: &Arc<Self>, has_effect: bool) -> Box<CancellationGuard> {
        let state = Mutex::new(GuardState::Blocking(None));
        Box::new(CancellationGuard { cancellations: Arc::clone(self), has_effect, state })
    }

    #[inline]
    pub(crate) fn get_counts(&self) -> CancellationCounts {
        CancellationCounts { begun: self.begun.load(SeqCst), ended: self.ended.load(SeqCst) }
    }

    fn begin(&self) -> u64 {
        let mut in_progress = lock(&self.in_progress);
        let number = self.begun.fetch_add(1, SeqCst);
        in_progress.insert(number);
        number
    }

    fn end(&self, number: u64) {
        let mut in_progress = lock(&self.in_progress);
        in_progress.remove(&number);
        let oldest = in_progress.first().copied().unwrap_or_else(|| self.begun.load(SeqCst));
        self.ended.store(oldest, SeqCst);
    }
}

impl CancellationGuard {
    pub(super) fn begin(&self) {
        let mut state = lock(&self.state);
        if let GuardState::Blocking(waker) = &mut *state {
            let waker = waker.take();
            *state = GuardState::Cancelling(self.has_effect.then(|| self.cancellations.begin()));
            drop(state);
            waker.into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn poll_begun(&self, cx: &Context<'_>) -> Poll<()> {
        match &mut *lock(&self.state) {
            GuardState::Blocking(waker) => *waker = Some(cx.waker().clone()),
            GuardState::Cancelling(_) => return Poll::Ready(()),
            GuardState::Ended => {}
        }
        Poll::Pending
    }

    pub(super) fn end(&self) {
        let state = std::mem::replace(&mut *lock(&self.state), GuardState::Ended);
        if let GuardState::Cancelling(Some(number)) = state {
            self.cancellations.end(number);
        }
    }
}

impl Drop for CancellationGuard {
    fn drop(&mut self) {
        self.end();
    }
}
