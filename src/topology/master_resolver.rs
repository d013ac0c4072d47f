//! Selects the master from the sentinels' reports.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{sentinel_set::LatestReport, write_pause::MAX_PAUSE_PER_STAGE};
use crate::{
    address::Address,
    sentinel::{Epoch, Failover, FailoverStage, Report},
    snapshot::{Master, Term},
};

/// How long the first selection waits for other sentinels, in case the first report is stale.
const INITIAL_REPORT_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct MasterResolver {
    current: Option<MasterCandidate>,
    /// The current master's addresses in its epoch: one sentinel may use a host name, another an
    /// IP.
    aliases: BTreeSet<Address>,
    initial_deadline: Option<Instant>,
    /// When the current master was selected.
    switched_at: Option<Instant>,
}

struct MasterCandidate {
    master: Master,
    epoch: Epoch,
    /// When the reachable sentinels last confirmed it.
    confirmed_at: Instant,
    /// Its replicas and the size of a majority, according to the sentinels that confirmed it.
    replicas: BTreeSet<Address>,
    majority: usize,
}

impl MasterResolver {
    pub(super) fn master(&self) -> Option<&Master> {
        self.current.as_ref().map(|current| &current.master)
    }

    pub(super) fn get_deadline(&self) -> Option<Instant> {
        self.initial_deadline.filter(|_| self.current.is_none())
    }

    pub(super) fn is_master_alias(&self, address: &Address) -> bool {
        self.aliases.contains(address)
    }

    /// Whether another leader is still failing over from the previous master, and may replace the
    /// current one with a replica that lacks its writes. A split vote can elect two.
    pub(super) fn has_competing_leader(&self, reports: &[&LatestReport], now: Instant) -> bool {
        let Some(current) = self.current.as_ref() else { return false };
        let is_competing = |report: &Report| match report.failover.as_ref().map(|it| it.stage) {
            None | Some(FailoverStage::Tried) => false,
            Some(FailoverStage::Elected) => !self.is_master_alias(&report.master),
            Some(FailoverStage::Promoted) => report.epoch > current.epoch,
        };
        self.switched_at.is_some_and(|at| now < at + MAX_PAUSE_PER_STAGE)
            && reports.iter().any(|latest| is_competing(&latest.report))
    }

    /// Replaces an alias of the current master in `failover` with the address that the client uses.
    pub(super) fn normalize_failover(&self, mut failover: Failover) -> Failover {
        if let Some(master) = self.master().filter(|_| self.is_master_alias(&failover.from)) {
            failover.from = master.address.clone();
        }
        failover
    }

    /// `is_master_reachable` says whether the current master answered its last probe as a master.
    pub(super) fn resolve(
        &mut self,
        all: &[&LatestReport],
        are_all_attempted: bool,
        is_master_reachable: bool,
        now: Instant,
    ) {
        let reports: Vec<_> =
            all.iter().copied().filter(|it| self.is_eligible(&it.report, all)).collect();
        let supporters = select_best_reports(&reports, self.master().map(|master| &master.address));
        let Some(LatestReport { report: best, .. }) = supporters.first() else { return };

        let term = match &self.current {
            None => {
                let deadline = *self.initial_deadline.get_or_insert(now + INITIAL_REPORT_TIMEOUT);
                if now < deadline && !are_all_attempted {
                    return;
                }
                Term(1)
            }
            Some(current) => {
                let Master { address, term } = &current.master;
                let is_same = best.master == *address;
                let is_successor =
                    best.epoch > current.epoch || is_same && best.epoch == current.epoch;
                // They may only have missed the failover. To undo it, they demote this master.
                let may_be_stale = is_master_reachable
                    && best.epoch < current.epoch
                    && best.find_replica(address).is_some();
                if !is_successor
                    && (may_be_stale
                        || !is_redeployment(&supporters, &reports, current.confirmed_at))
                {
                    return;
                }
                if is_same { *term } else { Term(term.0 + 1) }
            }
        };
        let master = Master { address: best.master.clone(), term };
        if self.master() != Some(&master) {
            self.aliases = BTreeSet::from([master.address.clone()]);
            self.switched_at = Some(now);
        }
        let of_epoch = all.iter().map(|it| &it.report).filter(|it| it.epoch == best.epoch);
        // A replica of the master is not an alias, even if a sentinel names it in the same epoch.
        let replicas =
            supporters.iter().flat_map(|it| &it.report.replicas).map(|it| it.address.clone());
        let mut replicas: BTreeSet<_> = replicas.collect();
        let aliases = of_epoch.filter(|it| !it.is_provisional() && !replicas.contains(&it.master));
        self.aliases.extend(aliases.map(|report| report.master.clone()));
        replicas.extend(best.failover.iter().map(|failover| failover.from.clone()));
        let majority = best.count_majority();
        self.current = Some(MasterCandidate {
            master,
            epoch: best.epoch,
            confirmed_at: now,
            replicas,
            majority,
        });
    }

    /// A new master must be a replica of the current one, or be named by a majority of sentinels.
    /// Otherwise one sentinel that monitors another deployment could redirect every write.
    fn is_eligible(&self, report: &Report, all: &[&LatestReport]) -> bool {
        self.current.as_ref().is_none_or(|current| {
            let vote_count =
                all.iter().filter(|other| other.report.master == report.master).count();
            // Sentinels that have been replaced do not count against the remaining ones.
            let majority = current.majority.min(all.len() / 2 + 1).max(report.count_majority());
            report.master == current.master.address
                || current.replicas.contains(&report.master)
                || vote_count >= majority
        })
    }
}

/// The reports that name the best master: by epoch, then by votes, then by being `current`.
fn select_best_reports<'a>(
    reports: &[&'a LatestReport],
    current: Option<&Address>,
) -> Vec<&'a LatestReport> {
    let voters =
        reports.iter().copied().filter(|it| reports.len() == 1 || !it.report.is_provisional());
    let get_vote = |latest: &'a LatestReport| (latest.report.epoch, &latest.report.master);
    let list_supporters = |vote| voters.clone().filter(move |latest| get_vote(latest) == vote);
    let best = voters.clone().map(get_vote).max_by_key(|&(epoch, master)| {
        (epoch, list_supporters((epoch, master)).count(), Some(master) == current)
    });
    best.map(|best| list_supporters(best).collect()).unwrap_or_default()
}

/// Whether `supporters` have no newer epoch because their epochs were reset, not because they are
/// stale. Only reports received after `confirmed_at` count.
fn is_redeployment(
    supporters: &[&LatestReport],
    reports: &[&LatestReport],
    confirmed_at: Instant,
) -> bool {
    let max_epoch = reports.iter().map(|latest| latest.report.epoch).max();
    let recent_count = supporters.iter().filter(|latest| latest.at > confirmed_at).count();
    supporters.iter().all(|LatestReport { report, .. }| {
        Some(report.epoch) == max_epoch && recent_count >= report.count_majority()
    })
}
