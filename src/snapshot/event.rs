//! Changes of topology, as reported to users.

use super::ReplicaState;
use crate::address::Address;

/// A change in the deployment, from [`Client::events`](crate::Client::events).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// Writes now go to another node.
    MasterChanged {
        /// The previous master, if any.
        from: Option<Address>,
        /// The new master.
        to: Address,
    },
    /// The master kept its address but has a new replication id: it restarted, and may be empty.
    MasterRestarted(Address),
    /// A failover has started, and writes are paused until it ends.
    HoldBegan,
    /// The write pause has ended.
    HoldEnded,
    /// This replica now serves reads.
    ReplicaInUse(Address),
    /// This replica no longer serves reads.
    ReplicaOutOfUse {
        /// The replica.
        address: Address,
        /// Its new state.
        reason: ReplicaState,
    },
    /// The connection to this sentinel was lost.
    SentinelLost(Address),
    /// This sentinel is connected again.
    SentinelBack(Address),
    /// The receiver was too slow, and missed this many events.
    Lagged(u64),
}
