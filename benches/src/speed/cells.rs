//! The benchmark cells: workloads, peers and targets.

use super::{
    cache::{CacheJob, ZIPF_CACHE_SIZE_OPTION},
    coordination::Operation,
    deployment::Setup,
    runtime::Runtime,
    worker::Job,
    workload::Workload,
};
use crate::clients::ClientKind::{self, *};

const MULTIPLEXING: &[ClientKind] = &[Rustis, RedisRs, Fred];

/// One job, run by each of our `subjects` and each of the `peers`.
pub struct Cell {
    pub name: &'static str,
    pub title: &'static str,
    pub job: Job,
    /// The peers' job, if it differs from ours.
    pub peer_job: Option<Job>,
    /// Uncounted `SET`s that the same client sends during a [`Job::Calls`].
    pub background_writes_per_millisecond: usize,
    /// Lowers the target of `Ours` to this fraction of a bare socket's rate, if that is lower.
    pub socket_fraction: Option<f64>,
    /// Each with the ratio to the best peer that it must reach.
    pub subjects: &'static [(ClientKind, f64)],
    pub peers: &'static [ClientKind],
    pub statistics: &'static [Statistic],
    /// Whether ours must also use less CPU for each call than any peer.
    pub least_cpu: bool,
    pub setup: Setup,
    /// The runtime for every client. If unset, ours runs on actix and each peer on its fastest.
    pub runtime: Option<Runtime>,
    pub resp3: bool,
    /// Options for our URL.
    pub options: &'static [&'static str],
    /// The length of a round, as a multiple of the usual one.
    pub length: u32,
}

/// What is compared.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Statistic {
    Rate,
    P50,
    P999,
}

const fn build_cell(name: &'static str, title: &'static str, job: Job) -> Cell {
    Cell {
        name,
        title,
        job,
        peer_job: None,
        background_writes_per_millisecond: 0,
        socket_fraction: None,
        subjects: &[(Ours, 1.0)],
        peers: MULTIPLEXING,
        statistics: &[Statistic::Rate],
        least_cpu: false,
        setup: Setup::Standard,
        runtime: None,
        resp3: false,
        options: &[],
        length: 1,
    }
}

const fn build_calls_job(workload: Workload, in_flight: usize) -> Job {
    Job::Calls { workload, in_flight, workers: 1 }
}

const fn build_coordination_cell(
    name: &'static str,
    title: &'static str,
    operation: Operation,
) -> Cell {
    let job = Job::Coordination { operation, in_flight: 256 };
    Cell { subjects: &[(Ours, 2.0)], peers: &[RedisRs], ..build_cell(name, title, job) }
}

const fn build_cache_cell(name: &'static str, title: &'static str, job: CacheJob) -> Cell {
    Cell {
        subjects: &[(Cached, 2.0)],
        peers: &[Rustis, RedisRs],
        ..build_cell(name, title, Job::Cache(job))
    }
}

const ZIPF_256: CacheJob = CacheJob::Zipf { in_flight: 256 };
const INTERFACES: &[(ClientKind, f64)] = &[(Ours, 2.0), (ConnectionLike, 1.8), (Addr, 1.0)];
/// `ConnectionLike` reads from the master, as the peers do, so it shows the cost of load balancing
/// on one CPU.
const REPLICAS_AND_MASTER: &[(ClientKind, f64)] = &[(Ours, 1.0), (ConnectionLike, 1.0)];
const GET_256: Job = build_calls_job(Workload::Get, 256);
const SET_256: Job = build_calls_job(Workload::Set, 256);
const DURABLE_SET_256: Job = build_calls_job(Workload::DurableSet { replicas: 2 }, 256);

/// Cells with the same setup are adjacent, so that each deployment starts once.
pub const CELLS: &[Cell] = &[
    Cell {
        subjects: INTERFACES,
        socket_fraction: Some(0.9),
        ..build_cell("core/get-256", "GET 64 B, 256 in flight", GET_256)
    },
    Cell {
        subjects: INTERFACES,
        socket_fraction: Some(0.9),
        ..build_cell(
            "core/get-1024",
            "GET 64 B, 1,024 in flight",
            build_calls_job(Workload::Get, 1024),
        )
    },
    build_cell("core/get-few", "GET 64 B, 64 in flight", build_calls_job(Workload::Get, 64)),
    Cell {
        subjects: &[(Ours, 0.97)],
        ..build_cell("core/get-alone", "GET 64 B, 1 in flight", build_calls_job(Workload::Get, 1))
    },
    Cell {
        background_writes_per_millisecond: 5,
        ..build_cell("core/get-with-writes", "GET, 256 in flight, with 5,000 SETs/s", GET_256)
    },
    Cell {
        subjects: &[(Ours, 0.75)],
        ..build_cell(
            "core/set-default",
            "Replicated SET, peers unreplicated, 256 in flight",
            SET_256,
        )
    },
    Cell {
        subjects: &[(Ours, 4.0)],
        peers: &[RedisRs],
        peer_job: Some(DURABLE_SET_256),
        ..build_cell("core/set-wait", "Replicated SET, redis-rs with WAIT, 256 in flight", SET_256)
    },
    Cell {
        least_cpu: true,
        options: &["durability=master"],
        ..build_cell("core/set-master", "SET with durability=master, 256 in flight", SET_256)
    },
    Cell {
        subjects: &[(Ours, 0.95)],
        least_cpu: true,
        options: &["read_from=master", "durability=master"],
        ..build_cell(
            "core/mixed",
            "90% GET, 10% unreplicated SET, 256 in flight",
            build_calls_job(Workload::Mixed, 256),
        )
    },
    Cell {
        subjects: &[(Ours, 1.2)],
        ..build_cell(
            "core/lrange",
            "LRANGE of 100, 64 in flight",
            build_calls_job(Workload::Lrange, 64),
        )
    },
    Cell {
        subjects: &[(Ours, 1.3)],
        ..build_cell(
            "core/get-64k",
            "GET 64 KiB, 16 in flight",
            build_calls_job(Workload::Get64KiB, 16),
        )
    },
    Cell {
        statistics: &[Statistic::P50, Statistic::P999],
        length: 3,
        ..build_cell("core/latency", "GET at 20,000/s", Job::OpenLoop { per_millisecond: 20 })
    },
    build_cell(
        "wide/pipeline-small",
        "Pipeline of 10, 64 in flight",
        build_calls_job(Workload::Pipeline(10), 64),
    ),
    Cell {
        subjects: REPLICAS_AND_MASTER,
        length: 2,
        ..build_cell(
            "wide/pipeline-huge",
            "Pipeline of 10,000, 2 in flight",
            build_calls_job(Workload::Pipeline(10_000), 2),
        )
    },
    build_cell(
        "wide/transaction",
        "MULTI SET GET EXEC, 64 in flight",
        build_calls_job(Workload::Transaction, 64),
    ),
    build_cell("wide/script", "EVALSHA, 256 in flight", build_calls_job(Workload::Script, 256)),
    build_cell(
        "wide/hgetall",
        "HGETALL of 100, 64 in flight",
        build_calls_job(Workload::Hgetall, 64),
    ),
    Cell {
        subjects: REPLICAS_AND_MASTER,
        ..build_cell(
            "wide/mget",
            "MGET of 1,000, 16 in flight",
            build_calls_job(Workload::Mget(1000), 16),
        )
    },
    Cell {
        length: 2,
        ..build_cell(
            "wide/get-10mb",
            "GET 10 MB, 2 in flight",
            build_calls_job(Workload::Get10Mb, 2),
        )
    },
    Cell {
        length: 4,
        ..build_cell(
            "wide/set-10mb",
            "SET 10 MB, 2 in flight",
            build_calls_job(Workload::Set10Mb, 2),
        )
    },
    Cell { resp3: true, ..build_cell("wide/resp3", "GET over RESP3, 256 in flight", GET_256) },
    Cell {
        runtime: Some(Runtime::MultiThread(4)),
        ..build_cell("wide/multi-thread", "GET on 4 tokio threads, 256 in flight", GET_256)
    },
    Cell {
        subjects: REPLICAS_AND_MASTER,
        ..build_cell(
            "wide/workers",
            "GET on 4 workers, 256 in flight",
            Job::Calls { workload: Workload::Get, in_flight: 256, workers: 4 },
        )
    },
    Cell {
        peers: &[Rustis, RedisRs, Fred, Deadpool],
        statistics: &[Statistic::P50],
        ..build_cell("wide/connect", "Connect through Sentinel and write", Job::Connect)
    },
    Cell {
        subjects: &[(Ours, 1.1)],
        runtime: Some(Runtime::Actix),
        ..build_cell("web/multiplexed", "actix-web handler", Job::Web { connections: 256 })
    },
    Cell {
        subjects: &[(Ours, 2.0)],
        peers: &[Deadpool],
        runtime: Some(Runtime::Actix),
        ..build_cell(
            "web/pooled",
            "actix-web handler, against a pool",
            Job::Web { connections: 256 },
        )
    },
    Cell {
        peers: &[ActixSession],
        runtime: Some(Runtime::Actix),
        ..build_cell(
            "web/sessions",
            "Session load and update, 64 in flight",
            Job::Sessions { in_flight: 64 },
        )
    },
    Cell {
        subjects: &[(Metrics, 0.95)],
        peers: &[Ours],
        ..build_cell("web/metrics", "GET with a recorder, 256 in flight", GET_256)
    },
    Cell {
        subjects: &[(Tracing, 0.95)],
        peers: &[Ours],
        runtime: Some(Runtime::Actix),
        ..build_cell("web/tracing", "GET with tracing and no subscriber, 256 in flight", GET_256)
    },
    Cell {
        subjects: &[(Lease, 1.0)],
        peers: &[Deadpool],
        ..build_cell("own/lease", "Lease and GET, 64 in flight", build_calls_job(Workload::Get, 64))
    },
    Cell {
        subjects: &[(Blocking, 1.0)],
        peers: &[R2d2],
        runtime: Some(Runtime::Blocking),
        ..build_cell(
            "own/blocking",
            "Checkout and GET, 8 threads",
            build_calls_job(Workload::Get, 8),
        )
    },
    build_cell("own/pubsub", "Messages to 4 subscribers", Job::PubSub { subscribers: 4 }),
    Cell {
        subjects: &[(Ours, 5.0)],
        peers: &[Rustis, RedisRs, Fred, Deadpool],
        ..build_cell("own/durable", "SET on 2 replicas, 256 in flight", DURABLE_SET_256)
    },
    build_cache_cell("cache/hits", "Cached GET, 1 thread", CacheJob::Hits { thread_count: 1 }),
    build_cache_cell(
        "cache/hits-threads",
        "Cached GET, 2 threads",
        CacheJob::Hits { thread_count: 2 },
    ),
    Cell {
        subjects: &[(Cached, 1.0)],
        options: &[ZIPF_CACHE_SIZE_OPTION],
        length: 3,
        ..build_cache_cell(
            "cache/zipf",
            "Cached Zipf, 5% replicated SET, peers unreplicated",
            ZIPF_256,
        )
    },
    Cell {
        subjects: &[(Cached, 1.0)],
        options: &[ZIPF_CACHE_SIZE_OPTION, "read_from=master", "durability=master"],
        length: 3,
        ..build_cache_cell("cache/zipf-master", "Cached Zipf, 5% unreplicated SET", ZIPF_256)
    },
    Cell {
        subjects: &[(Cached, 0.9)],
        peers: &[Constant],
        runtime: Some(Runtime::Actix),
        ..build_cache_cell(
            "cache/web",
            "actix-web handler with a cached GET, against a constant",
            CacheJob::Web { connections: 256 },
        )
    },
    build_coordination_cell("own/lock", "Lock acquire and release, 256 in flight", Operation::Lock),
    build_coordination_cell(
        "own/rate-limit",
        "Rate limiter check, 256 in flight",
        Operation::RateLimit,
    ),
    // Last on its deployment, because the expiry of its records would slow a later cell.
    build_coordination_cell(
        "own/exactly-once",
        "Exactly-once INCR, 256 in flight",
        Operation::ExactlyOnce,
    ),
    Cell { setup: Setup::Tls, ..build_cell("wide/tls", "GET over TLS, 256 in flight", GET_256) },
    Cell {
        subjects: REPLICAS_AND_MASTER,
        setup: Setup::TenReplicas,
        ..build_cell("wide/ten-replicas", "GET with 10 replicas, 256 in flight", GET_256)
    },
    Cell {
        subjects: &[(Ours, 1.75)],
        setup: Setup::CpuPerReplica,
        ..build_cell(
            "wide/bitcount",
            "BITCOUNT of 1 MiB, 16 in flight",
            build_calls_job(Workload::Bitcount, 16),
        )
    },
];

impl Cell {
    pub fn list_client_kinds(&self) -> impl Iterator<Item = ClientKind> {
        let subjects = self.subjects.iter().map(|&(subject, _)| subject);
        subjects.chain(self.socket_fraction.map(|_| Socket)).chain(self.peers.iter().copied())
    }

    /// The runtimes on which `client_kind` is tried.
    pub fn list_runtimes(&self, client_kind: ClientKind) -> Vec<Runtime> {
        match self.runtime {
            Some(runtime) => vec![runtime],
            None if client_kind == Socket => vec![Runtime::Blocking],
            None if client_kind.is_ours() => vec![Runtime::Actix],
            None => vec![Runtime::Tokio, Runtime::Actix],
        }
    }
}
