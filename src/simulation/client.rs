//! One client process with one task: from a message to a pool, as in `pool::{dispatcher, router}`.

use std::{sync::Arc, time::Duration};

use actix_rt::Arbiter;

use super::{
    Simulation,
    cache::ClientCache,
    control::ControlPlane,
    network::{CLIENT_COUNT, SENTINEL_COUNT},
    workload::PendingCall,
};
use crate::{
    cache::Cache,
    config::{Options, ReadFrom},
    delivery::{Access, ConnectionMode, Endpoint, ReplyTarget, Request, Target, Tracker},
    driver::{DataPlane, Reply},
    message::{Cost, Intent, Message},
    routing::{ReadCriteria, Route, SharedState},
    snapshot::{ProbeRound, Replica},
    topology::state::Input,
};

/// No entry expires or is evicted, so only an invalidation ends it.
const CACHE_TTL: Duration = Duration::from_secs(600);
const CACHE_SIZE: usize = 4 << 20;

pub(super) struct Client {
    pub(super) data: Arc<DataPlane>,
    pub(super) control: ControlPlane,
    pub(super) pending_calls: Vec<PendingCall>,
    pub(super) cache: Option<ClientCache>,
    write_pool: usize,
    read_pools: Vec<usize>,
    dedicated_pools: Vec<usize>,
}

impl Simulation {
    pub(super) fn start_clients(&mut self) {
        for client in 0..CLIENT_COUNT {
            let shared = Arc::new(SharedState::new(self.config.clone()));
            let mut data = DataPlane::new(Arc::clone(&shared), Arbiter::current());
            if self.has_cache {
                let config = self.config.clone().cache_ttl(CACHE_TTL).cache_size(CACHE_SIZE);
                data.cache = Cache::from_config(&config, self.now);
            }
            let data = Arc::new(data);
            self.clients.push(Client {
                control: ControlPlane::new(&shared, self.now),
                cache: ClientCache::new(&data, self.now),
                data,
                pending_calls: Vec::new(),
                write_pool: self.pools.len(),
                read_pools: Vec::new(),
                dedicated_pools: Vec::new(),
            });
            self.open_pool(client, Target::Master, ConnectionMode::Shared);
            self.advance_topology(client, Input::Deadline);
            (0..SENTINEL_COUNT).for_each(|sentinel| self.connect_to_sentinel(client, sentinel));
        }
    }

    /// `lease` is a result of [`Self::check_out_lease`].
    pub(super) fn submit(
        &mut self,
        client: usize,
        message: Message,
        lease: Option<usize>,
    ) -> Reply {
        if self.clients[client].cache.is_some() && message.intent == Intent::Read {
            return self.submit_to_cache(client, message);
        }
        let mode = if lease.is_some() { ConnectionMode::Leased } else { ConnectionMode::Shared };
        let data = &self.clients[client].data;
        let request =
            data.create_request(message, &Options::new(), mode, ReplyTarget::Future(None));
        Reply::submit(request, |request| match lease {
            Some(pool) => self.enqueue(pool, request),
            None if request.payload().block_time().is_some() => {
                let idle = self.find_idle_pool(client, ConnectionMode::Blocking);
                let pool = idle.unwrap_or_else(|| {
                    self.open_dedicated_pool(client, Target::Master, ConnectionMode::Blocking)
                });
                self.enqueue(pool, request);
            }
            None => self.route(client, request, false),
        })
    }

    /// Without an idle connection to the master, this opens one for a later checkout.
    pub(super) fn check_out_lease(&mut self, client: usize) -> Option<usize> {
        let idle = self.find_idle_pool(client, ConnectionMode::Leased);
        if idle.is_none() {
            let endpoint = Endpoint::from_master(&self.clients[client].data.shared.topology())?;
            let pool = self.open_dedicated_pool(
                client,
                Target::Pinned(endpoint.clone()),
                ConnectionMode::Leased,
            );
            self.dial(pool, endpoint);
        }
        idle
    }

    fn find_idle_pool(&self, client: usize, mode: ConnectionMode) -> Option<usize> {
        self.clients[client].dedicated_pools.iter().copied().find(|&pool| {
            let state = &self.pools[pool].state;
            state.mode() == mode
                && if mode == ConnectionMode::Leased {
                    state.is_reusable()
                } else {
                    state.is_idle()
                }
        })
    }

    fn open_dedicated_pool(
        &mut self,
        client: usize,
        target: Target,
        mode: ConnectionMode,
    ) -> usize {
        let pool = self.open_pool(client, target, mode);
        *self.clients[client].dedicated_pools.push_mut(pool)
    }

    pub(super) fn reroute(&mut self, client: usize, mut request: Request, is_fill: bool) {
        if let Access::OrderedRead(criteria, _) = request.access {
            request.access = Access::Read(criteria);
        }
        self.route(client, request, is_fill);
    }

    pub(super) fn route(&mut self, client: usize, mut request: Request, is_fill: bool) {
        let Access::Read(criteria) = &mut request.access else {
            return self.enqueue(self.clients[client].write_pool, request);
        };
        let shared = Arc::clone(&self.clients[client].data.shared);
        if criteria.read_from != ReadFrom::Master {
            let payload = &request.responder.call().payload;
            criteria.set_min_round(payload, &shared.written_keys, ProbeRound(0));
        }
        let target = match self.select_route(client, criteria, is_fill) {
            Route::Master => Target::Master,
            Route::Replica(index) => {
                Target::Replica(shared.topology().replicas[index].address.clone())
            }
            Route::Deferred => Target::Deferred,
        };
        self.enqueue_read(client, request, target, is_fill);
    }

    pub(super) fn enqueue_read(
        &mut self,
        client: usize,
        request: Request,
        target: Target,
        is_fill: bool,
    ) {
        let pool = self.find_read_pool(client, &target, is_fill).unwrap_or_else(|| {
            let cache = self.clients[client].data.cache.clone().filter(|_| is_fill);
            let pool = self.open_tracked_pool(
                client,
                target,
                ConnectionMode::Shared,
                cache.map(Tracker::new),
            );
            *self.clients[client].read_pools.push_mut(pool)
        });
        self.enqueue(pool, request);
    }

    fn find_read_pool(&self, client: usize, target: &Target, is_fill: bool) -> Option<usize> {
        self.clients[client].read_pools.iter().copied().find(|&it| {
            self.pools[it].state.target() == target && self.pools[it].is_tracking() == is_fill
        })
    }

    fn select_route(&mut self, client: usize, criteria: &ReadCriteria, is_fill: bool) -> Route {
        let topology = self.clients[client].data.shared.topology();
        let get_load = |replica: &Replica| {
            let Some(pool) =
                self.find_read_pool(client, &Target::Replica(replica.address.clone()), is_fill)
            else {
                return Some(0);
            };
            (replica.replied_round >= self.pools[pool].excluded_until)
                .then(|| self.pools[pool].state.len())
        };
        let loads = Vec::from_iter(topology.replicas.iter().map(get_load));
        criteria.select_route(&topology, |index, _| loads[index], None, &mut self.rng)
    }

    /// Reroutes the unsent reads that another node can take, and hedges the cheap ones in flight.
    pub(super) fn avoid_stalled_node(&mut self, pool: usize) {
        let client = self.pools[pool].client;
        let is_replica = matches!(self.pools[pool].state.target(), Target::Replica(_));
        let criteria = ReadCriteria::new(ReadFrom::ReplicasOnly, self.config.consistency);
        let is_fill = self.pools[pool].is_tracking();
        let has_alternative =
            is_replica || self.select_route(client, &criteria, is_fill) != Route::Deferred;
        let get_moved_criteria = |request: &Request| match request.access {
            Access::Read(it) if has_alternative && it.read_from != ReadFrom::Master => Some(it),
            _ => None,
        };
        let state = &mut self.pools[pool].state;
        state.outputs.has_node_failed |= is_replica;
        state.outputs.needs_probe |=
            *state.target() == Target::Deferred && state.has_queued_requests();
        state.reroute_queued(|request| get_moved_criteria(request).is_some());
        let cheap =
            state.in_flight_requests().filter(|it| it.payload().flags.cost == Cost::Constant);
        let due = cheap.filter(|it| !it.is_hedged() && !it.call().is_abandoned());
        let hedges = Vec::from_iter(
            due.filter_map(|it| get_moved_criteria(it).map(|criteria| it.hedge(criteria))),
        );
        state.outputs.reroutes.extend(hedges);
    }
}
