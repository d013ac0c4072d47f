//! The master's replication offset in each probe round.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use super::scheduler::{RoundStart, get_round_interval};
use crate::snapshot::{Offset, Position, ReplicationId};

/// Several minutes at the default round interval.
const MAX_SAMPLES: usize = 4096;

/// The samples of the current master, under its current replication id.
pub(super) struct OffsetHistory {
    max_lag: Duration,
    replication_id: Option<ReplicationId>,
    /// Strictly ascending by offset.
    samples: VecDeque<Sample>,
    latest_started: Option<RoundStart>,
    /// The time spent in rounds without a reply from the master, since its last reply.
    unanswered_time: Duration,
    /// The time spent with probing suspended, since the master's last reply.
    suspended_time: Duration,
}

struct Sample {
    offset: Offset,
    /// The master had reached `offset` by this time.
    first_seen_at: Instant,
    /// The master had not exceeded `offset` at the start of this round.
    last_round: RoundStart,
}

impl OffsetHistory {
    pub(super) fn new(max_lag: Duration) -> Self {
        Self {
            max_lag,
            replication_id: None,
            samples: VecDeque::new(),
            latest_started: None,
            unanswered_time: Duration::ZERO,
            suspended_time: Duration::ZERO,
        }
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.max_lag);
    }

    pub(super) fn start_round(&mut self, round: RoundStart, follows_suspension: bool) {
        let Some(previous) = self.latest_started.replace(round) else { return };
        let elapsed = round.at.duration_since(previous.at);
        if follows_suspension {
            self.suspended_time += elapsed;
        } else if self.get_latest_round().is_some_and(|latest| latest.round < previous.round) {
            // A longer interval means that this process was descheduled, not the master.
            self.unanswered_time += elapsed.min(get_round_interval(self.max_lag) * 2);
        }
    }

    pub(super) fn record(&mut self, round: RoundStart, position: &Position, now: Instant) {
        self.replication_id = Some(Arc::clone(&position.replication_id));
        (self.unanswered_time, self.suspended_time) = (Duration::ZERO, Duration::ZERO);
        let offset = position.offset;
        let mut first_seen_at = now;
        while let Some(superseded) = self.samples.pop_back_if(|sample| sample.offset >= offset) {
            first_seen_at = superseded.first_seen_at;
        }
        if self.samples.len() == MAX_SAMPLES {
            // Halves the resolution of the older half, so that any `max_lag` stays covered.
            let mut indexes = 0..;
            self.samples
                .retain(|_| indexes.next().is_some_and(|it| it % 2 == 0 || it > MAX_SAMPLES / 2));
        }
        self.samples.push_back(Sample { offset, first_seen_at, last_round: round });
    }

    pub(super) fn get_replication_id(&self) -> Option<&ReplicationId> {
        self.replication_id.as_ref()
    }

    pub(super) fn contains(&self, position: &Position) -> bool {
        self.replication_id.as_ref() == Some(&position.replication_id)
    }

    /// The latest round in which the master replied.
    pub(super) fn get_latest_round(&self) -> Option<RoundStart> {
        self.samples.back().map(|sample| sample.last_round)
    }

    /// The latest round whose master offset is at most `offset`.
    pub(super) fn get_reached_round(&self, offset: Offset) -> Option<RoundStart> {
        let reached_count = self.samples.partition_point(|sample| sample.offset <= offset);
        Some(self.samples.get(reached_count.checked_sub(1)?)?.last_round)
    }

    /// The earliest time by which the master is known to have exceeded `offset`.
    pub(super) fn get_exceeded_at(&self, offset: Offset) -> Option<Instant> {
        let index = self.samples.partition_point(|sample| sample.offset <= offset);
        Some(self.samples.get(index)?.first_seen_at)
    }

    /// The highest offset that the master is known to have reached `age` before the latest round.
    pub(super) fn get_offset_before(&self, age: Duration) -> Option<Offset> {
        let latest = self.get_latest_round()?.at;
        let count = self.samples.partition_point(|sample| sample.first_seen_at + age <= latest);
        Some(self.samples.get(count.checked_sub(1)?)?.offset)
    }

    /// Whether the master replied in the last completed round.
    pub(super) fn is_current(&self) -> bool {
        self.unanswered_time.is_zero()
    }

    /// How long the master has not replied, once that is too long for a slow round trip. Lag cannot
    /// be measured in that time, and is assumed not to grow.
    pub(super) fn get_outage_duration(&self) -> Option<Duration> {
        // Early enough that a replica that was one round behind does not expire first.
        let latest_threshold = self.max_lag.saturating_sub(get_round_interval(self.max_lag) * 4);
        let is_outage = self.unanswered_time > latest_threshold.min(self.max_lag / 2);
        is_outage.then_some(self.unanswered_time + self.suspended_time)
    }
}
