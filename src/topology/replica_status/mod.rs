//! What is known about one replica, from Sentinel, the master and its own probe results.

mod freshness;

use std::time::{Duration, Instant};

pub(super) use self::freshness::ReadContext;
use super::{
    offset_history::OffsetHistory,
    probe::{ProbeReply, ProbeResult},
    read_lease::{Eligibility, Listing, ReadLease},
    scheduler::RoundStart,
};
use crate::{
    address::{Address, RunId},
    error::Error,
    snapshot::{MasterInfo, MasterLink, ProbeRound, Replica, ReplicaState, ReplicationInfo},
};

pub(super) struct ReplicaStatus {
    /// As Sentinel spells it.
    pub(super) address: Address,
    /// The master's spelling. With several candidates, the one that lags most counts.
    pub(super) listed_as: Vec<Address>,
    /// The master has listed it under `address`.
    pub(super) has_exact_match: bool,
    pub(super) is_flagged_down: bool,
    pub(super) is_down_by_majority: bool,
    /// The lowest and the highest `replica-priority` that the sentinels report.
    pub(super) reported_priorities: Option<(u32, u32)>,
    /// It has replicated from the current master, and could still be promoted.
    pub(super) is_linked: bool,
    pub(super) run_id: Option<RunId>,
    pub(super) state: ReplicaState,
    eligibility: Eligibility,
    readable_until: Option<Instant>,
    lag: Option<Duration>,
    result: Option<ProbeResult>,
    failed_at: Option<Instant>,
    priority: Option<u32>,
    /// When a source last reported priority 0.
    eventual_only_at: Option<Instant>,
    round_trip: Option<Duration>,
    replied_round: Option<RoundStart>,
    reached_round: Option<RoundStart>,
    /// The first round in which it was promoted, or had its master link down.
    detached_round: Option<RoundStart>,
    /// Why its latest probe result rules out reads, regardless of lag.
    fault: Option<ReplicaState>,
    /// Since when it has had no `fault` without being readable.
    pending_since: Option<Instant>,
    lease: Option<ReadLease>,
    /// It reports its master link as up, but the master does not list it.
    is_unlisted: bool,
    /// It was in use when the master last replied.
    pub(super) was_in_use: bool,
}

/// What a replica's own probe shows, when the master does not list it as online.
pub(super) enum ReplicaCondition {
    Unknown,
    /// Its port refuses connections.
    Stopped,
    /// It has another replication history.
    Unrelated,
    /// At `as_of`, it lacked an offset that the master had reached by `since`.
    Behind {
        since: Instant,
        as_of: Instant,
    },
}

impl ReplicaStatus {
    pub(super) fn new(address: Address) -> Self {
        Self {
            listed_as: vec![address.clone()],
            address,
            has_exact_match: false,
            is_flagged_down: false,
            is_down_by_majority: false,
            reported_priorities: None,
            is_linked: false,
            run_id: None,
            state: ReplicaState::Unverified,
            eligibility: Eligibility::EventualOnly,
            readable_until: None,
            lag: None,
            result: None,
            failed_at: None,
            priority: None,
            eventual_only_at: None,
            round_trip: None,
            replied_round: None,
            reached_round: None,
            detached_round: None,
            fault: Some(ReplicaState::Unverified),
            pending_since: None,
            lease: None,
            is_unlisted: false,
            was_in_use: false,
        }
    }

    /// Discards everything that was relative to the previous replication history.
    pub(super) fn reset(&mut self) {
        self.listed_as = vec![self.address.clone()];
        (self.has_exact_match, self.is_linked, self.is_unlisted) = (false, false, false);
        (self.reached_round, self.lease, self.fault) = (None, None, Some(ReplicaState::Unverified));
        self.result.take_if(|result| matches!(result, ProbeResult::Replied { .. }));
    }

    pub(super) fn get_error(&self) -> Option<&Error> {
        match self.result.as_ref()? {
            ProbeResult::Stopped(error)
            | ProbeResult::Unreachable(error)
            | ProbeResult::Replied { reply: ProbeReply::Failed(error), .. } => Some(error),
            ProbeResult::Replied { .. } => None,
        }
    }

    /// Whether it replicates the current master's history now, according to its own `INFO`.
    pub(super) fn is_attached(&self) -> bool {
        self.fault.is_none() && self.detached_round.is_none()
    }

    /// Whether every source reports priority 0. Writers skip it only then.
    pub(super) fn is_unpromotable(&self) -> bool {
        self.reported_priorities == Some((0, 0)) && self.priority.is_none_or(|it| it == 0)
    }

    /// Whether any source reports priority 0, so that a writer may skip it.
    fn is_eventual_only(&self) -> bool {
        self.priority == Some(0) || self.reported_priorities.is_some_and(|(min, _)| min == 0)
    }

    pub(super) fn is_promoted(&self, history: &OffsetHistory) -> bool {
        matches!(self.get_info(), Some(ReplicationInfo::Master(MasterInfo { promoted_at, .. }))
            if promoted_at.as_ref().is_some_and(|position| history.contains(position)))
    }

    pub(super) fn is_awaiting_admission(&self) -> bool {
        self.state == ReplicaState::Unverified
            || self.state == ReplicaState::InUse && !self.is_in_sync() && !self.is_eventual_only()
    }

    pub(super) fn needs_sync_count(&self) -> bool {
        self.is_awaiting_admission()
            || self.lease.is_some_and(|it| it.needs_sync_count(self.reached_round))
    }

    pub(super) fn needs_ack(&self) -> bool {
        let may_be_attached = self.is_attached() || self.result.is_none();
        self.is_awaiting_admission() && may_be_attached && self.lease.is_none()
    }

    /// Whether its state still depends on probe results from before `resumed_at`.
    pub(super) fn is_unconfirmed(&self, resumed_at: Option<Instant>) -> bool {
        self.state == ReplicaState::Unverified
            || self.state == ReplicaState::InUse && self.reached_round.map(|it| it.at) < resumed_at
    }

    /// When it was first seen as a master whose history continues that of the current master.
    pub(super) fn get_promoted_at(&self, history: &OffsetHistory) -> Option<Instant> {
        self.detached_round.filter(|_| self.is_promoted(history)).map(|round| round.at)
    }

    /// A result from before `since` does not count.
    pub(super) fn get_condition(
        &self,
        history: &OffsetHistory,
        since: Instant,
    ) -> ReplicaCondition {
        if self.is_promoted(history) {
            return ReplicaCondition::Unknown;
        }
        if matches!(self.result, Some(ProbeResult::Stopped(_))) && self.failed_at >= Some(since) {
            return ReplicaCondition::Stopped;
        }
        let round = self.replied_round.filter(|round| round.at >= since);
        let Some((info, round)) = self.get_info().zip(round) else {
            return ReplicaCondition::Unknown;
        };
        if !history.contains(info.get_position()) {
            return ReplicaCondition::Unrelated;
        }
        let behind = |since| ReplicaCondition::Behind { since, as_of: round.at };
        history
            .get_exceeded_at(info.get_position().offset)
            .map_or(ReplicaCondition::Unknown, behind)
    }

    pub(super) fn apply_probe(&mut self, result: ProbeResult, now: Instant) {
        if let ProbeResult::Replied { round_start, run_id, round_trip, reply } = &result {
            if self.run_id != *run_id {
                // A lease that predates the first reply is for this process, but has admitted no
                // read.
                self.lease.take_if(|_| self.run_id.is_some());
                (self.run_id, self.reached_round) = (run_id.clone(), None);
            }
            self.replied_round = Some(*round_start);
            let smoothed = self.round_trip.unwrap_or(*round_trip);
            self.round_trip = Some((smoothed * 7 + *round_trip) / 8);
            if let ProbeReply::Replication(info) = reply {
                let mut is_attached = false;
                if let ReplicationInfo::Replica(info) = info {
                    self.priority = Some(info.priority);
                    is_attached = info.master_link == MasterLink::Up;
                }
                self.detached_round =
                    (!is_attached).then(|| self.detached_round.unwrap_or(*round_start));
            }
        } else {
            self.failed_at = Some(now);
        }
        self.result = Some(result);
    }

    /// Must precede every input, so that a renewal cannot hide an expiry.
    pub(super) fn expire_lease(&mut self, max_lag: Duration, now: Instant) {
        self.lease.take_if(|lease| lease.get_expiry(self.reached_round, max_lag) <= now);
    }

    /// `info` is the master's reply in the latest round of `history`. During a write pause, a
    /// replica that the master no longer lists may have been promoted, and its lease runs until it
    /// expires.
    pub(super) fn renew_lease(
        &mut self,
        info: &MasterInfo,
        history: &OffsetHistory,
        max_lag: Duration,
        is_write_paused: bool,
        now: Instant,
    ) {
        let acked_offset =
            self.listed_as.iter().map(|it| info.get_acked_offset(it)).min().flatten();
        self.is_unlisted = acked_offset.is_none() && self.is_attached();
        let acked_round = acked_offset.and_then(|offset| history.get_reached_round(offset));
        if let Some((round, acked_round)) = history.get_latest_round().zip(acked_round) {
            let listing =
                Listing { round, acked_round, sync_count: info.sync_count, received_at: now };
            self.lease = ReadLease::renew(self.lease, listing, max_lag);
        } else if !is_write_paused {
            self.lease = None;
        }
    }

    /// Changes `listed_as`. A lease survives only if it covered all of `addresses`.
    pub(super) fn set_listed_as(&mut self, addresses: Vec<Address>) {
        self.lease.take_if(|_| addresses.iter().any(|it| !self.listed_as.contains(it)));
        self.listed_as = addresses;
    }

    pub(super) fn build_snapshot(&self) -> Replica {
        let get_number = |round: Option<RoundStart>| round.map_or(ProbeRound(0), |it| it.round);
        Replica {
            address: self.address.clone(),
            state: self.state,
            is_in_sync: self.is_in_sync(),
            probation_cutoff: self.get_probation_cutoff(),
            lag: self.lag,
            round_trip: self.round_trip,
            run_id: self.run_id.clone(),
            replied_round: get_number(self.replied_round),
            reached_round: get_number(self.reached_round),
            readable_until: self.readable_until.filter(|_| self.state == ReplicaState::InUse),
        }
    }

    fn is_in_sync(&self) -> bool {
        self.eligibility != Eligibility::EventualOnly
    }

    fn get_probation_cutoff(&self) -> Option<Instant> {
        let reached =
            self.reached_round.filter(|_| self.eligibility == Eligibility::OnProbation)?;
        Some(self.lease?.get_probation_cutoff(reached))
    }

    fn get_info(&self) -> Option<&ReplicationInfo> {
        match self.result.as_ref()? {
            ProbeResult::Replied { reply: ProbeReply::Replication(info), .. } => Some(info),
            _ => None,
        }
    }
}
