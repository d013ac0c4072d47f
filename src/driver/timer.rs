//! The one timer of a connection.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use tokio::time::{Sleep, sleep_until};

/// Fires at the earliest registered deadline. Never rescheduled later, to limit timer-wheel
/// updates.
#[derive(Default)]
pub(super) struct DeadlineTimer {
    deadline: Option<Instant>,
    /// Created on first use: a driver is built on one thread, and may run on another.
    sleep: Option<Pin<Box<Sleep>>>,
}

impl DeadlineTimer {
    /// Wakes the task by `deadline`.
    pub(super) fn set_deadline(&mut self, deadline: Instant, cx: &mut Context<'_>) {
        if self.deadline.is_some_and(|registered| registered <= deadline) {
            return;
        }
        self.deadline = Some(deadline);
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(deadline.into())));
        sleep.as_mut().reset(deadline.into());
        if sleep.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    /// Ready once per deadline.
    pub(super) fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(sleep) = self.sleep.as_mut().filter(|_| self.deadline.is_some()) else {
            return Poll::Pending;
        };
        ready!(sleep.as_mut().poll(cx));
        self.deadline = None;
        Poll::Ready(())
    }
}
