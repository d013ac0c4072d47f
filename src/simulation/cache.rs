//! The client-side cache: the real `CachedReads` over the simulated pools, and the model of
//! `CLIENT TRACKING`.

use std::{
    mem,
    sync::{Arc, Mutex},
    time::Instant,
};

use redis::{PushKind, Value};

use super::{Simulation, coverage::Counter, history::Key};
use crate::{
    address::Address,
    config::Options,
    delivery::{Request, Target},
    driver::{CachedReads, DataPlane, Dispatch, Reply},
    message::{Message, Payload},
    mutex::lock,
    routing::ReadCriteria,
};

pub(super) struct ClientCache {
    reads: Box<CachedReads<RequestQueue>>,
    main: Arc<RequestQueue>,
}

/// Holds what the cache dispatches, until the simulation routes it.
struct RequestQueue {
    data: Arc<DataPlane>,
    /// The virtual time, shared by a client's two queues.
    now: Arc<Mutex<Instant>>,
    requests: Mutex<Vec<(Request, Option<Target>)>>,
}

impl Dispatch for RequestQueue {
    fn data(&self) -> &DataPlane {
        &self.data
    }

    fn now(&self) -> Instant {
        *lock(&self.now)
    }

    fn dispatch(&self, request: Request) {
        lock(&self.requests).push((request, None));
    }

    fn dispatch_to_node(&self, request: Request, replica: Option<Address>) {
        let target = replica.map_or(Target::Master, Target::Replica);
        lock(&self.requests).push((request, Some(target)));
    }

    fn record_access(&self, _: &Payload, _: &ReadCriteria) {}
}

impl ClientCache {
    pub(super) fn new(data: &Arc<DataPlane>, now: Instant) -> Option<Self> {
        let now = Arc::new(Mutex::new(now));
        let [main, tracking] = [(); 2].map(|()| {
            let (data, now) = (Arc::clone(data), Arc::clone(&now));
            Arc::new(RequestQueue { data, now, requests: Mutex::default() })
        });
        let reads = CachedReads::new(data.cache.clone()?, Arc::downgrade(&main), tracking);
        Some(Self { reads, main })
    }

    pub(super) fn set_time(&self, now: Instant) {
        *lock(&self.main.now) = now;
    }
}

impl Simulation {
    /// `client` must have a cache.
    pub(super) fn submit_to_cache(&mut self, client: usize, message: Message) -> Reply {
        let cache = self.clients[client].cache.as_ref().unwrap();
        cache.set_time(self.now);
        let reply = cache.reads.call(message, &Options::new(), &cache.main);
        self.route_cache_requests(client);
        reply
    }

    pub(super) fn route_cache_requests(&mut self, client: usize) {
        let Some(cache) = &self.clients[client].cache else { return };
        let [requests, fills] =
            [&*cache.main, cache.reads.tracking()].map(|it| mem::take(&mut *lock(&it.requests)));
        requests.into_iter().for_each(|(request, _)| self.route(client, request, false));
        for (fill, target) in fills {
            let Some(target) = target else {
                self.route(client, fill, true);
                continue;
            };
            self.coverage.add(Counter::CacheRevalidations, 1);
            self.enqueue_read(client, fill, target, true);
        }
    }

    /// Notifies the connections that have read `key` from `node`. `None` stands for a flush.
    pub(super) fn send_invalidations(&mut self, node: usize, key: Option<Key>) {
        let keys = key.map(|key| Value::Array(vec![Value::BulkString(key.to_string().into())]));
        let push = Value::Push { kind: PushKind::Invalidate, data: vec![keys.unwrap_or_default()] };
        for id in self.list_sessions(node) {
            let Some(tracked) = &mut self.sessions.get_mut(&id).unwrap().tracked_keys else {
                continue;
            };
            if tracked.extract_if(.., |it| key.is_none_or(|key| key == *it)).count() > 0 {
                self.coverage.add(Counter::CacheInvalidations, 1);
                self.send_push(id, push.clone());
            }
        }
    }
}
