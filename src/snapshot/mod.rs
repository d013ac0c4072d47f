//! The immutable view of the deployment that the control thread publishes and every thread reads.

mod event;
mod in_sync;
mod replication;
#[cfg(feature = "serde")]
mod serialize;
mod topology;

#[cfg(test)]
pub(crate) use self::replication::{ConnectedReplica, ReplicaInfo};
pub use self::{
    event::Event,
    topology::{Health, Replica, ReplicaState, Sentinel, SentinelState, Topology},
};
pub(crate) use self::{
    in_sync::{InSyncSet, MARKER_CHANNEL, StalledWrite},
    replication::{
        DEFAULT_PRIORITY, MasterInfo, MasterLink, Offset, Position, ReplicationId, ReplicationInfo,
        SyncCount,
    },
    topology::{Master, ProbeRound, Term},
};
