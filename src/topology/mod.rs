//! The control plane: which node is the master, when writes pause, and which replicas are in sync.
//!
//! `state` decides, without I/O. `actor`, `node_monitor` and `control` do the I/O.

mod actor;
mod address_matching;
mod changes;
mod control;
mod handlers;
mod health;
mod identity;
mod in_sync_tracker;
mod logger;
mod master_resolver;
mod master_status;
mod node_monitor;
mod offset_history;
pub(crate) mod probe;
mod probe_connection;
mod quorum;
mod read_lease;
mod registry;
mod replica_set;
mod replica_status;
pub(crate) mod scheduler;
mod sentinel_set;
mod startup;
pub(crate) mod state;
#[cfg(test)]
mod tests;
mod write_pause;

pub use actor::TopologyActor;
pub(crate) use control::{Control, start};
