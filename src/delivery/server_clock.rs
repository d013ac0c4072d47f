//! Converts local instants to a server's clock, from a reply to `TIME`.

use std::time::{Duration, Instant};

use redis::Value;

use crate::{
    error::{Error, ErrorKind, TransientError, redact_server_error},
    message::ServerTime,
};

pub(super) const TIME_COMMAND: &[u8] = b"*1\r\n$4\r\nTIME\r\n";

/// Limits the effect of drift, and of a step of the server's clock.
const MAX_SAMPLE_AGE: Duration = Duration::from_secs(10);

/// An estimated deadline is early by up to the sample's round trip. The clock is sampled again if
/// that round trip exceeds the request's `lifetime` divided by this.
const MAX_ROUND_TRIP_DIVISOR: u32 = 8;

/// One reply to `TIME`.
#[derive(Clone, Copy)]
pub(super) struct ClockSample {
    unix_time: Duration,
    requested_at: Instant,
    received_at: Instant,
}

impl ClockSample {
    pub(super) fn parse(reply: Value, requested_at: Instant, now: Instant) -> Result<Self, Error> {
        if let Value::ServerError(error) = reply {
            if TransientError::from_reply(&error).is_some() {
                return Err(Error::server(error));
            }
            let cause = format!(
                "cannot read the server's clock ({}): grant the data nodes' user `+time`",
                redact_server_error(&error)
            );
            return Err(Error::new(ErrorKind::Auth, cause));
        }
        let (seconds, microseconds): (u64, u32) = redis::from_redis_value(reply)
            .map_err(|_| Error::new(ErrorKind::Protocol, "the reply to TIME is malformed"))?;
        let unix_time =
            Duration::from_secs(seconds).saturating_add(Duration::from_micros(microseconds.into()));
        Ok(Self { unix_time, requested_at, received_at: now })
    }

    /// The server's time `lifetime` after `started_at`, or earlier by at most the sample's round
    /// trip. `None` if a new sample would be significantly more accurate.
    pub(super) fn estimate_deadline(
        &self,
        started_at: Instant,
        lifetime: Duration,
    ) -> Option<ServerTime> {
        let is_accurate = started_at - self.received_at < MAX_SAMPLE_AGE
            && self.received_at - self.requested_at <= lifetime / MAX_ROUND_TRIP_DIVISOR;
        let remaining = (started_at + lifetime) - self.received_at;
        let deadline = self.unix_time.saturating_add(remaining).as_millis();
        (is_accurate || started_at <= self.requested_at)
            .then(|| ServerTime(u64::try_from(deadline).unwrap_or(u64::MAX)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_is_on_the_server_clock_and_needs_an_accurate_sample() {
        let origin = Instant::now();
        let get_instant = |milliseconds| origin + Duration::from_millis(milliseconds);
        let reply = Value::Array(vec![Value::Int(1000), Value::Int(500_000)]);
        let sample = ClockSample::parse(reply, get_instant(0), get_instant(100)).unwrap();
        let estimate = |started_at, lifetime| {
            sample.estimate_deadline(get_instant(started_at), Duration::from_millis(lifetime))
        };
        assert_eq!(estimate(300, 5000), Some(ServerTime(1_005_700)));
        assert_eq!(estimate(0, 400), Some(ServerTime(1_000_800)), "no later sample is better");
        assert_eq!(estimate(300, 400), None, "the round trip is too long");
        assert_eq!(estimate(20_000, 5000), None, "the sample is too old");
    }
}
