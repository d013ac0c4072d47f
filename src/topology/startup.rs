//! When `Client::connect` returns, and with which result.

use std::time::{Duration, Instant};

use crate::{
    error::{Error, ErrorKind},
    snapshot::{Health, ReplicaState, Topology},
};

/// How long to wait for replicas to be verified, so that the first reads can use them.
const REPLICA_PROBE_TIMEOUT: Duration = Duration::from_millis(100);

/// Long enough to query the sentinels again, and learn whether they have lost the master too.
const MASTER_RETRY_TIMEOUT: Duration = Duration::from_millis(400);

/// The `timeout` for calls may be shorter than the wait for an unresponsive sentinel.
const MIN_STARTUP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Progress {
    Waiting,
    /// The master has accepted a connection.
    Connected,
    /// The master has been unreachable since this time, and no failover is expected.
    MasterFailing(Instant),
    /// Every connection attempt has failed.
    Failed,
}

pub(super) struct Startup {
    timeout_at: Instant,
    connected_at: Option<Instant>,
    deadline: Instant,
    result: Option<Result<(), Error>>,
}

impl Startup {
    pub(super) fn new(timeout: Duration, now: Instant) -> Self {
        let timeout_at = now + timeout.max(MIN_STARTUP_TIMEOUT);
        Self { timeout_at, connected_at: None, deadline: timeout_at, result: None }
    }

    pub(super) fn get_result(&self) -> Option<&Result<(), Error>> {
        self.result.as_ref()
    }

    pub(super) fn get_deadline(&self) -> Option<Instant> {
        self.result.is_none().then_some(self.deadline)
    }

    pub(super) fn has_timed_out(&self, now: Instant) -> bool {
        self.timeout_at <= now
    }

    pub(super) fn update(&mut self, progress: Progress, topology: &Topology, now: Instant) {
        if self.result.is_some() {
            return;
        }
        let failure = match &topology.health {
            Health::Down(error) => Some(error),
            Health::Ready | Health::Degraded(_) => None,
        };
        let is_misconfigured = failure.map(Error::kind).is_some_and(ErrorKind::is_misconfiguration);
        let are_replicas_verified =
            topology.replicas.iter().all(|it| it.state != ReplicaState::Unverified);
        let due = match progress {
            Progress::Waiting => None,
            Progress::Connected if are_replicas_verified => Some(now),
            Progress::Connected => {
                Some(*self.connected_at.get_or_insert(now) + REPLICA_PROBE_TIMEOUT)
            }
            Progress::MasterFailing(_) if is_misconfigured => Some(now),
            Progress::MasterFailing(since) => Some(since + MASTER_RETRY_TIMEOUT),
            Progress::Failed => Some(now),
        };
        self.deadline = due.map_or(self.timeout_at, |due| due.min(self.timeout_at));
        if self.deadline <= now {
            self.result = Some(failure.cloned().map_or(Ok(()), Err));
        }
    }
}
