//! The requests that fill the client-side cache, and the callers that share them.
//!
//! A caller that arrives after a fill was sent may know of a write that the fill's reply lacks. It
//! gets that reply only after a later request on the same connection has been answered with no
//! invalidation. Otherwise its own read is sent, past the cache.

use std::{
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use redis::{Value, cmd};

use super::Dispatch;
use crate::{
    cache::{Cache, FillOrigin, FillPlan, FillReply, merge_values},
    delivery::{Access, Call, CallResult, FillTarget, ReplyTarget, Request},
    driver::build_overloaded_error,
    error::Error,
    message::Query,
    mutex::lock,
    routing::ReadCriteria,
    telemetry::CallSpan,
};

/// The table of fills keeps this capacity after a burst.
const IDLE_CAPACITY: usize = 1024;

pub(super) struct Fills<D> {
    cache: Arc<Cache>,
    main: Weak<D>,
    pub(super) tracking: Arc<D>,
    /// The latest fill for each command, by its hash.
    joinable: Mutex<HashMap<u64, Arc<Fill>>>,
}

struct Fill {
    plan: FillPlan,
    hash: u64,
    criteria: ReadCriteria,
    timeout: Duration,
    /// Pushed to only while `Fills::joinable` is locked and has this fill.
    joiners: Mutex<Vec<Waiter>>,
}

/// A caller's read, held unsent while a fill may answer it.
pub(super) struct Waiter {
    request: Request,
    cached_values: Vec<Option<Value>>,
    started_at: Instant,
}

/// Sends the requests of one fill, and completes its callers.
struct FillDriver<D> {
    fills: Arc<Fills<D>>,
    main: Arc<D>,
    fill: Arc<Fill>,
    deadline: Instant,
}

/// Receives the result of one request of a fill.
struct PendingStage<D> {
    driver: FillDriver<D>,
    stage: Stage,
    origin: Option<FillOrigin>,
}

enum Stage {
    /// The read, for the caller that started the fill.
    Read(Waiter),
    /// `HPTTL`, without which the reply cannot be stored.
    FieldTtls(FillReply),
    /// `PING`, for the callers that joined after the last request was sent.
    Revalidation(FillReply),
}

impl Waiter {
    pub(super) fn new(request: Request, cached_values: Vec<Option<Value>>, now: Instant) -> Self {
        Self { request, cached_values, started_at: now }
    }

    fn complete(self, fetched: Value, main: &impl Dispatch) {
        main.data().complete(self.request, Ok(merge_values(self.cached_values, fetched)), None);
    }

    /// Sends the read as if there were no cache, with what remains of its timeout.
    fn send_uncached(mut self, main: &impl Dispatch) {
        self.request.set_started_at(self.started_at);
        main.dispatch(self.request);
    }
}

impl<D: Dispatch> Fills<D> {
    pub(super) fn new(cache: Arc<Cache>, main: Weak<D>, tracking: Arc<D>) -> Arc<Self> {
        Arc::new(Self { cache, main, tracking, joinable: Mutex::default() })
    }

    pub(super) fn join_or_start(
        self: &Arc<Self>,
        plan: FillPlan,
        criteria: ReadCriteria,
        waiter: Waiter,
    ) {
        let Some(main) = self.main.upgrade() else { return };
        let hash = self.cache.hash_command(plan.get_command());
        let timeout = waiter.request.call().timeout;
        let mut joinable = lock(&self.joinable);
        // A joiner has no timer, so the fill must end before the joiner's timeout does.
        if let Some(fill) = joinable.get(&hash)
            && fill.plan.is_equivalent_to(&plan)
            && fill.criteria.read_from == criteria.read_from
            && fill.criteria.consistency == criteria.consistency
            && fill.timeout <= timeout
        {
            if main.data().pending_bytes.try_reserve(waiter.request.pending_bytes()) {
                return lock(&fill.joiners).push(waiter);
            }
            drop(joinable);
            return main.data().reject(waiter.request, build_overloaded_error());
        }
        // A fill may have ended since the caller's lookup.
        let now = self.cache.to_timestamp(waiter.started_at);
        if let Some(entry) = self.cache.find_entry(plan.get_command(), hash, plan.freshness, now) {
            drop(joinable);
            return waiter.complete(entry.value.clone(), &*main);
        }
        let fill = Arc::new(Fill { plan, hash, criteria, timeout, joiners: Mutex::default() });
        joinable.insert(hash, Arc::clone(&fill));
        drop(joinable);

        let (query, deadline) = (fill.plan.build_query(), waiter.started_at + timeout);
        let driver = FillDriver { fills: Arc::clone(self), main, fill, deadline };
        if let Some(request) = driver.into_request(Stage::Read(waiter), query, timeout) {
            self.tracking.dispatch(request);
        }
    }

    /// After this, no caller joins `fill`.
    fn remove(&self, fill: &Arc<Fill>) {
        let mut joinable = lock(&self.joinable);
        if joinable.get(&fill.hash).is_some_and(|latest| Arc::ptr_eq(latest, fill)) {
            joinable.remove(&fill.hash);
        }
        if joinable.is_empty() {
            joinable.shrink_to(IDLE_CAPACITY);
        }
    }
}

impl<D: Dispatch> FillTarget for PendingStage<D> {
    fn set_origin(&mut self, origin: FillOrigin) {
        self.origin = Some(origin);
    }

    fn complete(self: Box<Self>, result: CallResult) {
        let Self { driver, stage, origin } = *self;
        match (stage, result, origin) {
            (Stage::Read(waiter), Ok(replies), Some(origin)) => {
                driver.handle_read(waiter, replies, origin);
            }
            (Stage::Read(waiter), result, _) => {
                driver.abort();
                // The fill's request has counted the error.
                waiter.request.responder.complete(Err(result.err().unwrap_or_else(Error::closed)));
            }
            (Stage::FieldTtls(mut reply), Ok(ttls), Some(origin))
                if Arc::ptr_eq(&reply.source, &origin.source) =>
            {
                reply.apply_field_ttls(&ttls, driver.fills.cache.to_timestamp(origin.started_at));
                driver.store_reply(&reply);
                driver.handle_revalidation(reply, origin.started_at);
            }
            (Stage::Revalidation(reply), Ok(_), Some(origin))
                if Arc::ptr_eq(&reply.source, &origin.source) =>
            {
                driver.handle_revalidation(reply, origin.started_at);
            }
            (Stage::FieldTtls(_) | Stage::Revalidation(_), ..) => driver.abort(),
        }
    }
}

impl<D: Dispatch> FillDriver<D> {
    fn handle_read(self, waiter: Waiter, replies: Value, origin: FillOrigin) {
        let (plan, cache, started_at) = (&self.fill.plan, &self.fills.cache, origin.started_at);
        let Some(reply) = plan.parse_reply(replies, origin, cache) else {
            // The caller's own request gives the error in the form that it expects.
            self.abort();
            return waiter.send_uncached(&*self.main);
        };
        let field_ttl_query = plan.build_field_ttl_query(&reply, cache);
        if field_ttl_query.is_none() {
            self.store_reply(&reply);
        }
        for joiner in self.take_joiners(|joiner| joiner.started_at <= started_at) {
            joiner.complete(reply.value.clone(), &*self.main);
        }
        if field_ttl_query.is_none() && !self.has_joiners() {
            return waiter.complete(reply.value, &*self.main);
        }
        waiter.complete(reply.value.clone(), &*self.main);
        match field_ttl_query {
            Some(query) => self.send_to_source(reply, Stage::FieldTtls, query),
            None => self.send_to_source(reply, Stage::Revalidation, cmd("PING").into()),
        }
    }

    /// The source has answered a request that was sent after `started_at`.
    fn handle_revalidation(self, reply: FillReply, started_at: Instant) {
        let cache = &self.fills.cache;
        if !self.fill.plan.is_unchanged(cache) {
            return self.abort();
        }
        for joiner in self.take_joiners(|joiner| joiner.started_at <= started_at) {
            if reply.is_unexpired(cache.to_timestamp(joiner.started_at)) {
                joiner.complete(reply.value.clone(), &*self.main);
            } else {
                joiner.send_uncached(&*self.main);
            }
        }
        if self.has_joiners() {
            self.send_to_source(reply, Stage::Revalidation, cmd("PING").into());
        }
    }

    fn store_reply(&self, reply: &FillReply) {
        self.fill.plan.store_reply(reply, &self.fills.cache);
        self.fills.remove(&self.fill);
    }

    fn abort(&self) {
        self.fills.remove(&self.fill);
        self.take_joiners(|_| true).into_iter().for_each(|it| it.send_uncached(&*self.main));
    }

    fn has_joiners(&self) -> bool {
        !lock(&self.fill.joiners).is_empty()
    }

    fn take_joiners(&self, predicate: impl FnMut(&mut Waiter) -> bool) -> Vec<Waiter> {
        let joiners: Vec<_> = lock(&self.fill.joiners).extract_if(.., predicate).collect();
        let bytes = joiners.iter().map(|joiner| joiner.request.pending_bytes()).sum();
        self.main.data().pending_bytes.release(bytes);
        joiners
    }

    /// If that connection stalls or closes, another answers, and the origin shows it.
    fn send_to_source(self, reply: FillReply, to_stage: fn(FillReply) -> Stage, query: Query) {
        let replica = reply.source.replica.clone();
        let tracking = Arc::clone(&self.fills.tracking);
        let timeout = self.deadline.saturating_duration_since(self.main.now());
        if let Some(request) = self.into_request(to_stage(reply), query, timeout) {
            tracking.dispatch_to_node(request, replica);
        }
    }

    /// The callers' requests have the spans, so this one has none.
    fn into_request(self, stage: Stage, query: Query, timeout: Duration) -> Option<Request> {
        let access = Access::Read(self.fill.criteria);
        let target =
            ReplyTarget::Fill(Box::new(PendingStage { driver: self, stage, origin: None }));
        let payload = match query.0 {
            Ok(payload) => payload,
            Err(error) => {
                target.send(Err(error));
                return None;
            }
        };
        let responder = Call::start(payload, timeout, false, target, None, CallSpan::default());
        Some(responder.into_request(access))
    }
}
