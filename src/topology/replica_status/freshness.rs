//! Whether a replica may be read, and until when.

use std::time::{Duration, Instant};

use super::ReplicaStatus;
use crate::{
    snapshot::{MasterLink, Offset, ReplicaState, ReplicationInfo},
    topology::{
        offset_history::OffsetHistory,
        probe::{ProbeReply, ProbeResult},
        read_lease::{Eligibility, MAX_ACK_AGE, ReadLease},
    },
};

/// A writer that cannot reach a replica learns its priority from its next query of the sentinels.
const PRIORITY_CHANGE_DELAY: Duration = Duration::from_secs(1);

/// The inputs of a replica's state, other than its own probe results.
pub(in crate::topology) struct ReadContext<'a> {
    pub(in crate::topology) history: &'a OffsetHistory,
    pub(in crate::topology) max_lag: Duration,
    pub(in crate::topology) is_write_paused: bool,
    /// An idle client does not request the acknowledgements that a lease needs.
    pub(in crate::topology) is_idle: bool,
    /// An expiry may be due to suspended probing, and does not change the state.
    pub(in crate::topology) is_resuming: bool,
    /// The client has just started or resumed, so every lease is on probation.
    pub(in crate::topology) is_starting: bool,
    pub(in crate::topology) now: Instant,
}

impl ReplicaStatus {
    /// Compares the latest probe result with the history. Either may have arrived first.
    pub(in crate::topology) fn update(&mut self, context: &ReadContext<'_>) {
        let offset = self.get_replicated_offset(context);
        self.fault = offset.err();
        match offset {
            Ok(offset) => {
                self.reached_round =
                    context.history.get_reached_round(offset).or(self.reached_round);
            }
            // Its run id and history will show whether it returns with the same data.
            Err(ReplicaState::Unreachable) if self.run_id.is_some() => {}
            Err(_) => self.reached_round = None,
        }
        if self.is_eventual_only() {
            self.eventual_only_at = Some(context.now);
        }
        if self.eventual_only_at.is_some_and(|at| context.now < at + PRIORITY_CHANGE_DELAY) {
            self.lease = None;
        }
        if context.is_starting {
            self.lease.iter_mut().for_each(ReadLease::admit_reads_on_probation);
        }

        // A promotion closes Sentinel's connections too, so it flags the replica as disconnected.
        let may_be_promoted = context.is_write_paused && self.state == ReplicaState::InUse;
        let is_down = self.is_flagged_down && !may_be_promoted;
        let fault = if is_down { Some(ReplicaState::Down) } else { self.fault };
        let expiry = fault.map_or_else(|| self.check_freshness(context), Err);
        (self.readable_until, self.eligibility) = match expiry {
            Ok((expiry, eligibility)) => (Some(expiry), eligibility),
            Err(_) => {
                (self.readable_until.map(|until| until.min(context.now)), Eligibility::EventualOnly)
            }
        };
        let is_measured = matches!(
            self.state,
            ReplicaState::InUse | ReplicaState::Lagging | ReplicaState::Unreachable
        );
        self.state = match expiry {
            Ok(_) => ReplicaState::InUse,
            Err(_) if fault.is_none() && is_measured && context.is_resuming => self.state,
            Err(state) => state,
        };
        let latest_round_at = context.history.get_latest_round().map(|round| round.at);
        // The first round after a suspension would count the suspension as lag.
        if expiry.is_ok() || self.state != ReplicaState::InUse {
            self.lag = latest_round_at.zip(self.reached_round).map(|(at, reached)| at - reached.at);
        }
        self.pending_since =
            self.pending_since.or(latest_round_at).filter(|_| fault.is_none() && expiry.is_err());
        if context.history.is_current() {
            self.was_in_use = self.state == ReplicaState::InUse;
        }
    }

    /// How much of the master's history it has.
    fn get_replicated_offset(&self, context: &ReadContext<'_>) -> Result<Offset, ReplicaState> {
        let info = match &self.result {
            None => return Err(ReplicaState::Unverified),
            Some(ProbeResult::Replied { reply: ProbeReply::Denied, .. }) => {
                return Err(ReplicaState::ProbeDenied);
            }
            Some(_) => self.get_info().ok_or(ReplicaState::Unreachable)?,
        };
        let (position, fault) = match info {
            ReplicationInfo::Replica(replica) => match replica.master_link {
                MasterLink::Up => (Some(&replica.position), ReplicaState::Foreign),
                MasterLink::Down => (Some(&replica.position), ReplicaState::Syncing),
                MasterLink::Syncing => return Err(ReplicaState::Syncing),
            },
            ReplicationInfo::Master(master) => (master.promoted_at.as_ref(), ReplicaState::Foreign),
        };
        let latest = context.history.get_latest_round().ok_or(ReplicaState::Unverified)?;
        let position = position.filter(|it| context.history.contains(it)).ok_or(fault)?;
        // Every master link goes down with the master, and every failover promotes a replica. Those
        // are still the best source of reads, until the master is seen to continue without them.
        if let Some(detached) = self.detached_round {
            let has_master_continued = latest.round > detached.round && !context.is_write_paused;
            if has_master_continued || self.reached_round.is_none() {
                return Err(fault);
            }
        }
        Ok(position.offset)
    }

    /// Until when a replica without a `fault` may be read, and by which reads.
    fn check_freshness(
        &self,
        context: &ReadContext<'_>,
    ) -> Result<(Instant, Eligibility), ReplicaState> {
        let &ReadContext { history, max_lag, now, .. } = context;
        let reachable_until = self.replied_round.map(|round| round.at + max_lag);
        let reachable_until =
            reachable_until.filter(|it| now < *it).ok_or(ReplicaState::Unreachable)?;
        if self.is_in_sync() && context.is_write_paused && self.is_promoted(history) {
            // No write is acknowledged without it before the failover ends.
            return Ok((reachable_until, Eligibility::AllReads));
        }
        let get_pending_state = |timeout| match self.pending_since.zip(history.get_latest_round()) {
            Some((since, latest)) if latest.at >= since + timeout => ReplicaState::Lagging,
            _ => ReplicaState::Unverified,
        };
        let reached = self.reached_round.ok_or_else(|| get_pending_state(max_lag))?;
        let outage = history.get_outage_duration().filter(|_| self.was_in_use);
        let expiry = reachable_until.min(reached.at + max_lag + outage.unwrap_or_default());
        let lease = self.lease.and_then(|lease| {
            Some((lease.get_expiry(Some(reached), max_lag), lease.get_eligibility(reached)?))
        });
        match lease.filter(|(expires_at, _)| now < *expires_at) {
            _ if expiry <= now => Err(ReplicaState::Lagging),
            _ if self.is_eventual_only() => Ok((expiry, Eligibility::EventualOnly)),
            _ if outage.is_some() => Ok((expiry, Eligibility::AllReads)),
            Some((expires_at, eligibility)) => Ok((expiry.min(expires_at), eligibility)),
            None if self.is_unlisted => Err(ReplicaState::Syncing),
            None if context.is_idle => Ok((expiry, Eligibility::EventualOnly)),
            None if self.lease.is_some() => Err(ReplicaState::Unverified),
            None => Err(get_pending_state(max_lag + MAX_ACK_AGE)),
        }
    }
}
