//! The idempotency options, in fixed sizes that keep `Options` small and `Copy`.

use std::{fmt, time::Duration};

use sha2::{Digest as _, Sha256};

/// The first 128 bits of a SHA-256 digest.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Digest(pub(crate) [u8; 16]);

impl Digest {
    pub(crate) const OF_EMPTY_INPUT: Self =
        Self(0xe3b0c442_98fc1c14_9afbf4c8_996fb924_u128.to_be_bytes());

    pub(crate) fn compute(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).first_chunk().copied().unwrap_or_default())
    }
}

/// A key with little entropy can be recovered from its digest.
impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<redacted>")
    }
}

/// Whole milliseconds, rounded up. Saturates at 40 bits, which is 34 years.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CompactDuration([u8; 5]);

impl From<Duration> for CompactDuration {
    fn from(duration: Duration) -> Self {
        let milliseconds = duration.as_nanos().div_ceil(1_000_000).min((1 << 40) - 1);
        Self(milliseconds.to_le_bytes().first_chunk().copied().unwrap_or_default())
    }
}

impl From<CompactDuration> for Duration {
    fn from(CompactDuration(low_bytes): CompactDuration) -> Self {
        let mut bytes = [0; 8];
        bytes[..low_bytes.len()].copy_from_slice(&low_bytes);
        Self::from_millis(u64::from_le_bytes(bytes))
    }
}

impl fmt::Debug for CompactDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Duration::from(*self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_rounds_up_to_milliseconds_and_saturates() {
        let convert = |duration| Duration::from(CompactDuration::from(duration)).as_millis();
        let durations =
            [Duration::ZERO, Duration::from_nanos(1), Duration::from_hours(24), Duration::MAX];
        assert_eq!(durations.map(convert), [0, 1, 86_400_000, (1 << 40) - 1]);
    }
}
