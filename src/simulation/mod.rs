//! A deterministic simulation of two clients, three data nodes and three sentinels.
//!
//! Each client runs the real `TopologyState`, `DeliveryState`, `DataPlane` and read routing on a
//! virtual clock. A seed selects the faults, the calls and every delay.
//!
//! | Part | Modules |
//! |---|---|
//! | Time and transport | `clock`, `network` |
//! | The model of the servers | `node`, `replication`, `session`, `sentinel` |
//! | State machine drivers | `control`, `monitors`, `client`, `pool`, `socket`, `cache` |
//! | Inputs | `workload`, `faults` |
//! | Verification | `history`, `checks`, `limits`, `coverage` |
//!
//! `SIMULATION_SEED=7` replays one seed, and prints a trace. `SIMULATION_SEED_COUNT=10000` runs
//! more.

mod cache;
mod checks;
mod client;
mod clock;
mod control;
mod coverage;
mod faults;
mod history;
mod limits;
mod monitors;
mod network;
mod node;
mod pool;
mod replication;
mod sentinel;
mod session;
mod socket;
mod tests;
mod workload;

use std::{collections::BTreeMap, fmt, time::Instant};

use rand::{SeedableRng, rngs::StdRng};

use self::{
    checks::Violation,
    client::Client,
    clock::{EventQueue, millis},
    coverage::Coverage,
    faults::{Fault, Schedule, SentinelSettings},
    history::History,
    limits::Limits,
    network::{CLIENT_COUNT, Host, NODE_COUNT, Network, SENTINEL_COUNT},
    node::Node,
    pool::Pool,
    replication::LinkState,
    sentinel::Sentinel,
    session::Session,
};
use crate::config::Config;

struct Simulation {
    rng: StdRng,
    settings: SentinelSettings,
    config: Config,
    has_cache: bool,
    is_tracing: bool,

    started_at: Instant,
    now: Instant,
    events: EventQueue,
    network: Network,
    faults: Vec<Fault>,

    nodes: [Node; NODE_COUNT],
    /// The data connections of all nodes, by stream id.
    sessions: BTreeMap<u64, Session>,
    sentinels: [Sentinel; SENTINEL_COUNT],
    clients: Vec<Client>,
    /// The pools of all clients.
    pools: Vec<Pool>,

    history: History,
    limits: Limits,
    coverage: Coverage,
}

impl Simulation {
    fn new(seed: u64, is_tracing: bool) -> Self {
        let (mut rng, now) = (StdRng::seed_from_u64(seed), Instant::now());
        let sentinels = (0..SENTINEL_COUNT).map(|index| Host::Sentinel(index).to_address());
        Self {
            settings: SentinelSettings::sample(&mut rng),
            rng,
            config: Config::new("mymaster", sentinels),
            has_cache: false,
            is_tracing,
            started_at: now,
            now,
            events: EventQueue::default(),
            network: Network::default(),
            faults: Vec::new(),
            nodes: Default::default(),
            sessions: BTreeMap::new(),
            sentinels: [Sentinel::new(now); _],
            clients: Vec::new(),
            pools: Vec::new(),
            history: History::default(),
            limits: Limits::default(),
            coverage: Coverage::default(),
        }
    }

    fn run(mut self, schedule: Schedule, seed: u64) -> Result<Coverage, Violation> {
        self.trace(format_args!("{:?}", self.settings));
        self.has_cache = matches!(schedule, Schedule::WithCache);
        self.start_nodes();
        self.start_sentinels();
        self.run_for(millis(100));
        self.start_clients();
        self.repeat(millis(50), Self::update_limits);
        let duration = self.schedule_faults(schedule, seed) + millis(300);
        (0..CLIENT_COUNT).for_each(|client| self.run_workload(client, self.now + duration));
        self.run_for(duration);

        let has_converged = self.run_until(60_000, Self::has_converged);
        assert!(has_converged, "the model's deployment did not converge within 60 s");
        let is_idle = |sim: &Self| sim.pools.iter().all(|pool| pool.state.is_idle());
        self.run_until(6000, is_idle);
        let first_recovery_call = self.history.calls.len();
        (0..CLIENT_COUNT).for_each(|client| self.make_recovery_calls(client));
        self.run_until(6000, is_idle);

        let checked = self.check_history(first_recovery_call)?;
        self.coverage.merge(checked);
        Ok(self.coverage)
    }

    /// Returns whether `condition` held within the timeout.
    fn run_until(&mut self, timeout_millis: u64, condition: fn(&Self) -> bool) -> bool {
        (0..timeout_millis / 100).any(|_| {
            self.run_for(millis(100));
            condition(self)
        })
    }

    /// Whether all sentinels and nodes agree on the master, and no failover is due.
    fn has_converged(&self) -> bool {
        let master = self.get_current_master();
        let is_configured = |(index, node): (usize, &Node)| match &node.upstream {
            Some(upstream) => upstream.master == master && upstream.state == LinkState::Up,
            None => index == master,
        };
        self.nodes.iter().enumerate().all(is_configured)
            && self.sentinels.iter().all(|it| it.is_stable(master, self.now))
    }

    fn trace(&self, message: fmt::Arguments<'_>) {
        if self.is_tracing {
            println!("{:9.4} {message}", (self.now - self.started_at).as_secs_f64());
        }
    }
}
