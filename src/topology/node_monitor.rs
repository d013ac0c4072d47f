//! The task that probes one data node with `INFO`.

use std::{convert::Infallible, error::Error as _, io, mem, sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc::UnboundedSender, watch},
    task::JoinHandle,
    time::{Instant, sleep},
};

use super::{
    probe::{ProbeReply, ProbeRequest, ProbeResult, ProbeTarget},
    probe_connection::ProbeConnection,
    scheduler::MIN_ROUND_INTERVAL,
    state::Input,
};
use crate::{
    error::{Error, ErrorKind},
    routing::SharedState,
    transport::{self, Backoff, OpenedConnection, Peer},
};

/// The minimum interval between probes of a node that denies `INFO`.
const DENIED_PROBE_INTERVAL: Duration = Duration::from_secs(1);

const MAX_RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// Probes one node, on a dedicated connection and task, until it is dropped.
pub(super) struct NodeMonitor(JoinHandle<()>);

impl NodeMonitor {
    pub(super) fn start(
        shared: Arc<SharedState>,
        target: ProbeTarget,
        requests: watch::Receiver<Option<ProbeRequest>>,
        inputs: UnboundedSender<Input>,
    ) -> Self {
        let backoff = Backoff::with_max_delay(MAX_RECONNECT_DELAY);
        Self(actix_rt::spawn(MonitorTask { shared, target, requests, inputs, backoff }.run()))
    }
}

impl Drop for NodeMonitor {
    fn drop(&mut self) {
        self.0.abort();
    }
}

struct MonitorTask {
    shared: Arc<SharedState>,
    target: ProbeTarget,
    requests: watch::Receiver<Option<ProbeRequest>>,
    inputs: UnboundedSender<Input>,
    backoff: Backoff,
}

impl MonitorTask {
    async fn run(mut self) {
        let address = self.target.address().clone();
        let peer = match self.target {
            ProbeTarget::Master(_) => Peer::MasterAdmin,
            ProbeTarget::Replica(_) => Peer::Replica,
        };
        let mut is_first = true;
        loop {
            match transport::open(&self.shared.config, &address, peer).await {
                Ok(opened) => {
                    let Err(error) = self.probe_until_error(opened, mem::take(&mut is_first)).await;
                    log::debug!("reconnecting the monitor of {address}: {}", error.cause());
                    // Unlike a disconnect, an invalid reply is likely to recur on a new connection.
                    if error.kind() == ErrorKind::Protocol {
                        self.send_result(ProbeResult::Unreachable(error.with_node(&address)));
                    }
                    sleep(self.backoff.next_delay()).await;
                }
                Err(error) => {
                    self.send_result(match is_connection_refused(&error) {
                        true => ProbeResult::Stopped(error),
                        false => ProbeResult::Unreachable(error),
                    });
                    // At most one attempt per round, so that idle clients rarely reconnect.
                    self.requests.mark_unchanged();
                    let delay = sleep(self.backoff.next_delay());
                    let Ok(()) = tokio::join!(delay, self.requests.changed()).1 else { return };
                }
            }
        }
    }

    /// Of the rounds that start while a probe is in flight, only the latest is probed.
    async fn probe_until_error(
        &mut self,
        opened: OpenedConnection,
        is_first: bool,
    ) -> Result<Infallible, Error> {
        let OpenedConnection { connection, run_id, round_trip, .. } = opened;
        let mut connection = ProbeConnection::new(connection, round_trip, is_first);
        self.requests.mark_changed();
        loop {
            tokio::select! {
                changed = self.requests.changed() => changed.map_err(|_| Error::closed())?,
                error = connection.wait_for_error() => return Err(error),
            }
            let Some(request) = *self.requests.borrow_and_update() else { continue };
            if let ProbeTarget::Master(master) = &self.target
                && let Some(settings) = connection.refresh_settings(request.is_idle).await?
            {
                self.send_input(Input::MasterSettings(master.term, settings));
            }

            let sent_at = Instant::now();
            let reply = match self.target {
                ProbeTarget::Master(_) => connection.probe_master(request).await?,
                ProbeTarget::Replica(_) => connection.probe_replica().await?,
            };
            let is_denied = matches!(reply, ProbeReply::Denied);
            self.send_result(ProbeResult::Replied {
                round_start: request.round_start,
                run_id: run_id.clone(),
                round_trip: sent_at.elapsed(),
                reply,
            });
            self.backoff.reset();
            if is_denied {
                sleep(DENIED_PROBE_INTERVAL).await;
            } else if request.has_waiting_read && matches!(self.target, ProbeTarget::Replica(_)) {
                sleep(MIN_ROUND_INTERVAL).await;
            }
        }
    }

    fn send_result(&self, result: ProbeResult) {
        self.send_input(Input::Probed(self.target.clone(), result));
    }

    fn send_input(&self, input: Input) {
        // This fails only while the control thread is stopping.
        let _ = self.inputs.send(input);
    }
}

fn is_connection_refused(error: &Error) -> bool {
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    source.is_some_and(|source| source.kind() == io::ErrorKind::ConnectionRefused)
}
