//! Reads through each client's client-side cache.

use std::{
    num::NonZero,
    ops::Deref,
    sync::{Arc, LazyLock},
    time::Duration,
};

use actix_redis_sentinel::{Client, Read, Write};
use actix_web::{
    HttpResponse,
    web::{self, Data},
};
use anyhow::{Result, bail, ensure};
use futures_util::{TryFutureExt, future::try_join_all};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rand_distr::Zipf;
use redis::{Cmd, aio::MultiplexedConnection, caching::CacheConfig};
use rustis::{
    cache::{Cache, MokaStore},
    commands::{ClientTrackingOptions, StringCommands},
    resp::BulkString,
};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::{
    dataset::{DATASET, KEYS},
    meter::{self, Sample},
    web::{build_response, run_server},
    worker::Parameters,
    workload::HOT_KEYS,
};
use crate::{
    clients::{ClientKind, Reply, Text, ours, redis_rs},
    target::Target,
};

const TTL: Duration = Duration::from_secs(600);

/// The peers' capacity under [`CacheJob::Zipf`], and ours in bytes for as many entries.
const ENTRY_COUNT: usize = KEYS / 10;
pub const ZIPF_CACHE_SIZE_OPTION: &str = "cache_size=4MiB";

/// As in YCSB.
const ZIPF_EXPONENT: f64 = 0.99;
const WRITE_RATIO: f64 = 0.05;
const TRACE_LEN: usize = 1 << 20;
const WARM_UP_CALL_COUNT: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum CacheJob {
    /// `GET`s of cached keys. A second thread runs on the servers' CPU, which is idle.
    Hits { thread_count: usize },
    /// `GET`s and `SET`s of all keys, of which a tenth fit in the cache.
    Zipf { in_flight: usize },
    /// An actix-web handler that reads one cached key, under wrk.
    Web { connections: usize },
}

/// A handle whose clones share one cache.
trait CachingClient: Clone + Send + Sync + 'static {
    type Bytes: Deref<Target = [u8]> + Send;

    fn connect(target: &Target) -> impl Reply<Self>;
    fn get(&mut self, key: Text) -> impl Reply<Self::Bytes>;
    fn set(&mut self, key: Text, value: Text) -> impl Reply<()>;
}

pub fn run(parameters: &'static Parameters, job: CacheJob) -> Result<Sample> {
    LazyLock::force(&DATASET);
    match (job, parameters.client_kind) {
        (CacheJob::Web { connections }, ClientKind::Constant) => {
            let handle = async || build_response(Ok(DATASET.values[0].into()));
            run_server(parameters, connections, move |app| {
                _ = app.route("/", web::get().to(handle))
            })
        }
        (_, ClientKind::Cached) => run_job::<Client>(parameters, job),
        (_, ClientKind::RedisRs) => run_job::<MultiplexedConnection>(parameters, job),
        (_, ClientKind::Rustis) => run_job::<CachingRustis>(parameters, job),
        (_, client_kind) => bail!("{client_kind} has no cache"),
    }
}

fn run_job<C: CachingClient>(parameters: &'static Parameters, job: CacheJob) -> Result<Sample> {
    let Parameters { runtime, target, cpus, .. } = parameters;
    match job {
        CacheJob::Hits { thread_count } => runtime.launch(move || async move {
            let mut client = C::connect(target).await?;
            read_hot_keys(&mut client).await?;
            for _ in 1..thread_count {
                let client = client.clone();
                runtime.launch(move || async move {
                    cpus.servers.enter()?;
                    runtime.spawn(repeat_hits(client));
                    Ok(())
                });
            }
            runtime.spawn(repeat_hits(client));
            Ok(())
        }),
        CacheJob::Zipf { in_flight } => {
            let trace = build_trace()?;
            runtime.launch(move || async move {
                let client = C::connect(target).await?;
                let (warm_up, trace) = trace.split_at(WARM_UP_CALL_COUNT);
                let parts = warm_up.chunks(warm_up.len() / in_flight);
                try_join_all(parts.map(|it| replay(client.clone(), it.iter(), || {}))).await?;
                for part in trace.chunks_exact(trace.len() / in_flight) {
                    runtime.spawn(replay(client.clone(), part.iter().cycle(), meter::record_call));
                }
                Ok(())
            });
        }
        CacheJob::Web { connections } => {
            return run_server(parameters, connections, move |app| {
                let client = Data::new(OnceCell::<Client>::new());
                app.app_data(client).route("/", web::get().to(move |it| handle_get(it, target)));
            });
        }
    }
    meter::measure(parameters.window, cpus.servers)
}

async fn handle_get(client: Data<OnceCell<Client>>, target: &Target) -> HttpResponse {
    let lookup = async {
        let connect = || Box::pin(<Client as CachingClient>::connect(target));
        let client = client.get_or_try_init(connect).await?;
        Ok(client.send(Read::new(Cmd::get(DATASET.keys[0]))).await?)
    };
    build_response(lookup.await)
}

async fn check_get(client: &mut impl CachingClient, index: usize) -> Result<()> {
    let value = client.get(DATASET.keys[index]).await?;
    ensure!(*value == *DATASET.values[index].as_bytes(), "wrong reply to GET");
    Ok(())
}

async fn read_hot_keys(client: &mut impl CachingClient) -> Result<()> {
    for index in 0..HOT_KEYS {
        check_get(client, index).await?;
    }
    Ok(())
}

/// Counts once per pass, so that the threads do not contend for the counter.
async fn repeat_hits(mut client: impl CachingClient) -> Result<()> {
    loop {
        read_hot_keys(&mut client).await?;
        meter::record_calls(HOT_KEYS as u64);
    }
}

struct Operation {
    key_index: u32,
    is_write: bool,
}

/// The same for every client.
fn build_trace() -> Result<&'static [Operation]> {
    let (ranks, mut rng) = (Zipf::new(KEYS as f64, ZIPF_EXPONENT)?, StdRng::seed_from_u64(0));
    let build = |_| Operation {
        key_index: rng.sample(ranks) as u32 - 1,
        is_write: rng.random_bool(WRITE_RATIO),
    };
    Ok(Vec::from_iter((0..TRACE_LEN).map(build)).leak())
}

async fn replay(
    mut client: impl CachingClient,
    operations: impl Iterator<Item = &'static Operation>,
    record_call: fn(),
) -> Result<()> {
    for operation in operations {
        let index = operation.key_index as usize;
        if operation.is_write {
            client.set(DATASET.keys[index], DATASET.values[index]).await?;
        } else {
            check_get(&mut client, index).await?;
        }
        record_call();
    }
    Ok(())
}

impl CachingClient for Client {
    type Bytes = Vec<u8>;

    async fn connect(target: &Target) -> Result<Self> {
        ours::connect_until_ready(&target.with_cache()).await
    }

    #[inline]
    fn get(&mut self, key: Text) -> impl Reply<Self::Bytes> {
        self.send::<Vec<u8>>(Read::new(Cmd::get(key))).err_into()
    }

    fn set(&mut self, key: Text, value: Text) -> impl Reply<()> {
        self.send(Write::new(Cmd::set(key, value))).err_into()
    }
}

impl CachingClient for MultiplexedConnection {
    type Bytes = Vec<u8>;

    async fn connect(target: &Target) -> Result<Self> {
        let client =
            redis_rs::build_client(&Target { resp3: true, ..target.clone() }, target.master)?;
        let size = const { NonZero::new(ENTRY_COUNT).unwrap() };
        let cache = CacheConfig::new().set_size(size).set_default_client_ttl(TTL);
        let config = redis_rs::build_tuned_config().set_cache_config(cache);
        Ok(client.get_multiplexed_async_connection_with_config(&config).await?)
    }

    async fn get(&mut self, key: Text) -> Result<Vec<u8>> {
        Ok(Cmd::get(key).query_async(self).await?)
    }

    async fn set(&mut self, key: Text, value: Text) -> Result<()> {
        Ok(Cmd::set(key, value).exec_async(self).await?)
    }
}

#[derive(Clone)]
struct CachingRustis {
    client: rustis::client::Client,
    cache: Arc<Cache>,
}

impl CachingClient for CachingRustis {
    type Bytes = BulkString;

    async fn connect(target: &Target) -> Result<Self> {
        let client = rustis::client::Client::connect(target.master.url()).await?;
        let store = MokaStore::new(TTL, ENTRY_COUNT as u64);
        let cache =
            Cache::with_store(client.clone(), store, ClientTrackingOptions::default()).await?;
        Ok(Self { client, cache })
    }

    fn get(&mut self, key: Text) -> impl Reply<Self::Bytes> {
        self.cache.get::<BulkString>(key).err_into()
    }

    async fn set(&mut self, key: Text, value: Text) -> Result<()> {
        Ok(self.client.set(key, value).await?)
    }
}
