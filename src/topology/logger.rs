//! Logs each topology change once, and each recurring cause once.

use std::{
    collections::HashSet,
    mem::{Discriminant, discriminant},
    sync::Arc,
};

use log::{info, warn};

use super::state::{Step, Warning};
use crate::snapshot::{Event, Health, ReplicaState, SentinelState, Topology};

pub(super) struct TopologyLogger {
    /// Distinguishes the clients of one process.
    prefix: String,
    logged_warnings: HashSet<Discriminant<Warning>>,
    has_logged_denied_info: bool,
}

impl TopologyLogger {
    pub(super) fn new(master_name: Option<&Arc<str>>) -> Self {
        let prefix = master_name.map(|name| format!("{name:?}: ")).unwrap_or_default();
        Self { prefix, logged_warnings: HashSet::new(), has_logged_denied_info: false }
    }

    pub(super) fn log_step(&mut self, before: &Topology, step: &Step) {
        step.events.iter().for_each(|event| self.log_event(event));
        step.warning.iter().for_each(|warning| self.log_warning(warning, &step.topology.health));

        let (prefix, after) = (&self.prefix, &step.topology);
        for sentinel in &after.sentinels {
            if let SentinelState::Lost(error) = &sentinel.state
                && before.get_sentinel_state(&sentinel.address) != Some(&sentinel.state)
            {
                warn!("{prefix}sentinel {} is lost: {}", sentinel.address, error.cause());
            }
        }
        match (&before.health, &after.health) {
            // Without a master, the cause is the sentinels', which is logged above.
            _ if before.master.is_none() || before.health == after.health => {}
            (_, Health::Down(error)) => warn!("the master is unreachable: {error}"),
            (Health::Down(_), _) => info!("{prefix}the master is reachable"),
            _ => {}
        }
        let is_denied = after.replicas.iter().any(|it| it.state == ReplicaState::ProbeDenied);
        if is_denied && !std::mem::replace(&mut self.has_logged_denied_info, true) {
            warn!(
                "{prefix}an ACL denies INFO, which measures replica lag, so reads go to the \
                 master; grant the data nodes' user +info"
            );
        }
    }

    fn log_warning(&mut self, warning: &Warning, health: &Health) {
        let (prefix, is_first) = (&self.prefix, self.logged_warnings.insert(discriminant(warning)));
        match warning {
            // A change to `Down` is logged with the same cause.
            Warning::MasterFailed(_) if matches!(health, Health::Down(_)) => {}
            Warning::MasterFailed(error) => warn!("{prefix}waiting for a failover: {error}"),
            Warning::ReplicaFailed(address, error) => {
                warn!("{prefix}replica {address} cannot be read: {}", error.cause());
            }
            Warning::SubscribeDenied(address) if is_first => warn!(
                "{prefix}sentinel {address} denies SUBSCRIBE, so the client polls it and detects a \
                 failover up to 1 s late; grant the sentinels' user +subscribe and allchannels"
            ),
            Warning::AofDisabled(address) if is_first => warn!(
                "{prefix}the master {address} has `appendonly no`: if it restarts before Sentinel \
                 fails over, it loads its last RDB snapshot, if any, and the replicas discard all \
                 later writes. Set `appendonly yes`, or restart a master only after its failover"
            ),
            Warning::SubscribeDenied(_) | Warning::AofDisabled(_) => {}
        }
    }

    fn log_event(&self, event: &Event) {
        let prefix = &self.prefix;
        match event {
            Event::MasterChanged { from: None, to } => info!("{prefix}the master is {to}"),
            Event::MasterChanged { from: Some(from), to } => {
                info!("{prefix}the master changed from {from} to {to}");
            }
            Event::MasterRestarted(address) => warn!(
                "{prefix}the master {address} has restarted with a new replication id, and may \
                 have lost data"
            ),
            Event::HoldBegan => info!("{prefix}a failover started; pausing writes"),
            Event::HoldEnded => info!("{prefix}resuming writes"),
            Event::ReplicaInUse(address) => info!("{prefix}replica {address} is in use"),
            Event::ReplicaOutOfUse { address, reason } => {
                info!("{prefix}replica {address} is out of use: it is {reason}");
            }
            Event::SentinelBack(address) => info!("{prefix}sentinel {address} is reconnected"),
            // The first is logged with its cause, and the second concerns a single receiver.
            Event::SentinelLost(_) | Event::Lagged(_) => {}
        }
    }
}
