//! A real Sentinel deployment for tests, with fault injection.
//!
//! ```no_run
//! # fn main() -> std::io::Result<()> {
//! let lab = actix_redis_sentinel::testing::Lab::start()?;
//! let config = lab.config()?; // Give this to the code under test.
//! let old_master = lab.master()?;
//! lab.kill(&old_master)?;
//! let new_master = lab.wait_for_new_master(&old_master)?;
//! # Ok(()) }
//! ```
//!
//! It needs a Unix system and Redis 6.2 or later, or Valkey: `redis-server` on `PATH`, or the
//! program that the `REDIS_SERVER` environment variable names.

mod admin_connection;
mod builder;
mod conf;
mod failover;
mod isolation;
mod lab;
mod port;
mod process;
mod proxy;
mod restart;
mod server;
mod wait;

pub use builder::{LabBuilder, Tls};
pub use lab::Lab;
pub use proxy::Proxy;
pub use server::ServerState;
