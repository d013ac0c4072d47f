//! Redis behind Sentinel, for actix-web.
//!
//! Make one [`Client`] per process, and send it [`Write`]s and [`Read`]s. By default a write is
//! acknowledged once every in-sync replica has it, so it survives a failover, and it never executes
//! twice. Reads spread over those replicas, and see every such write from any process.
//! `docs/failover.md` in the repository gives the guarantees and their limits.
//!
//! ```no_run
//! use actix_redis_sentinel::{Client, Read, Write, redis::Cmd};
//!
//! # async fn example() -> Result<(), actix_redis_sentinel::Error> {
//! let client = Client::connect("redis+sentinel://s1,s2,s3/mymaster".parse()?).await?;
//! client.send::<()>(Write::new(Cmd::set("name", "Ada"))).await?;
//! let name: Option<String> = client.send(Read::new(Cmd::get("name"))).await?;
//! # Ok(()) }
//! ```
//!
//! | For | See |
//! |---|---|
//! | Credentials, TLS and timeouts | [`Config`] |
//! | Another policy, timeout or durability for some calls | [`Options`] |
//! | A client-side cache | [`Config::cache_ttl`] |
//! | Whether a failed call is safe to repeat | [`Error::may_have_executed`] |
//! | A write that executes exactly once | [`Options::idempotency_key`], [`Options::exactly_once`] |
//! | `WATCH`, and other state on a connection | [`Client::lease`] |
//! | Pub/sub | [`Client::subscriber`] |
//! | A distributed lock, and a rate limiter | [`coordination`] |
//! | Synchronous code | [`blocking::Pool`] |
//! | The state of the deployment | [`Client::health`], [`Client::topology`], [`Client::events`] |
//!
//! No feature is on by default. `web`, `session` and `testing` each add the module of that name.
//! `tls` adds rustls, `serde` lets a [`Config`] deserialize, `metrics` reports through the
//! `metrics` facade, and `tracing` gives each call a span.

mod address;
mod cache;
mod client;
mod command;
mod compat;
mod config;
mod dedicated;
mod delivery;
mod driver;
mod error;
mod lease;
mod message;
mod mutex;
mod pool;
mod resp;
mod routing;
mod sentinel;
#[cfg(test)]
mod simulation;
mod snapshot;
mod subscriber;
mod telemetry;
mod topology;
mod transport;

pub mod blocking;
pub mod coordination;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(feature = "session")]
pub mod session;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "web")]
pub mod web;

pub use redis;
#[cfg(feature = "tls")]
pub use tokio_rustls::rustls;

pub use address::{Address, Role};
pub use client::Client;
pub use config::{Candidate, Config, Consistency, Credentials, Durability, Options, ReadFrom};
pub use driver::Reply;
pub use error::{Error, ErrorKind};
pub use lease::Lease;
pub use message::{Message, Query, Read, Write};
pub use snapshot::{Event, Health, Replica, ReplicaState, Sentinel, SentinelState, Topology};
pub use subscriber::{Notice, Notices, Subscriptions};
pub use topology::TopologyActor;

/// Compiles and runs the manual's code.
#[cfg(doctest)]
mod manual {
    #[cfg(feature = "web")]
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[cfg(all(feature = "session", feature = "web"))]
    #[doc = include_str!("../docs/actix-web.md")]
    struct ActixWeb;
    #[doc = include_str!("../docs/migrating.md")]
    struct Migrating;
    #[doc = include_str!("../docs/configuration.md")]
    struct Configuration;
    #[doc = include_str!("../docs/deployment.md")]
    struct Deployment;
    #[doc = include_str!("../docs/failover.md")]
    struct Failover;
    #[cfg(feature = "testing")]
    #[doc = include_str!("../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../docs/reads.md")]
    struct Reads;
    #[doc = include_str!("../docs/cache.md")]
    struct Cache;
    #[doc = include_str!("../docs/connections.md")]
    struct Connections;
    #[cfg(all(unix, feature = "web"))]
    #[doc = include_str!("../docs/pubsub.md")]
    struct PubSub;
    #[cfg(feature = "web")]
    #[doc = include_str!("../docs/coordination.md")]
    struct Coordination;
    #[doc = include_str!("../docs/idempotency.md")]
    struct Idempotency;
    #[cfg(all(feature = "testing", feature = "web"))]
    #[doc = include_str!("../docs/recipes.md")]
    struct Recipes;
    #[cfg(feature = "tracing")]
    #[doc = include_str!("../docs/tracing.md")]
    struct Tracing;
}
