//! The way of a read through the client-side cache: a hit, a fill, or neither.

mod fill;

use std::{
    cell::RefCell,
    sync::{Arc, Weak},
    time::Instant,
};

use redis::Value;
use thread_local::ThreadLocal;

use self::fill::{Fills, Waiter};
use super::{DataPlane, Reply};
use crate::{
    address::Address,
    cache::{
        Cache, CacheLookup, CacheableRead, Entry, FillPlan, Freshness, LocalStore, merge_values,
    },
    config::Options,
    delivery::{Access, ConnectionMode, ReplyTarget, Request},
    message::{Message, Payload},
    routing::ReadCriteria,
    telemetry::CallSpan,
};

/// A task that only hits would never yield. Nothing else on its thread would run, not even a write
/// that the task is waiting to see.
const HITS_PER_YIELD: u32 = 128;

/// A set of pools, and the clock. The cache uses two sets: the client's own, and the tracking one.
pub(crate) trait Dispatch: Send + Sync + 'static {
    fn data(&self) -> &DataPlane;

    fn now(&self) -> Instant;

    /// Routes `request` to a pool.
    fn dispatch(&self, request: Request);

    /// Sends a read to the pool of `replica`, or else of the master.
    fn dispatch_to_node(&self, request: Request, replica: Option<Address>);

    /// Records a read that a master with eviction may not see.
    fn record_access(&self, read: &Payload, criteria: &ReadCriteria);
}

pub(crate) struct CachedReads<D> {
    cache: Arc<Cache>,
    fills: Arc<Fills<D>>,
    threads: ThreadLocal<RefCell<ThreadState>>,
}

/// Aligned, so that no two threads write one cache line.
#[repr(align(128))]
struct ThreadState {
    store: LocalStore,
    hit_count: u32,
}

enum Outcome {
    Hit {
        entry: Arc<Entry>,
        must_yield: bool,
    },
    /// Every key of an `MGET` was cached.
    MergedHit {
        value: Value,
        must_yield: bool,
    },
    Miss(Box<PlannedMiss>),
    Bypass,
}

struct PlannedMiss {
    plan: FillPlan,
    cached_values: Vec<Option<Value>>,
    started_at: Instant,
}

impl<D: Dispatch> CachedReads<D> {
    /// The connections of `tracking` send the fills, and those of `main` everything else.
    pub(crate) fn new(cache: Arc<Cache>, main: Weak<D>, tracking: Arc<D>) -> Box<Self> {
        let fills = Fills::new(Arc::clone(&cache), main, tracking);
        Box::new(Self { cache, fills, threads: ThreadLocal::new() })
    }

    pub(crate) fn tracking(&self) -> &D {
        &self.fills.tracking
    }

    /// Answers `message` from the cache, or queues it.
    #[inline(never)]
    pub(crate) fn call<T>(&self, message: Message, options: &Options, main: &D) -> Reply<T> {
        match self.look_up(&message, options, main) {
            Outcome::Hit { entry, must_yield } => {
                CallSpan::start(&message.query, &main.data().shared.config).end(Ok(&entry.value));
                Reply::from_entry(entry, must_yield)
            }
            outcome => {
                let must_yield = matches!(outcome, Outcome::MergedHit { must_yield: true, .. });
                let target = ReplyTarget::Future(None);
                let request =
                    main.data().create_request(message, options, ConnectionMode::Shared, target);
                Reply::submit(request, |request| self.dispatch(request, outcome, main))
                    .with_yield(must_yield)
            }
        }
    }

    /// As [`Self::call`], for a caller that has a reply channel already, or needs none.
    pub(crate) fn submit(
        &self,
        message: Message,
        options: &Options,
        target: ReplyTarget,
        main: &D,
    ) {
        match self.look_up(&message, options, main) {
            Outcome::Hit { entry, .. } => {
                CallSpan::start(&message.query, &main.data().shared.config).end(Ok(&entry.value));
                target.send(Ok(entry.value.clone()));
            }
            outcome => {
                if let Ok(request) =
                    main.data().create_request(message, options, ConnectionMode::Shared, target)
                {
                    self.dispatch(request, outcome, main);
                }
            }
        }
    }

    fn dispatch(&self, request: Request, outcome: Outcome, main: &D) {
        match (outcome, request.access) {
            (Outcome::MergedHit { value, .. }, _) => main.data().complete(request, Ok(value), None),
            (Outcome::Miss(miss), Access::Read(criteria)) => {
                let PlannedMiss { plan, cached_values, started_at } = *miss;
                let waiter = Waiter::new(request, cached_values, started_at);
                self.fills.join_or_start(plan, criteria, waiter);
            }
            _ => main.dispatch(request),
        }
    }

    #[inline]
    fn look_up(&self, message: &Message, options: &Options, main: &D) -> Outcome {
        let Some((payload, criteria)) = get_candidate(message, options, main) else {
            return Outcome::Bypass;
        };
        let cache = &*self.cache;
        let create_state =
            || RefCell::new(ThreadState { store: cache.create_local_store(), hit_count: 0 });
        // It is borrowed already if a user's callback, such as a logger, makes this call.
        let Ok(mut state) = self.threads.get_or(create_state).try_borrow_mut() else {
            return Outcome::Bypass;
        };
        let ThreadState { store, hit_count } = &mut *state;
        let started_at = main.now();
        let (freshness, now) =
            (Freshness::from_criteria(&criteria), cache.to_timestamp(started_at));
        let mut lookup = CacheLookup { cache, local: store, freshness, now };
        // Returns whether the caller must yield.
        let mut record_hit = |key_count| {
            cache.metrics.count_hits(key_count);
            main.data().shared.record_activity();
            *hit_count = (*hit_count + 1) % HITS_PER_YIELD;
            *hit_count == 0
        };

        let record_access = || {
            if cache.master_can_evict() {
                main.record_access(payload, &criteria);
            }
        };

        let hash = cache.hash_command(&payload.bytes);
        if let Some(entry) = lookup.find_local(&payload.bytes, hash) {
            record_access();
            return Outcome::Hit { entry, must_yield: record_hit(1) };
        }
        let Some(read) = CacheableRead::parse(payload) else { return Outcome::Bypass };
        record_access();
        let miss = if read.is_multi_get() {
            read.find_each_key(&mut lookup)
        } else if let Some(entry) = lookup.find_shared(&payload.bytes, hash) {
            return Outcome::Hit { entry, must_yield: record_hit(1) };
        } else {
            read.into_miss()
        };
        let must_yield = miss.count_cached_keys() > 0 && record_hit(miss.count_cached_keys());
        if miss.key_count() == 0 {
            let value = merge_values(miss.cached_values, Value::Nil);
            return Outcome::MergedHit { value, must_yield };
        }
        cache.metrics.count_misses(miss.key_count());
        let plan = FillPlan::new(&miss, freshness, cache);
        Outcome::Miss(Box::new(PlannedMiss { plan, cached_values: miss.cached_values, started_at }))
    }
}

/// The payload of `message` and its criteria, if it is one read that the cache may answer.
#[inline(always)]
fn get_candidate<'a>(
    message: &'a Message,
    options: &Options,
    main: &impl Dispatch,
) -> Option<(&'a Payload, ReadCriteria)> {
    let (payload, options) = (message.query.0.as_ref().ok()?, message.merge_options(options));
    if !payload.flags.reads || payload.shape.is_pipeline() || options.cache == Some(false) {
        return None;
    }
    let access = Access::classify(payload, message.intent, &options, &main.data().shared.config);
    let Ok(Access::Read(criteria)) = access else { return None };
    // A write invalidates its keys before it stops counting as unacknowledged.
    let conflict = main.data().find_unacked_write(payload, &criteria, message.creator);
    conflict.is_none().then_some((payload, criteria))
}
