//! The replicas of the current master: which exist, which are readable, and which confirm writes.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    address_matching::match_master_addresses,
    in_sync_tracker::{ExclusionContext, InSyncTracker},
    offset_history::OffsetHistory,
    probe::ProbeResult,
    quorum::MasterQuorum,
    read_lease::MAX_ACK_AGE,
    replica_status::{ReadContext, ReplicaStatus},
    scheduler::{ProbeScheduler, RESUME_GRACE_PERIOD, RoundStart},
    write_pause::MAX_PAUSE_PER_STAGE,
};
use crate::{
    address::Address,
    error::Error,
    sentinel::{Liveness, Report},
    snapshot::{InSyncSet, MasterInfo, Replica, ReplicaState, StalledWrite},
};

pub(super) struct ReplicaSet {
    max_lag: Duration,
    history: OffsetHistory,
    /// The replicas that Sentinel lists, sorted by address.
    statuses: Vec<ReplicaStatus>,
    tracker: InSyncTracker,
    quorum: MasterQuorum,
    failover: FailoverStatus,
    /// The replicas that are online in the master's latest `INFO`.
    online: Vec<Address>,
    is_master_info_denied: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct FailoverStatus {
    pub(super) is_in_progress: bool,
    pub(super) is_write_paused: bool,
}

impl ReplicaSet {
    pub(super) fn new(max_lag: Duration) -> Self {
        Self {
            max_lag,
            history: OffsetHistory::new(max_lag),
            statuses: Vec::new(),
            tracker: InSyncTracker::default(),
            quorum: MasterQuorum::default(),
            failover: FailoverStatus::default(),
            online: Vec::new(),
            is_master_info_denied: false,
        }
    }

    pub(super) fn set_master(&mut self, master: &Address, is_replacement: bool) {
        self.statuses.retain(|status| status.address != *master);
        self.is_master_info_denied = false;
        self.reset(is_replacement);
    }

    pub(super) fn expire_leases(&mut self, now: Instant) {
        self.statuses.iter_mut().for_each(|status| status.expire_lease(self.max_lag, now));
    }

    pub(super) fn start_round(&mut self, round: RoundStart, follows_suspension: bool) {
        self.history.start_round(round, follows_suspension);
    }

    pub(super) fn apply_master_info(&mut self, round: RoundStart, info: &MasterInfo, now: Instant) {
        if self.history.get_latest_round().is_some() && !self.history.contains(&info.position) {
            self.reset(true);
        }
        self.is_master_info_denied = false;
        self.online = info.online_replicas().map(|replica| replica.address.clone()).collect();
        self.history.record(round, &info.position, now);
        self.tracker.apply_master_info(info, round.at, now);
        match_master_addresses(&mut self.statuses, info);
        for status in &mut self.statuses {
            status.renew_lease(
                info,
                &self.history,
                self.max_lag,
                self.failover.is_write_paused,
                now,
            );
        }
    }

    pub(super) fn mark_master_info_denied(&mut self) {
        if self.history.get_latest_round().is_some() {
            self.reset(false);
        }
        self.is_master_info_denied = true;
    }

    pub(super) fn record_stalled_write(&mut self, write: &StalledWrite) {
        if self.history.contains(&write.position) {
            self.tracker.record_stalled_write(write);
        }
    }

    /// Returns the replica's error, if it differs from the previous one.
    pub(super) fn apply_probe(
        &mut self,
        address: &Address,
        result: ProbeResult,
        now: Instant,
    ) -> Option<Error> {
        let status = self.statuses.iter_mut().find(|status| status.address == *address)?;
        let previous = status.get_error().cloned();
        status.apply_probe(result, now);
        status.get_error().filter(|error| Some(*error) != previous.as_ref()).cloned()
    }

    /// `reports` are those that name the current master. Without any, the previous list stays.
    pub(super) fn update(
        &mut self,
        reports: &[&Report],
        quorum: MasterQuorum,
        failover: FailoverStatus,
        scheduler: &ProbeScheduler,
        now: Instant,
    ) {
        (self.quorum, self.failover) = (quorum, failover);
        if !reports.is_empty() {
            self.apply_reports(reports);
        }
        let context = ReadContext {
            history: &self.history,
            max_lag: self.max_lag,
            is_write_paused: failover.is_write_paused,
            is_idle: scheduler.is_idle(),
            is_resuming: scheduler.is_resuming(self.max_lag + MAX_ACK_AGE, now),
            is_starting: scheduler.is_starting(now),
            now,
        };
        for status in &mut self.statuses {
            status.update(&context);
            if self.is_master_info_denied && status.state == ReplicaState::Unverified {
                status.state = ReplicaState::ProbeDenied;
            }
            // Sentinel may promote a replica that has lost the master but is otherwise healthy. So
            // it stays linked until a majority of sentinels reports it down, outside a failover.
            if status.is_down_by_majority && !failover.is_in_progress {
                status.is_linked = false;
            } else {
                status.is_linked |= status.listed_as.iter().any(|it| self.online.contains(it));
            }
        }
        let mut tracker = std::mem::take(&mut self.tracker);
        tracker.update(&self.statuses, &self.build_exclusion_context(now));
        self.tracker = tracker;
    }

    pub(super) fn statuses(&self) -> &[ReplicaStatus] {
        &self.statuses
    }

    pub(super) fn tracker(&self) -> &InSyncTracker {
        &self.tracker
    }

    /// Sentinel lists a dead replica indefinitely, and its address may be reassigned, so one that
    /// is down is probed only to exclude it. One that was last seen promoted cannot be excluded
    /// until a probe shows otherwise.
    pub(super) fn list_probed(&self) -> impl Iterator<Item = &Address> + Clone {
        let probed = self.statuses.iter().filter(|status| {
            status.state != ReplicaState::Down
                || status.is_promoted(&self.history)
                || self.tracker.needs_probe(&status.address, &self.quorum)
        });
        probed.map(|status| &status.address)
    }

    /// Whether the deployment has replicas, but none is known to confirm writes.
    pub(super) fn is_unreplicated(&self) -> bool {
        !self.statuses.is_empty()
            && !self.is_master_info_denied
            && !self.tracker.has_in_sync_replica()
    }

    /// The replica that the failover in progress has promoted.
    pub(super) fn find_promoted(&self) -> Option<&ReplicaStatus> {
        let is_promoted = |status: &&ReplicaStatus| status.is_promoted(&self.history);
        self.statuses.iter().find(is_promoted).filter(|_| self.failover.is_in_progress)
    }

    /// Whether a replica has been promoted by a failover whose events may be delayed or lost.
    pub(super) fn has_unannounced_promotion(&self, now: Instant) -> bool {
        let mut promotions =
            self.statuses.iter().filter_map(|it| it.get_promoted_at(&self.history));
        !self.failover.is_in_progress
            && promotions.any(|at| {
                now < at + MAX_PAUSE_PER_STAGE && !self.quorum.has_unanimous_contact_since(at)
            })
    }

    pub(super) fn build_in_sync_set(&self, scheduler: &ProbeScheduler, now: Instant) -> InSyncSet {
        let is_resuming = scheduler.is_idle() || scheduler.is_resuming(RESUME_GRACE_PERIOD, now);
        InSyncSet {
            linked: self.list_master_addresses(|status| status.is_linked),
            flagged_down: self.list_master_addresses(|status| status.is_flagged_down),
            ..self.tracker.build_set(&self.build_exclusion_context(now), is_resuming)
        }
    }

    pub(super) fn build_snapshot(&self, now: Instant) -> Vec<Replica> {
        // Another process may see the switch first, and write to the promoted replica alone.
        let promoted = self.find_promoted();
        let is_unannounced = self.has_unannounced_promotion(now);
        let build_replica = |status: &ReplicaStatus| {
            let mut replica = status.build_snapshot();
            replica.is_in_sync &=
                !is_unannounced && promoted.is_none_or(|it| it.address == status.address);
            replica
        };
        self.statuses.iter().map(build_replica).collect()
    }

    fn build_exclusion_context(&self, now: Instant) -> ExclusionContext<'_> {
        let Self { history, quorum, max_lag, failover, .. } = self;
        let is_failing_over = failover.is_in_progress;
        ExclusionContext { history, quorum: *quorum, is_failing_over, max_lag: *max_lag, now }
    }

    fn list_master_addresses(&self, predicate: fn(&ReplicaStatus) -> bool) -> Vec<Address> {
        let matching = self.statuses.iter().filter(|status| predicate(status));
        let addresses: BTreeSet<_> = matching.flat_map(|status| &status.listed_as).collect();
        addresses.into_iter().cloned().collect()
    }

    fn reset(&mut self, is_history_new: bool) {
        self.history.clear();
        self.online.clear();
        self.tracker.reset(is_history_new);
        self.statuses.iter_mut().for_each(ReplicaStatus::reset);
    }

    fn apply_reports(&mut self, reports: &[&Report]) {
        let listed: BTreeSet<_> = reports
            .iter()
            .flat_map(|report| report.replicas.iter().filter(|it| it.address != report.master))
            .map(|replica| &replica.address)
            .collect();
        self.statuses.retain(|status| listed.contains(&status.address));
        for address in listed {
            if let Err(index) = self.statuses.binary_search_by(|it| it.address.cmp(address)) {
                self.statuses.insert(index, ReplicaStatus::new(address.clone()));
            }
        }

        // A sentinel that alone has lost the master is partitioned, and flags every node.
        let sees_master = |report: &Report| report.master_liveness != Liveness::Down;
        let any_sees_master = reports.iter().any(|report| sees_master(report));
        let reliable = reports.iter().filter(|report| sees_master(report) == any_sees_master);
        for status in &mut self.statuses {
            let flags = reliable.clone().filter_map(|report| report.find_replica(&status.address));
            let mut flags = flags.map(|replica| replica.liveness);
            status.is_flagged_down = flags.clone().any(|flag| flag == Liveness::Down)
                || flags.all(|flag| flag == Liveness::Disconnected);

            let entries = reports.iter().filter_map(|report| report.find_replica(&status.address));
            let down_count = entries.clone().filter(|it| it.liveness != Liveness::Up).count();
            status.is_down_by_majority = reports.iter().all(|it| down_count >= it.count_majority());
            let priorities = entries.map(|replica| replica.priority);
            status.reported_priorities = priorities.clone().min().zip(priorities.max());
        }
    }
}
