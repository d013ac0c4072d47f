//! Evidence from the sentinels that the master is on the majority's side of any partition.

use std::time::{Duration, Instant};

use super::sentinel_set::LatestReport;
use crate::sentinel::Liveness;

/// Sentinels ping the master once per second, and are polled once per second.
const MAX_CONTACT_AGE: Duration = Duration::from_secs(3);

/// When the sentinels last received a valid `PING` reply from the master.
#[derive(Clone, Copy, Default)]
pub(super) struct MasterQuorum {
    majority_contact_at: Option<Instant>,
    unanimous_contact_at: Option<Instant>,
}

impl MasterQuorum {
    /// `reports` are those that name the current master.
    pub(super) fn new(reports: &[&LatestReport]) -> Self {
        let get_contact_time = |LatestReport { report, at }: &LatestReport| {
            let age = report.master_ping_age.filter(|_| report.master_liveness != Liveness::Down);
            at.checked_sub(age?)
        };
        let mut contact_times: Vec<_> =
            reports.iter().filter_map(|it| get_contact_time(it)).collect();
        contact_times.sort_unstable_by(|left, right| right.cmp(left));
        let peer_count = reports.iter().map(|it| it.report.peers.len()).max().unwrap_or_default();
        Self {
            // Half of an even number is enough, since the other half cannot elect a leader.
            majority_contact_at: contact_times.get(peer_count / 2).copied(),
            unanimous_contact_at: contact_times.get(peer_count).copied(),
        }
    }

    pub(super) fn get_expiry(&self) -> Option<Instant> {
        self.majority_contact_at.map(|at| at + MAX_CONTACT_AGE)
    }

    pub(super) fn is_valid(&self, now: Instant) -> bool {
        self.get_expiry().is_some_and(|expiry| now < expiry)
    }

    pub(super) fn has_majority_contact_since(&self, since: Instant, now: Instant) -> bool {
        self.is_valid(now) && self.majority_contact_at >= Some(since)
    }

    pub(super) fn has_unanimous_contact_since(&self, since: Instant) -> bool {
        self.unanimous_contact_at >= Some(since)
    }
}
