//! One trait for each kind of job, and one adapter for each client.

pub mod deadpool;
pub mod fred;
pub mod ours;
mod queries;
pub mod redis_rs;
pub mod rustis;

use std::{collections::HashMap, fmt, ops::Deref};

use anyhow::Result;
use clap::ValueEnum;
use futures_util::Stream;
use serde::{Deserialize, Serialize};

use crate::target::Target;

/// A client, or one of our client's interfaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum ClientKind {
    /// Ours, through `Client::send`, or the only interface for the job.
    Ours,
    /// Ours, through `ConnectionLike`.
    ConnectionLike,
    /// Ours, through `Client::addr`.
    Addr,
    /// Ours, through `Client::lease`.
    Lease,
    /// Ours, through `blocking::Pool`.
    Blocking,
    /// Ours, with a Prometheus recorder installed.
    Metrics,
    /// Ours, built with the `tracing` feature, with no subscriber.
    Tracing,
    /// Ours, with `cache_ttl` set.
    Cached,
    /// No client: a web handler that returns a constant.
    Constant,
    /// A bare socket, which shows the servers' maximum rate.
    Socket,
    Rustis,
    RedisRs,
    Fred,
    Deadpool,
    /// redis-rs under r2d2.
    R2d2,
    /// actix-session's own Redis store.
    ActixSession,
}

impl ClientKind {
    pub fn is_ours(self) -> bool {
        use ClientKind::*;
        matches!(self, Ours | ConnectionLike | Addr | Lease | Blocking | Metrics | Tracing | Cached)
    }
}

impl fmt::Display for ClientKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Calls a function that is generic over [`Failover`] for a [`ClientKind`].
macro_rules! for_failover {
    ($client_kind:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::clients::*;
        match $client_kind {
            ClientKind::Ours | ClientKind::Cached => $function::<ours::Messages>($($argument),*),
            ClientKind::Rustis => $function::<rustis::Rustis>($($argument),*),
            ClientKind::RedisRs => $function::<redis_rs::ViaSentinel>($($argument),*),
            ClientKind::Fred => $function::<fred::Fred>($($argument),*),
            ClientKind::Deadpool => $function::<deadpool::ViaSentinel>($($argument),*),
            other => anyhow::bail!("{other} has no Sentinel mode"),
        }
    }};
}
pub(crate) use for_failover;

/// The future of a call. Callers may run on a multi-threaded runtime.
pub trait Reply<T>: Future<Output = Result<T>> + Send {}

impl<T, F: Future<Output = Result<T>> + Send> Reply<T> for F {}

/// Keys and values are static, so that a client that can avoid copying them does.
pub type Text = &'static str;

/// The benchmarked calls. Peers connect to the master directly; ours goes through Sentinel.
pub trait Commands: Clone + Send + Sync + 'static {
    /// This client's cheapest string type.
    type Bytes: Deref<Target = [u8]> + Send;

    fn connect(target: &Target) -> impl Reply<Self>;

    /// A handle for the calling thread, by default with a dedicated connection.
    fn for_worker(&self, target: &Target) -> impl Reply<Self> {
        Self::connect(target)
    }

    fn get(&mut self, key: Text) -> impl Reply<Self::Bytes>;
    fn set(&mut self, key: Text, value: Text) -> impl Reply<()>;
    /// A `SET` that ends once `replicas` replicas have it.
    fn set_durably(&mut self, key: Text, value: Text, replicas: u16) -> impl Reply<()>;
    fn lrange(&mut self, key: Text) -> impl Reply<Vec<Self::Bytes>>;
    fn hgetall(&mut self, key: Text) -> impl Reply<HashMap<String, Self::Bytes>>;
    fn mget(&mut self, keys: &'static [Text]) -> impl Reply<Vec<Self::Bytes>>;
    fn bitcount(&mut self, key: Text) -> impl Reply<usize>;
    /// A pipeline with a `GET` for each key.
    fn pipeline(&mut self, keys: &'static [Text]) -> impl Reply<Vec<Self::Bytes>>;
    /// `MULTI`, `SET`, `GET`, `EXEC`.
    fn transaction(&mut self, key: Text, value: Text) -> impl Reply<Self::Bytes>;
    fn evalsha(&mut self, sha: Text, key: Text) -> impl Reply<Self::Bytes>;
}

/// Receives what is published.
pub trait Subscribe {
    /// The numbers published on `channel` from now on.
    fn subscribe(
        target: &Target,
        channel: Text,
    ) -> impl Future<Output = Result<impl Stream<Item = Result<u64>> + Send + 'static>>;
}

/// A client in its Sentinel mode, for the drills.
///
/// Each is set up as its documentation advises for writes that must not repeat: it reconnects
/// quickly, retries only reads, and reads from replicas if it can.
pub trait Failover: Clone + Send + Sync + 'static {
    fn discover(target: &Target) -> impl Reply<Self>;
    fn push(&self, list: &str, number: u64) -> impl Reply<()>;
    fn store(&self, key: &str, number: u64) -> impl Reply<()>;
    fn fetch(&self, key: &str) -> impl Reply<Option<u64>>;

    /// Whether the failed write may have executed, according to the client.
    fn may_have_executed(_error: &anyhow::Error) -> bool {
        true
    }

    /// Ends the client's tasks, where dropping it does not.
    fn close(self) -> impl Reply<()> {
        async { Ok(()) }
    }
}

/// How long `WAIT` may take, in milliseconds.
pub const WAIT_TIMEOUT_MS: u16 = 5_000;

pub fn check_replica_count(confirmed: u16, replicas: u16) -> Result<()> {
    anyhow::ensure!(confirmed >= replicas, "{confirmed} of {replicas} replicas confirmed");
    Ok(())
}

fn parse_number(payload: &[u8]) -> Result<u64> {
    Ok(str::from_utf8(payload)?.parse()?)
}
