//! Selecting a node and obtaining a connection to it, for leases and the blocking pool alike.

use std::{sync::Arc, time::Duration};

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{DedicatedConnections, node_pool::NodePool};
use crate::{
    address::Role,
    config::{Options, ReadFrom},
    delivery::{Access, ConnectionMode, Endpoint, MAX_TIMEOUT, ReplyTarget, Request},
    driver::{DataConnection, DataPlane, MAX_RECONNECT_DELAY},
    error::{Error, ErrorKind},
    message::{Intent, Message, Query},
    routing::{ReadCriteria, Route},
    snapshot::{Health, ProbeRound, Replica, Topology},
    transport::Backoff,
};

/// The right to one of a node's `pool_size` connections.
pub(super) struct Checkout {
    pub(super) endpoint: Endpoint,
    pub(super) pool: Arc<NodePool>,
    _permit: OwnedSemaphorePermit,
}

pub(super) enum Acquired<T> {
    Idle(T),
    Opened(Box<DataConnection>),
}

/// Takes an idle connection of one kind.
type TakeIdle<T> = fn(&NodePool, &Endpoint) -> Option<T>;

impl DedicatedConnections {
    /// Needs no runtime: any waiting is done on the data thread.
    pub(super) async fn check_out<T: Send + 'static>(
        self: &Arc<Self>,
        role: Role,
        options: &Options,
        take_idle: TakeIdle<T>,
    ) -> Result<(Checkout, Acquired<T>), Error> {
        let config = &self.data.shared.config;
        let read_from = if role == Role::Master { ReadFrom::Master } else { ReadFrom::Replicas };
        let criteria = ReadCriteria::new(read_from, config.resolve_consistency(options));
        if let Some((checkout, idle)) = self.try_check_out(&criteria, take_idle) {
            return Ok((checkout, Acquired::Idle(idle)));
        }
        let timeout = config.resolve_timeout(options).min(MAX_TIMEOUT);
        let (mut sender, receiver) = oneshot::channel();
        let this = Arc::clone(self);
        self.data.data_thread.get_arbiter().spawn(async move {
            let mut last_error = None;
            let wait = this.wait_for_connection(criteria, take_idle, &mut last_error);
            let result = tokio::select! {
                () = sender.closed() => return,
                result = tokio::time::timeout(timeout, wait) => result,
            };
            let _ = sender.send(
                result.unwrap_or_else(|_| Err(this.build_timeout_error(timeout, last_error))),
            );
        });
        let result = receiver.await.unwrap_or_else(|_| Err(Error::closed()));
        result.map_err(|error| self.data.report_error(error, None))
    }

    fn try_check_out<T>(
        &self,
        criteria: &ReadCriteria,
        take_idle: TakeIdle<T>,
    ) -> Option<(Checkout, T)> {
        let (_, endpoint) = self.select_endpoint(criteria, &self.data.shared.topology())?;
        let pool = self.get_node_pool(&endpoint.address);
        let permit = Arc::clone(&pool.permits).try_acquire_owned().ok()?;
        let idle = take_idle(&pool, &endpoint)?;
        Some((Checkout { endpoint, pool, _permit: permit }, idle))
    }

    async fn wait_for_connection<T>(
        &self,
        mut criteria: ReadCriteria,
        take_idle: TakeIdle<T>,
        last_error: &mut Option<Error>,
    ) -> Result<(Checkout, Acquired<T>), Error> {
        let shared = &self.data.shared;
        let mut changes = shared.subscribe_to_changes();
        let mut backoff = Backoff::with_max_delay(MAX_RECONNECT_DELAY);
        loop {
            let topology = shared.topology();
            let Some((route, endpoint)) = self.select_endpoint(&criteria, &topology) else {
                match &topology.health {
                    _ if topology.closing => return Err(Error::closed()),
                    Health::Down(error) if error.kind().is_misconfiguration() => {
                        return Err(error.clone());
                    }
                    _ => _ = changes.changed().await,
                }
                continue;
            };
            let outdated = changes.wait_for(|()| {
                let topology = shared.topology();
                !endpoint.is_current(&topology) || must_wait(&criteria, &topology)
            });
            let error = tokio::select! {
                biased;
                () = async { _ = outdated.await } => continue,
                result = self.acquire(endpoint.clone(), take_idle) => match result {
                    Ok(acquired) => return Ok(acquired),
                    Err(error) => error,
                },
            };
            if endpoint.role() == Role::Replica {
                criteria = criteria.excluding(route);
            } else if error.kind().is_misconfiguration() {
                return Err(error);
            } else {
                *last_error = Some(error);
                shared.sentinel_query_signal.notify();
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
    }

    async fn acquire<T>(
        &self,
        endpoint: Endpoint,
        take_idle: TakeIdle<T>,
    ) -> Result<(Checkout, Acquired<T>), Error> {
        let pool = self.get_node_pool(&endpoint.address);
        let permit =
            Arc::clone(&pool.permits).acquire_owned().await.map_err(|_| Error::closed())?;
        let acquired = match take_idle(&pool, &endpoint) {
            Some(idle) => Acquired::Idle(idle),
            None => Acquired::Opened(
                DataConnection::open(Arc::clone(&self.data.shared), endpoint.clone()).await?,
            ),
        };
        Ok((Checkout { endpoint, pool, _permit: permit }, acquired))
    }

    fn select_endpoint(
        &self,
        criteria: &ReadCriteria,
        topology: &Topology,
    ) -> Option<(Route, Endpoint)> {
        if must_wait(criteria, topology) {
            return None;
        }
        let get_load = |_, replica: &Replica| {
            Some(usize::MAX - self.get_node_pool(&replica.address).permits.available_permits())
        };
        let choice = self.data.shared.config.replica_choice.as_ref();
        let route = criteria.select_route(topology, get_load, choice, &mut rand::rng());
        let endpoint = match route {
            Route::Replica(index) => Endpoint::from_replica(topology.replicas.get(index)?),
            Route::Master | Route::Deferred => Endpoint::from_master(topology)?,
        };
        Some((route, endpoint))
    }

    fn build_timeout_error(&self, timeout: Duration, last_error: Option<Error>) -> Error {
        let topology = self.data.shared.topology();
        let reason = match (&last_error, &topology.health) {
            (_, Health::Down(error)) if topology.master.is_none() => return error.clone(),
            (Some(error), _) | (None, Health::Down(error)) => error.to_string(),
            _ if topology.is_holding_writes() => "a failover was holding writes".to_owned(),
            _ => format!("all were in use (pool_size={})", self.data.shared.config.pool_size),
        };
        let cause = format!("no connection to check out within timeout={timeout:?}: {reason}");
        last_error.iter().fold(Error::new(ErrorKind::Timeout, cause), Error::with_source_of)
    }
}

/// A connection to a master that is being replaced would end before it could write.
fn must_wait(criteria: &ReadCriteria, topology: &Topology) -> bool {
    topology.closing || criteria.read_from == ReadFrom::Master && topology.is_holding_writes()
}

impl Checkout {
    pub(super) fn create_request(
        &self,
        query: Query,
        options: &Options,
        data: &DataPlane,
    ) -> Result<Request, Error> {
        // No script can write on a replica, so there it is a read.
        let writes = query.0.as_ref().is_ok_and(|payload| payload.flags.writes);
        let is_read = self.endpoint.role() == Role::Replica && !writes;
        let message = Message::new(query, if is_read { Intent::Read } else { Intent::Undeclared });
        let mut request = data.create_request(
            message,
            options,
            ConnectionMode::Leased,
            ReplyTarget::Future(None),
        )?;
        if let Access::Read(criteria) = &mut request.access
            && is_read
        {
            let payload = &request.responder.call().payload;
            criteria.set_min_round(payload, &data.shared.written_keys, ProbeRound::default());
        }
        Ok(request)
    }
}
