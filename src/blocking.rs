//! Connections for synchronous code: `web::block`, a `SyncArbiter`, or a program with no runtime.
//!
//! ```no_run
//! use actix_redis_sentinel::{blocking::Pool, redis::Commands};
//!
//! # fn main() -> Result<(), actix_redis_sentinel::Error> {
//! let pool = Pool::connect("redis+sentinel://s1,s2,s3/mymaster".parse()?)?;
//! let () = pool.master()?.set("name", "Ada")?;
//! let name: String = pool.replica()?.get("name")?;
//! # Ok(()) }
//! ```

use r2d2::PooledConnection;
use redis::{Cmd, ConnectionLike, RedisResult, Value};

pub use crate::dedicated::{Connection, Manager};
use crate::{
    address::Role,
    client::Client,
    compat,
    config::Config,
    error::Error,
    message::{Query, Shape},
};

/// An r2d2 pool of connections to the master and the replicas. Cheap to clone.
///
/// A connection does its I/O on the caller's thread. It has the limits and guarantees of a
/// [`Lease`](crate::Lease), and shares `pool_size` with the client's leases.
#[derive(Clone, Debug)]
pub struct Pool {
    client: Client,
}

impl Client {
    /// A pool for synchronous code, on this client's topology and with this handle's options.
    pub fn blocking(&self) -> Pool {
        Pool { client: self.clone() }
    }
}

impl Pool {
    /// Connects, and returns once the master has accepted a connection. It needs no runtime.
    ///
    /// # Errors
    /// As for [`Client::connect`].
    pub fn connect(config: Config) -> Result<Self, Error> {
        Ok(block_on(Client::connect(config))?.blocking())
    }

    /// A connection to the present master. During a failover it waits for the outcome.
    ///
    /// # Errors
    /// If no connection can be had within the timeout.
    pub fn master(&self) -> Result<PooledConnection<Manager>, Error> {
        self.check_out(Role::Master)
    }

    /// A connection to one of the replicas that are in use, else to the master.
    ///
    /// # Errors
    /// If no connection can be had within the timeout.
    pub fn replica(&self) -> Result<PooledConnection<Manager>, Error> {
        self.check_out(Role::Replica)
    }

    /// The client behind this pool, for its health, its events or its shutdown.
    pub fn client(&self) -> &Client {
        &self.client
    }

    fn check_out(&self, role: Role) -> Result<PooledConnection<Manager>, Error> {
        let (options, client) = (*self.client.options(), self.client.clone_keep_alive());
        block_on(self.client.dispatcher().dedicated.check_out_blocking(role, options, client))
    }
}

/// Inside an async task, tokio would otherwise refuse all progress until the task had yielded.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    futures_lite::future::block_on(tokio::task::coop::unconstrained(future))
}

impl ConnectionLike for Connection {
    /// The default would encode `cmd` only for it to be parsed again.
    fn req_command(&mut self, cmd: &Cmd) -> RedisResult<Value> {
        if cmd.args_iter().len() == 0 {
            return Err(compat::build_empty_command_error());
        }
        Ok(self.call(Query::from_raw_cmd(cmd))?)
    }

    fn req_packed_command(&mut self, packed: &[u8]) -> RedisResult<Value> {
        if packed.is_empty() {
            return Err(compat::build_empty_command_error());
        }
        Ok(self.call(Query::from_packed(packed, Shape::RawCommand))?)
    }

    fn req_packed_commands(
        &mut self,
        packed: &[u8],
        offset: usize,
        count: usize,
    ) -> RedisResult<Vec<Value>> {
        if packed.is_empty() {
            return Err(compat::build_empty_command_error());
        }
        compat::select_replies(
            self.call(Query::from_packed(packed, Shape::RawPipeline)),
            offset,
            count,
        )
    }

    fn get_db(&self) -> i64 {
        self.get_database().into()
    }

    fn check_connection(&mut self) -> bool {
        redis::cmd("PING").exec(self).is_ok()
    }

    fn is_open(&self) -> bool {
        self.is_usable()
    }
}
