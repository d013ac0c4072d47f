//! Connections with one user at a time: leases, the blocking pool's, and those of blocking
//! commands.

mod blocking;
mod checkout;
mod consumers;
mod kill;
mod lease;
mod node_pool;
mod task;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Instant,
};

use actix_rt::ArbiterHandle;
use scheduled_thread_pool::ScheduledThreadPool;
use tokio::sync::Semaphore;

pub use self::blocking::{Connection, Manager};
pub(crate) use self::lease::LeasedConnection;
use self::{consumers::Consumer, node_pool::NodePool};
use crate::{address::Address, driver::DataPlane, mutex::lock};

/// Limits concurrent `SCRIPT KILL` and `FUNCTION KILL` calls, because each opens new connections.
const MAX_CONCURRENT_KILLS: usize = 64;

/// One per client.
pub(crate) struct DedicatedConnections {
    data: Arc<DataPlane>,
    node_pools: Mutex<HashMap<Address, Arc<NodePool>>>,
    consumers: Mutex<Vec<Consumer>>,
    kill_permits: Arc<Semaphore>,
    /// r2d2 needs a thread, which all of a client's r2d2 pools share. It ends with the last of
    /// them.
    r2d2_thread: Mutex<Weak<ScheduledThreadPool>>,
}

impl DedicatedConnections {
    pub(crate) fn start(data: Arc<DataPlane>, control: &ArbiterHandle) -> Arc<Self> {
        let connections = Arc::new(Self {
            data,
            node_pools: Mutex::default(),
            consumers: Mutex::default(),
            kill_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_KILLS)),
            r2d2_thread: Mutex::default(),
        });
        control.spawn(Arc::clone(&connections).close_idle_connections());
        connections
    }

    /// Closes connections that have been idle for `pool_idle_timeout`, or whose node has lost its
    /// role, until the client shuts down.
    async fn close_idle_connections(self: Arc<Self>) {
        let shared = &self.data.shared;
        let (mut changes, idle_timeout) =
            (shared.subscribe_to_changes(), shared.config.pool_idle_timeout);
        loop {
            let topology = shared.topology();
            let is_expired = |since: Instant| topology.closing || since.elapsed() >= idle_timeout;
            lock(&self.node_pools).retain(|_, pool| {
                pool.close_idle(&topology, is_expired) || Arc::strong_count(pool) > 1
            });
            lock(&self.consumers).retain(|consumer| !consumer.is_idle_since(is_expired));
            if topology.closing {
                return;
            }
            let _ = tokio::time::timeout(idle_timeout / 4, changes.changed()).await;
        }
    }

    fn get_node_pool(&self, address: &Address) -> Arc<NodePool> {
        let mut pools = lock(&self.node_pools);
        if let Some(pool) = pools.get(address) {
            return Arc::clone(pool);
        }
        let pool = Arc::new(NodePool::new(self.data.shared.config.pool_size));
        pools.insert(address.clone(), Arc::clone(&pool));
        pool
    }
}
