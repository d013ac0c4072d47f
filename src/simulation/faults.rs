//! The faults, and when they occur.

use std::time::Duration;

use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, IteratorRandom},
};

use super::{
    Simulation,
    clock::millis,
    network::{CLIENT_COUNT, HOST_COUNT, Host, NODE_COUNT, SENTINEL_COUNT},
};

/// The ways to split the hosts in two. A subset and its complement are the same partition.
pub(super) const PARTITION_COUNT: u64 = (1 << (HOST_COUNT - 1)) - 1;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fault {
    /// Separates two groups of hosts. A host in neither still reaches both.
    Partition(Vec<Host>, Vec<Host>),
    /// Delays the messages from one group to another. From a master, this is replica lag.
    Delay(Vec<Host>, Vec<Host>, Duration),
    Freeze(Host),
    /// The node restarts when the fault ends.
    Kill(usize),
    /// The node rejects most writes, as when `min-replicas-to-write` is barely met.
    RejectWrites(usize),
    CloseClientConnections(usize),
    CloseReplicationLinks(usize),
    /// `SENTINEL FAILOVER`, on this sentinel.
    PlannedFailover(usize),
    /// The client makes no calls, and eventually stops probing.
    Idle(usize),
}

/// Which faults a history has.
#[derive(Clone, Copy, Debug)]
pub(super) enum Schedule {
    /// One partition. Any [`PARTITION_COUNT`] consecutive seeds cover all.
    Partition,
    /// A series of faults of any kind.
    Random,
    /// A planned failover, with other faults around its promotion.
    Failover,
    /// Each of the others in turn, for clients that have a cache.
    WithCache,
}

/// The settings of the sentinels.
#[derive(Debug)]
pub(super) struct SentinelSettings {
    /// `down-after-milliseconds`.
    pub(super) down_after: Duration,
    /// How long a sentinel tolerates a node with the wrong role or master.
    pub(super) demotion_delay: Duration,
    /// False if an ACL denies `CLIENT KILL`, so that a demoted master replies `READONLY`.
    pub(super) kills_clients: bool,
}

impl Fault {
    pub(super) fn separates(&self, from: Host, to: Host) -> bool {
        let Self::Partition(left, right) = self else { return false };
        let is_between = |from, to| left.contains(from) && right.contains(to);
        is_between(&from, &to) || is_between(&to, &from)
    }

    pub(super) fn get_delay(&self, from: Host, to: Host) -> Duration {
        match self {
            Self::Delay(senders, receivers, delay)
                if senders.contains(&from) && receivers.contains(&to) =>
            {
                *delay
            }
            _ => Duration::ZERO,
        }
    }

    /// Separates the hosts whose bits are set in `index % PARTITION_COUNT + 1` from the others.
    fn build_partition(index: u64) -> Self {
        let mask = index % PARTITION_COUNT + 1;
        let list_side = |side| {
            let hosts = Host::list_all().zip(0..).filter(|(_, bit)| mask >> bit & 1 == side);
            hosts.map(|(host, _)| host).collect()
        };
        Self::Partition(list_side(1), list_side(0))
    }
}

impl SentinelSettings {
    pub(super) fn sample(rng: &mut StdRng) -> Self {
        Self {
            down_after: millis(*[200, 200, 200, 1000, 30_000].choose(rng).unwrap()),
            demotion_delay: millis(if rng.random_ratio(1, 8) { 8000 } else { 500 }),
            kills_clients: rng.random_ratio(3, 4),
        }
    }
}

impl Simulation {
    /// Returns the time until the last fault ends.
    pub(super) fn schedule_faults(&mut self, schedule: Schedule, seed: u64) -> Duration {
        let mut start = self.sample_millis(100..800);
        match schedule {
            Schedule::WithCache => {
                let schedules = [Schedule::Partition, Schedule::Random, Schedule::Failover];
                let partition_index = self.rng.random();
                self.schedule_faults(schedules[seed as usize % schedules.len()], partition_index)
            }
            Schedule::Partition => {
                let duration = self.sample_millis(2800..3500);
                self.schedule_fault(Some(Fault::build_partition(seed)), start, duration)
            }
            Schedule::Random => {
                let mut end = Duration::ZERO;
                if self.rng.random_ratio(1, 10) {
                    let fault = Fault::Idle(self.rng.random_range(0..CLIENT_COUNT));
                    let duration = self.sample_millis(12_000..15_000);
                    end = self.schedule_fault(Some(fault), start, duration);
                    start += millis(10_000);
                }
                for _ in 0..self.rng.random_range(2..8) {
                    let max_millis = if self.rng.random_ratio(1, 3) { 500 } else { 5000 };
                    let duration = self.sample_millis(20..max_millis);
                    end = end.max(self.schedule_fault(None, start, duration));
                    start += self.sample_millis(0..1000);
                }
                end
            }
            Schedule::Failover => {
                let fault = Fault::PlannedFailover(self.rng.random_range(0..SENTINEL_COUNT));
                let mut end = self.schedule_fault(Some(fault), start + millis(300), millis(1200));
                for _ in 0..self.rng.random_range(1..5) {
                    let (offset, duration) =
                        (self.sample_millis(0..1200), self.sample_millis(20..2000));
                    end = end.max(self.schedule_fault(None, start + offset, duration));
                }
                end
            }
        }
    }

    pub(super) fn is_client_idle(&self, client: usize) -> bool {
        self.faults.contains(&Fault::Idle(client))
    }

    /// Without `fault`, one is sampled at `start`, when the master is known. Returns its end.
    fn schedule_fault(
        &mut self,
        fault: Option<Fault>,
        start: Duration,
        duration: Duration,
    ) -> Duration {
        self.schedule(start, move |sim| {
            let fault = fault.unwrap_or_else(|| sim.sample_fault());
            sim.inject_fault(fault, duration);
        });
        start + duration
    }

    fn sample_fault(&mut self) -> Fault {
        let (master, rng) = (self.get_current_master(), &mut self.rng);
        let node = if rng.random() { master } else { rng.random_range(0..NODE_COUNT) };
        let sentinel = rng.random_range(0..SENTINEL_COUNT);
        let client = vec![Host::Client(rng.random_range(0..CLIENT_COUNT))];
        let [replicas, sentinels] = [
            Vec::from_iter((0..NODE_COUNT).filter(|it| *it != master).map(Host::Node)),
            Vec::from_iter((0..SENTINEL_COUNT).map(Host::Sentinel)),
        ]
        .map(|all| if rng.random() { vec![*all.choose(rng).unwrap()] } else { all });
        let mut sample_host = || Vec::from_iter(Host::list_all().choose(rng));
        let links = [
            (vec![Host::Node(master)], replicas.clone()),
            (vec![Host::Node(master)], replicas.clone()),
            (replicas, vec![Host::Node(master)]),
            (vec![Host::Node(node)], client.clone()),
            (sentinels, client),
            (sample_host(), sample_host()),
        ];
        let (senders, receivers) = links.choose(rng).unwrap().clone();
        let max_delay = if matches!(receivers[0], Host::Node(_)) { 2500 } else { 600 };
        match rng.random_range(0..24) {
            0..2 => Fault::build_partition(rng.random()),
            2..6 => Fault::Partition(senders, receivers),
            6..12 => Fault::Delay(senders, receivers, millis(rng.random_range(5..max_delay))),
            12..14 => Fault::Freeze(Host::Node(node)),
            14 => Fault::Freeze(Host::Sentinel(sentinel)),
            15..17 => Fault::Kill(node),
            17 => Fault::RejectWrites(master),
            18..20 => Fault::CloseClientConnections(node),
            20 => Fault::CloseReplicationLinks(node),
            _ => Fault::PlannedFailover(sentinel),
        }
    }

    fn inject_fault(&mut self, fault: Fault, duration: Duration) {
        if self.faults.contains(&fault) {
            return;
        }
        self.trace(format_args!("{fault:?} starts"));
        match fault {
            Fault::CloseClientConnections(node) => return self.close_sessions(node),
            Fault::CloseReplicationLinks(node) => return self.close_replication_links(node),
            Fault::PlannedFailover(sentinel) => return self.start_failover(sentinel, true),
            Fault::Kill(node) => self.stop_node(node),
            _ => {}
        }
        self.faults.push(fault.clone());
        self.update_limits();
        self.schedule(duration, move |sim| {
            sim.trace(format_args!("{fault:?} ends"));
            sim.faults.retain(|it| *it != fault);
            if let Fault::Kill(node) = fault {
                sim.restart_node(node);
            }
            sim.retransmit_messages();
            sim.update_limits();
        });
    }
}
