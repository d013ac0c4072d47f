//! The immutable snapshot of the deployment that every thread routes by.

use std::{
    fmt,
    time::{Duration, Instant},
};

use super::InSyncSet;
use crate::{
    address::{Address, RunId},
    error::Error,
};

/// The deployment as the client last saw it.
#[derive(Clone, Debug)]
pub struct Topology {
    pub(crate) master: Option<Master>,
    /// The master has become a replica, and Sentinel has not announced its successor.
    pub(crate) master_is_demoted: bool,
    /// When the current write pause started.
    pub(crate) write_pause_since: Option<Instant>,
    /// A failover from the current master is in progress, even if its write pause has expired.
    pub(crate) is_failing_over: bool,
    /// The replica that the failover in progress has promoted, before Sentinel announces it.
    pub(crate) promoted_replica: Option<Address>,
    /// A probe has found a promoted replica, and the sentinels have yet to explain it.
    pub(crate) has_unannounced_promotion: bool,
    /// The master has `maxmemory` set, with a policy other than `noeviction`.
    pub(crate) master_can_evict: bool,
    pub(crate) replicas: Vec<Replica>,
    pub(crate) in_sync: InSyncSet,
    pub(crate) sentinels: Vec<Sentinel>,
    pub(crate) health: Health,
    /// Pools complete their accepted requests, and stop.
    pub(crate) closing: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Master {
    pub(crate) address: Address,
    pub(crate) term: Term,
}

/// Counts changes of master, so that a change from A to B and back to A is detected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Term(pub(crate) u64);

/// The number of a probe round. Rounds count up from 1 for the life of a client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ProbeRound(pub(crate) u64);

/// One replica, and whether it serves reads.
#[derive(Clone, Debug)]
pub struct Replica {
    pub(crate) address: Address,
    pub(crate) state: ReplicaState,
    /// It has every write acknowledged under `Durability::InSync`. A replica that is in use without
    /// this serves only `Consistency::Eventual`.
    pub(crate) is_in_sync: bool,
    /// On probation, `is_in_sync` holds only for the writes acknowledged before this time.
    pub(crate) probation_cutoff: Option<Instant>,
    pub(crate) lag: Option<Duration>,
    pub(crate) round_trip: Option<Duration>,
    /// The process that was probed. A connection to any other must not serve reads.
    pub(crate) run_id: Option<RunId>,
    /// The latest round in which it replied.
    pub(crate) replied_round: ProbeRound,
    /// The latest round whose master offset it has reached.
    pub(crate) reached_round: ProbeRound,
    /// It serves no read after this time, whatever the consistency. An idle client lets the time
    /// pass without changing `state`.
    pub(crate) readable_until: Option<Instant>,
}

/// Whether a replica serves reads, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum ReplicaState {
    /// It serves reads.
    InUse,
    /// It has not yet been compared with the current master. This includes the 0.3 s after it has
    /// caught up.
    Unverified,
    /// Sentinel reports it down or disconnected.
    Down,
    /// It does not reply to this client.
    Unreachable,
    /// It is syncing with the master, loading its data, or disconnected from the master.
    Syncing,
    /// It is a master itself, or replicates another master.
    Foreign,
    /// It is more than `max_lag` behind.
    Lagging,
    /// An ACL denies the `INFO` command that measures it.
    ProbeDenied,
}

/// One sentinel, configured or discovered.
#[derive(Clone, Debug)]
pub struct Sentinel {
    pub(crate) address: Address,
    pub(crate) state: SentinelState,
}

/// The state of the client's connection to a sentinel.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum SentinelState {
    /// The first connection attempt is in progress.
    Connecting,
    /// It replies to queries.
    Connected,
    /// It is unreachable or ignored, for this reason.
    Lost(Error),
}

/// Whether calls can be expected to work.
#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    /// The master and every other node are reachable.
    Ready,
    /// Calls can succeed, but something needs attention, or writes are waiting for a failover.
    Degraded(String),
    /// No master is reachable, for this reason, and writes are expected to fail.
    Down(Error),
}

impl Topology {
    /// The node that writes go to, once one is known.
    pub fn master(&self) -> Option<&Address> {
        self.master.as_ref().map(|master| &master.address)
    }

    /// Whether the master has `maxmemory` set, with a policy other than `noeviction`.
    pub fn master_can_evict(&self) -> bool {
        self.master_can_evict
    }

    /// Every replica that Sentinel lists, in use or not.
    pub fn replicas(&self) -> &[Replica] {
        &self.replicas
    }

    /// Every sentinel, configured or discovered.
    pub fn sentinels(&self) -> &[Sentinel] {
        &self.sentinels
    }

    /// Whether writes are waiting for the outcome of a failover.
    pub fn is_holding_writes(&self) -> bool {
        self.write_pause_since.is_some()
    }

    /// The snapshot before any server has replied.
    pub(crate) fn unknown() -> Self {
        Self {
            master: None,
            master_is_demoted: false,
            write_pause_since: None,
            is_failing_over: false,
            promoted_replica: None,
            has_unannounced_promotion: false,
            master_can_evict: false,
            replicas: Vec::new(),
            in_sync: InSyncSet::default(),
            sentinels: Vec::new(),
            health: Health::Down(Error::no_answer_yet()),
            closing: false,
        }
    }

    pub(crate) fn replica(&self, address: &Address) -> Option<&Replica> {
        self.replicas.iter().find(|replica| replica.address == *address)
    }

    pub(crate) fn get_sentinel_state(&self, address: &Address) -> Option<&SentinelState> {
        self.sentinels.iter().find(|sentinel| sentinel.address == *address).map(Sentinel::state)
    }

    /// Whether another process may already be writing to a new master.
    #[inline]
    pub(crate) fn may_have_new_master(&self) -> bool {
        self.is_holding_writes() || self.has_unannounced_promotion
    }

    pub(crate) fn has_same_probation_cutoffs(&self, other: &Self) -> bool {
        let get_cutoff = |replica: &Replica| replica.probation_cutoff;
        self.replicas.iter().map(get_cutoff).eq(other.replicas.iter().map(get_cutoff))
    }

    /// Whether the two differ only in values that every probe round changes. Pools are not woken
    /// then.
    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        fn get_key(replica: &Replica) -> impl PartialEq {
            (&replica.address, replica.state, replica.is_in_sync, &replica.run_id)
        }
        self.master == other.master
            && self.master_is_demoted == other.master_is_demoted
            && self.write_pause_since == other.write_pause_since
            && self.is_failing_over == other.is_failing_over
            && self.promoted_replica == other.promoted_replica
            && self.has_unannounced_promotion == other.has_unannounced_promotion
            && self.master_can_evict == other.master_can_evict
            && self.in_sync.is_equivalent_to(&other.in_sync)
            && self.health == other.health
            && self.closing == other.closing
            && self.replicas.iter().map(get_key).eq(other.replicas.iter().map(get_key))
    }
}

impl Replica {
    /// The address that Sentinel announces for it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Whether it serves reads, and if not, why.
    pub fn state(&self) -> ReplicaState {
        self.state
    }

    /// Whether it serves reads.
    pub fn is_in_use(&self) -> bool {
        self.state == ReplicaState::InUse
    }

    /// Whether each default read on it first waits for a probe, as in the 0.3 s after the client
    /// has connected or ended an idle period.
    pub fn is_on_probation(&self) -> bool {
        self.probation_cutoff.is_some()
    }

    /// How far it may be behind the master, to the precision of one probe round.
    pub fn lag(&self) -> Option<Duration> {
        self.lag
    }

    /// The smoothed round trip from this process.
    pub fn round_trip(&self) -> Option<Duration> {
        self.round_trip
    }
}

/// Completes "the replica is ...".
impl fmt::Display for ReplicaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InUse => "in use",
            Self::Unverified => "not yet compared with the master",
            Self::Down => "down, according to Sentinel",
            Self::Unreachable => "unreachable",
            Self::Syncing => "not in sync with the master",
            Self::Foreign => "not replicating the master",
            Self::Lagging => "more than max_lag behind",
            Self::ProbeDenied => "unmeasured, as an ACL denies INFO",
        })
    }
}

impl Sentinel {
    /// The address, as configured or announced.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The state of the client's connection to it.
    pub fn state(&self) -> &SentinelState {
        &self.state
    }
}
