//! Random histories of one server, one tracking connection and the cache, in steps of a
//! millisecond.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use redis::{Cmd, Value, cmd};

use super::{
    Cache, CacheLookup, CacheableRead, FillOrigin, FillPlan, Freshness, LocalStore, Source,
};
use crate::{
    config::Config,
    message::{Payload, Query},
    snapshot::ProbeRound,
};

const KEY_COUNT: usize = 3;
const MAX_LAG: Duration = Duration::from_millis(60);

/// What the connection carries. A request becomes its reply when the server executes it.
enum Frame {
    Fill { key: usize, plan: FillPlan, sent_at: Instant, replies: Value },
    Heartbeat { sent_at: Instant, fence_count: u32 },
    Invalidation(usize),
}

/// One write. The value of a key is the index of its latest.
struct WriteRecord {
    /// No read may return an earlier value from this time on.
    visible_at: Instant,
    expires_at: Option<Instant>,
}

struct Model {
    cache: Arc<Cache>,
    local: LocalStore,
    source: Arc<Source>,
    now: Instant,
    writes: [Vec<WriteRecord>; KEY_COUNT],
    is_tracked: [bool; KEY_COUNT],
    requests: VecDeque<Frame>,
    replies: VecDeque<Frame>,
    hit_count: usize,
}

fn encode(command: &Cmd) -> Payload {
    Query::from(command).0.unwrap()
}

fn create_cache(size: usize, now: Instant) -> Arc<Cache> {
    let config = Config::new("m", ["s"]).cache_ttl(Duration::from_secs(60)).cache_size(size);
    Cache::from_config(&config, now).unwrap()
}

impl Model {
    fn new() -> Self {
        let now = Instant::now();
        let cache = create_cache(1 << 20, now);
        Self {
            local: cache.create_local_store(),
            cache,
            source: Source::new(None, false),
            now,
            writes: [(); _].map(|()| vec![WriteRecord { visible_at: now, expires_at: None }]),
            is_tracked: [false; _],
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            hit_count: 0,
        }
    }

    fn run_step(&mut self, rng: &mut StdRng) {
        self.now += Duration::from_millis(1);
        let key = rng.random_range(0..KEY_COUNT);
        let expires_at = rng.random_bool(0.3).then(|| self.now + MAX_LAG / rng.random_range(1..5));
        match rng.random_range(0..200) {
            0..4 => self.write_key(key, self.now + MAX_LAG, expires_at),
            own @ 4..8 => {
                self.write_key(key, self.now, expires_at);
                let write = if own < 6 { Cmd::del(key) } else { cmd("EVAL").arg(("", 0)).take() };
                self.cache.invalidate_write(&encode(&write), ProbeRound(0), false);
            }
            8 => {
                self.source.close();
                self.source = Source::new(None, false);
                (self.is_tracked, self.requests, self.replies) = Default::default();
            }
            9 => self.now += 2 * MAX_LAG,
            10..25 => {
                let fence_count = self.cache.get_fence().count;
                self.requests.push_back(Frame::Heartbeat { sent_at: self.now, fence_count });
            }
            25..80 => self.read_key(key),
            80..140 => self.execute_request(),
            _ => self.receive_reply(),
        }
    }

    fn write_key(&mut self, key: usize, visible_at: Instant, expires_at: Option<Instant>) {
        self.writes[key].push(WriteRecord { visible_at, expires_at });
        if std::mem::take(&mut self.is_tracked[key]) {
            self.replies.push_back(Frame::Invalidation(key));
        }
    }

    fn read_key(&mut self, key: usize) {
        let (cache, get, freshness) = (&*self.cache, encode(&Cmd::get(key)), Freshness::InSync);
        let (hash, now) = (cache.hash_command(&get.bytes), cache.to_timestamp(self.now));
        let mut lookup = CacheLookup { cache, local: &mut self.local, freshness, now };
        let entry =
            lookup.find_local(&get.bytes, hash).or_else(|| lookup.find_shared(&get.bytes, hash));
        let Some(entry) = entry else {
            let miss = CacheableRead::parse(&get).unwrap().into_miss();
            let (plan, sent_at) = (FillPlan::new(&miss, freshness, cache), self.now);
            return self.requests.push_back(Frame::Fill {
                key,
                plan,
                sent_at,
                replies: Value::Nil,
            });
        };
        let index: usize = redis::from_redis_value_ref(&entry.value).unwrap();
        let [read, later @ ..] = &self.writes[key][index..] else { unreachable!() };
        assert!(later.iter().all(|write| self.now < write.visible_at), "stale hit");
        assert!(read.expires_at.is_none_or(|at| self.now < at), "expired hit");
        self.hit_count += 1;
    }

    fn execute_request(&mut self) {
        let Some(mut frame) = self.requests.pop_front() else { return };
        if let Frame::Fill { key, replies, .. } = &mut frame {
            let writes = &self.writes[*key];
            let ttl = writes.last().unwrap().expires_at.map(|at| (at - self.now).as_millis());
            let ttl = Value::Int(ttl.map_or(-1, |ttl| ttl as i64));
            *replies = Value::Array(vec![ttl, Value::Int(writes.len() as i64 - 1)]);
            self.is_tracked[*key] = true;
        }
        self.replies.push_back(frame);
    }

    fn receive_reply(&mut self) {
        match self.replies.pop_front() {
            Some(Frame::Fill { plan, sent_at, replies, .. }) => {
                let origin = FillOrigin { source: Arc::clone(&self.source), started_at: sent_at };
                let reply = plan.parse_reply(replies, origin, &self.cache).unwrap();
                plan.store_reply(&reply, &self.cache);
            }
            Some(Frame::Heartbeat { sent_at, fence_count }) => {
                self.source.renew(self.cache.to_timestamp(sent_at + MAX_LAG));
                self.source.pass_fence(fence_count);
            }
            Some(Frame::Invalidation(key)) => {
                self.cache.invalidate_keys(&[Value::BulkString(key.to_string().into())]);
            }
            None => {}
        }
    }
}

#[test]
fn no_hit_is_stale_or_expired() {
    let mut hit_count = 0;
    for seed in 0..40 {
        println!("seed {seed}");
        let (mut model, mut rng) = (Model::new(), StdRng::seed_from_u64(seed));
        (0..2000).for_each(|_| model.run_step(&mut rng));
        hit_count += model.hit_count;
    }
    assert!(hit_count > 3000, "{hit_count} hits");
}

#[test]
fn the_byte_count_stays_within_cache_size_when_large_values_replace_small_ones() {
    const CACHE_SIZE: usize = 256 << 10;
    let now = Instant::now();
    let cache = create_cache(CACHE_SIZE, now);
    let _local_stores = Vec::from_iter((0..100).map(|_| cache.create_local_store()));
    for (key, len) in [1; 3000].into_iter().chain([10_000; 100]).chain([CACHE_SIZE]).enumerate() {
        let get = encode(&Cmd::get(key));
        let miss = CacheableRead::parse(&get).unwrap().into_miss();
        let plan = FillPlan::new(&miss, Freshness::InSync, &cache);
        let replies = Value::Array(vec![Value::Int(-1), Value::BulkString(vec![0; len])]);
        let origin = FillOrigin { source: Source::new(None, false), started_at: now };
        plan.store_reply(&plan.parse_reply(replies, origin, &cache).unwrap(), &cache);
        cache.run_maintenance();
    }
    let byte_count = cache.get_byte_count();
    assert!((CACHE_SIZE / 2..=CACHE_SIZE + 1024).contains(&byte_count), "{byte_count} bytes");
}
