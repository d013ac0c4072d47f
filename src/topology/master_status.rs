//! Whether the master accepts connections, and whether it has restarted.

use std::time::Instant;

use crate::{address::RunId, error::Error, snapshot::Position};

pub(super) struct MasterStatus {
    /// When probes of the current master started to fail, and the latest error.
    failure: Option<(Instant, Error)>,
    /// The error that health reports. It survives a change of master until the first probe.
    outage: Option<Error>,
    /// The process that last replied as the current master.
    process: Option<(Option<RunId>, Position)>,
    is_reachable: bool,
    /// It replied as a replica, and has not replied as a master since.
    is_demoted: bool,
}

impl MasterStatus {
    pub(super) fn new() -> Self {
        Self::with_outage(Some(Error::no_answer_yet()))
    }

    fn with_outage(outage: Option<Error>) -> Self {
        Self { failure: None, outage, process: None, is_reachable: false, is_demoted: false }
    }

    pub(super) fn reset(&mut self) {
        *self = Self::with_outage(self.outage.take());
    }

    pub(super) fn record_reply(&mut self) {
        *self =
            Self { is_reachable: true, process: self.process.take(), ..Self::with_outage(None) };
    }

    /// Returns whether this is the first failure since the last reply.
    pub(super) fn record_failure(&mut self, error: Error, now: Instant) -> bool {
        self.is_reachable = false;
        self.is_demoted |= error.is_not_a_master();
        let since = self.failure.as_ref().map_or(now, |(since, _)| *since);
        self.failure.replace((since, error)).is_none()
    }

    /// Returns whether the master has restarted. Without a run id, a new replication id shows that,
    /// except at offset 0: Redis also changes the id when it creates its first backlog.
    pub(super) fn record_process(&mut self, run_id: Option<RunId>, position: Position) -> bool {
        let has_restarted = self.process.as_ref().is_some_and(|known| match (known, &run_id) {
            ((Some(known), _), Some(run_id)) => known != run_id,
            ((_, known), _) => known.replication_id != position.replication_id && known.offset > 0,
        });
        self.process = Some((run_id, position));
        has_restarted
    }

    pub(super) fn is_demoted(&self) -> bool {
        self.is_demoted
    }

    pub(super) fn is_reachable(&self) -> bool {
        self.is_reachable
    }

    pub(super) fn get_failure(&self) -> Option<(Instant, &Error)> {
        self.failure.as_ref().map(|(since, error)| (*since, error))
    }

    /// A failure becomes an outage once it is not `is_tolerated`, and stays one until a reply.
    pub(super) fn update_outage(&mut self, is_tolerated: bool) -> Option<Error> {
        if let Some((_, error)) = &self.failure
            && (!is_tolerated || self.outage.is_some())
        {
            self.outage = Some(error.clone());
        }
        self.outage.clone()
    }
}
