//! The selection of a node for a read.

use std::time::Instant;

use rand::{Rng, RngExt};
use smallvec::SmallVec;

use super::WrittenKeys;
use crate::{
    config::{Candidate, Consistency, ReadFrom, ReplicaChoice},
    message::{CursorNodeId, Payload},
    snapshot::{ProbeRound, Replica, Topology},
};

/// What a read requires of the node that answers it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadCriteria {
    pub(crate) read_from: ReadFrom,
    pub(crate) consistency: Consistency,
    /// The probe round that a replica must have reached.
    pub(crate) min_round: ProbeRound,
    /// The only server that can continue the read's cursor.
    pub(crate) cursor_node: Option<CursorNodeId>,
    /// Set to its start time once it has waited too long for a replica on probation.
    pub(crate) min_probation_cutoff: Option<Instant>,
    excluded: ReplicaMask,
}

/// One bit per index in the list of replicas. If the list changes during a read, the read tries
/// one replica more or fewer, and still has the master.
type ReplicaMask = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Master,
    /// An index into the snapshot's replicas.
    Replica(usize),
    /// No node that the read accepts is available yet.
    Deferred,
}

impl ReadCriteria {
    #[inline]
    pub(crate) fn new(read_from: ReadFrom, consistency: Consistency) -> Self {
        Self {
            read_from,
            consistency,
            min_round: ProbeRound(0),
            cursor_node: None,
            min_probation_cutoff: None,
            excluded: 0,
        }
    }

    /// Requires the probe round that covers this client's writes to the keys of `read`, unless the
    /// consistency is `Eventual`. See [`WrittenKeys::get_min_round`] for `reached_by_all`.
    #[inline]
    pub(crate) fn set_min_round(
        &mut self,
        read: &Payload,
        written_keys: &WrittenKeys,
        reached_by_all: ProbeRound,
    ) {
        if self.consistency != Consistency::Eventual {
            self.min_round = written_keys.get_min_round(read, reached_by_all);
        }
    }

    /// The same criteria, without the replica at `route`.
    pub(crate) fn excluding(mut self, route: Route) -> Self {
        if let Route::Replica(index) = route {
            self.excluded |= get_mask(index);
        }
        self
    }

    /// Whether it has no preference among the eligible replicas.
    #[inline]
    pub(crate) fn accepts_any_replica(&self) -> bool {
        matches!(self.read_from, ReadFrom::Replicas | ReadFrom::ReplicasOnly)
            && self.cursor_node.is_none()
    }

    /// Whether the master may answer in place of a replica.
    pub(crate) fn accepts_master(&self) -> bool {
        self.read_from != ReadFrom::ReplicasOnly && self.cursor_node.is_none()
    }

    /// Whether `replica` has every write that the read must see, or the read may wait for the probe
    /// that verifies it.
    #[inline]
    pub(crate) fn is_met_by(&self, replica: &Replica) -> bool {
        replica.is_in_use()
            && (replica.is_in_sync || self.consistency == Consistency::Eventual)
            && replica.reached_round >= self.min_round
            && replica.probation_cutoff.is_none_or(|it| Some(it) >= self.min_probation_cutoff)
    }

    #[inline]
    pub(crate) fn accepts(&self, index: usize, replica: &Replica) -> bool {
        self.is_met_by(replica) && self.excluded & get_mask(index) == 0
    }

    /// `get_load` gives this thread's load on a replica, or `None` while it must not be used.
    pub(crate) fn select_route(
        &self,
        topology: &Topology,
        get_load: impl Fn(usize, &Replica) -> Option<usize>,
        choice: Option<&ReplicaChoice>,
        rng: &mut impl Rng,
    ) -> Route {
        if let Some(node) = self.cursor_node {
            return self.select_cursor_route(node, topology, get_load);
        }
        if self.read_from == ReadFrom::Master {
            return Route::Master;
        }
        let mut eligible = SmallVec::<EligibleReplica<'_>, 8>::new();
        for (index, replica) in topology.replicas.iter().enumerate() {
            if self.accepts(index, replica)
                && let Some(load) = get_load(index, replica)
            {
                eligible.push(EligibleReplica { index, replica, load });
            }
        }
        let selected = match (choice, self.read_from) {
            _ if eligible.is_empty() => None,
            (Some(choose), _) => {
                let candidates: SmallVec<_, 8> =
                    eligible.iter().map(EligibleReplica::to_candidate).collect();
                choose(&candidates).and_then(|index| eligible.get(index))
            }
            (None, ReadFrom::Random) => eligible.get(rng.random_range(0..eligible.len())),
            (None, ReadFrom::Nearest) => eligible.iter().min_by_key(|it| it.replica.round_trip),
            (None, _) => select_less_loaded_of_two(&eligible, rng),
        };
        match selected {
            Some(selected) => Route::Replica(selected.index),
            None if self.accepts_master() => Route::Master,
            None => Route::Deferred,
        }
    }

    /// A cursor that no replica in use issued goes to the master, whose pool rejects it unless the
    /// master did.
    fn select_cursor_route(
        &self,
        node: CursorNodeId,
        topology: &Topology,
        get_load: impl Fn(usize, &Replica) -> Option<usize>,
    ) -> Route {
        let is_issuer = |replica: &Replica| {
            replica.is_in_use()
                && replica.run_id.as_ref().map(CursorNodeId::from_run_id) == Some(node)
        };
        match topology.replicas.iter().enumerate().find(|(_, replica)| is_issuer(replica)) {
            Some((index, it)) if self.accepts(index, it) && get_load(index, it).is_some() => {
                Route::Replica(index)
            }
            Some(_) => Route::Deferred,
            None => Route::Master,
        }
    }
}

fn get_mask(index: usize) -> ReplicaMask {
    1 << (index % ReplicaMask::BITS as usize)
}

struct EligibleReplica<'a> {
    index: usize,
    replica: &'a Replica,
    load: usize,
}

impl<'a> EligibleReplica<'a> {
    fn to_candidate(&self) -> Candidate<'a> {
        Candidate {
            address: &self.replica.address,
            lag: self.replica.lag.unwrap_or_default(),
            round_trip: self.replica.round_trip.unwrap_or_default(),
        }
    }
}

fn select_less_loaded_of_two<'e, 'a>(
    eligible: &'e [EligibleReplica<'a>],
    rng: &mut impl Rng,
) -> Option<&'e EligibleReplica<'a>> {
    if eligible.len() < 2 {
        return eligible.first();
    }
    let first = rng.random_range(0..eligible.len());
    let other = rng.random_range(0..eligible.len() - 1);
    let second = if other < first { other } else { other + 1 };
    [&eligible[first], &eligible[second]].into_iter().min_by_key(|it| it.load)
}
