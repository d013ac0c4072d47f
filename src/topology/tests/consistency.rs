//! Seeded simulation of several clients that share only the servers: replicas lag, freeze,
//! disconnect and restart, clients start and go idle, and finally the master is partitioned.

use std::collections::VecDeque;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;
use crate::{
    config::Durability,
    error::{Error, ErrorKind},
    snapshot::{StalledWrite, SyncCount, Term},
};

const SEED_COUNT: u64 = 8;
const STEP_MILLIS: u64 = 20;
const FAULT_PHASE_MILLIS: u64 = 50_000;
const PARTITION_MILLIS: u64 = FAULT_PHASE_MILLIS + 8_000;
/// For this long, a new client's probes coincide with reconnections that no other client sees.
const BRIEF_RECONNECTION_MILLIS: u64 = 100;
const END_MILLIS: u64 = PARTITION_MILLIS + 6_000;

#[test]
fn reads_see_acknowledged_writes_and_no_replica_fault_blocks_writes() {
    let (mut read_count, mut exclusion_count) = (0, 0);
    for seed in 0..SEED_COUNT {
        let mut simulation = Simulation::new(seed);
        (0..END_MILLIS).step_by(STEP_MILLIS as usize).for_each(|now| simulation.step(now));
        read_count += simulation.read_count;
        exclusion_count += simulation.exclusion_count;
    }
    assert!(read_count > 20_000, "only {read_count} replica reads");
    assert!(exclusion_count > 2_000, "only {exclusion_count} writes skipped a replica");
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    /// It replies to probes, but applies nothing.
    Paused,
    /// It applies the stream, but its acknowledgements do not arrive.
    AcksDropped,
    Frozen,
    Disconnected,
    Stopped,
}

struct SimulatedReplica {
    address: Address,
    fault: Fault,
    fault_changed_at: u64,
    run_count: u32,
    offset: Offset,
    /// `None` while the master does not list it.
    acked_offset: Option<Offset>,
}

struct SimulatedClient {
    harness: Harness,
    is_active: bool,
    /// The offset and start time of each unacknowledged write.
    pending_writes: VecDeque<(Offset, u64)>,
    queried_at: u64,
    started_at: u64,
}

struct Simulation {
    seed: u64,
    rng: StdRng,
    config: Config,
    start: Instant,
    sentinels: [Address; 3],
    master_offset: Offset,
    sync_count: SyncCount,
    /// When each write was acknowledged, and the highest offset acknowledged by then.
    acknowledgements: Vec<(Instant, Offset)>,
    replicas: [SimulatedReplica; 2],
    clients: VecDeque<SimulatedClient>,
    read_count: usize,
    exclusion_count: usize,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let sentinels = ["s0", "s1", "s2"].map(build_address);
        let max_lag = Duration::from_millis([1000, 200, 2000][seed as usize % 3]);
        let build_replica = |host| SimulatedReplica {
            address: build_address(host),
            fault: Fault::None,
            fault_changed_at: 0,
            run_count: 0,
            offset: 1,
            acked_offset: Some(1),
        };
        Self {
            seed,
            rng: StdRng::seed_from_u64(seed),
            config: Config::new(MASTER_NAME, &sentinels).max_lag(max_lag),
            start: Instant::now(),
            sentinels,
            master_offset: 1,
            sync_count: SyncCount(0),
            acknowledgements: Vec::new(),
            replicas: ["b", "c"].map(build_replica),
            clients: VecDeque::new(),
            read_count: 0,
            exclusion_count: 0,
        }
    }

    fn step(&mut self, now: u64) {
        if self.clients.len() < 3 || self.rng.random_bool(0.003) {
            self.start_client(now);
        }
        // Sentinel's own messages advance the offset too.
        self.master_offset += Offset::from(now.is_multiple_of(700));
        self.inject_faults(now);
        self.replicate(now.is_multiple_of(1000));
        for _ in 0..self.clients.len() {
            let mut client = self.clients.pop_front().unwrap();
            client.harness.run_until(now);
            client.is_active ^= self.rng.random_bool(0.0015);
            match now < client.started_at + BRIEF_RECONNECTION_MILLIS && now < FAULT_PHASE_MILLIS {
                true => self.monitor_during_reconnection(&mut client, now),
                false => self.monitor(&mut client, now),
            }
            if client.is_active || !client.pending_writes.is_empty() {
                self.write(&mut client, now);
            }
            self.clients.push_back(client);
            self.check_reads(now);
        }
    }

    fn start_client(&mut self, now: u64) {
        let mut harness = Harness::new(&self.config, self.start + Duration::from_millis(now));
        (harness.start, harness.needs_sentinel_query) = (self.start, true);
        let pending_writes = VecDeque::new();
        self.clients.truncate(2);
        self.clients.push_front(SimulatedClient {
            harness,
            is_active: true,
            pending_writes,
            queried_at: 0,
            started_at: now,
        });
    }

    fn inject_faults(&mut self, now: u64) {
        use Fault::*;
        for (index, replica) in self.replicas.iter_mut().enumerate() {
            let fault = match now {
                // In half of the runs, `b` is on the master's side.
                PARTITION_MILLIS.. if index == 1 || self.seed.is_multiple_of(2) => {
                    [Frozen, Disconnected][self.seed as usize / 2 % 2]
                }
                FAULT_PHASE_MILLIS.. => None,
                // A reconnection that is shorter than a probe round cannot be observed.
                _ if now < replica.fault_changed_at + 300 || !self.rng.random_bool(0.008) => {
                    continue;
                }
                _ if replica.fault != None => None,
                _ => [Paused, AcksDropped, Frozen, Disconnected, Stopped]
                    [self.rng.random_range(0..5)],
            };
            if fault == Stopped {
                (replica.run_count, replica.offset) = (replica.run_count + 1, 0);
            }
            (replica.fault, replica.fault_changed_at) = (fault, now);
        }
    }

    fn replicate(&mut self, is_ack_due: bool) {
        for replica in &mut self.replicas {
            if matches!(replica.fault, Fault::None | Fault::AcksDropped) {
                replica.offset =
                    self.master_offset.min(replica.offset + self.rng.random_range(0..200));
            }
            let was_listed = replica.acked_offset.is_some();
            replica.acked_offset = match replica.fault {
                Fault::Disconnected | Fault::Stopped => None,
                Fault::None if is_ack_due => Some(replica.offset),
                _ => replica.acked_offset.or(Some(0)),
            };
            self.sync_count.0 += u64::from(!was_listed && replica.acked_offset.is_some());
        }
    }

    fn get_master_info(&self) -> MasterInfo {
        let online =
            self.replicas.iter().filter_map(|it| Some((it.address.clone(), it.acked_offset?)));
        let info = build_master_info(build_position("h", self.master_offset), online);
        MasterInfo { sync_count: Some(self.sync_count), ..info }
    }

    fn monitor_during_reconnection(&mut self, client: &mut SimulatedClient, now: u64) {
        let was_disconnected = self.replicas.each_ref().map(|it| it.fault == Fault::Disconnected);
        for (replica, _) in self.replicas.iter_mut().zip(was_disconnected).filter(|it| it.1) {
            if self.rng.random() {
                replica.offset = self.master_offset;
            }
            (replica.fault, replica.acked_offset) = (Fault::Paused, Some(replica.offset));
            self.sync_count.0 += 1;
        }
        self.monitor(client, now);
        for (replica, _) in self.replicas.iter_mut().zip(was_disconnected).filter(|it| it.1) {
            (replica.fault, replica.acked_offset) = (Fault::Disconnected, None);
        }
    }

    fn monitor(&mut self, client: &mut SimulatedClient, now: u64) {
        let harness = &mut client.harness;
        if client.is_active && now.is_multiple_of(1000) {
            harness.apply_input(Input::Activity);
        }
        let query_interval = match harness.needs_sentinel_query {
            true => 250,
            false if harness.state.is_idle() => 20_000,
            false => 1000,
        };
        let nodes = ["a", "b", "c"].map(build_address);
        if now >= client.queried_at + query_interval {
            (client.queried_at, harness.needs_sentinel_query) = (now, false);
            for (index, sentinel) in self.sentinels.iter().enumerate() {
                let reachable_until = now.min(PARTITION_MILLIS);
                let age = now - reachable_until + (reachable_until + index as u64 * 330) % 1000;
                let mut report = build_report(sentinel, (0, &nodes[0]), &nodes, &self.sentinels);
                report.master_ping_age = Some(Duration::from_millis(age));
                harness.apply_sentinel_update(sentinel, SentinelUpdate::Report(report));
            }
        }
        if !harness.is_round_due() {
            return;
        }
        let round_start = harness.start_round();
        if harness.state.build_probe_request(round_start).needs_acks && !self.seed.is_multiple_of(5)
        {
            self.replicate(true);
        }
        let reply = ProbeReply::Replication(ReplicationInfo::Master(self.get_master_info()));
        harness.apply_probe(&nodes[0], build_result(round_start, "a", reply));
        for replica in &self.replicas {
            let link =
                if replica.acked_offset.is_some() { MasterLink::Up } else { MasterLink::Down };
            let info = build_replica_info(build_position("h", replica.offset), link);
            let result = match replica.fault {
                Fault::Frozen => continue,
                Fault::Stopped => ProbeResult::Stopped(Error::new(ErrorKind::ConnectionLost, "")),
                _ => {
                    build_result(round_start, &replica.get_run_id(), ProbeReply::Replication(info))
                }
            };
            harness.apply_probe(&replica.address, result);
        }
    }

    fn write(&mut self, client: &mut SimulatedClient, now: u64) {
        let SimulatedClient { harness, pending_writes, .. } = client;
        if harness.topology.master().is_none() {
            return;
        }
        if client.is_active && self.rng.random_bool(0.3) {
            self.master_offset += 1;
            pending_writes.push_back((self.master_offset, now));
        }
        if pending_writes.is_empty() {
            return;
        }
        let in_sync = &harness.topology.in_sync;
        self.replicate(in_sync.count_required(Durability::InSync, &self.get_master_info()) > 0);
        let info = self.get_master_info();
        let is_confirmed = |&mut (offset, started_at): &mut (Offset, u64)| {
            let executed_at = self.start + Duration::from_millis(started_at);
            Some(offset)
                <= in_sync.get_confirmed_offset(Durability::InSync, &info, executed_at, harness.now)
        };
        let context = format!("seed {} at {now} ms", self.seed);
        while let Some((offset, _)) = pending_writes.pop_front_if(is_confirmed) {
            let highest = self.acknowledgements.last().map_or(offset, |(_, it)| offset.max(*it));
            self.acknowledgements.push((harness.now, highest));
            let is_replicated = self.replicas.iter().all(|replica| replica.offset >= offset);
            assert!(is_replicated || now < PARTITION_MILLIS, "{context}: a write can be lost");
            self.exclusion_count += usize::from(!is_replicated);
        }
        if let Some(&(offset, started_at)) = pending_writes.front() {
            let delay = Duration::from_millis(now - started_at);
            // Each fault may delay a write once.
            let faulty = self.replicas.iter().filter(|replica| replica.fault != Fault::None);
            let since = faulty.map(|replica| replica.fault_changed_at).fold(started_at, u64::max);
            let is_timely =
                Duration::from_millis(now - since) <= self.config.max_lag + Duration::from_secs(2);
            assert!(
                is_timely || now >= PARTITION_MILLIS,
                "{context}: a write has waited {delay:?}"
            );
            if now.is_multiple_of(100) {
                let (position, since) = (build_position("h", offset), harness.now - delay);
                harness.apply_input(Input::WriteStalled(StalledWrite {
                    term: Term(1),
                    position,
                    since,
                }));
            }
        }
    }

    fn check_reads(&mut self, now: u64) {
        let time = Some(self.start + Duration::from_millis(now));
        for client in &self.clients {
            for (view, replica) in client.harness.topology.replicas.iter().zip(&self.replicas) {
                let is_same_process = view.run_id == Some(RunId::new(&replica.get_run_id()));
                if view.is_in_sync && time <= view.readable_until && is_same_process {
                    // A read sees what was acknowledged before it began.
                    let started_at = view.probation_cutoff;
                    let is_required = |at: &Instant| started_at.is_none_or(|it| *at < it);
                    let required = self.acknowledgements.iter().rfind(|(at, _)| is_required(at));
                    let is_current = required.is_none_or(|(_, offset)| replica.offset >= *offset);
                    assert!(
                        is_current,
                        "seed {} at {now} ms: stale read from {}",
                        self.seed, view.address
                    );
                    self.read_count += 1;
                }
            }
        }
    }
}

impl SimulatedReplica {
    fn get_run_id(&self) -> String {
        format!("{}/{}", self.address, self.run_count)
    }
}
