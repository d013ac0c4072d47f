//! The inputs of `TopologyState`, and their direct effects.

use std::time::Instant;

use super::{TopologyState, Warning};
use crate::{
    address::Address,
    error::Error,
    sentinel::{SentinelEvent, SentinelUpdate},
    snapshot::{Event, ReplicationInfo, StalledWrite, Term},
    topology::{
        probe::{MasterSettings, ProbeReply, ProbeResult, ProbeTarget},
        scheduler::RoundStart,
    },
};

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Sentinel(Address, SentinelUpdate),
    RoundStarted(RoundStart),
    Probed(ProbeTarget, ProbeResult),
    MasterSettings(Term, MasterSettings),
    /// The client has made a call.
    Activity,
    /// A call is waiting for the result of a probe round.
    ProbeRequested,
    /// A read that began at this time is waiting for a replica on probation.
    ReadWaiting(Instant),
    WriteStalled(StalledWrite),
    /// Time has passed.
    Deadline,
    Closing,
}

impl TopologyState {
    pub(super) fn apply_input(
        &mut self,
        input: Input,
        events: &mut Vec<Event>,
        now: Instant,
    ) -> Option<Warning> {
        let term = self.master.as_ref().map(|master| master.term);
        match input {
            Input::Sentinel(address, update) => {
                return self.apply_sentinel_update(address, update, now);
            }
            Input::RoundStarted(round) => {
                self.replicas.start_round(round, self.scheduler.start_round(round));
            }
            Input::Probed(ProbeTarget::Master(master), result) if Some(master.term) == term => {
                let error = self.apply_master_probe(&master.address, result, events, now).err()?;
                let error = error.with_node(&master.address);
                let is_first = self.master_status.record_failure(error.clone(), now);
                return is_first.then_some(Warning::MasterFailed(error));
            }
            Input::Probed(ProbeTarget::Replica(address), result) => {
                let error = self.replicas.apply_probe(&address, result, now)?;
                return Some(Warning::ReplicaFailed(address, error));
            }
            Input::MasterSettings(source, settings) if Some(source) == term => {
                self.master_can_evict = settings.can_evict;
                if !settings.is_aof_enabled && !self.replicas.statuses().is_empty() {
                    return self.published.master().cloned().map(Warning::AofDisabled);
                }
            }
            Input::WriteStalled(write) if Some(write.term) == term => {
                self.replicas.record_stalled_write(&write);
                self.scheduler.request_round();
            }
            // Without a replica in use, every read requests a round that could not help it.
            Input::ProbeRequested if self.published.replicas.iter().any(|it| it.is_in_sync) => {
                self.scheduler.request_round()
            }
            Input::ReadWaiting(started_at) => self.scheduler.record_waiting_read(started_at),
            Input::Closing => self.closing = true,
            Input::Probed(..) | Input::MasterSettings(..) | Input::WriteStalled(_) => {}
            Input::ProbeRequested | Input::Activity | Input::Deadline => {}
        }
        None
    }

    fn apply_sentinel_update(
        &mut self,
        address: Address,
        update: SentinelUpdate,
        now: Instant,
    ) -> Option<Warning> {
        match update {
            SentinelUpdate::Report(report) => {
                self.sentinels.apply_report(&address, report, self.master.is_some(), now);
                let report = self.sentinels.get_report(&address)?;
                let failover =
                    report.failover.clone().map(|it| self.resolver.normalize_failover(it));
                self.write_pause.apply_report(&report.id, failover.as_ref(), now);
            }
            SentinelUpdate::Event(event) => {
                let id = &self.sentinels.get_report(&address)?.id;
                self.scheduler.resume(now);
                match event {
                    SentinelEvent::Failover(failover) => {
                        let failover = self.resolver.normalize_failover(failover);
                        self.write_pause.apply_event(id, &failover, now);
                    }
                    SentinelEvent::FailoverAborted => self.write_pause.apply_report(id, None, now),
                    SentinelEvent::ReplicaDown(it) => {
                        self.sentinels.mark_replica_down(&address, &it)
                    }
                    SentinelEvent::Changed => {}
                }
            }
            SentinelUpdate::Resolved(resolved) => {
                self.sentinels.add_resolved(&address, resolved, now)
            }
            SentinelUpdate::SubscribeDenied => return Some(Warning::SubscribeDenied(address)),
            SentinelUpdate::Lost(error) => self.sentinels.mark_lost(&address, error),
        }
        None
    }

    fn apply_master_probe(
        &mut self,
        address: &Address,
        result: ProbeResult,
        events: &mut Vec<Event>,
        now: Instant,
    ) -> Result<(), Error> {
        let (round, run_id, reply) = match result {
            ProbeResult::Replied { round_start, run_id, reply, .. } => (round_start, run_id, reply),
            ProbeResult::Stopped(error) | ProbeResult::Unreachable(error) => return Err(error),
        };
        match reply {
            ProbeReply::Replication(ReplicationInfo::Master(info)) => {
                self.replicas.apply_master_info(round, &info, now);
                if self.master_status.record_process(run_id, info.position) {
                    events.push(Event::MasterRestarted(address.clone()));
                }
            }
            ProbeReply::Replication(ReplicationInfo::Replica(_)) if self.is_standalone() => {}
            ProbeReply::Replication(ReplicationInfo::Replica(_)) => {
                return Err(Error::not_a_master());
            }
            ProbeReply::Denied => self.replicas.mark_master_info_denied(),
            ProbeReply::Failed(_) => {}
        }
        self.master_status.record_reply();
        self.scheduler.record_master_reply(round, now);
        Ok(())
    }
}
