//! Drives a client's `TopologyState`, as `TopologyActor` does.

use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::{
    Simulation,
    clock::millis,
    monitors::{NodeMonitor, SentinelMonitor},
    network::SENTINEL_COUNT,
};
use crate::{
    routing::SharedState,
    topology::{
        probe::ProbeRequest,
        scheduler::RoundStart,
        state::{Input, TopologyState},
    },
};

pub(super) struct ControlPlane {
    pub(super) state: TopologyState,
    pub(super) probe_request: Option<ProbeRequest>,
    pub(super) node_monitors: Vec<NodeMonitor>,
    pub(super) sentinel_monitors: [SentinelMonitor; SENTINEL_COUNT],
    changes: watch::Receiver<()>,
    probation_changes: watch::Receiver<()>,
    timer_deadline: Option<Instant>,
    /// For each signal, when it was last handled, or when it is about to be.
    signal_times: [Option<Instant>; 4],
}

/// A request to the control plane, which handles each kind at a limited rate.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    Activity,
    Probe,
    StalledWrite,
    SentinelQuery,
}

impl Signal {
    fn get_min_interval(self) -> Duration {
        millis(match self {
            Self::Activity => 1000,
            Self::Probe => 10,
            Self::StalledWrite => 50,
            Self::SentinelQuery => 250,
        })
    }
}

impl ControlPlane {
    pub(super) fn new(shared: &SharedState, now: Instant) -> Self {
        Self {
            state: TopologyState::new(&shared.config, now),
            probe_request: None,
            node_monitors: Vec::new(),
            sentinel_monitors: Default::default(),
            changes: shared.subscribe_to_changes(),
            probation_changes: shared.subscribe_to_probation_changes(),
            timer_deadline: None,
            signal_times: Default::default(),
        }
    }
}

impl Simulation {
    pub(super) fn advance_topology(&mut self, client: usize, input: Input) {
        let now = self.now;
        self.apply_input(client, input);
        if self.clients[client].control.state.get_next_round_at(now) <= now {
            let round_start =
                RoundStart { round: self.clients[client].data.shared.begin_round(), at: now };
            self.apply_input(client, Input::RoundStarted(round_start));
            let control = &mut self.clients[client].control;
            control.probe_request = Some(control.state.build_probe_request(round_start));
        }
        self.poll_node_monitors(client);

        let ControlPlane { state, timer_deadline, .. } = &mut self.clients[client].control;
        timer_deadline.take_if(|scheduled| *scheduled <= now);
        let deadline =
            state.get_deadline(now).into_iter().fold(state.get_next_round_at(now), Instant::min);
        if timer_deadline.is_none_or(|scheduled| deadline < scheduled) {
            *timer_deadline = Some(deadline);
            self.schedule_at(deadline, move |sim| sim.advance_topology(client, Input::Deadline));
        }
    }

    fn apply_input(&mut self, client: usize, input: Input) {
        let state = &mut self.clients[client];
        let step = state.control.state.step(input, self.now);
        state.data.shared.publish(step.topology);
        let has_changed = state.control.changes.borrow_and_update().has_changed();
        let has_probation_changed =
            state.control.probation_changes.borrow_and_update().has_changed();
        if has_changed {
            self.trace_topology(client);
        }
        if has_changed || has_probation_changed {
            self.schedule(Duration::ZERO, move |sim| sim.poll_pools(client));
        }
        if step.needs_sentinel_query {
            self.raise_signal(client, Signal::SentinelQuery);
        }
    }

    pub(super) fn raise_signal(&mut self, client: usize, signal: Signal) {
        let handled_at = &mut self.clients[client].control.signal_times[signal as usize];
        if *handled_at >= Some(self.now) {
            return;
        }
        let at = handled_at.map_or(self.now, |it| self.now.max(it + signal.get_min_interval()));
        *handled_at = Some(at);
        self.schedule_at(at, move |sim| match signal {
            Signal::Activity => sim.advance_topology(client, Input::Activity),
            Signal::Probe => sim.advance_topology(client, Input::ProbeRequested),
            Signal::StalledWrite => {
                let write = sim.clients[client].data.shared.stalled_write.borrow().clone();
                sim.advance_topology(client, Input::WriteStalled(write.unwrap()));
            }
            Signal::SentinelQuery => {
                (0..SENTINEL_COUNT).for_each(|it| sim.request_report(client, it))
            }
        });
    }

    fn trace_topology(&self, client: usize) {
        if self.is_tracing {
            let topology = self.clients[client].data.shared.topology();
            let replicas =
                topology.replicas.iter().map(|it| (&it.address, it.state, it.is_in_sync));
            self.trace(format_args!(
                "client {client} has master={:?} paused={} replicas={:?} required={:?} \
                 excluded={:?}",
                topology.master(),
                topology.is_holding_writes(),
                Vec::from_iter(replicas),
                topology.in_sync.members,
                topology.in_sync.excluded,
            ));
        }
    }
}
