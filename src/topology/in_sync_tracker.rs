//! The writers' half of the protocol in `read_lease`: when a replica may be excluded.
//!
//! An exclusion needs two proofs: that no process holds a read lease on the replica, and that the
//! master is not the partitioned node, which Sentinel would replace with that replica.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::{
    offset_history::OffsetHistory,
    quorum::MasterQuorum,
    read_lease::{LEASE_MARGIN, MAX_ACK_AGE, MAX_OBSERVATION_GAP},
    replica_status::{ReplicaCondition, ReplicaStatus},
};
use crate::{
    address::Address,
    snapshot::{InSyncSet, MasterInfo, Offset, StalledWrite, SyncCount},
};

/// How long before an exclusion is due the sentinels are first queried for it.
const QUERY_LEAD_TIME: Duration = Duration::from_millis(300);

/// The union of the replicas that Sentinel and the master list, by the master's spelling.
#[derive(Default)]
pub(super) struct InSyncTracker {
    members: BTreeMap<Address, Member>,
    observation: Option<Observation>,
    /// This client saw the replication history start, so no lease on it predates the observation.
    is_history_new: bool,
    needs_sentinel_query: bool,
}

/// A series of replies from the master, between which no replica can have connected for long.
#[derive(Clone, Copy)]
struct Observation {
    first_round_at: Instant,
    first_reply_at: Instant,
    last_round_at: Instant,
    /// The shortest time from the start of a round to the master's reply.
    min_latency: Duration,
    sync_count: Option<SyncCount>,
}

impl Observation {
    /// Counts from when the last reply was due, because a delayed reply shows an earlier state.
    fn get_expiry(&self) -> Instant {
        self.last_round_at + self.min_latency + MAX_OBSERVATION_GAP
    }
}

#[derive(Default)]
struct Member {
    /// `None` while it is offline, which includes loading the data of a full synchronization.
    acked_offset: Option<Offset>,
    /// The first reply that showed it offline, and its acknowledged offset in the previous one.
    disconnection: Option<(Instant, Offset)>,
    /// The start of the latest round of this observation that showed it online.
    last_online_at: Option<Instant>,
    is_listed_by_master: bool,
    was_listed_by_master: bool,
    /// The offset and time of the oldest stalled write that it has not acknowledged.
    stalled_write: Option<(Offset, Instant)>,
    /// Sentinel lists it, or it has been online. Otherwise it is in its first synchronization.
    is_established: bool,
    priority: Priority,
    is_excluded: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Priority {
    #[default]
    Unknown,
    Positive,
    /// It has become 0, and a read lease may be valid until this time.
    ZeroFrom(Instant),
    Zero,
}

/// The inputs of an exclusion, other than the replica's own state.
pub(super) struct ExclusionContext<'a> {
    pub(super) history: &'a OffsetHistory,
    pub(super) quorum: MasterQuorum,
    pub(super) is_failing_over: bool,
    pub(super) max_lag: Duration,
    pub(super) now: Instant,
}

impl InSyncTracker {
    pub(super) fn reset(&mut self, is_history_new: bool) {
        *self = Self { is_history_new, ..Self::default() };
    }

    pub(super) fn apply_master_info(&mut self, info: &MasterInfo, round_at: Instant, now: Instant) {
        let has_gap = self.observation.is_some_and(|it| now > it.get_expiry());
        if has_gap && self.may_have_missed_replica(info) {
            self.restart_observation();
        }
        let (previous, latency) = (self.observation, now - round_at);
        self.observation = Some(Observation {
            first_round_at: previous.map_or(round_at, |it| it.first_round_at),
            first_reply_at: previous.map_or(now, |it| it.first_reply_at),
            last_round_at: round_at,
            min_latency: previous.map_or(latency, |it| it.min_latency.min(latency)),
            sync_count: info.sync_count,
        });

        for replica in &info.replicas {
            self.members.entry(replica.address.clone()).or_default().was_listed_by_master = true;
        }
        for (address, member) in &mut self.members {
            member.is_listed_by_master = info.lists_replica(address);
            let is_loaded = |offset: &Offset| *offset > 0 || info.position.offset == 0;
            let acked_offset = info.get_acked_offset(address).filter(is_loaded);
            if acked_offset.is_some() {
                (member.last_online_at, member.disconnection) = (Some(round_at), None);
            } else if has_gap && member.acked_offset.is_some() {
                // It may have caught up before it disconnected.
                (member.disconnection, member.is_excluded) =
                    (Some((now, info.position.offset)), false);
            } else if let Some(last_offset) = member.acked_offset {
                member.disconnection = Some((now, last_offset));
            }
            member.acked_offset = acked_offset;
            member.stalled_write.take_if(|(offset, _)| acked_offset >= Some(*offset));
        }
    }

    /// Whether a replica may have come online and disconnected again since the previous reply.
    fn may_have_missed_replica(&self, info: &MasterInfo) -> bool {
        // The master counts a full synchronization when it starts, not when it ends.
        let has_left_during_sync = |(address, member): (&Address, &Member)| {
            member.is_listed_by_master
                && member.acked_offset.is_none()
                && !info.lists_replica(address)
        };
        info.sync_count.is_none()
            || self.observation.is_none_or(|it| it.sync_count != info.sync_count)
            || self.members.iter().any(has_left_during_sync)
    }

    fn restart_observation(&mut self) {
        (self.observation, self.is_history_new) = (None, false);
        for member in self.members.values_mut() {
            let Member { was_listed_by_master, is_established, priority, .. } = *member;
            *member =
                Member { was_listed_by_master, is_established, priority, ..Member::default() };
        }
    }

    pub(super) fn record_stalled_write(&mut self, write: &StalledWrite) {
        let offset = write.position.offset;
        for member in self.members.values_mut().filter(|it| it.acked_offset < Some(offset)) {
            member.stalled_write.get_or_insert((offset, write.since));
        }
    }

    pub(super) fn update(&mut self, statuses: &[ReplicaStatus], context: &ExclusionContext<'_>) {
        for address in statuses.iter().flat_map(|status| &status.listed_as) {
            self.members.entry(address.clone()).or_default();
        }
        self.members.retain(|address, member| {
            member.is_listed_by_master
                || member.was_listed_by_master && !member.is_excluded
                || statuses.iter().any(|status| status.listed_as.contains(address))
        });

        self.needs_sentinel_query = false;
        let readmission_offset = context.get_readmission_offset();
        for (address, member) in &mut self.members {
            member.is_established |= member.acked_offset.is_some()
                || statuses.iter().any(|it| it.listed_as.contains(address));
            let statuses =
                statuses.iter().filter(|it| it.listed_as == std::slice::from_ref(address));
            member.update_priority(statuses.clone().any(ReplicaStatus::is_unpromotable), context);
            let Some(observation) = self.observation else { continue };
            // A partitioned master lists a promoted replica as online until `repl-timeout`.
            let may_be_next_master = statuses.clone().any(|it| context.may_be_next_master(it));
            let decision = match member.acked_offset {
                _ if may_be_next_master => Decision::Require,
                Some(offset) if offset.max(1) >= readmission_offset => {
                    member.is_excluded = false;
                    member.decide_online(offset, context)
                }
                Some(offset) => member.decide_online(offset, context),
                None => member.decide_offline(statuses, observation, self.is_history_new, context),
            };
            match decision {
                Decision::Exclude => member.is_excluded |= !context.is_failing_over,
                Decision::Require => member.is_excluded = false,
                Decision::AwaitQuorum | Decision::AwaitExpiry => {}
            }
            self.needs_sentinel_query |= decision != Decision::AwaitExpiry && member.is_required();
        }
    }

    pub(super) fn needs_sentinel_query(&self) -> bool {
        self.needs_sentinel_query
    }

    /// Whether writes are waiting for this offline replica, and only its own probe can end that
    /// early: it has just disconnected, or the sentinels cannot confirm that it is down.
    pub(super) fn needs_probe(&self, address: &Address, quorum: &MasterQuorum) -> bool {
        self.members.get(address).is_some_and(|member| {
            let is_blocking =
                self.observation.is_some() && member.is_required() && member.acked_offset.is_none();
            is_blocking && (member.disconnection.is_some() || quorum.get_expiry().is_none())
        })
    }

    /// Without the master's `SyncCount`, a gap between two replies would restart an exclusion.
    pub(super) fn needs_sync_count(&self) -> bool {
        self.members.values().any(|member| member.is_excluded || member.acked_offset.is_none())
    }

    pub(super) fn has_in_sync_replica(&self) -> bool {
        self.members.values().any(|member| member.is_required() && member.acked_offset.is_some())
    }

    /// With `is_resuming`, an expired quorum is about to be renewed and stays in the set, so that
    /// the first `WAIT` after an idle period does not block.
    pub(super) fn build_set(&self, context: &ExclusionContext<'_>, is_resuming: bool) -> InSyncSet {
        let deadlines = [
            self.observation.map(|it| it.get_expiry()),
            context.quorum.get_expiry().filter(|_| !context.is_failing_over),
        ];
        let is_valid = |deadline: &Instant| context.now < *deadline;
        let [exclusions_valid_until, quorum_expiry] = deadlines;
        let mut set = InSyncSet {
            has_replicas: self.members.values().any(Member::is_promotable),
            replication_id: context.history.get_replication_id().cloned(),
            readmission_offset: context.get_readmission_offset(),
            exclusions_valid_until,
            quorum_valid_until: quorum_expiry.filter(|it| is_resuming || is_valid(it)),
            expired_deadlines: deadlines.map(|deadline| deadline.filter(is_valid).is_none()),
            ..InSyncSet::default()
        };
        for (address, member) in &self.members {
            let addresses = match member {
                Member { priority: Priority::Zero, .. } => &mut set.unpromotable,
                Member { is_excluded: true, .. } => &mut set.excluded,
                _ => &mut set.members,
            };
            addresses.push(address.clone());
        }
        set
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Decision {
    /// A read lease may still be valid. An existing exclusion stays.
    AwaitExpiry,
    /// A sentinel report could complete the proof. An existing exclusion stays.
    AwaitQuorum,
    Exclude,
    /// Revokes an existing exclusion.
    Require,
}

impl ExclusionContext<'_> {
    /// A replica that has acknowledged less than this has no read lease.
    fn get_readmission_offset(&self) -> Offset {
        let age = self.max_lag + MAX_ACK_AGE + LEASE_MARGIN;
        self.history.get_offset_before(age).unwrap_or_default().max(1)
    }

    /// Excludes once a round has started after `leases_end_at`, and a majority of sentinels has
    /// reached the master after `stalled_at`.
    fn decide_exclusion(&self, leases_end_at: Instant, stalled_at: Instant) -> Decision {
        let due_at = leases_end_at + LEASE_MARGIN;
        if !self.quorum.has_majority_contact_since(stalled_at, self.now) {
            let is_nearly_due = self.now + QUERY_LEAD_TIME >= due_at;
            return if is_nearly_due { Decision::AwaitQuorum } else { Decision::AwaitExpiry };
        }
        let is_due = self.history.get_latest_round().is_some_and(|round| round.at >= due_at);
        if is_due { Decision::Exclude } else { Decision::AwaitExpiry }
    }

    /// A sentinel that this client cannot reach may be completing a failover.
    fn may_be_next_master(&self, status: &ReplicaStatus) -> bool {
        status.get_promoted_at(self.history).is_some_and(|promoted_at| {
            self.is_failing_over || !self.quorum.has_unanimous_contact_since(promoted_at)
        })
    }

    /// For a replica on which no lease can exist.
    fn decide_without_lease(&self) -> Decision {
        if self.quorum.is_valid(self.now) { Decision::Exclude } else { Decision::AwaitQuorum }
    }
}

impl Member {
    fn is_promotable(&self) -> bool {
        self.is_established && self.priority != Priority::Zero
    }

    fn is_required(&self) -> bool {
        !self.is_excluded && self.priority != Priority::Zero
    }

    fn update_priority(&mut self, is_zero: bool, context: &ExclusionContext<'_>) {
        self.priority = match self.priority {
            _ if !is_zero => Priority::Positive,
            Priority::Positive => Priority::ZeroFrom(context.now + context.max_lag + LEASE_MARGIN),
            Priority::ZeroFrom(at) if context.now < at => self.priority,
            Priority::ZeroFrom(_) | Priority::Zero | Priority::Unknown => Priority::Zero,
        };
    }

    fn decide_online(&self, acked_offset: Offset, context: &ExclusionContext<'_>) -> Decision {
        let Some(behind_at) = context.history.get_exceeded_at(acked_offset) else {
            return Decision::AwaitExpiry;
        };
        // Before an acknowledgement was overdue, a partition may not yet have started.
        let requested_at = self.stalled_write.map(|(_, since)| since);
        let overdue_at = requested_at.into_iter().fold(behind_at + MAX_ACK_AGE, Instant::min);
        let lagging_at = behind_at + context.max_lag;
        context.decide_exclusion(lagging_at + MAX_ACK_AGE, lagging_at.max(overdue_at))
    }

    fn decide_offline<'a>(
        &self,
        statuses: impl Iterator<Item = &'a ReplicaStatus>,
        observation: Observation,
        is_history_new: bool,
        context: &ExclusionContext<'_>,
    ) -> Decision {
        let ExclusionContext { history, max_lag, .. } = context;
        let offline_at = self.disconnection.map_or(observation.first_reply_at, |(at, _)| at);
        let was_online = self.last_online_at.is_some();
        let default = match is_history_new && !was_online {
            true => context.decide_without_lease(),
            false => context.decide_exclusion(offline_at + *max_lag, offline_at),
        };
        let since = self.last_online_at.unwrap_or(observation.first_round_at);
        let decide_by_status = |status: &ReplicaStatus| match status.get_condition(history, since) {
            ReplicaCondition::Stopped => Decision::Exclude,
            // Redis 6.2 discards its offset when `PSYNC` is refused, but keeps its data. So after
            // a disconnection, only the last acknowledged offset shows how far behind it is.
            ReplicaCondition::Unrelated | ReplicaCondition::Behind { .. } if was_online => {
                Decision::AwaitExpiry
            }
            ReplicaCondition::Unrelated => context.decide_without_lease(),
            _ if status.is_down_by_majority && !was_online => context.decide_without_lease(),
            ReplicaCondition::Behind { since, as_of }
                if as_of >= since + *max_lag + LEASE_MARGIN =>
            {
                context.decide_exclusion(since + *max_lag, since + *max_lag)
            }
            _ => Decision::AwaitExpiry,
        };
        // A disconnection does not restart the delay of a replica that was already lagging.
        let by_last_ack = self.disconnection.map(|(_, offset)| self.decide_online(offset, context));
        statuses.map(decide_by_status).chain(by_last_ack).fold(default, Decision::max)
    }
}
