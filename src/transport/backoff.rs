//! Exponential backoff between connection attempts.

use std::time::Duration;

const INITIAL_DELAY: Duration = Duration::from_millis(10);

/// Doubles the delay up to `limit`. Jitter also applies at `limit`, so that processes do not
/// reconnect simultaneously.
pub(crate) struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    pub(crate) fn with_max_delay(limit: Duration) -> Self {
        Self { next: INITIAL_DELAY.min(limit), limit }
    }

    pub(crate) fn reset(&mut self) {
        *self = Self::with_max_delay(self.limit);
    }

    pub(crate) fn next_delay(&mut self) -> Duration {
        let upper_bound = self.next;
        self.next = upper_bound.saturating_mul(2).min(self.limit);
        rand::random_range(upper_bound / 2..=upper_bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_the_limit_and_never_exceed_it() {
        let limit = Duration::from_secs(1);
        let mut backoff = Backoff::with_max_delay(limit);
        let delays: Vec<_> = (0..100).map(|_| backoff.next_delay()).collect();
        assert!(delays[0] <= INITIAL_DELAY);
        assert!(delays[10..].iter().all(|delay| (limit / 2..=limit).contains(delay)));
        assert!(delays[10..].iter().any(|delay| *delay != delays[10]));
        backoff.reset();
        assert!(backoff.next_delay() <= INITIAL_DELAY);
    }
}
