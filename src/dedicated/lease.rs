//! An async connection that one caller has checked out.

use std::sync::Arc;

use super::{
    DedicatedConnections,
    checkout::{Acquired, Checkout},
    node_pool::NodePool,
    task::TaskHandle,
};
use crate::{
    address::{Address, Role},
    config::Options,
    delivery::build_lease_ended_error,
    driver::{ConnectionDriver, DataPlane, Reply},
    error::Error,
    message::Query,
};

/// Dropping it returns the connection if that is reusable, and closes it if not.
pub(crate) struct LeasedConnection {
    data: Arc<DataPlane>,
    task: TaskHandle,
    checkout: Checkout,
}

impl DedicatedConnections {
    pub(crate) async fn check_out_lease(
        self: &Arc<Self>,
        role: Role,
        options: &Options,
    ) -> Result<LeasedConnection, Error> {
        let (checkout, acquired) = self.check_out(role, options, NodePool::take_idle_lease).await?;
        let data = Arc::clone(&self.data);
        let task = match acquired {
            Acquired::Idle(task) => task,
            // The socket is registered with the data thread's runtime, where the task runs.
            Acquired::Opened(opened) => {
                TaskHandle::spawn(ConnectionDriver::for_lease(Arc::clone(&data), *opened))
            }
        };
        Ok(LeasedConnection { data, task, checkout })
    }
}

impl LeasedConnection {
    pub(crate) fn address(&self) -> &Address {
        &self.checkout.endpoint.address
    }

    pub(crate) fn call(&self, query: Query, options: &Options) -> Reply {
        let build_closed_error = || {
            if self.data.shared.topology().closing {
                Error::closed()
            } else {
                build_lease_ended_error("it closed").with_node(self.address())
            }
        };
        let request = self.checkout.create_request(query, options, &self.data);
        Reply::submit(request, |request| self.task.submit(request, &self.data, build_closed_error))
    }
}

impl Drop for LeasedConnection {
    fn drop(&mut self) {
        if self.task.is_reusable() {
            self.checkout.pool.return_lease(self.task.clone(), self.checkout.endpoint.clone());
        }
    }
}
