//! The `TopologyActor`'s record of every pool, on every thread.

use std::sync::Arc;

use crate::{
    pool::{Mailbox, PoolKey},
    snapshot::Topology,
};

/// A pool runs on its callers' thread, but only this decides when it is no longer needed.
#[derive(Default)]
pub(super) struct PoolRegistry {
    pools: Vec<Arc<Mailbox>>,
}

impl PoolRegistry {
    pub(super) fn register(&mut self, pool: Arc<Mailbox>, topology: &Topology) {
        self.pools.retain(|pool| !pool.is_closed());
        self.pools.push(pool);
        self.apply_topology(topology);
    }

    /// Drains the pools of removed replicas, and all pools at shutdown.
    pub(super) fn apply_topology(&mut self, topology: &Topology) {
        let is_obsolete = |pool: &mut Arc<Mailbox>| {
            topology.closing
                || matches!(&pool.key, PoolKey::Replica(it) if topology.replica(it).is_none())
        };
        self.pools.extract_if(.., is_obsolete).for_each(|pool| pool.close());
    }
}

impl Drop for PoolRegistry {
    fn drop(&mut self) {
        self.pools.iter().for_each(|pool| pool.close());
    }
}
