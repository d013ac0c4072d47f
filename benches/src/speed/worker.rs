//! The process in which one client runs one round.
//!
//! A separate process gives each client the whole CPU, a fresh heap and an exact account of its
//! CPU time, with no other client's threads in the background.

use std::{
    panic,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde::{Deserialize, Serialize};

use super::{
    cache::{self, CacheJob},
    coordination::{self, Operation},
    dataset::DATASET,
    meter::{self, LatencySampler, Sample},
    pubsub,
    runtime::Runtime,
    sessions, socket, web,
    workload::Workload,
};
use crate::{
    clients::{
        ClientKind, Commands, Failover, deadpool::Deadpool, for_failover, fred::Fred, ours,
        redis_rs, rustis::Rustis,
    },
    machine::Cpus,
    target::Target,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Job {
    /// Callers, shared out among `workers` threads, that each make one call after another.
    Calls {
        workload: Workload,
        in_flight: usize,
        workers: usize,
    },
    /// An open loop of `GET`s at a fixed rate.
    OpenLoop {
        per_millisecond: usize,
    },
    /// An actix-web handler that makes one `GET`, under wrk.
    Web {
        connections: usize,
    },
    PubSub {
        subscribers: usize,
    },
    /// Loading a session and storing it again.
    Sessions {
        in_flight: usize,
    },
    /// Callers that each repeat `operation` on a key of their own.
    Coordination {
        operation: Operation,
        in_flight: usize,
    },
    /// Making a client in its Sentinel mode, up to the reply to its first write.
    Connect,
    Cache(CacheJob),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Parameters {
    pub job: Job,
    pub client_kind: ClientKind,
    pub runtime: Runtime,
    pub target: Target,
    pub cpus: Cpus,
    pub window: Duration,
    pub background_writes_per_millisecond: usize,
}

pub fn run(parameters: &'static Parameters) -> Result<Sample> {
    parameters.cpus.client.enter()?;
    panic::set_hook(Box::new(|panic| meter::fail(panic.to_string())));
    if parameters.client_kind == ClientKind::Metrics {
        record_metrics()?;
    }

    match (parameters.job, parameters.client_kind) {
        (Job::Connect, client_kind) => for_failover!(client_kind, measure_connect(parameters)),
        (Job::Cache(job), _) => cache::run(parameters, job),
        (Job::Sessions { in_flight }, _) => sessions::run(parameters, in_flight),
        (Job::Coordination { operation, in_flight }, _) => {
            coordination::run(parameters, operation, in_flight)
        }
        (Job::PubSub { subscribers }, _) => pubsub::run(parameters, subscribers),
        (Job::Calls { in_flight, .. }, ClientKind::Socket) => socket::run(parameters, in_flight),
        (_, ClientKind::Tracing) if !cfg!(feature = "tracing") => {
            bail!("--traced-executable was not built with `--features tracing`")
        }
        (_, ClientKind::Ours | ClientKind::Metrics | ClientKind::Tracing) => {
            run_commands::<ours::Messages>(parameters)
        }
        (_, ClientKind::ConnectionLike) => run_commands::<ours::Connection>(parameters),
        (_, ClientKind::Addr) => run_commands::<ours::Address>(parameters),
        (_, ClientKind::Lease) => run_commands::<ours::Leases>(parameters),
        (_, ClientKind::Blocking) => run_commands::<ours::Blocking>(parameters),
        (_, ClientKind::Rustis) => run_commands::<Rustis>(parameters),
        (_, ClientKind::RedisRs) => run_commands::<redis_rs::Multiplexed>(parameters),
        (_, ClientKind::Fred) => run_commands::<Fred>(parameters),
        (_, ClientKind::Deadpool) => run_commands::<Deadpool>(parameters),
        (_, ClientKind::R2d2) => run_commands::<redis_rs::R2d2>(parameters),
        (
            job,
            client_kind @ (ClientKind::ActixSession
            | ClientKind::Cached
            | ClientKind::Constant
            | ClientKind::Socket),
        ) => {
            bail!("{client_kind} cannot do {job:?}")
        }
    }
}

/// Installs a real recorder, whose upkeep counts against the client too.
fn record_metrics() -> Result<()> {
    let recorder = PrometheusBuilder::new().install_recorder()?;
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_millis(100));
            recorder.run_upkeep();
        }
    });
    Ok(())
}

fn run_commands<C: Commands>(parameters: &'static Parameters) -> Result<Sample> {
    LazyLock::force(&DATASET);
    match parameters.job {
        Job::Calls { workload, in_flight, workers } => {
            start_calls::<C>(parameters, workload, in_flight, workers);
        }
        Job::OpenLoop { per_millisecond } => parameters.runtime.launch(move || async move {
            let client = C::connect(&parameters.target).await?;
            run_open_loop(client, parameters.runtime, Workload::Get, per_millisecond).await
        }),
        Job::Web { connections } => return web::run::<C>(parameters, connections),
        job => bail!("{job:?} is not made of plain calls"),
    }
    meter::measure(parameters.window, parameters.cpus.servers)
}

fn start_calls<C: Commands>(
    parameters: &'static Parameters,
    workload: Workload,
    in_flight: usize,
    workers: usize,
) {
    let Parameters { runtime, target, .. } = parameters;
    let start_callers = move |client: &C, worker: usize| {
        for caller in (worker..in_flight).step_by(workers) {
            let mut client = client.clone();
            let mut sampler = LatencySampler::new(caller, in_flight);
            runtime.spawn(async move {
                // Each caller starts at a different offset, so that callers use different keys.
                for call_index in caller * 397.. {
                    let started = sampler.start_call();
                    workload.call(&mut client, call_index).await?;
                    LatencySampler::finish_call(started)?;
                }
                Ok(())
            });
        }
    };
    runtime.launch(move || async move {
        let client = C::connect(target).await?;
        for worker in 1..workers {
            let client = client.clone();
            runtime.launch(move || async move {
                start_callers(&client.for_worker(target).await?, worker);
                Ok(())
            });
        }
        start_callers(&client, 0);
        if parameters.background_writes_per_millisecond > 0 {
            runtime.spawn(write_in_background(client, parameters));
        }
        Ok(())
    });
}

/// An open loop of `SET`s that do not count as calls.
async fn write_in_background<C: Commands>(client: C, parameters: &Parameters) -> Result<()> {
    let mut schedule = tokio::time::interval(Duration::from_millis(1));
    for call_index in 0..usize::MAX {
        if call_index.is_multiple_of(parameters.background_writes_per_millisecond) {
            schedule.tick().await;
        }
        let mut client = client.clone();
        parameters.runtime.spawn(async move { Workload::Set.call(&mut client, call_index).await });
    }
    Ok(())
}

/// Starts a burst of calls each millisecond, which is as fine as tokio's timer goes. A call's
/// latency counts from the start of its burst.
pub async fn run_open_loop<C: Commands>(
    client: C,
    runtime: Runtime,
    workload: Workload,
    burst: usize,
) -> Result<()> {
    let mut schedule = tokio::time::interval(Duration::from_millis(1));
    for first in (0..).step_by(burst) {
        schedule.tick().await;
        let started = Instant::now();
        for call_index in first..first + burst {
            let mut client = client.clone();
            runtime.spawn(async move {
                workload.call(&mut client, call_index).await?;
                meter::record_latency(started.elapsed())
            });
        }
    }
    Ok(())
}

fn measure_connect<C: Failover>(parameters: &'static Parameters) -> Result<Sample> {
    parameters.runtime.launch(|| async {
        loop {
            let started = Instant::now();
            let client = C::discover(&parameters.target).await?;
            client.store("connected", 1).await?;
            meter::record_latency(started.elapsed())?;
            client.close().await?;
            // Keeps one client's shutdown from overlapping the next client's startup.
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    });
    meter::measure(parameters.window, parameters.cpus.servers)
}
