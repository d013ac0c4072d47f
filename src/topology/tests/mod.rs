//! Tests of `TopologyState` on a simulated clock.

mod consistency;
mod freshness;
mod scenarios;
mod simulation;
mod transcripts;

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use super::{
    probe::{ProbeReply, ProbeResult},
    scheduler::RoundStart,
    state::{Input, TopologyState},
};
use crate::{
    address::{Address, RunId},
    config::Config,
    sentinel::{Epoch, ListedNode, Liveness, Report, SentinelUpdate},
    snapshot::{
        ConnectedReplica, DEFAULT_PRIORITY, Event, MasterInfo, MasterLink, Offset, Position,
        ProbeRound, ReplicaInfo, ReplicationInfo, Topology,
    },
};

const MASTER_NAME: &str = "mymaster";

/// Replaces the actor.
struct Harness {
    state: TopologyState,
    start: Instant,
    now: Instant,
    round: ProbeRound,
    topology: Topology,
    events: Vec<Event>,
    needs_sentinel_query: bool,
}

impl Harness {
    fn new(config: &Config, now: Instant) -> Self {
        let mut state = TopologyState::new(config, now);
        let topology = state.step(Input::Deadline, now).topology;
        let (round, events) = (ProbeRound(0), Vec::new());
        Self { state, start: now, now, round, topology, events, needs_sentinel_query: false }
    }

    fn with_sentinels(sentinels: &[Address]) -> Self {
        Self::new(&Config::new(MASTER_NAME, sentinels), Instant::now())
    }

    fn get_elapsed_millis(&self) -> u64 {
        (self.now - self.start).as_millis() as u64
    }

    fn apply_input(&mut self, input: Input) {
        let step = self.state.step(input, self.now);
        self.topology = step.topology;
        self.events.extend(step.events);
        self.needs_sentinel_query |= step.needs_sentinel_query;
    }

    fn apply_sentinel_update(&mut self, sentinel: &Address, update: SentinelUpdate) {
        self.apply_input(Input::Sentinel(sentinel.clone(), update));
    }

    /// Passes `Input::Deadline` only at the times that the state requests.
    fn run_until(&mut self, millis: u64) {
        let end = self.start + Duration::from_millis(millis);
        while let Some(deadline) = self.state.get_deadline(self.now).filter(|at| *at <= end) {
            self.now = deadline;
            self.apply_input(Input::Deadline);
        }
        self.now = end;
    }

    fn is_round_due(&self) -> bool {
        self.state.get_next_round_at(self.now) <= self.now
    }

    fn start_round(&mut self) -> RoundStart {
        self.round.0 += 1;
        let round_start = RoundStart { round: self.round, at: self.now };
        self.apply_input(Input::RoundStarted(round_start));
        round_start
    }

    /// Drops `result` if `node` is not being probed.
    fn apply_probe(&mut self, node: &Address, result: ProbeResult) {
        let target = self.state.list_targets().find(|target| target.address() == node);
        if let Some(target) = target {
            self.apply_input(Input::Probed(target, result));
        }
    }
}

fn build_address(host: &str) -> Address {
    Address::new(host, 1)
}

fn build_listed_node(address: &Address) -> ListedNode {
    let id = Some(RunId::new(&address.to_string()));
    ListedNode { address: address.clone(), id, liveness: Liveness::Up, priority: DEFAULT_PRIORITY }
}

/// A sentinel's report of a healthy deployment.
fn build_report(
    sentinel: &Address,
    (epoch, master): (u64, &Address),
    nodes: &[Address],
    sentinels: &[Address],
) -> Report {
    let list_except = |all: &[Address], omitted| {
        all.iter().filter(|it| *it != omitted).map(build_listed_node).collect()
    };
    Report {
        id: RunId::new(&sentinel.to_string()),
        epoch: Epoch(epoch),
        master: master.clone(),
        master_liveness: Liveness::Up,
        master_ping_age: Some(Duration::ZERO),
        failover: None,
        replicas: list_except(nodes, master),
        peers: list_except(sentinels, sentinel),
    }
}

fn build_position(replication_id: &str, offset: Offset) -> Position {
    Position { replication_id: replication_id.into(), offset }
}

fn build_master_info(
    position: Position,
    acked_offsets: impl IntoIterator<Item = (Address, Offset)>,
) -> MasterInfo {
    let to_replica =
        |(address, acked_offset)| ConnectedReplica { address, is_online: true, acked_offset };
    let replicas = acked_offsets.into_iter().map(to_replica).collect();
    MasterInfo { position, promoted_at: None, replicas, sync_count: None }
}

fn build_replica_info(position: Position, master_link: MasterLink) -> ReplicationInfo {
    ReplicationInfo::Replica(ReplicaInfo { position, master_link, priority: DEFAULT_PRIORITY })
}

fn build_result(round_start: RoundStart, run_id: &str, reply: ProbeReply) -> ProbeResult {
    let run_id = Some(RunId::new(run_id));
    ProbeResult::Replied { round_start, run_id, round_trip: Duration::from_millis(1), reply }
}

/// The name and text of each file in a directory under `tests`.
fn read_data_files(directory: &str) -> Vec<(String, String)> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(directory);
    let read_file = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read_to_string(entry.path()).unwrap())
    };
    let files: Vec<_> =
        fs::read_dir(directory).unwrap().map(Result::unwrap).map(read_file).collect();
    assert!(!files.is_empty());
    files
}
