//! How long a holder may rely on its lock, and when to renew it. No I/O and no clock.

use std::time::{Duration, Instant};

/// Measured from when the last confirmed acquire or renewal was sent, which is never later than
/// when the server started the TTL.
#[derive(Clone, Copy, Debug)]
pub(super) struct Validity {
    sent_at: Instant,
    ttl: Duration,
}

impl Validity {
    pub(super) fn new(sent_at: Instant, ttl: Duration) -> Self {
        Self { sent_at, ttl }
    }

    pub(super) fn renews_at(self) -> Instant {
        self.sent_at + self.ttl / 3
    }

    /// A tenth of the TTL before the key expires: the margin for clock error and timer latency.
    pub(super) fn expires_at(self) -> Instant {
        self.sent_at + (self.ttl - self.ttl / 10)
    }

    /// Applies a confirmed renewal. Expiry is final, because the holder may have observed it.
    pub(super) fn extend(self, sent_at: Instant, now: Instant) -> Option<Self> {
        (now < self.expires_at()).then_some(Self { sent_at, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_counts_from_its_send_time_and_cannot_undo_expiry() {
        let start = Instant::now();
        let add_seconds = |seconds| start + Duration::from_secs(seconds);
        let validity = Validity::new(start, Duration::from_secs(30));
        assert_eq!(validity.renews_at(), add_seconds(10));
        assert_eq!(validity.expires_at(), add_seconds(27));

        let extended = validity.extend(add_seconds(10), add_seconds(26)).unwrap();
        assert_eq!(extended.expires_at(), add_seconds(37));
        assert!(validity.extend(add_seconds(10), add_seconds(27)).is_none());
    }
}
