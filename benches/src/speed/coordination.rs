//! Exactly-once writes, the lock and the rate limiter, beside the same logic on redis-rs.
//!
//! The peer runs the library's own lock and limiter scripts, and an exactly-once script that is
//! specialized to `INCR`. It pipelines each script with a `WAIT` for every replica. `WAIT` blocks its
//! connection, so the peer's callers share `POOL_SIZE` multiplexed connections instead of one.

use std::time::{Duration, SystemTime};

use actix_redis_sentinel::{
    Client, Options, Write,
    coordination::{Lock, RateLimiter},
};
use anyhow::{Context, Result, ensure};
use redis::{FromRedisValue, Pipeline, Script, ToRedisArgs, aio::MultiplexedConnection};
use serde::{Deserialize, Serialize};

use super::{
    meter::{self, LatencySampler, Sample},
    worker::Parameters,
};
use crate::{
    clients::{Reply, WAIT_TIMEOUT_MS, check_replica_count, ours, redis_rs},
    target::Target,
};

/// Our default `timeout`, which is also the lifetime of an exactly-once write's record.
const TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_TTL: Duration = Duration::from_secs(10);
/// High enough that every check is allowed, and so writes.
const LIMIT: u64 = 1_000_000;
const PERIOD: Duration = Duration::from_hours(24);

const INCREMENT_ONCE: &str = "
    local time = redis.call('TIME')
    if time[1] * 1000 + time[2] / 1000 > tonumber(ARGV[1]) then return false end
    local reply = redis.call('GET', KEYS[1])
    if reply then return tonumber(reply) end
    reply = redis.call('INCR', KEYS[2])
    redis.call('SET', KEYS[1], reply, 'PXAT', ARGV[1])
    return reply";
const ACQUIRE: &str = include_str!("../../../src/coordination/lock/acquire.lua");
const RELEASE: &str = include_str!("../../../src/coordination/lock/release.lua");
const CHECK_RATE: &str = include_str!("../../../src/coordination/rate_limiter/gcra.lua");

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Operation {
    ExactlyOnce,
    /// An acquire and a release, which count as one call.
    Lock,
    RateLimit,
}

trait Coordinator: Send + 'static {
    /// Returns the new value.
    fn increment_once(&mut self, key: &str) -> impl Reply<u64>;
    /// Returns the fencing token.
    fn acquire_and_release(&mut self, name: &str) -> impl Reply<u64>;
    /// Returns whether the request is allowed.
    fn check_rate(&mut self, key: &str) -> impl Reply<bool>;
}

pub fn run(
    parameters: &'static Parameters,
    operation: Operation,
    in_flight: usize,
) -> Result<Sample> {
    let Parameters { runtime, target, .. } = parameters;
    runtime.launch(move || async move {
        if parameters.client_kind.is_ours() {
            let client = Ours::connect(target).await?;
            for index in 0..in_flight {
                runtime.spawn(run_caller(client.clone(), operation, index, in_flight));
            }
        } else {
            let mut connections = Vec::new();
            for _ in 0..redis_rs::POOL_SIZE {
                connections.push(RedisRs::connect(target).await?);
            }
            for (index, connection) in (0..in_flight).zip(connections.iter().cycle()) {
                runtime.spawn(run_caller(connection.clone(), operation, index, in_flight));
            }
        }
        Ok(())
    });
    meter::measure(parameters.window, parameters.cpus.servers)
}

async fn run_caller(
    mut coordinator: impl Coordinator,
    operation: Operation,
    index: usize,
    caller_count: usize,
) -> Result<()> {
    // Random, so that no earlier round has left a count or a lock under it.
    let key = format!("caller:{:016x}", rand::random::<u64>());
    let mut sampler = LatencySampler::new(index, caller_count);
    let mut last_token = 0;
    for call_count in 1.. {
        let started = sampler.start_call();
        let is_correct = match operation {
            Operation::ExactlyOnce => coordinator.increment_once(&key).await? == call_count,
            Operation::Lock => {
                let token = coordinator.acquire_and_release(&key).await?;
                std::mem::replace(&mut last_token, token) < token
            }
            Operation::RateLimit => coordinator.check_rate(&key).await?,
        };
        ensure!(is_correct, "wrong reply to {operation:?}");
        LatencySampler::finish_call(started)?;
    }
    Ok(())
}

#[derive(Clone)]
struct Ours {
    client: Client,
    limiter: RateLimiter,
}

impl Ours {
    async fn connect(target: &Target) -> Result<Self> {
        let client = ours::connect_until_ready(target).await?;
        Ok(Self { limiter: RateLimiter::new(&client, "rate", LIMIT, PERIOD), client })
    }
}

impl Coordinator for Ours {
    async fn increment_once(&mut self, key: &str) -> Result<u64> {
        let options = Options::new().exactly_once(true);
        Ok(self.client.send(Write::new(redis::cmd("INCR").arg(key)).with(options)).await?)
    }

    async fn acquire_and_release(&mut self, name: &str) -> Result<u64> {
        let guard = Lock::new(&self.client, name, LOCK_TTL).acquire(TIMEOUT).await?;
        let token = guard.fencing_token();
        guard.release().await?;
        Ok(token)
    }

    async fn check_rate(&mut self, key: &str) -> Result<bool> {
        Ok(self.limiter.check_key(key).await?.is_allowed())
    }
}

#[derive(Clone)]
struct RedisRs {
    connection: MultiplexedConnection,
    replica_count: u16,
    digests: &'static Digests,
}

struct Digests {
    increment_once: String,
    acquire: String,
    release: String,
    check_rate: String,
}

impl RedisRs {
    async fn connect(target: &Target) -> Result<Self> {
        let mut connection = redis_rs::build_client(target, target.master)?
            .get_multiplexed_async_connection_with_config(&redis_rs::build_tuned_config())
            .await?;
        let mut load = async |source| Script::new(source).load_async(&mut connection).await;
        let digests = Box::leak(Box::new(Digests {
            increment_once: load(INCREMENT_ONCE).await?,
            acquire: load(ACQUIRE).await?,
            release: load(RELEASE).await?,
            check_rate: load(CHECK_RATE).await?,
        }));
        Ok(Self { connection, replica_count: target.replicas.len().try_into()?, digests })
    }

    /// `arguments` starts with the key count.
    async fn run_durably<T: FromRedisValue>(
        &mut self,
        digest: &str,
        arguments: impl ToRedisArgs,
    ) -> Result<T> {
        let mut pipeline = Pipeline::with_capacity(2);
        pipeline.cmd("EVALSHA").arg(digest).arg(arguments);
        pipeline.cmd("WAIT").arg(self.replica_count).arg(WAIT_TIMEOUT_MS);
        let (reply, confirmed_count) = pipeline.query_async(&mut self.connection).await?;
        check_replica_count(confirmed_count, self.replica_count).map(|()| reply)
    }
}

impl Coordinator for RedisRs {
    async fn increment_once(&mut self, key: &str) -> Result<u64> {
        let record_key = format!("idempotency:{:032x}", rand::random::<u128>());
        let deadline = (SystemTime::UNIX_EPOCH.elapsed()? + TIMEOUT).as_millis();
        let arguments = (2, record_key, key, deadline);
        let reply: Option<u64> = self.run_durably(&self.digests.increment_once, arguments).await?;
        reply.context("the write arrived after its deadline")
    }

    async fn acquire_and_release(&mut self, name: &str) -> Result<u64> {
        let key = format!("lock:{name}:holder:v1");
        let holder_id = format!("{:032x}", rand::random::<u128>());
        let arguments = (2, &key, "lock:token:v1", &holder_id, LOCK_TTL.as_millis());
        let token = self.run_durably(&self.digests.acquire, arguments).await?;
        self.run_durably::<()>(&self.digests.release, (1, &key, &holder_id)).await?;
        Ok(token)
    }

    async fn check_rate(&mut self, key: &str) -> Result<bool> {
        let period = u64::try_from(PERIOD.as_micros())?;
        let quota =
            [LIMIT, period, period / LIMIT, period % LIMIT].map(|it| (it as f64).to_be_bytes());
        let arguments = (1, format!("rate:{key}"), quota.as_flattened());
        let backlog: [u8; 16] = self.run_durably(&self.digests.check_rate, arguments).await?;
        // Non-negative big-endian doubles compare as their bytes do.
        Ok(backlog.as_slice() <= [quota[1], [0; 8]].as_flattened())
    }
}
