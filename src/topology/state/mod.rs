//! The state machine: it maps inputs and the current time to snapshots. No I/O and no clock.

mod input;
mod output;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use self::input::Input;
use super::{
    changes,
    master_resolver::MasterResolver,
    master_status::MasterStatus,
    probe::{ProbeRequest, ProbeTarget},
    quorum::MasterQuorum,
    replica_set::{FailoverStatus, ReplicaSet},
    replica_status::ReplicaStatus,
    scheduler::{ProbeNeeds, ProbeScheduler, RoundStart},
    sentinel_set::SentinelSet,
    startup::Startup,
    write_pause::WritePause,
};
use crate::{
    address::Address,
    config::{Config, Deployment},
    error::Error,
    snapshot::{Event, Master, Term, Topology},
};

/// The output for one input.
pub(crate) struct Step {
    pub(crate) topology: Topology,
    pub(crate) events: Vec<Event>,
    pub(crate) warning: Option<Warning>,
    /// The sentinels should be queried before their next poll.
    pub(crate) needs_sentinel_query: bool,
}

/// A condition to log that no snapshot shows.
pub(crate) enum Warning {
    MasterFailed(Error),
    ReplicaFailed(Address, Error),
    SubscribeDenied(Address),
    AofDisabled(Address),
}

pub(crate) struct TopologyState {
    master_name: Option<Arc<str>>,
    timeout: Duration,
    master: Option<Master>,
    master_status: MasterStatus,
    master_can_evict: bool,
    sentinels: SentinelSet,
    resolver: MasterResolver,
    write_pause: WritePause,
    replicas: ReplicaSet,
    scheduler: ProbeScheduler,
    startup: Startup,
    closing: bool,
    published: Topology,
}

impl TopologyState {
    pub(crate) fn new(config: &Config, now: Instant) -> Self {
        let (master, sentinels) = match &config.deployment {
            Deployment::Sentinel { sentinels, .. } => (None, &sentinels[..]),
            Deployment::Standalone(address) => {
                (Some(Master { address: address.clone(), term: Term(1) }), &[][..])
            }
        };
        Self {
            master_name: config.master_name().cloned(),
            timeout: config.timeout,
            master,
            master_status: MasterStatus::new(),
            master_can_evict: false,
            sentinels: SentinelSet::new(sentinels, now),
            resolver: MasterResolver::default(),
            write_pause: WritePause::default(),
            replicas: ReplicaSet::new(config.max_lag),
            scheduler: ProbeScheduler::new(config, now),
            startup: Startup::new(config.timeout, now),
            closing: false,
            published: Topology::unknown(),
        }
    }

    pub(crate) fn step(&mut self, input: Input, now: Instant) -> Step {
        self.replicas.expire_leases(now);
        let is_call =
            matches!(input, Input::Activity | Input::ProbeRequested | Input::WriteStalled(_));
        let was_idle = is_call && self.scheduler.record_activity(now);
        let mut events = Vec::new();
        let warning = self.apply_input(input, &mut events, now);
        self.update_master(now);
        self.update_replicas(now);

        let topology = self.build_snapshot(now);
        events.extend(changes::derive_events(&self.published, &topology));
        self.startup.update(self.get_progress(), &topology, now);
        self.published = topology.clone();
        let is_exclusion_pending = self.replicas.tracker().needs_sentinel_query();
        let needs_sentinel_query = was_idle
            || is_exclusion_pending && !self.scheduler.is_idle()
            || matches!(warning, Some(Warning::MasterFailed(_)));
        Step { topology, events, warning, needs_sentinel_query }
    }

    /// When to pass [`Input::Deadline`], unless another input arrives first.
    pub(crate) fn get_deadline(&self, now: Instant) -> Option<Instant> {
        let pause = self.master.as_ref().and_then(|it| self.write_pause.get_deadline(&it.address));
        let deadlines = [pause, self.resolver.get_deadline(), self.startup.get_deadline()];
        deadlines.into_iter().flatten().filter(|deadline| now < *deadline).min()
    }

    /// When to pass [`Input::RoundStarted`]. A time up to `now` means immediately.
    pub(crate) fn get_next_round_at(&self, now: Instant) -> Instant {
        self.scheduler.get_next_round_at().unwrap_or(now)
    }

    pub(crate) fn build_probe_request(&self, round_start: RoundStart) -> ProbeRequest {
        let is_idle = self.scheduler.is_idle();
        let statuses = self.replicas.statuses();
        let needs_acks = !is_idle && statuses.iter().any(ReplicaStatus::needs_ack);
        let needs_sync_count = !is_idle
            && !self.is_standalone()
            && (self.scheduler.is_starting(round_start.at)
                || statuses.iter().any(ReplicaStatus::needs_sync_count)
                || self.replicas.tracker().needs_sync_count());
        let has_waiting_read = self.scheduler.has_waiting_read(round_start.at);
        ProbeRequest { round_start, needs_acks, needs_sync_count, has_waiting_read, is_idle }
    }

    /// Whether the sentinels' events suffice, so that they need only rare polls.
    pub(crate) fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && !self.is_master_unstable()
    }

    /// The sentinels to stay connected to.
    pub(crate) fn list_sentinels(&self) -> impl Iterator<Item = Address> + Clone {
        self.sentinels.addresses().cloned()
    }

    /// The DNS name that resolved to a sentinel's address, if it was discovered that way.
    pub(crate) fn get_dns_name(&self, sentinel: &Address) -> Option<&Address> {
        self.sentinels.get_dns_name(sentinel)
    }

    /// The data nodes to probe.
    pub(crate) fn list_targets(&self) -> impl Iterator<Item = ProbeTarget> + Clone {
        let replicas = self.replicas.list_probed().cloned().map(ProbeTarget::Replica);
        self.master.clone().map(ProbeTarget::Master).into_iter().chain(replicas)
    }

    pub(crate) fn get_startup_result(&self) -> Option<&Result<(), Error>> {
        self.startup.get_result()
    }

    fn update_master(&mut self, now: Instant) {
        let reports = self.sentinels.list_reports();
        self.resolver.resolve(
            &reports,
            self.sentinels.are_all_attempted(),
            self.master_status.is_reachable(),
            now,
        );
        if let Some(master) = self.resolver.master().filter(|it| self.master.as_ref() != Some(it)) {
            let replaced = self.master.replace(master.clone());
            if let Some(replaced) = &replaced {
                self.write_pause.expire_attempts(&replaced.address, now);
            }
            self.replicas.set_master(&master.address, replaced.is_some());
            self.master_status.reset();
            self.scheduler.reset();
        }
        if let Some(master) = &self.master {
            self.write_pause.update(&master.address, |id| self.sentinels.contains_id(id), now);
        }
    }

    fn update_replicas(&mut self, now: Instant) {
        let mut latest = self.sentinels.list_reports();
        let has_competing_leader = self.resolver.has_competing_leader(&latest, now);
        latest.retain(|it| self.resolver.is_master_alias(&it.report.master));
        let master = self.master.as_ref().map(|master| &master.address);
        let reports = latest.iter().map(|it| &it.report).filter(|it| Some(&it.master) == master);
        let failover = FailoverStatus {
            is_in_progress: self.is_failing_over() || has_competing_leader,
            is_write_paused: self.write_pause.started_at().is_some(),
        };
        let (reports, quorum) = (Vec::from_iter(reports), MasterQuorum::new(&latest));
        self.replicas.update(&reports, quorum, failover, &self.scheduler, now);

        let (statuses, resumed_at) = (self.replicas.statuses(), self.scheduler.get_resumed_at());
        let needs = ProbeNeeds {
            is_master_unstable: self.is_master_unstable(),
            is_write_paused: failover.is_write_paused,
            has_pending_admission: statuses.iter().any(ReplicaStatus::is_awaiting_admission),
            has_unconfirmed_replica: statuses.iter().any(|it| it.is_unconfirmed(resumed_at)),
        };
        self.scheduler.update(needs, now);
    }

    fn is_standalone(&self) -> bool {
        self.master_name.is_none()
    }

    fn is_master_unstable(&self) -> bool {
        !self.master_status.is_reachable() || self.is_failing_over()
    }

    /// Whether a failover from the current master is in progress, even after its write pause.
    fn is_failing_over(&self) -> bool {
        let reports = self.sentinels.list_reports();
        let mut failovers = reports.iter().filter_map(|latest| latest.report.failover.as_ref());
        self.write_pause.started_at().is_some()
            || failovers.any(|failover| self.resolver.is_master_alias(&failover.from))
    }
}
