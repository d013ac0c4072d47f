//! When the next probe round starts.
//!
//! An active client probes several times per `max_lag`. An idle one suspends probing, except for a
//! short check every `IDLE_PROBE_INTERVAL` and whenever the deployment changes.

use std::time::{Duration, Instant};

use crate::{config::Config, snapshot::ProbeRound};

/// The minimum interval between rounds that calls request.
pub(super) const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(10);

const MAX_ROUND_INTERVAL: Duration = Duration::from_millis(100);

/// Without Sentinel, a probe only checks that the server is reachable.
const STANDALONE_ROUND_INTERVAL: Duration = Duration::from_secs(1);

/// The interval during a write pause, which determines how soon the promoted replica is found.
const FAILOVER_ROUND_INTERVAL: Duration = Duration::from_millis(25);

/// An admission takes at least three rounds, so those and one more start without delay.
const IMMEDIATE_ROUND_COUNT: u32 = 4;

/// The interval after those, while a replica awaits admission. It doubles with each round.
const ADMISSION_ROUND_INTERVAL: Duration = Duration::from_millis(1);

/// The time without a call after which a client is idle.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(10);

/// The time that the first probe and sentinel query after an idle period are expected to take.
pub(super) const RESUME_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// A probe round, and when it started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RoundStart {
    pub(crate) round: ProbeRound,
    pub(crate) at: Instant,
}

/// Short enough that a replica that is one round behind stays in use.
pub(super) fn get_round_interval(max_lag: Duration) -> Duration {
    (max_lag / 5).clamp(MIN_ROUND_INTERVAL, MAX_ROUND_INTERVAL)
}

/// The conditions that need more frequent rounds.
#[derive(Clone, Copy, Default)]
pub(super) struct ProbeNeeds {
    /// The master is unknown, unreachable or being replaced.
    pub(super) is_master_unstable: bool,
    pub(super) is_write_paused: bool,
    pub(super) has_pending_admission: bool,
    /// A replica's state has not been confirmed since probing resumed.
    pub(super) has_unconfirmed_replica: bool,
}

pub(super) struct ProbeScheduler {
    interval: Duration,
    needs: ProbeNeeds,
    last_activity_at: Instant,
    latest_round: Option<RoundStart>,
    latest_master_reply: Option<RoundStart>,
    admission_reply_count: u32,
    is_round_requested: bool,
    /// When the latest read began that waits for a replica on probation.
    waiting_read_at: Option<Instant>,
    is_idle: bool,
    is_suspended: bool,
    /// Whether probing has been suspended since the latest round started.
    was_suspended: bool,
    resumed_at: Option<Instant>,
    /// The first reply of any master, or the latest call that ended an idle period.
    active_since: Option<Instant>,
}

impl ProbeScheduler {
    pub(super) fn new(config: &Config, now: Instant) -> Self {
        Self {
            interval: match config.master_name() {
                Some(_) => get_round_interval(config.max_lag),
                None => STANDALONE_ROUND_INTERVAL,
            },
            needs: ProbeNeeds::default(),
            last_activity_at: now,
            latest_round: None,
            latest_master_reply: None,
            admission_reply_count: 0,
            is_round_requested: false,
            waiting_read_at: None,
            is_idle: false,
            is_suspended: false,
            was_suspended: false,
            resumed_at: None,
            active_since: None,
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.is_idle
    }

    pub(super) fn get_resumed_at(&self) -> Option<Instant> {
        self.resumed_at
    }

    /// Whether probe results may be outdated because probing is suspended, or resumed less than
    /// `grace_period` ago.
    pub(super) fn is_resuming(&self, grace_period: Duration, now: Instant) -> bool {
        self.is_suspended || self.resumed_at.is_some_and(|at| now < at + grace_period)
    }

    /// Whether the client is connecting, or has just connected or ended an idle period.
    pub(super) fn is_starting(&self, now: Instant) -> bool {
        self.active_since.is_none_or(|since| now < since + RESUME_GRACE_PERIOD)
    }

    /// Returns whether the client was idle.
    pub(super) fn record_activity(&mut self, now: Instant) -> bool {
        self.last_activity_at = now;
        let was_idle = std::mem::take(&mut self.is_idle);
        if was_idle {
            (self.is_suspended, self.resumed_at, self.active_since) = (false, Some(now), Some(now));
        }
        was_idle
    }

    /// Restarts the frequent rounds for the replicas of a new master.
    pub(super) fn reset(&mut self) {
        self.admission_reply_count = 0;
    }

    pub(super) fn request_round(&mut self) {
        self.is_round_requested = true;
    }

    pub(super) fn record_waiting_read(&mut self, started_at: Instant) {
        self.waiting_read_at = self.waiting_read_at.max(Some(started_at));
    }

    /// Whether waiting reads currently make rounds more frequent than `MIN_ROUND_INTERVAL`.
    pub(super) fn has_waiting_read(&self, now: Instant) -> bool {
        self.waiting_read_at.is_some_and(|at| now < at + MIN_ROUND_INTERVAL)
    }

    /// Starts a check of all nodes, if probing is suspended.
    pub(super) fn resume(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_suspended) {
            self.resumed_at = Some(now);
        }
    }

    /// Returns whether probing was suspended since the previous round.
    pub(super) fn start_round(&mut self, round: RoundStart) -> bool {
        self.resume(round.at);
        (self.latest_round, self.is_round_requested) = (Some(round), false);
        std::mem::take(&mut self.was_suspended)
    }

    pub(super) fn record_master_reply(&mut self, round: RoundStart, now: Instant) {
        self.active_since.get_or_insert(now);
        self.latest_master_reply = Some(round);
        self.admission_reply_count = self.admission_reply_count.saturating_add(1);
    }

    pub(super) fn update(&mut self, needs: ProbeNeeds, now: Instant) {
        self.needs = needs;
        self.is_idle = now >= self.last_activity_at + IDLE_TIMEOUT;
        if !needs.has_pending_admission || self.is_idle {
            self.admission_reply_count = 0;
        }
        // A check takes two rounds, because a replica is compared with an earlier master offset.
        let is_check_complete = self.latest_master_reply.is_some_and(|round| {
            self.resumed_at.is_none_or(|resumed_at| round.at >= resumed_at + self.interval)
        });
        if needs.is_master_unstable || needs.has_unconfirmed_replica {
            self.resume(now);
        } else if self.is_idle && is_check_complete {
            (self.is_suspended, self.was_suspended) = (true, true);
        }
    }

    fn get_admission_interval(&self) -> Duration {
        let delayed_count = self.admission_reply_count.checked_sub(IMMEDIATE_ROUND_COUNT);
        delayed_count.map_or(Duration::ZERO, |it| ADMISSION_ROUND_INTERVAL * (1 << it.min(7)))
    }

    /// `None` before the first round, which is due at once.
    pub(super) fn get_next_round_at(&self) -> Option<Instant> {
        let latest = self.latest_round?;
        if self.is_idle {
            let interval = if self.is_suspended { IDLE_PROBE_INTERVAL } else { self.interval };
            return Some(latest.at + interval);
        }
        let is_answered = self.latest_master_reply == Some(latest);
        let is_admitting = is_answered && self.needs.has_pending_admission;
        let intervals = [
            self.is_round_requested.then_some(MIN_ROUND_INTERVAL),
            self.needs.is_write_paused.then_some(FAILOVER_ROUND_INTERVAL),
            (is_answered && self.waiting_read_at > Some(latest.at)).then_some(Duration::ZERO),
            is_admitting.then(|| self.get_admission_interval()),
        ];
        Some(latest.at + intervals.into_iter().flatten().fold(self.interval, Duration::min))
    }
}
