//! The entry of the data path: from a message to a pool's mailbox.

use std::{
    cell::Cell,
    sync::{Arc, Mutex, Weak, atomic::AtomicBool},
};

use actix_rt::{Arbiter, ArbiterHandle};
use redis::Value;
use thread_local::ThreadLocal;
use tokio::{runtime, sync::mpsc};

use super::{
    Mailbox, PoolKey,
    actor::Pool,
    eviction::AccessReporter,
    host,
    mailbox::{Reservation, TrySendError},
    router::Router,
};
use crate::{
    cache::Cache,
    config::{Consistency, Options, ReadFrom},
    dedicated::DedicatedConnections,
    delivery::{Access, ConnectionMode, ReplyTarget, Request},
    driver::{CachedReads, DataPlane, Reply, build_overloaded_error},
    error::Error,
    message::{Intent, Message, Query},
    mutex::lock,
    routing::{ReadCriteria, Route, SharedState},
};

/// One per client, and a second for the fills of its cache. Each thread routes with a `Router` of
/// its own.
pub(crate) struct Dispatcher {
    pub(crate) data: Arc<DataPlane>,
    pub(crate) dedicated: Arc<DedicatedConnections>,
    pub(super) control: ArbiterHandle,
    pub(super) access_reporter: AccessReporter,
    pub(super) is_xrevrange_denied: AtomicBool,
    pub(super) cached_reads: Option<Box<CachedReads<Self>>>,
    /// Set in the dispatcher of fills, whose connections receive this cache's invalidations. They
    /// run on the data thread, so that a busy worker delays none.
    pub(super) tracked_cache: Option<Arc<Cache>>,
    /// A router is taken out of its cell while in use, so that a user's callback can make calls.
    routers: ThreadLocal<Cell<Option<Box<Router>>>>,
    /// The data thread's pools. A router looks each up once.
    shared_pools: Mutex<Vec<Arc<Mailbox>>>,
    /// Announces each new pool to the `PoolRegistry`.
    registrations: mpsc::UnboundedSender<Arc<Mailbox>>,
    this: Weak<Self>,
}

impl Dispatcher {
    /// Must be called on the control thread.
    pub(crate) fn new(
        shared: Arc<SharedState>,
        registrations: mpsc::UnboundedSender<Arc<Mailbox>>,
    ) -> Arc<Self> {
        let control = Arbiter::current();
        let data = Arc::new(DataPlane::new(shared, control.clone()));
        let dedicated = DedicatedConnections::start(Arc::clone(&data), &control);
        let create = |this: &Weak<Self>, cached_reads, tracked_cache| Self {
            data: Arc::clone(&data),
            dedicated: Arc::clone(&dedicated),
            control: control.clone(),
            access_reporter: AccessReporter::default(),
            is_xrevrange_denied: AtomicBool::new(false),
            cached_reads,
            tracked_cache,
            routers: ThreadLocal::new(),
            shared_pools: Mutex::default(),
            registrations: registrations.clone(),
            this: Weak::clone(this),
        };
        Arc::new_cyclic(|main| {
            let cached_reads = data.cache.clone().map(|cache| {
                let tracking = Arc::new_cyclic(|this| create(this, None, Some(Arc::clone(&cache))));
                CachedReads::new(cache, Weak::clone(main), tracking)
            });
            create(main, cached_reads, None)
        })
    }

    pub(crate) fn shared(&self) -> &Arc<SharedState> {
        &self.data.shared
    }

    /// Queues `message`, whose own options come before `options`.
    #[inline]
    pub(crate) fn call<T>(&self, message: Message, options: &Options) -> Reply<T> {
        if let Some(cached_reads) = &self.cached_reads {
            return cached_reads.call(message, options, self);
        }
        let request = self.data.create_request(
            message,
            options,
            ConnectionMode::Shared,
            ReplyTarget::Future(None),
        );
        Reply::submit(request, |request| self.dispatch(request))
    }

    /// As [`Self::call`], for a caller that has a reply channel already, or needs none.
    pub(crate) fn submit(&self, message: Message, options: &Options, target: ReplyTarget) {
        if let Some(cached_reads) = &self.cached_reads {
            return cached_reads.submit(message, options, target, self);
        }
        if let Ok(request) =
            self.data.create_request(message, options, ConnectionMode::Shared, target)
        {
            self.dispatch(request);
        }
    }

    /// Sends a read of the client's own. It follows no write, and is accepted past `max_pending`,
    /// because the requests that fill that limit may be waiting for it.
    pub(super) fn send_internal_read(&self, query: Query, options: Options) -> Reply {
        let message = Message::new(query, Intent::Read);
        let options = options.consistency(Consistency::Eventual);
        let request = self.data.create_internal_request(message, &options);
        Reply::submit(request, |request| {
            self.data.pending_bytes.reserve_over_limit(request.pending_bytes());
            self.reroute(request);
        })
    }

    pub(super) fn dispatch(&self, mut request: Request) {
        if request.payload().command_count == 0 {
            return self.data.complete(request, Ok(Value::Array(Vec::new())), None);
        }
        if !request.payload().is_ordinary() {
            let Some(shareable) = self.divert_special(request) else { return };
            request = shareable;
        }
        self.with_router(|router| {
            self.set_min_round(&mut request, router);
            self.send_to_pool(request, Reservation::Needed, router);
        });
    }

    /// Routes a read that a pool has given back.
    pub(super) fn reroute(&self, mut request: Request) {
        if request.payload().is_provisional() {
            return self.start_preparation(request);
        }
        self.with_router(|router| {
            if let Access::OrderedRead(criteria, _) = request.access {
                request.access = Access::Read(criteria);
                self.set_min_round(&mut request, router);
            }
            self.send_to_pool(request, Reservation::Held, router);
        });
    }

    #[inline]
    fn set_min_round(&self, request: &mut Request, router: &Router) {
        if let Access::Read(criteria) = &mut request.access
            && criteria.read_from != ReadFrom::Master
        {
            let payload = &request.responder.call().payload;
            criteria.set_min_round(
                payload,
                &self.data.shared.written_keys,
                router.reached_by_all(),
            );
        }
    }

    #[inline(always)]
    fn send_to_pool(&self, mut request: Request, reservation: Reservation, router: &mut Router) {
        let mut error = Error::closed as fn() -> Error;
        // A pool closes when its thread stops or its replica is removed, so one retry is enough.
        for _ in 0..2 {
            if router.is_closing() {
                break;
            }
            let mailbox = router.select_mailbox(&request, self);
            match mailbox.try_send(request, reservation, &self.data.pending_bytes) {
                Ok(()) => return,
                Err(TrySendError::Closed(refused)) => request = refused,
                Err(TrySendError::Full(refused)) => {
                    (request, error) = (refused, build_overloaded_error);
                    break;
                }
            }
            router.refresh();
            router.remove_closed_pools();
        }
        if reservation == Reservation::Held {
            self.data.pending_bytes.release(request.pending_bytes());
        }
        self.data.reject(request, error());
    }

    /// Runs the future from `start` on the data thread.
    pub(super) fn spawn_task<F>(&self, start: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Some(this) = self.this.upgrade() {
            self.data.data_thread.get_arbiter().spawn(start(this));
        }
    }

    /// Where a read would go from this thread now.
    pub(super) fn select_route(&self, criteria: &ReadCriteria) -> Route {
        self.with_router(|router| router.select_route(criteria, &self.data.shared.config))
    }

    #[inline(always)]
    fn with_router<R>(&self, route: impl FnOnce(&mut Router) -> R) -> R {
        let runtime = runtime::Handle::try_current().ok().map(|runtime| runtime.id());
        let cell = self.routers.get_or_default();
        let mut router = match cell.take() {
            Some(router) if router.runtime == runtime => router,
            _ => self.create_router(runtime),
        };
        router.refresh();
        let result = route(&mut router);
        cell.set(Some(router));
        result
    }

    #[cold]
    fn create_router(&self, runtime: Option<runtime::Id>) -> Box<Router> {
        let is_worker = runtime.is_some()
            && !self.data.data_thread.is_current()
            && self.tracked_cache.is_none();
        let arbiter = is_worker.then(Arbiter::try_current).flatten().filter(ArbiterHandle::alive);
        Box::new(Router::new(&self.data.shared, arbiter, runtime))
    }

    /// Starts a pool on `arbiter`, or else finds or starts the one on the data thread.
    #[cold]
    pub(super) fn open_pool(&self, key: PoolKey, arbiter: Option<&ArbiterHandle>) -> Arc<Mailbox> {
        if arbiter.is_some() {
            return self.start_pool(key, arbiter);
        }
        let mut pools = lock(&self.shared_pools);
        pools.retain(|mailbox| !mailbox.is_closed());
        let existing = pools.iter().find(|mailbox| mailbox.key == key).cloned();
        existing.unwrap_or_else(|| Arc::clone(pools.push_mut(self.start_pool(key, None))))
    }

    fn start_pool(&self, key: PoolKey, arbiter: Option<&ArbiterHandle>) -> Arc<Mailbox> {
        let mailbox = Arc::new(Mailbox::new(key));
        let is_registered = self.registrations.send(Arc::clone(&mailbox)).is_ok();
        let pool = self
            .this
            .upgrade()
            .filter(|_| is_registered)
            .map(|this| Pool::new(this, Arc::clone(&mailbox)));
        match (pool, arbiter) {
            (Some(pool), Some(arbiter)) => host::start_on_arbiter(pool, arbiter),
            (Some(pool), None) => host::start_on_data_thread(pool),
            (None, _) => mailbox.close(),
        }
        mailbox
    }
}
