//! Which replicas must have a write before it is acknowledged.
//!
//! All addresses here are spelled as in the master's `INFO replication`.

use std::time::Instant;

use super::{MasterInfo, Offset, Position, ReplicationId, Term};
use crate::{address::Address, config::Durability};

/// The channel of the empty message that precedes each `WAIT`. From Redis 7.2 on, `WAIT` covers
/// only what its own connection has propagated.
pub(crate) const MARKER_CHANNEL: &str = "__durability__";

/// The replicas of the current master that confirm writes. A replica that the master lists as
/// online and that no field names is required too.
#[derive(Clone, Debug, Default)]
pub(crate) struct InSyncSet {
    /// False if Sentinel has no replica to promote, so that the master's reply is enough.
    pub(crate) has_replicas: bool,
    /// The history that the other fields describe. `None` before the first probe of the master.
    pub(crate) replication_id: Option<ReplicationId>,
    /// Required by `Durability::InSync`, whether or not the master lists them.
    pub(crate) members: Vec<Address>,
    /// Not required, unless they have acknowledged `readmission_offset`.
    pub(crate) excluded: Vec<Address>,
    pub(crate) readmission_offset: Offset,
    /// After this time, an excluded replica may have caught up and disconnected unobserved. A write
    /// that is executed earlier is safe, because a later read lease starts with that write.
    pub(crate) exclusions_valid_until: Option<Instant>,
    /// Replicas with `replica-priority 0`, which `Durability::InSync` never requires.
    pub(crate) unpromotable: Vec<Address>,
    /// Until when a write that no replica is required to confirm may be acknowledged.
    pub(crate) quorum_valid_until: Option<Instant>,
    /// Whether each of the two deadlines had passed at publication, so that a renewal is a change.
    pub(crate) expired_deadlines: [bool; 2],
    /// Required by `Durability::All`, whether or not the master lists them.
    pub(crate) linked: Vec<Address>,
    /// Replicas that Sentinel flags as down, which `Durability::All` requires only if `linked`.
    pub(crate) flagged_down: Vec<Address>,
}

/// A write that the master has executed, and that a replica has not confirmed despite a `WAIT`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StalledWrite {
    pub(crate) term: Term,
    pub(crate) position: Position,
    /// The master had reached `position` by this time.
    pub(crate) since: Instant,
}

impl InSyncSet {
    /// Whether a write with this `durability` needs more than the master's reply.
    pub(crate) fn needs_confirmation(&self, durability: Durability) -> bool {
        match durability {
            Durability::Master => false,
            Durability::InSync => self.has_replicas,
            Durability::Replicas(_) | Durability::All => true,
        }
    }

    /// The replica count to pass to `WAIT`, given the master's latest `INFO`.
    pub(crate) fn count_required(&self, durability: Durability, master: &MasterInfo) -> usize {
        let required_count = self.list_required(durability, master).count();
        match durability {
            Durability::Master => 0,
            Durability::Replicas(count) => count.into(),
            // The first probe is in flight, and `WAIT` must not block on a replica that it
            // excludes.
            Durability::InSync if !self.has_same_history(master) => {
                required_count.min(master.online_replicas().count())
            }
            Durability::InSync if self.quorum_valid_until.is_some() => required_count,
            Durability::InSync => required_count.max(self.has_replicas.into()),
            Durability::All => required_count.max(1),
        }
    }

    /// The offset up to which writes that were executed by `executed_at` may be acknowledged at
    /// `now`. `master` is an `INFO` that the current master executed after those writes.
    pub(crate) fn get_confirmed_offset(
        &self,
        durability: Durability,
        master: &MasterInfo,
        executed_at: Instant,
        now: Instant,
    ) -> Option<Offset> {
        let required = self.list_required(durability, master);
        // `Some(None)` if a required replica is offline.
        let min_acked_offset = required.map(|address| master.get_acked_offset(address)).min();
        match durability {
            Durability::Master => Some(master.position.offset),
            Durability::InSync if !self.has_replicas => Some(master.position.offset),
            Durability::InSync | Durability::All if !self.has_same_history(master) => None,
            Durability::InSync
                if !self.excluded.is_empty()
                    && self.exclusions_valid_until <= Some(executed_at) =>
            {
                let excluded = self.excluded.iter().map(|address| master.get_acked_offset(address));
                excluded.chain(min_acked_offset).min()?
            }
            Durability::InSync => min_acked_offset.unwrap_or_else(|| {
                (Some(now) < self.quorum_valid_until).then_some(master.position.offset)
            }),
            Durability::All => min_acked_offset?,
            Durability::Replicas(count) => {
                let mut offsets: Vec<_> =
                    master.online_replicas().map(|it| it.acked_offset).collect();
                offsets.sort_unstable();
                offsets.get(offsets.len().checked_sub(count.into())?).copied()
            }
        }
    }

    /// The replicas that keep a write at `offset` unconfirmed.
    pub(crate) fn list_missing(
        &self,
        durability: Durability,
        master: &MasterInfo,
        offset: Offset,
    ) -> Vec<Address> {
        let is_missing = |address: &&Address| master.get_acked_offset(address) < Some(offset);
        self.list_required(durability, master).filter(is_missing).cloned().collect()
    }

    /// Whether the two differ only in the offset and deadlines that every probe round advances.
    pub(crate) fn is_equivalent_to(&self, other: &Self) -> bool {
        fn get_key(set: &InSyncSet) -> impl PartialEq {
            let addresses =
                [&set.members, &set.excluded, &set.unpromotable, &set.linked, &set.flagged_down];
            (set.has_replicas, &set.replication_id, addresses, set.expired_deadlines)
        }
        get_key(self) == get_key(other)
    }

    fn has_same_history(&self, master: &MasterInfo) -> bool {
        self.replication_id.as_ref() == Some(&master.position.replication_id)
    }

    /// The replicas that this snapshot requires, then those that only `master` shows to be
    /// required.
    fn list_required<'a>(
        &'a self,
        durability: Durability,
        master: &'a MasterInfo,
    ) -> impl Iterator<Item = &'a Address> {
        let is_in_sync = durability == Durability::InSync;
        let (known, exempt) = match is_in_sync {
            true => (&self.members, &self.unpromotable),
            false => (&self.linked, &self.flagged_down),
        };
        let additional = master.online_replicas().filter(move |replica| {
            let is_excluded = is_in_sync
                && replica.acked_offset < self.readmission_offset
                && self.excluded.contains(&replica.address);
            !is_excluded && !known.contains(&replica.address) && !exempt.contains(&replica.address)
        });
        known.iter().chain(additional.map(|replica| &replica.address))
    }
}
