//! A `ConnectionDriver` on a tokio runtime: it adds the timer and the snapshot's wake-ups.

use std::task::{Context, Poll};

use futures_util::StreamExt;
use tokio_stream::wrappers::WatchStream;

use super::{ConnectionDriver, connection::Progress, timer::DeadlineTimer};

/// How much one poll does before other tasks run.
const MAX_STEPS_PER_POLL: usize = 4;

/// Its owner calls [`Self::poll_io`], handles the reroutes, and ends with [`Self::finish_poll`].
pub(crate) struct AsyncDriver {
    pub(crate) inner: ConnectionDriver,
    timer: DeadlineTimer,
    /// Polled only while a read waits, so that a probe round wakes no other connection.
    probation_changes: WatchStream<()>,
    /// Last, because its drop tells a shutdown that the socket is closed.
    changes: WatchStream<()>,
}

impl AsyncDriver {
    pub(crate) fn new(inner: ConnectionDriver) -> Self {
        let shared = &inner.data().shared;
        let probation_changes = WatchStream::from_changes(shared.subscribe_to_probation_changes());
        let changes = WatchStream::from_changes(shared.subscribe_to_changes());
        Self { inner, timer: DeadlineTimer::default(), probation_changes, changes }
    }

    /// Returns whether the timer has fired.
    pub(crate) fn poll_io(&mut self, cx: &mut Context<'_>) -> bool {
        while let Poll::Ready(Some(())) = self.changes.poll_next_unpin(cx) {}
        let has_expired = self.timer.poll_expired(cx).is_ready();
        if has_expired {
            self.inner.handle_timeout()
        } else {
            self.inner.refresh()
        }
        for _ in 0..MAX_STEPS_PER_POLL {
            match self.inner.poll_step(cx) {
                Progress::Idle => return has_expired,
                Progress::Continue => {}
                Progress::Yield => break,
            }
        }
        cx.waker().wake_by_ref();
        has_expired
    }

    /// Wakes the callers of completed requests, and sets the timer.
    pub(crate) fn finish_poll(&mut self, cx: &mut Context<'_>) {
        if self.inner.has_waiting_read() && self.probation_changes.poll_next_unpin(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        self.inner.flush_outputs();
        if let Some(deadline) = self.inner.poll_timeout() {
            self.timer.set_deadline(deadline, cx);
        }
    }

    /// Moves to the calling thread's runtime.
    pub(crate) fn register_with_runtime(&mut self) {
        self.timer = DeadlineTimer::default();
        self.inner.register_with_runtime();
    }
}
