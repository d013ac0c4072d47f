//! Which node a connection serves, as a function of the snapshot.

use crate::{
    address::{Address, Role, RunId},
    snapshot::{Replica, ReplicaState, Term, Topology},
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Target {
    /// Whichever node is the master.
    Master,
    /// One replica, for as long as it is listed.
    Replica(Address),
    /// No node: reads wait until a replica is eligible for them.
    Deferred,
    /// The node of a lease, in the role that it had at checkout.
    Pinned(Endpoint),
}

/// A node in the role that it was dialled for. A connection ends when this changes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) address: Address,
    identity: Identity,
}

#[derive(Clone, Debug, PartialEq)]
enum Identity {
    Master(Term),
    /// The process that the probes have measured.
    Replica(Option<RunId>),
}

impl Endpoint {
    pub(crate) fn from_master(topology: &Topology) -> Option<Self> {
        let master = topology.master.as_ref()?;
        Some(Self { address: master.address.clone(), identity: Identity::Master(master.term) })
    }

    pub(crate) fn from_replica(replica: &Replica) -> Self {
        Self {
            address: replica.address.clone(),
            identity: Identity::Replica(replica.run_id.clone()),
        }
    }

    pub(crate) fn role(&self) -> Role {
        if self.term().is_some() { Role::Master } else { Role::Replica }
    }

    /// `None` for a replica.
    pub(super) fn term(&self) -> Option<Term> {
        match self.identity {
            Identity::Master(term) => Some(term),
            Identity::Replica(_) => None,
        }
    }

    /// A replica that restarted since the last probe answers reads with nil until it has synced.
    pub(crate) fn accepts_run_id(&self, run_id: Option<&RunId>) -> bool {
        match &self.identity {
            Identity::Master(_) => true,
            Identity::Replica(probed) => probed.as_ref() == run_id,
        }
    }

    /// Whether the node is still the master, or still a replica in use.
    pub(crate) fn is_current(&self, topology: &Topology) -> bool {
        match &self.identity {
            Identity::Master(term) => topology.master.as_ref().is_some_and(|it| it.term == *term),
            Identity::Replica(run_id) => topology
                .replica(&self.address)
                .is_some_and(|replica| replica.is_in_use() && replica.run_id == *run_id),
        }
    }
}

impl Target {
    pub(super) fn resolve(&self, topology: &Topology) -> Option<Endpoint> {
        match self {
            Self::Master => Endpoint::from_master(topology),
            // A replica that only looks slow keeps its connection: a read in flight may be the
            // cause, and must not be repeated elsewhere.
            Self::Replica(address) => topology
                .replica(address)
                .filter(|it| !matches!(it.state, ReplicaState::Foreign | ReplicaState::Syncing))
                .map(Endpoint::from_replica),
            Self::Deferred => None,
            Self::Pinned(endpoint) => endpoint.is_current(topology).then(|| endpoint.clone()),
        }
    }

    pub(crate) fn role(&self) -> Role {
        match self {
            Self::Master => Role::Master,
            Self::Replica(_) | Self::Deferred => Role::Replica,
            Self::Pinned(endpoint) => endpoint.role(),
        }
    }
}
