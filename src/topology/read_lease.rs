//! The readers' half of the protocol that keeps replica reads consistent across processes.
//!
//! Processes share no state, so both halves decide from the same source: the offsets that the
//! master lists as acknowledged. With `T` = `max_lag` + [`MAX_ACK_AGE`]:
//!
//! - A reader holds a lease on a replica while the master lists it, and it has acknowledged a
//!   master offset sampled less than `T` ago.
//! - A writer skips a replica only while it has not acknowledged an offset sampled more than `T`
//!   ago, or after it has been offline for more than `max_lag`. See `in_sync_tracker`.
//!
//! So no writer skips a replica during a lease. Writes that skipped it earlier precede the round in
//! which the lease started, and the replica is read only once it has that round's offset.
//!
//! Writers only sample the master's list, and can miss a replica that catches up and disconnects
//! again. So a lease is on probation until the replica has been connected for longer than
//! [`MAX_OBSERVATION_GAP`]. The master's `SyncCount` shows a reconnection between two samples.
//!
//! A client that is starting has no other lease, and reads the replica during the probation too.
//! Such a read waits for a round that starts after it, and that shows one of two things: the
//! replica has that round's offset, or it has stayed connected, so that no writer has skipped it.
//! No round can do so once the master is lost or the replica promoted, and reads then do not wait.

use std::time::{Duration, Instant};

use super::scheduler::RoundStart;
use crate::snapshot::SyncCount;

/// Unless a `WAIT` requests it, a replica acknowledges its offset once per second.
pub(super) const MAX_ACK_AGE: Duration = Duration::from_millis(1200);

/// Added to a lease's duration, for clock rate differences and reads in flight.
pub(super) const LEASE_MARGIN: Duration = Duration::from_millis(200);

/// After a longer interval without a reply of the master, a writer may have missed a lease.
pub(super) const MAX_OBSERVATION_GAP: Duration = Duration::from_millis(250);

const PROBATION_PERIOD: Duration = MAX_OBSERVATION_GAP.saturating_add(Duration::from_millis(50));

#[derive(Clone, Copy)]
pub(super) struct ReadLease {
    first_round: RoundStart,
    /// The first round after the probation. A writer may have skipped the replica until then.
    established_round: Option<RoundStart>,
    connected: ConnectedPeriod,
    expires_at: Instant,
    admits_reads_on_probation: bool,
}

/// A reply of the master that lists the replica as online.
#[derive(Clone, Copy)]
pub(super) struct Listing {
    pub(super) round: RoundStart,
    /// The latest round whose offset the replica has acknowledged.
    pub(super) acked_round: RoundStart,
    pub(super) sync_count: Option<SyncCount>,
    pub(super) received_at: Instant,
}

/// Consecutive listings with the same `sync_count`.
#[derive(Clone, Copy)]
struct ConnectedPeriod {
    first: Listing,
    last_round: RoundStart,
}

/// Which reads a replica serves.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Eligibility {
    EventualOnly,
    /// Also the default reads that began before a round that has verified it.
    OnProbation,
    AllReads,
}

impl ReadLease {
    /// Extends `previous` or starts a lease. `None` if the acknowledgement is too old.
    pub(super) fn renew(
        previous: Option<Self>,
        listing: Listing,
        max_lag: Duration,
    ) -> Option<Self> {
        let Listing { round, acked_round, sync_count, .. } = listing;
        let first = previous.map(|it| it.connected.first).filter(|it| it.sync_count == sync_count);
        let connected = ConnectedPeriod { first: first.unwrap_or(listing), last_round: round };
        let is_probation_over =
            sync_count.is_some() && round.at >= connected.first.received_at + PROBATION_PERIOD;
        let established_round = previous.and_then(|it| it.established_round);
        let lease = Self {
            first_round: previous.map_or(round, |it| it.first_round),
            established_round: established_round.or(is_probation_over.then_some(round)),
            connected,
            expires_at: round.at.min(acked_round.at + MAX_ACK_AGE) + max_lag,
            admits_reads_on_probation: previous.is_some_and(|it| it.admits_reads_on_probation),
        };
        (round.at < lease.expires_at).then_some(lease)
    }

    /// A replica at `reached_round` has every write that was acknowledged before this time.
    pub(super) fn get_probation_cutoff(&self, reached_round: RoundStart) -> Instant {
        let ConnectedPeriod { first, last_round } = self.connected;
        match first.sync_count.is_some() && first.round.round <= reached_round.round {
            true => last_round.at.max(reached_round.at),
            false => reached_round.at,
        }
    }

    pub(super) fn needs_sync_count(&self, reached_round: Option<RoundStart>) -> bool {
        reached_round.and_then(|it| self.get_eligibility(it)) != Some(Eligibility::AllReads)
    }

    pub(super) fn admit_reads_on_probation(&mut self) {
        self.admits_reads_on_probation = true;
    }

    /// A lease also ends when the replica's own offset, that of `reached_round`, is `max_lag` old.
    pub(super) fn get_expiry(
        &self,
        reached_round: Option<RoundStart>,
        max_lag: Duration,
    ) -> Instant {
        let current_as_of = reached_round.map_or(self.first_round.at, |round| round.at);
        self.expires_at.min(current_as_of.max(self.first_round.at) + max_lag)
    }

    /// `None` while a replica at `reached_round` serves no read under this lease.
    pub(super) fn get_eligibility(&self, reached_round: RoundStart) -> Option<Eligibility> {
        let has_reached = |it: RoundStart| reached_round.round >= it.round;
        if self.established_round.is_some_and(has_reached) {
            return Some(Eligibility::AllReads);
        }
        (self.admits_reads_on_probation && has_reached(self.first_round))
            .then_some(Eligibility::OnProbation)
    }
}
