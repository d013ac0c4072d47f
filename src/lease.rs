//! A dedicated async connection.

use std::{fmt, sync::Arc};

use redis::{Cmd, Pipeline, RedisFuture, Value, aio::ConnectionLike};

use crate::{
    address::{Address, Role},
    client::Client,
    compat,
    dedicated::LeasedConnection,
    driver::Reply,
    error::Error,
    message::Query,
};

/// One connection that no other caller shares, for `WATCH` and [`redis::aio::transaction_async`].
///
/// It never reconnects: once its connection ends or its node changes role, every call fails with
/// [`ConnectionLost`](crate::ErrorKind::ConnectionLost). When the last clone is dropped the
/// connection returns to its pool, or closes if it has state left on it.
#[derive(Clone)]
pub struct Lease(Arc<Inner>);

struct Inner {
    connection: LeasedConnection,
    client: Client,
}

impl Client {
    /// Borrows a connection to the master, or to a replica if one is in use and else the master.
    ///
    /// At most `pool_size` leases per node are checked out at once, and callers wait in order. On a
    /// replica, a read waits until the replica has this client's writes to its keys.
    ///
    /// # Errors
    /// If no connection can be had within the timeout.
    pub async fn lease(&self, role: Role) -> Result<Lease, Error> {
        let connection = self.dispatcher().dedicated.check_out_lease(role, self.options()).await?;
        Ok(Lease(Arc::new(Inner { connection, client: self.clone() })))
    }
}

impl Lease {
    /// The node at the other end.
    pub fn address(&self) -> &Address {
        self.0.connection.address()
    }

    fn call(&self, query: Query) -> Reply {
        self.0.connection.call(query, self.0.client.options())
    }
}

impl ConnectionLike for Lease {
    fn req_packed_command<'a>(&'a mut self, cmd: &'a Cmd) -> RedisFuture<'a, Value> {
        compat::send_command(cmd, |query| self.call(query))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        compat::send_pipeline(pipeline, offset, count, |query| self.call(query))
    }

    fn get_db(&self) -> i64 {
        self.0.client.get_db()
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(self.address()).finish()
    }
}
