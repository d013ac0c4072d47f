//! The rate limiter's arithmetic, in integers that a Lua double holds exactly.

use std::time::Duration;

use crate::{
    coordination::validate_duration,
    error::{Error, ErrorKind},
};

/// The sum of two fractions must stay below 2^53. Capping `limit` changes no decision: a burst of
/// this size takes 142 years at a million requests a second.
const MAX_SCRIPT_LIMIT: u64 = 1 << 52;

/// As Lua's `struct.pack('>d')` encodes it.
type PackedDouble = [u8; 8];

/// A validated `limit` per `period`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Quota {
    limit: u64,
    /// Rounded up to the resolution of the server's clock.
    period_micros: u64,
}

/// The result of [`RateLimiter::check_key`](super::RateLimiter::check_key).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the request may have been denied"]
pub struct RateLimitDecision {
    remaining: u64,
    retry_after: Duration,
}

impl RateLimitDecision {
    /// Whether the request is within the limit. Only allowed requests are counted.
    pub fn is_allowed(&self) -> bool {
        self.retry_after.is_zero()
    }

    /// The time until a request for this key can be allowed. Zero if this one was.
    pub fn retry_after(&self) -> Duration {
        self.retry_after
    }

    /// How many more requests for this key would be allowed immediately.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }
}

impl Quota {
    pub(super) fn new(limit: u64, period: Duration) -> Result<Self, Error> {
        if limit == 0 {
            let cause = "the rate limiter's limit must be above zero, got 0";
            return Err(Error::new(ErrorKind::Config, cause));
        }
        validate_duration("the rate limiter's period", period)?;
        Ok(Self { limit, period_micros: round_up_to_micros(period) as u64 })
    }

    /// The `ARGV` of `gcra.lua`.
    pub(super) fn to_script_argument(self) -> [PackedDouble; 4] {
        let (limit, period) = (self.script_limit(), self.period_micros);
        [limit, period, period / limit, period % limit].map(pack_double)
    }

    /// Interprets the reply of `gcra.lua`: a backlog of `micros + fraction / limit` microseconds.
    pub(super) fn decode_reply(self, reply: [u8; 16]) -> RateLimitDecision {
        let reply = u128::from_be_bytes(reply);
        let [micros, fraction] = [reply >> 64, reply].map(|it| f64::from_bits(it as u64) as u64);
        let excess_micros =
            micros.saturating_add(u64::from(fraction > 0)).saturating_sub(self.period_micros);
        if excess_micros > 0 {
            return RateLimitDecision {
                remaining: 0,
                retry_after: Duration::from_micros(excess_micros),
            };
        }
        let backlog = u128::from(micros) * u128::from(self.script_limit()) + u128::from(fraction);
        let request_count = backlog.div_ceil(self.period_micros.into()) as u64;
        RateLimitDecision {
            remaining: self.limit.saturating_sub(request_count),
            retry_after: Duration::ZERO,
        }
    }

    fn script_limit(self) -> u64 {
        self.limit.min(MAX_SCRIPT_LIMIT)
    }
}

fn pack_double(integer: u64) -> PackedDouble {
    (integer as f64).to_be_bytes()
}

pub(super) fn round_up_to_micros(duration: Duration) -> u128 {
    duration.as_nanos().div_ceil(1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_of_a_microsecond_decides_at_the_boundary() {
        let quota = Quota::new(3, Duration::from_secs(1)).unwrap();
        assert_eq!(quota.to_script_argument(), [3, 1_000_000, 333_333, 1].map(pack_double));
        let cases = [
            ((333_333, 1), (true, 2, 0)),
            ((333_333, 2), (true, 1, 0)),
            ((1_000_000, 0), (true, 0, 0)),
            ((1_000_000, 1), (false, 0, 1)),
            ((1_333_333, 1), (false, 0, 333_334)),
        ];
        for ((micros, fraction), expected) in cases {
            let reply = [micros, fraction].map(pack_double).concat();
            let decision = quota.decode_reply(reply.try_into().unwrap());
            let retry_micros = decision.retry_after().as_micros();
            assert_eq!((decision.is_allowed(), decision.remaining(), retry_micros), expected);
        }
    }
}
