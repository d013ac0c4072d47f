//! The metrics of a drill, and the limits on them.

use std::{collections::BTreeMap, fmt};

pub type Findings = BTreeMap<Metric, f64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Metric {
    /// Acknowledged writes that the final master lacks.
    Lost,
    Duplicated,
    /// Acknowledged writes that the final master holds after a later one.
    Reordered,
    /// Writes that were reported as not executed, but were executed.
    MisreportedUnexecuted,
    FailedWrites,
    /// Failed writes that were not in flight during a fault.
    UnexpectedlyFailed,
    FailedReads,
    IncorrectReads,
    SlowestRead,
    SlowestWrite,
    /// Writes that began after the first `+switch-master`, and reached the old master.
    SentToOldMaster,
    /// From the first `+switch-master` to the first acknowledged write that was not lost.
    Resumed,
    /// From a replica being ready to its first read.
    Rejoined,
    OnReplicas,
    /// The difference between the highest and lowest replica read count, relative to their mean.
    Imbalance,
    /// Acknowledged writes that were then read back.
    Pairs,
    /// Pairs whose read missed an acknowledged write.
    StalePairs,
    LockAcquisitions,
    /// Acquisitions that began while another guard still reported that it held the lock.
    LockOverlaps,
    /// Fencing tokens that were not greater than every earlier one.
    TokenRegressions,
    /// Requests that the rate limiter allowed.
    Admissions,
    /// The most that the admissions of any interval exceeded the limiter's bound by.
    ExcessAdmissions,
    /// Reads of another client's keys that the cache answered.
    CacheHits,
    /// The longest that a value from a client with a cache had been overwritten.
    Staleness,
}

impl Metric {
    /// The metrics computed from the list of numbered writes.
    pub const LIST_METRICS: [Self; 4] =
        [Self::Lost, Self::Duplicated, Self::Reordered, Self::MisreportedUnexecuted];

    /// The metrics computed from write-then-read pairs.
    pub const PAIR_METRICS: [Self; 2] = [Self::Pairs, Self::StalePairs];

    pub fn title(self) -> &'static str {
        match self {
            Self::Lost => "lost",
            Self::Duplicated => "duplicated",
            Self::Reordered => "reordered",
            Self::MisreportedUnexecuted => "executed but reported unexecuted",
            Self::FailedWrites => "failed writes",
            Self::UnexpectedlyFailed => "failed though not in flight",
            Self::FailedReads => "failed reads",
            Self::IncorrectReads => "incorrect reads",
            Self::SlowestRead => "slowest read (ms)",
            Self::SlowestWrite => "slowest write (ms)",
            Self::SentToOldMaster => "sent to the old master",
            Self::Resumed => "writes resumed (ms)",
            Self::Rejoined => "read again (ms)",
            Self::OnReplicas => "reads on replicas (%)",
            Self::Imbalance => "imbalance (%)",
            Self::Pairs => "pairs",
            Self::StalePairs => "stale",
            Self::LockAcquisitions => "lock acquisitions",
            Self::LockOverlaps => "overlapping lock holders",
            Self::TokenRegressions => "non-increasing fencing tokens",
            Self::Admissions => "rate limiter admissions",
            Self::ExcessAdmissions => "admissions above the limit",
            Self::CacheHits => "cache hits",
            Self::Staleness => "stalest cached read (ms)",
        }
    }
}

/// Formats `value` with at most one decimal. Infinity means that the event never occurred.
pub fn format_value(value: f64) -> String {
    if value.is_infinite() {
        "never".to_owned()
    } else {
        ((value * 10.0).round() / 10.0).to_string()
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Limit {
    AtMost(Metric, f64),
    AtLeast(Metric, f64),
}

impl Limit {
    pub const fn none(metric: Metric) -> Self {
        Self::AtMost(metric, 0.0)
    }

    pub fn metric(self) -> Metric {
        let (Self::AtMost(metric, _) | Self::AtLeast(metric, _)) = self;
        metric
    }

    /// Describes how `findings` violate this limit. A missing metric is a violation.
    pub fn find_violation(self, findings: &Findings) -> Option<String> {
        let title = self.metric().title();
        match (self, findings.get(&self.metric())) {
            (Self::AtMost(_, max), Some(&actual)) if actual <= max => None,
            (Self::AtLeast(_, min), Some(&actual)) if actual >= min => None,
            (_, Some(&actual)) => {
                Some(format!("{title}: {}, but must be {self}", format_value(actual)))
            }
            (_, None) => Some(format!("{title}: not measured")),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(_, max) => write!(f, "at most {max}"),
            Self::AtLeast(_, min) => write!(f, "at least {min}"),
        }
    }
}

/// The limits that apply to our client under any fault.
pub const GUARANTEES: &[Limit] = &[
    Limit::none(Metric::Lost),
    Limit::none(Metric::Duplicated),
    Limit::none(Metric::Reordered),
    Limit::none(Metric::StalePairs),
    // Zero stale reads means nothing unless the second client read.
    Limit::AtLeast(Metric::Pairs, 10.0),
    Limit::none(Metric::MisreportedUnexecuted),
    Limit::none(Metric::UnexpectedlyFailed),
    Limit::none(Metric::FailedReads),
    Limit::none(Metric::IncorrectReads),
    // The default timeout, plus a margin for machine load.
    Limit::AtMost(Metric::SlowestWrite, 5500.0),
];

/// The additional limits with the client-side cache. Staleness is limited by the default `max_lag`.
pub const CACHE_GUARANTEES: &[Limit] =
    &[Limit::AtLeast(Metric::CacheHits, 100.0), Limit::AtMost(Metric::Staleness, 1000.0)];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limit_is_violated_by_an_exceeding_or_missing_value() {
        let findings = Findings::from([(Metric::Lost, 5.0)]);
        assert_eq!(Limit::AtMost(Metric::Lost, 5.0).find_violation(&findings), None);
        assert_eq!(Limit::AtLeast(Metric::Lost, 5.0).find_violation(&findings), None);
        assert!(Limit::AtMost(Metric::Lost, 4.0).find_violation(&findings).is_some());
        assert!(Limit::AtLeast(Metric::Lost, 6.0).find_violation(&findings).is_some());
        assert!(Limit::none(Metric::Duplicated).find_violation(&findings).is_some());
    }
}
