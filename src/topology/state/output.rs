//! The snapshot, health and start-up progress that `TopologyState` reports.

use std::time::Instant;

use super::TopologyState;
use crate::{
    sentinel::Liveness,
    snapshot::{Health, Topology},
    topology::{health, startup::Progress},
};

impl TopologyState {
    pub(super) fn build_snapshot(&mut self, now: Instant) -> Topology {
        let mut topology = Topology {
            master: self.master.clone(),
            master_is_demoted: self.master_status.is_demoted(),
            write_pause_since: self.write_pause.started_at(),
            is_failing_over: self.is_failing_over(),
            promoted_replica: self.replicas.find_promoted().map(|status| status.address.clone()),
            has_unannounced_promotion: self.replicas.has_unannounced_promotion(now),
            master_can_evict: self.master_can_evict,
            replicas: self.replicas.build_snapshot(now),
            in_sync: self.replicas.build_in_sync_set(&self.scheduler, now),
            sentinels: self.sentinels.build_snapshot(),
            health: Health::Ready,
            closing: self.closing,
        };
        topology.in_sync.has_replicas &= !self.is_standalone();
        topology.health = self.evaluate_health(&topology, now);
        topology
    }

    /// Every process loses the master at the same time, so reporting that as `Down` would take a
    /// whole service out of its load balancer. It is `Degraded` while replicas serve reads, and a
    /// write may still succeed within `timeout`.
    fn evaluate_health(&mut self, topology: &Topology, now: Instant) -> Health {
        let is_tolerated = self.master_status.get_failure().is_some_and(|(since, error)| {
            let serves_reads = self.replicas.statuses().iter().any(|status| status.was_in_use);
            let may_recover = topology.is_failing_over || now < since + self.timeout;
            topology.is_holding_writes()
                || serves_reads && may_recover && !error.kind().is_misconfiguration()
        });
        let is_cause_known = self.sentinels.are_all_attempted() || self.startup.has_timed_out(now);
        let sentinels =
            (self.master.is_none() && is_cause_known).then_some(&topology.sentinels[..]);
        let outage = sentinels.and_then(health::get_sentinels_error);
        match outage.or_else(|| self.master_status.update_outage(is_tolerated)) {
            Some(error) => Health::Down(error.with_master_name(self.master_name.as_ref())),
            None => {
                let master_error = self.master_status.get_failure().map(|(_, error)| error);
                health::get_serving_health(topology, &self.replicas, master_error)
            }
        }
    }

    pub(super) fn get_progress(&self) -> Progress {
        if self.master.is_none() {
            let have_all_failed =
                self.sentinels.are_all_attempted() && self.sentinels.list_reports().is_empty();
            return if have_all_failed { Progress::Failed } else { Progress::Waiting };
        }
        match self.master_status.get_failure() {
            None if self.master_status.is_reachable() => Progress::Connected,
            None => Progress::Waiting,
            Some(_) if self.is_standalone() => Progress::Failed,
            Some(_) if self.is_failover_expected() => Progress::Waiting,
            Some((since, _)) => Progress::MasterFailing(since),
        }
    }

    /// Whether Sentinel has lost the master too, and has a replica to promote.
    fn is_failover_expected(&self) -> bool {
        self.is_failing_over()
            || self.sentinels.list_reports().iter().map(|latest| &latest.report).any(|report| {
                report.master_liveness != Liveness::Up
                    && report.replicas.iter().any(|replica| replica.liveness == Liveness::Up)
            })
    }
}
