//! The model of Sentinel: failure detection, failovers, gossip and reconfiguration.
//!
//! A sentinel's exchange with a node or a peer takes no time, and fails if that host is
//! unreachable.

use std::time::{Duration, Instant};

use rand::RngExt;

use super::{
    Simulation,
    clock::millis,
    network::{Host, NODE_COUNT, SENTINEL_COUNT},
};
use crate::{
    address::RunId,
    sentinel::{Epoch, Failover, FailoverStage, ListedNode, Liveness, Report, SentinelEvent},
    snapshot::DEFAULT_PRIORITY,
};

pub(super) const MAJORITY: usize = SENTINEL_COUNT / 2 + 1;

const PING_INTERVAL: Duration = millis(1000);

#[derive(Clone, Copy)]
pub(super) struct Sentinel {
    pub(super) epoch: Epoch,
    pub(super) master: usize,
    pub(super) nodes: [NodeView; NODE_COUNT],
    attempt: Option<Attempt>,
    /// A sentinel that has voted starts no failover before this time.
    next_attempt_at: Instant,
}

#[derive(Clone, Copy)]
pub(super) struct NodeView {
    pub(super) replied_at: Instant,
    is_down: bool,
    /// The replica's offset at its last reply.
    offset: usize,
    /// Since when its role or master has differed from this sentinel's configuration.
    misconfigured_since: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Attempt {
    epoch: Epoch,
    from: usize,
    step: Step,
    due_at: Instant,
}

/// What a failover's leader does next.
#[derive(Clone, Copy)]
enum Step {
    Elect { is_planned: bool },
    Promote,
    ConfirmPromotion(usize),
    ReconfigureReplicas,
    Finish,
}

impl Sentinel {
    pub(super) fn new(now: Instant) -> Self {
        let view =
            NodeView { replied_at: now, is_down: false, offset: 0, misconfigured_since: None };
        Self { epoch: Epoch(0), master: 0, nodes: [view; _], attempt: None, next_attempt_at: now }
    }

    pub(super) fn is_failing_over(&self) -> bool {
        self.attempt.is_some()
    }

    /// Whether it names `master`, has recently reached it, and is not replacing it.
    pub(super) fn is_stable(&self, master: usize, now: Instant) -> bool {
        let view = &self.nodes[master];
        self.master == master
            && !self.is_failing_over()
            && !view.is_down
            && now <= view.replied_at + PING_INTERVAL
    }

    fn get_failover(&self) -> Option<Failover> {
        let Attempt { from, step, .. } = self.attempt?;
        let stage = match step {
            Step::Elect { .. } => FailoverStage::Tried,
            Step::Promote | Step::ConfirmPromotion(_) => FailoverStage::Elected,
            Step::ReconfigureReplicas | Step::Finish => FailoverStage::Promoted,
        };
        Some(Failover { from: Host::Node(from).to_address(), stage })
    }

    pub(super) fn build_report(&self, index: usize, now: Instant) -> Report {
        let get_id = |index: usize| RunId::new(&index.to_string());
        let get_liveness =
            |node: usize| if self.nodes[node].is_down { Liveness::Down } else { Liveness::Up };
        let list = |host: Host, id, liveness| ListedNode {
            address: host.to_address(),
            id,
            liveness,
            priority: DEFAULT_PRIORITY,
        };
        // Until its failover ends, the leader lists the promoted node as a replica.
        let listed_master = self.attempt.map_or(self.master, |attempt| attempt.from);
        let replicas = (0..NODE_COUNT).filter(|it| *it != listed_master);
        let peers = (0..SENTINEL_COUNT).filter(|it| *it != index);
        Report {
            id: get_id(index),
            epoch: self.epoch,
            master: Host::Node(self.master).to_address(),
            master_liveness: get_liveness(self.master),
            master_ping_age: Some(now - self.nodes[self.master].replied_at),
            failover: self.get_failover(),
            replicas: replicas.map(|it| list(Host::Node(it), None, get_liveness(it))).collect(),
            peers: peers
                .map(|it| list(Host::Sentinel(it), Some(get_id(it)), Liveness::Up))
                .collect(),
        }
    }
}

impl Simulation {
    pub(super) fn start_sentinels(&mut self) {
        for index in 0..SENTINEL_COUNT {
            self.repeat_on_sentinel(index, PING_INTERVAL, Self::ping_nodes);
            self.repeat_on_sentinel(index, millis(100), Self::run_sentinel_timer);
        }
    }

    fn repeat_on_sentinel(
        &mut self,
        index: usize,
        interval: Duration,
        action: fn(&mut Self, usize),
    ) {
        self.repeat(interval, move |sim| {
            if !sim.is_frozen(Host::Sentinel(index)) {
                action(sim, index);
            }
        });
    }

    /// The master of the highest epoch.
    pub(super) fn get_current_master(&self) -> usize {
        self.sentinels.iter().max_by_key(|it| it.epoch).unwrap().master
    }

    /// A planned failover is `SENTINEL FAILOVER`, which needs no votes.
    pub(super) fn start_failover(&mut self, index: usize, is_planned: bool) {
        if !self.sentinels[index].is_failing_over() && !self.is_frozen(Host::Sentinel(index)) {
            let (epoch, from) = (Epoch(self.generate_id()), self.sentinels[index].master);
            let attempt =
                Attempt { epoch, from, step: Step::Elect { is_planned }, due_at: self.now };
            self.set_attempt(index, Some(attempt));
        }
    }

    fn ping_nodes(&mut self, index: usize) {
        for node in 0..NODE_COUNT {
            if !self.can_reach(Host::Sentinel(index), Host::Node(node)) {
                continue;
            }
            let (sentinel, state) = (&mut self.sentinels[index], &self.nodes[node]);
            let is_misconfigured =
                node != sentinel.master && state.get_master() != Some(sentinel.master);
            let view = &mut sentinel.nodes[node];
            view.replied_at = self.now;
            view.offset = if state.is_master() { 0 } else { state.log.len() };
            view.misconfigured_since =
                is_misconfigured.then(|| view.misconfigured_since.unwrap_or(self.now));
            let is_due = view
                .misconfigured_since
                .is_some_and(|it| it + self.settings.demotion_delay <= self.now);
            let master = sentinel.master;
            let is_master_valid = !sentinel.nodes[master].is_down && self.nodes[master].is_master();
            if is_due && is_master_valid && !sentinel.is_failing_over() {
                self.reconfigure_node(index, node, Some(master));
            }
        }
    }

    fn run_sentinel_timer(&mut self, index: usize) {
        self.adopt_latest_configuration(index);
        for node in 0..NODE_COUNT {
            let sentinel = &mut self.sentinels[index];
            let view = &mut sentinel.nodes[node];
            let is_master = node == sentinel.master;
            let is_down = self.now > view.replied_at + PING_INTERVAL + self.settings.down_after
                || is_master && !self.nodes[node].is_master();
            if std::mem::replace(&mut view.is_down, is_down) != is_down {
                let event = match is_down && !is_master {
                    true => SentinelEvent::ReplicaDown(Host::Node(node).to_address()),
                    false => SentinelEvent::Changed,
                };
                self.publish_event(index, event);
            }
        }
        match self.sentinels[index].attempt {
            Some(attempt) if attempt.due_at <= self.now => self.advance_failover(index, attempt),
            None if self.list_voters(index).len() >= MAJORITY => self.start_failover(index, false),
            Some(_) | None => {}
        }
    }

    /// Hello messages travel directly, and through every data node.
    fn adopt_latest_configuration(&mut self, index: usize) {
        let this = Host::Sentinel(index);
        for peer in 0..SENTINEL_COUNT {
            let (Sentinel { epoch, master, .. }, other) =
                (self.sentinels[peer], Host::Sentinel(peer));
            let mut relays = (0..NODE_COUNT).map(Host::Node).chain([this]);
            if epoch > self.sentinels[index].epoch
                && !self.is_frozen(other)
                && relays.any(|it| self.can_reach(other, it) && self.can_reach(this, it))
            {
                self.switch_master(index, epoch, master);
            }
        }
    }

    fn switch_master(&mut self, index: usize, epoch: Epoch, master: usize) {
        self.trace(format_args!("sentinel {index} switches to node {master}"));
        self.sentinels[index] = Sentinel { epoch, master, ..Sentinel::new(self.now) };
        self.publish_event(index, SentinelEvent::Changed);
    }

    /// The sentinels that would vote for `index`, which is one of them or has no vote at all.
    fn list_voters(&self, index: usize) -> Vec<usize> {
        let master = self.sentinels[index].master;
        let agrees = |peer: usize| {
            let sentinel = &self.sentinels[peer];
            sentinel.master == master
                && sentinel.nodes[master].is_down
                && sentinel.next_attempt_at <= self.now
        };
        let can_vote =
            |it: &usize| agrees(*it) && self.can_reach(Host::Sentinel(index), Host::Sentinel(*it));
        (0..SENTINEL_COUNT).filter(|it| agrees(index) && can_vote(it)).collect()
    }

    fn advance_failover(&mut self, index: usize, attempt: Attempt) {
        let Attempt { epoch, from, .. } = attempt;
        let can_reach = |sim: &Self, node| sim.can_reach(Host::Sentinel(index), Host::Node(node));
        let next = match attempt.step {
            Step::Elect { is_planned: true } => Some((Step::Promote, 104..200)),
            Step::Elect { is_planned: false } => {
                let voters = self.list_voters(index);
                for &voter in &voters {
                    self.sentinels[voter].next_attempt_at = self.now + millis(3000);
                }
                (voters.len() >= MAJORITY).then_some((Step::Promote, 104..200))
            }
            Step::Promote => {
                let (views, tie_breaker) =
                    (self.sentinels[index].nodes, self.rng.random_range(0..NODE_COUNT));
                let candidates = (0..NODE_COUNT).filter(|&it| {
                    it != from && !views[it].is_down && can_reach(self, it) && !self.is_loading(it)
                });
                let selected = candidates.max_by_key(|&it| (views[it].offset, it == tie_breaker));
                selected.inspect(|&node| self.reconfigure_node(index, node, None));
                selected.map(|node| (Step::ConfirmPromotion(node), 0..1000))
            }
            Step::ConfirmPromotion(node)
                if can_reach(self, node) && self.nodes[node].is_master() =>
            {
                (self.sentinels[index].epoch, self.sentinels[index].master) = (epoch, node);
                self.update_limits();
                Some((Step::ReconfigureReplicas, 0..100))
            }
            Step::ConfirmPromotion(_) => None,
            Step::ReconfigureReplicas => {
                let master = self.sentinels[index].master;
                for node in (0..NODE_COUNT).filter(|it| ![from, master].contains(it)) {
                    if can_reach(self, node) {
                        self.reconfigure_node(index, node, Some(master));
                    }
                }
                Some((Step::Finish, 100..1200))
            }
            Step::Finish => return self.switch_master(index, epoch, self.sentinels[index].master),
        };
        let next = next.map(|(step, delay)| Attempt {
            step,
            due_at: self.now + self.sample_millis(delay),
            ..attempt
        });
        self.set_attempt(index, next);
    }

    fn set_attempt(&mut self, index: usize, attempt: Option<Attempt>) {
        let previous = self.sentinels[index].get_failover();
        self.sentinels[index].attempt = attempt;
        let failover = self.sentinels[index].get_failover();
        if failover != previous {
            self.trace(format_args!("sentinel {index} has the failover {failover:?}"));
            self.publish_event(
                index,
                failover.map_or(SentinelEvent::FailoverAborted, SentinelEvent::Failover),
            );
        }
    }

    fn reconfigure_node(&mut self, index: usize, node: usize, master: Option<usize>) {
        self.sentinels[index].nodes[node].misconfigured_since = None;
        if self.settings.kills_clients {
            self.close_sessions(node);
        }
        match master {
            Some(master) => self.set_master(node, master),
            None => self.promote_node(node),
        }
    }
}
