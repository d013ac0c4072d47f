//! One node's idle dedicated connections, and its limit on checkouts.

use std::{
    iter,
    sync::{Arc, Mutex, OnceLock},
    time::Instant,
};

use r2d2::PooledConnection;
use tokio::sync::Semaphore;

use super::{Manager, task::TaskHandle};
use crate::{delivery::Endpoint, mutex::lock, snapshot::Topology};

pub(super) struct NodePool {
    /// One per checkout, async or blocking. Waiters are served in order of arrival.
    pub(super) permits: Arc<Semaphore>,
    idle_leases: Mutex<Vec<IdleLease>>,
    pub(super) blocking: OnceLock<r2d2::Pool<Manager>>,
}

struct IdleLease {
    task: TaskHandle,
    endpoint: Endpoint,
    since: Instant,
}

impl NodePool {
    pub(super) fn new(pool_size: u32) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(pool_size as usize)),
            idle_leases: Mutex::default(),
            blocking: OnceLock::new(),
        }
    }

    /// The most recently used, so that the surplus of a burst expires.
    pub(super) fn take_idle_lease(&self, endpoint: &Endpoint) -> Option<TaskHandle> {
        let mut idle = lock(&self.idle_leases);
        let is_usable = |it: &IdleLease| it.endpoint == *endpoint && it.task.is_reusable();
        iter::from_fn(|| idle.pop()).find(is_usable).map(|it| it.task)
    }

    pub(super) fn return_lease(&self, task: TaskHandle, endpoint: Endpoint) {
        lock(&self.idle_leases).push(IdleLease { task, endpoint, since: Instant::now() });
    }

    pub(super) fn take_idle_blocking(
        &self,
        endpoint: &Endpoint,
    ) -> Option<PooledConnection<Manager>> {
        let mut connection = self.blocking.get()?.try_get()?;
        connection.check_idle_socket(endpoint).then_some(connection)
    }

    /// Returns whether any idle connection remains.
    pub(super) fn close_idle(
        &self,
        topology: &Topology,
        is_expired: impl Fn(Instant) -> bool,
    ) -> bool {
        let mut leases = lock(&self.idle_leases);
        leases.retain(|it| it.task.is_reusable() && !is_expired(it.since));
        // r2d2 has no way to visit idle connections, so all are checked out, and returned in order.
        let mut blocking: Vec<_> = iter::from_fn(|| self.blocking.get()?.try_get()).collect();
        let keep = |it: &mut PooledConnection<Manager>| {
            it.close_unless(|endpoint, since| endpoint.is_current(topology) && !is_expired(since))
        };
        let open_count = blocking.iter_mut().map(keep).filter(|is_open| *is_open).count();
        blocking.into_iter().rev().for_each(drop);
        !leases.is_empty() || open_count > 0
    }
}
