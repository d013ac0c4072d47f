//! Whether writes are paused, because the master may be about to be replaced.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::{
    address::{Address, RunId},
    sentinel::Failover,
};

/// How long one stage of one failover may pause writes.
pub(super) const MAX_PAUSE_PER_STAGE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct WritePause {
    /// An entry outlives its sentinel's connection, because the failover may continue unobserved.
    /// It also outlives `expires_at`, so that a stalled leader cannot start a second pause.
    attempts: BTreeMap<RunId, Attempt>,
    started_at: Option<Instant>,
}

struct Attempt {
    failover: Failover,
    expires_at: Instant,
}

impl WritePause {
    pub(super) fn started_at(&self) -> Option<Instant> {
        self.started_at
    }

    pub(super) fn get_deadline(&self, master: &Address) -> Option<Instant> {
        let attempts = self.attempts.values().filter(|attempt| attempt.failover.from == *master);
        attempts.map(|attempt| attempt.expires_at).max()
    }

    /// Only an event for a later stage extends the pause, so a late or duplicate one has no effect.
    pub(super) fn apply_event(&mut self, sentinel: &RunId, failover: &Failover, now: Instant) {
        let is_known =
            self.attempts.get(sentinel).is_some_and(|Attempt { failover: known, .. }| {
                known.from == failover.from && known.stage >= failover.stage
            });
        if !is_known {
            self.apply_report(sentinel, Some(failover), now);
        }
    }

    /// A report is current, so an earlier stage than before means another failover.
    pub(super) fn apply_report(
        &mut self,
        sentinel: &RunId,
        failover: Option<&Failover>,
        now: Instant,
    ) {
        let Some(failover) = failover else {
            self.attempts.remove(sentinel);
            return;
        };
        if self.attempts.get(sentinel).is_none_or(|attempt| attempt.failover != *failover) {
            let attempt =
                Attempt { failover: failover.clone(), expires_at: now + MAX_PAUSE_PER_STAGE };
            self.attempts.insert(sentinel.clone(), attempt);
        }
    }

    /// Expires the attempts on a replaced master, which must not pause writes if it is promoted
    /// again.
    pub(super) fn expire_attempts(&mut self, master: &Address, now: Instant) {
        self.started_at = None;
        for attempt in self.attempts.values_mut().filter(|it| it.failover.from == *master) {
            attempt.expires_at = now;
        }
    }

    pub(super) fn update(
        &mut self,
        master: &Address,
        is_known: impl Fn(&RunId) -> bool,
        now: Instant,
    ) {
        self.attempts.retain(|sentinel, attempt| now < attempt.expires_at || is_known(sentinel));
        let is_paused = self.get_deadline(master).is_some_and(|until| now < until);
        self.started_at = is_paused.then(|| self.started_at.unwrap_or(now));
    }
}
