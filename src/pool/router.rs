//! One thread's mailboxes: from a request to the pool that serves it.

use std::sync::Arc;

use actix_rt::ArbiterHandle;
use rand::rngs::SmallRng;
use tokio::runtime;

use super::{Dispatcher, Mailbox, PoolKey};
use crate::{
    config::Config,
    delivery::{Access, MAX_BATCH_REQUESTS, Request},
    message::Cost,
    routing::{ReadCriteria, Route, SharedState, TopologyCache},
    snapshot::{ProbeRound, Replica, Topology},
};

/// With fewer reads than this pending, there is no batch to keep together.
const MIN_LOAD_FOR_RUNS: usize = 16;

/// A run lasts for this many batches, about 10 ms at full speed, or until the next snapshot.
const BATCHES_PER_RUN: usize = 64;

pub(super) struct Router {
    /// Where this thread's own pools run. Without one it uses the data thread's, as do all threads
    /// between which a task can move, which keeps that task's order.
    arbiter: Option<ArbiterHandle>,
    /// The runtime for which `arbiter` was chosen. A thread can move on to another.
    pub(super) runtime: Option<runtime::Id>,
    snapshots: TopologyCache,
    topology: Arc<Topology>,
    /// The lowest probe round that a replica in use has reached.
    reached_by_all: ProbeRound,
    /// In the order of the snapshot's replicas. Each pool starts on first use.
    replicas: Vec<Option<Arc<Mailbox>>>,
    others: Vec<Arc<Mailbox>>,
    run: ReadRun,
    rng: SmallRng,
}

/// Consecutive reads that go to one replica, without a selection for each.
///
/// Spread over many replicas, a busy thread's reads would share few system calls.
#[derive(Default)]
struct ReadRun {
    index: usize,
    remaining: usize,
    /// A load above this shows a burst or a slow replica, and none a thread that is not busy.
    max_load: usize,
}

impl Router {
    pub(super) fn new(
        shared: &SharedState,
        arbiter: Option<ArbiterHandle>,
        runtime: Option<runtime::Id>,
    ) -> Self {
        Self {
            arbiter,
            runtime,
            snapshots: shared.topology_cache(),
            topology: Arc::new(Topology::unknown()),
            reached_by_all: ProbeRound::default(),
            replicas: Vec::new(),
            others: Vec::new(),
            run: ReadRun::default(),
            rng: rand::make_rng(),
        }
    }

    /// Catches up with the latest snapshot.
    #[inline]
    pub(super) fn refresh(&mut self) {
        let latest = self.snapshots.load();
        if !Arc::ptr_eq(latest, &self.topology) {
            let latest = Arc::clone(latest);
            self.apply_topology(latest);
        }
    }

    #[inline]
    pub(super) fn is_closing(&self) -> bool {
        self.topology.closing
    }

    #[cold]
    fn apply_topology(&mut self, latest: Arc<Topology>) {
        let mut known = std::mem::take(&mut self.replicas);
        for replica in &latest.replicas {
            let is_match = |it: &mut Arc<Mailbox>| match &it.key {
                PoolKey::Replica(address) => *address == replica.address,
                _ => false,
            };
            self.replicas.push(known.iter_mut().find_map(|mailbox| mailbox.take_if(is_match)));
        }
        let in_use = latest.replicas.iter().filter(|replica| replica.is_in_use());
        self.reached_by_all = in_use.map(|replica| replica.reached_round).min().unwrap_or_default();
        (self.topology, self.run) = (latest, ReadRun::default());
    }

    pub(super) fn reached_by_all(&self) -> ProbeRound {
        self.reached_by_all
    }

    #[inline]
    pub(super) fn select_mailbox(
        &mut self,
        request: &Request,
        dispatcher: &Dispatcher,
    ) -> &Mailbox {
        let key = match &request.access {
            Access::Write(policy) => PoolKey::MasterWrites(policy.durability),
            Access::OrderedRead(_, durability) => PoolKey::MasterWrites(*durability),
            Access::Read(criteria) => {
                let config = &dispatcher.data.shared.config;
                match self.select_next_route(criteria, request.payload().flags.cost, config) {
                    Route::Master => PoolKey::MasterReads,
                    Route::Deferred => PoolKey::Deferred,
                    Route::Replica(index) => {
                        if self.topology.master_can_evict {
                            dispatcher.record_replica_read(request);
                        }
                        return self.replicas[index].get_or_insert_with(|| {
                            let key =
                                PoolKey::Replica(self.topology.replicas[index].address.clone());
                            dispatcher.open_pool(key, self.arbiter.as_ref())
                        });
                    }
                }
            }
        };
        let index =
            self.others.iter().position(|mailbox| mailbox.key == key).unwrap_or_else(|| {
                self.others.push(dispatcher.open_pool(key, self.arbiter.as_ref()));
                self.others.len() - 1
            });
        &self.others[index]
    }

    #[inline]
    fn select_next_route(&mut self, criteria: &ReadCriteria, cost: Cost, config: &Config) -> Route {
        // An expensive command costs the server more than any batch saves.
        if !criteria.accepts_any_replica()
            || cost != Cost::Constant
            || config.replica_choice.is_some()
        {
            return self.select_route(criteria, config);
        }
        let ReadRun { index, remaining, max_load } = self.run;
        if remaining > 0
            && let Some(replica) = self.topology.replicas.get(index)
            && criteria.accepts(index, replica)
            && get_load(&self.replicas, index, replica)
                .is_some_and(|it| (1..=max_load).contains(&it))
        {
            self.run.remaining -= 1;
            return Route::Replica(index);
        }
        let route = self.select_route(criteria, config);
        if let Route::Replica(index) = route {
            self.start_run(index);
        }
        route
    }

    /// Its load may reach twice what all replicas have in flight. A burst moves on after one batch.
    fn start_run(&mut self, index: usize) {
        let mailboxes = self.replicas.iter().flatten();
        let total_load: usize = mailboxes.clone().map(|it| it.get_load()).sum();
        let batch_len =
            if total_load < MIN_LOAD_FOR_RUNS { 0 } else { total_load.min(MAX_BATCH_REQUESTS) };
        let unsent_count = self.replicas[index].as_ref().map_or(0, |it| it.get_batch_len());
        let sent_count: usize = mailboxes.map(|it| it.get_pool_len()).sum();
        let max_load = 2 * sent_count + unsent_count + batch_len;
        self.run = ReadRun { index, remaining: batch_len * BATCHES_PER_RUN, max_load };
    }

    pub(super) fn select_route(&mut self, criteria: &ReadCriteria, config: &Config) -> Route {
        let get_load = |index, replica: &Replica| get_load(&self.replicas, index, replica);
        criteria.select_route(
            &self.topology,
            get_load,
            config.replica_choice.as_ref(),
            &mut self.rng,
        )
    }

    /// Forgets the pools that have stopped. If the arbiter has too, the data thread takes over.
    #[cold]
    pub(super) fn remove_closed_pools(&mut self) {
        self.arbiter.take_if(|arbiter| !arbiter.alive());
        self.others.retain(|mailbox| !mailbox.is_closed());
        self.replicas.iter_mut().for_each(|slot| drop(slot.take_if(|it| it.is_closed())));
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        if self.arbiter.is_some() {
            self.replicas.iter().flatten().chain(&self.others).for_each(|mailbox| mailbox.close());
        }
    }
}

/// This thread's load on a replica, or `None` while its pool is excluded.
#[inline]
fn get_load(mailboxes: &[Option<Arc<Mailbox>>], index: usize, replica: &Replica) -> Option<usize> {
    match mailboxes.get(index)? {
        None => Some(0),
        Some(mailbox) => {
            (replica.replied_round >= mailbox.excluded_until.load()).then(|| mailbox.get_load())
        }
    }
}
