//! Seeded sentinels that fail over, stall, split and restart, on an unreliable network. In half of
//! the runs, another deployment's sentinel is at a configured address.

use std::collections::BTreeMap;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::{
    error::{Error, ErrorKind},
    sentinel::{Failover, FailoverStage, SentinelEvent},
    topology::write_pause::MAX_PAUSE_PER_STAGE,
};

const SEED_COUNT: u64 = 150;
const STEP_MILLIS: u64 = 50;
const FAULT_PHASE_MILLIS: u64 = 40_000;
const RECOVERY_PHASE_MILLIS: u64 = 6_000;

#[test]
fn the_master_is_never_stale_or_foreign_and_no_write_pause_exceeds_its_limit() {
    let (mut change_count, mut pause_count) = (0, 0);
    for seed in 0..SEED_COUNT {
        let mut simulation = Simulation::new(seed);
        simulation.run();
        let count =
            |test: fn(&&Event) -> bool| simulation.client.events.iter().filter(test).count();
        change_count +=
            count(|event| matches!(event, Event::MasterChanged { from: Some(_), .. })) as u64;
        pause_count += count(|event| matches!(event, Event::HoldBegan)) as u64;
    }
    assert!(
        change_count > 2 * SEED_COUNT && pause_count > 2 * SEED_COUNT,
        "only {change_count} master changes and {pause_count} write pauses"
    );
}

#[derive(Clone, Default)]
struct Sentinel {
    epoch: u64,
    master: usize,
    attempt: Option<Attempt>,
    /// It makes no progress, and receives nothing from its peers.
    is_partitioned: bool,
    /// Whether the client's connection to it works.
    is_connected: bool,
    /// Reports keep their order, as on a TCP connection. Events do not.
    last_arrival: u64,
}

#[derive(Clone, Copy)]
struct Attempt {
    from: usize,
    epoch: u64,
    stage: FailoverStage,
}

struct Simulation {
    seed: u64,
    rng: StdRng,
    nodes: Vec<Address>,
    addresses: Vec<Address>,
    foreign: Option<Address>,
    sentinels: Vec<Sentinel>,
    last_epoch: u64,
    /// By time of arrival, then by order of sending.
    in_flight: BTreeMap<(u64, u64), (usize, SentinelUpdate)>,
    sent: u64,
    client: Harness,
    model: ReferenceModel,
}

/// The updates that the client has received, tracked independently of its state.
#[derive(Default)]
struct ReferenceModel {
    reachable: BTreeMap<usize, Report>,
    last_failover: BTreeMap<usize, Option<Failover>>,
    highest_epoch: Epoch,
    /// The epoch under which the client's master was last named.
    followed_epoch: Epoch,
    last_failover_update: Option<Instant>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let size = [1, 3, 3, 5][seed as usize % 4];
        let addresses: Vec<_> =
            (0..size).map(|index| build_address(&format!("s{index}"))).collect();
        let mut configured = addresses.clone();
        let foreign = (size > 1 && seed % 8 < 4).then(|| build_address("foreign"));
        configured.splice(..0, foreign.clone());
        Self {
            foreign,
            seed,
            rng: StdRng::seed_from_u64(seed),
            nodes: ["a", "b", "c"].map(build_address).into(),
            sentinels: vec![Sentinel { is_connected: true, ..Sentinel::default() }; size],
            last_epoch: 0,
            in_flight: BTreeMap::new(),
            sent: 0,
            client: Harness::with_sentinels(&configured),
            addresses,
            model: ReferenceModel::default(),
        }
    }

    fn run(&mut self) {
        for now in (0..FAULT_PHASE_MILLIS + RECOVERY_PHASE_MILLIS).step_by(STEP_MILLIS as usize) {
            self.deliver_until(now);
            if now % 1000 == 500 {
                self.report_foreign();
            }
            for index in 0..self.sentinels.len() {
                if now < FAULT_PHASE_MILLIS {
                    self.inject_fault(index);
                } else {
                    self.sentinels[index].is_partitioned = false;
                    self.sentinels[index].is_connected = true;
                }
                self.advance(index, now >= FAULT_PHASE_MILLIS);
                if now % 1000 == 0 {
                    self.send_report(index);
                }
            }
        }
        let newest = self.sentinels.iter().max_by_key(|sentinel| sentinel.epoch).unwrap();
        let (topology, seed) = (&self.client.topology, self.seed);
        assert_eq!(topology.master(), Some(&self.nodes[newest.master]), "seed {seed}");
        assert!(!topology.is_holding_writes(), "seed {seed}");
    }

    fn inject_fault(&mut self, index: usize) {
        let sentinel = &mut self.sentinels[index];
        match self.rng.random_range(0..400) {
            0..2 if sentinel.attempt.is_none() => {
                self.last_epoch += 1;
                let (from, epoch) = (sentinel.master, self.last_epoch);
                sentinel.attempt = Some(Attempt { from, epoch, stage: FailoverStage::Tried });
                self.announce(index);
            }
            2..4 => sentinel.is_partitioned = true,
            4..8 => sentinel.is_partitioned = false,
            8..18 => sentinel.is_connected = true,
            fault @ 18..22 => {
                // A restart forgets a failover, but not a promotion that it has saved.
                sentinel.attempt.take_if(|_| fault == 18);
                if std::mem::take(&mut sentinel.is_connected) {
                    self.send_in_order(
                        index,
                        SentinelUpdate::Lost(Error::new(ErrorKind::Timeout, "cut")),
                    );
                }
            }
            _ => {}
        }
    }

    fn advance(&mut self, index: usize, is_recovering: bool) {
        if self.sentinels[index].is_partitioned
            || !self.rng.random_bool(if is_recovering { 1.0 } else { 0.15 })
        {
            return;
        }
        let peers = self.sentinels.iter().filter(|peer| !peer.is_partitioned);
        let newest = peers.map(|peer| (peer.epoch, peer.master)).max().unwrap();
        let sentinel = &mut self.sentinels[index];
        if newest.0 > sentinel.epoch {
            (sentinel.epoch, sentinel.master) = newest;
            sentinel.attempt = None;
            return self.publish(index, SentinelEvent::Changed);
        }
        let Some(attempt) = &mut sentinel.attempt else { return };
        match attempt.stage {
            FailoverStage::Promoted if !is_recovering && self.rng.random_bool(0.8) => return,
            FailoverStage::Promoted => {
                sentinel.attempt = None;
                return self.publish(index, SentinelEvent::Changed);
            }
            _ if self.rng.random_bool(0.15) => {
                sentinel.attempt = None;
                return self.publish(index, SentinelEvent::FailoverAborted);
            }
            FailoverStage::Tried => attempt.stage = FailoverStage::Elected,
            FailoverStage::Elected => {
                attempt.stage = FailoverStage::Promoted;
                sentinel.epoch = attempt.epoch;
                sentinel.master = (attempt.from + self.rng.random_range(1..3)) % 3;
            }
        }
        self.announce(index);
    }

    fn get_failover(&self, index: usize) -> Option<Failover> {
        let Attempt { from, stage, .. } = self.sentinels[index].attempt?;
        Some(Failover { from: self.nodes[from].clone(), stage })
    }

    fn announce(&mut self, index: usize) {
        self.publish(index, SentinelEvent::Failover(self.get_failover(index).unwrap()));
    }

    /// Each event is lost, or arrives once or twice, on time or seconds late.
    fn publish(&mut self, index: usize, event: SentinelEvent) {
        for _ in 0..[0, 1, 1, 1, 2][self.rng.random_range(0..5)] {
            let max_delay = if self.rng.random_bool(0.2) { 4000 } else { 20 };
            let arrival = self.client.get_elapsed_millis() + self.rng.random_range(0..max_delay);
            self.send(index, SentinelUpdate::Event(event.clone()), arrival);
        }
    }

    fn send_report(&mut self, index: usize) {
        let Sentinel { epoch, master, is_connected: true, .. } = self.sentinels[index] else {
            return;
        };
        let claim = (epoch, &self.nodes[master]);
        let base = build_report(&self.addresses[index], claim, &self.nodes, &self.addresses);
        self.send_in_order(
            index,
            SentinelUpdate::Report(Report { failover: self.get_failover(index), ..base }),
        );
    }

    /// The foreign deployment has more sentinels and a higher epoch.
    fn report_foreign(&mut self) {
        let Some(foreign) = &self.foreign else { return };
        let nodes = ["x", "y"].map(build_address);
        let mut group = ["f1", "f2", "f3", "f4", "f5", "f6"].map(build_address).to_vec();
        group.insert(0, foreign.clone());
        for sentinel in &group {
            let report = build_report(sentinel, (1000, &nodes[0]), &nodes, &group);
            self.client.apply_sentinel_update(sentinel, SentinelUpdate::Report(report));
        }
        assert_ne!(self.client.topology.master(), Some(&nodes[0]), "seed {}", self.seed);
    }

    fn send_in_order(&mut self, index: usize, update: SentinelUpdate) {
        let last_arrival = &mut self.sentinels[index].last_arrival;
        *last_arrival =
            (self.client.get_elapsed_millis() + self.rng.random_range(0..300)).max(*last_arrival);
        let arrival = *last_arrival;
        self.send(index, update, arrival);
    }

    fn send(&mut self, index: usize, update: SentinelUpdate, arrival: u64) {
        self.sent += 1;
        self.in_flight.insert((arrival, self.sent), (index, update));
    }

    fn deliver_until(&mut self, end: u64) {
        while let Some(next) = self.in_flight.first_entry().filter(|next| next.key().0 <= end) {
            let ((arrival, _), (index, update)) = next.remove_entry();
            self.client.run_until(arrival);
            self.deliver(index, update);
        }
        self.client.run_until(end);
        self.check_write_pause();
    }

    fn deliver(&mut self, index: usize, update: SentinelUpdate) {
        let before = self.client.topology.master().cloned();
        self.client.apply_sentinel_update(&self.addresses[index], update.clone());
        let (model, topology, seed) = (&mut self.model, &self.client.topology, self.seed);
        let mut failover_update_at = None;
        match update {
            SentinelUpdate::Report(report) => {
                let known = model.last_failover.insert(index, report.failover.clone());
                if report.failover.is_some() && known.flatten() != report.failover {
                    failover_update_at = Some(self.client.now);
                }
                model.highest_epoch = model.highest_epoch.max(report.epoch);
                model.reachable.insert(index, report);
            }
            SentinelUpdate::Event(event) => {
                let has_changed = before.is_some() && before.as_ref() != topology.master();
                assert!(!has_changed, "seed {seed}: an event changed the master");
                if event != SentinelEvent::Changed {
                    model.last_failover.remove(&index);
                    failover_update_at = Some(self.client.now);
                }
                self.send_report(index);
            }
            SentinelUpdate::Lost(_) => drop(model.reachable.remove(&index)),
            SentinelUpdate::Resolved(_) | SentinelUpdate::SubscribeDenied => unreachable!(),
        }
        self.model.last_failover_update = failover_update_at.or(self.model.last_failover_update);
        self.check_master(before.as_ref());
        self.check_write_pause();
    }

    fn check_master(&mut self, before: Option<&Address>) {
        let ReferenceModel { reachable, highest_epoch, followed_epoch, .. } = &mut self.model;
        let (Some(master), seed) = (self.client.topology.master(), self.seed) else { return };
        let settled = reachable.values().filter(|it| reachable.len() == 1 || !it.is_provisional());
        let newest = settled.max_by_key(|report| report.epoch);
        let has_changed = before != Some(master);
        if has_changed || newest.is_some_and(|newest| newest.epoch == *highest_epoch) {
            assert_eq!(Some(master), newest.map(|it| &it.master), "seed {seed}: a stale master");
        }
        let Some(newest) = newest.filter(|newest| newest.master == *master) else { return };
        let supporters = reachable.values().filter(|report| report.epoch == newest.epoch).count();
        // A lower epoch with a majority behind it cannot be told from a redeployment.
        if newest.epoch >= *followed_epoch || supporters > self.sentinels.len() / 2 {
            *followed_epoch = newest.epoch;
        } else {
            assert!(!has_changed, "seed {seed}: a minority reverted the master");
        }
    }

    fn check_write_pause(&self) {
        let latest = self.model.last_failover_update;
        let is_allowed =
            latest.is_some_and(|update| self.client.now < update + MAX_PAUSE_PER_STAGE);
        let is_paused = self.client.topology.is_holding_writes();
        assert!(is_allowed || !is_paused, "seed {}: a write pause exceeded its limit", self.seed);
    }
}
