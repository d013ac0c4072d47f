//! The state that threads share, and the selection of a node for each request.

mod policy;
mod shared;
mod unacked_writes;
mod written_keys;

pub(crate) use self::{
    policy::{ReadCriteria, Route},
    shared::{SharedState, Signal, TopologyCache},
    unacked_writes::{UnackedWrite, UnackedWrites},
    written_keys::{AtomicProbeRound, WrittenKeys},
};
