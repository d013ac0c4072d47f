//! The requests to node monitors, and their results.

use std::time::Duration;

use super::scheduler::RoundStart;
use crate::{
    address::{Address, RunId},
    error::Error,
    snapshot::{Master, ReplicationInfo},
};

/// A master includes its term, so that a late result cannot count for a later term.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ProbeTarget {
    Master(Master),
    Replica(Address),
}

impl ProbeTarget {
    pub(crate) fn address(&self) -> &Address {
        match self {
            Self::Master(Master { address, .. }) | Self::Replica(address) => address,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ProbeRequest {
    pub(crate) round_start: RoundStart,
    /// The master should request an acknowledgement from its replicas before the probe.
    pub(crate) needs_acks: bool,
    /// The master's reply should have its `SyncCount`.
    pub(crate) needs_sync_count: bool,
    /// The next round may follow at once, and only the master needs to answer it.
    pub(crate) has_waiting_read: bool,
    pub(crate) is_idle: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum ProbeResult {
    Replied {
        /// The round in which the probe was sent.
        round_start: RoundStart,
        run_id: Option<RunId>,
        round_trip: Duration,
        reply: ProbeReply,
    },
    /// The host refused the TCP connection, so no process listens on the port.
    Stopped(Error),
    /// Connecting failed otherwise. A disconnect is not reported: Sentinel causes them routinely.
    Unreachable(Error),
}

#[derive(Clone, Debug)]
pub(crate) enum ProbeReply {
    Replication(ReplicationInfo),
    /// An ACL denies `INFO`, or the command is renamed.
    Denied,
    Failed(Error),
}

/// The parts of the master's configuration that `INFO` shows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MasterSettings {
    pub(crate) can_evict: bool,
    pub(crate) is_aof_enabled: bool,
}
