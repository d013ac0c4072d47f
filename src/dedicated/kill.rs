//! `SCRIPT KILL` and `FUNCTION KILL`, each on a new connection.
//!
//! A pooled connection may be waiting for the script's own reply, or hold writes that precede the
//! kill. A new one cannot select its database while the server is busy, so it is never reused.

use std::sync::Arc;

use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::Value;
use tokio::time::{sleep, timeout};

use super::{DedicatedConnections, MAX_CONCURRENT_KILLS};
use crate::{
    address::Address,
    delivery::{CallResult, Request},
    driver::MAX_RECONNECT_DELAY,
    error::{Error, ErrorKind},
    routing::SharedState,
    snapshot::ReplicaState,
    transport::{self, Backoff, Connection, Peer},
};

impl DedicatedConnections {
    pub(crate) fn submit_kill(&self, request: Request) {
        let (data, bytes) = (Arc::clone(&self.data), request.pending_bytes());
        let Ok(permit) = Arc::clone(&self.kill_permits).try_acquire_owned() else {
            let cause = format!("{MAX_CONCURRENT_KILLS} kill commands are already in progress");
            return data.reject(request, Error::new(ErrorKind::Overloaded, cause));
        };
        // Writes that wait for the script to end may have filled `max_pending`.
        data.pending_bytes.reserve_over_limit(bytes);
        self.data.data_thread.get_arbiter().spawn(async move {
            let limit = request.call().timeout;
            let mut kill = Kill { shared: &data.shared, request: &request, progress: None };
            let result = timeout(limit, kill.run()).await;
            let result = result.unwrap_or_else(|_| Err(kill.build_timeout_error()));
            data.pending_bytes.release(bytes);
            drop(permit);
            data.complete(request, result, None);
        });
    }
}

struct Kill<'a> {
    shared: &'a SharedState,
    request: &'a Request,
    progress: Option<Progress>,
}

enum Progress {
    ConnectFailed(Error),
    Sent,
}

impl Kill<'_> {
    /// A script in a `Read` runs on a replica, so the replicas are next if the master has none.
    async fn run(&mut self) -> CallResult {
        let (master, connection) = self.connect_to_master().await?;
        self.progress = Some(Progress::Sent);
        let mut result = self.send_to_node(&master, connection).await;
        if !is_not_busy(&result) {
            return result;
        }
        let topology = self.shared.topology();
        let replicas = topology.replicas.iter().filter(|it| it.state != ReplicaState::Foreign);
        let mut attempts: FuturesUnordered<_> =
            replicas.map(|replica| self.send_to_replica(&replica.address)).collect();
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Some(Ok(reply)) => result = Ok(reply),
                Some(error) if is_not_busy(&result) && !is_not_busy(&error) => result = error,
                Some(Err(_)) | None => {}
            }
        }
        result
    }

    /// A server answers no handshake until its script has run for `busy-reply-threshold`.
    async fn connect_to_master(&mut self) -> Result<(Address, Connection), Error> {
        let mut backoff = Backoff::with_max_delay(MAX_RECONNECT_DELAY);
        loop {
            let topology = self.shared.topology();
            if topology.closing || self.request.call().is_abandoned() {
                return Err(Error::closed());
            }
            if let Some(master) = topology.master() {
                match transport::open(&self.shared.config, master, Peer::MasterAdmin).await {
                    Ok(opened) => return Ok((master.clone(), opened.connection)),
                    Err(error) if error.kind().is_misconfiguration() => return Err(error),
                    Err(error) => self.progress = Some(Progress::ConnectFailed(error)),
                }
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// `None` if the replica is unreachable.
    async fn send_to_replica(&self, replica: &Address) -> Option<CallResult> {
        let opened = transport::open(&self.shared.config, replica, Peer::ReplicaAdmin).await;
        Some(self.send_to_node(replica, opened.ok()?.connection).await)
    }

    async fn send_to_node(&self, node: &Address, mut connection: Connection) -> CallResult {
        let result = match connection.call(&self.request.payload().bytes).await {
            Ok(Value::ServerError(error)) => Err(Error::server(error)),
            reply => reply.map_err(|error| error.with_may_have_executed(true)),
        };
        result.map_err(|error| error.with_node(node))
    }

    fn build_timeout_error(&self) -> Error {
        let limit = self.request.call().timeout;
        match &self.progress {
            Some(Progress::Sent) => Error::no_reply(limit).with_may_have_executed(true),
            Some(Progress::ConnectFailed(error)) => {
                Error::not_sent(limit, error.cause()).with_source_of(error)
            }
            None => Error::not_sent(limit, "no master answered"),
        }
    }
}

fn is_not_busy(result: &CallResult) -> bool {
    result.as_ref().is_err_and(|error| error.code() == Some("NOTBUSY"))
}
