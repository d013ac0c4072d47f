//! The commands that ask a master which replicas have a batch of writes.
//!
//! ```text
//! INFO   write write ...   INFO   PUBLISH marker   WAIT n   INFO
//! start                    end                              replicas' offsets
//! ```
//!
//! `WAIT` counts any replicas, so it only says when to look. The last `INFO` confirms by address.

use std::{
    mem,
    sync::LazyLock,
    time::{Duration, Instant},
};

use redis::{Cmd, ServerError, cmd};

use super::in_flight::{Entry, InFlightQueue};
use crate::{
    error::{Error, ErrorKind, TransientError, redact_server_error},
    snapshot::{MARKER_CHANNEL, MasterInfo},
    transport::WriteBuffer,
};

/// `WAIT` blocks its connection, so it is kept short and repeated.
const WAIT_TIMEOUT: Duration = Duration::from_millis(50);

/// An idle server checks timeouts ten times a second.
pub(super) const MAX_WAIT_DURATION: Duration =
    WAIT_TIMEOUT.saturating_add(Duration::from_millis(100));

/// An older offset is refreshed before a batch, so that a promotion is unlikely to fall between
/// that offset and the batch, where the batch's outcome would be unknown.
const MAX_START_OFFSET_AGE: Duration = Duration::from_millis(1);

/// A batch is sent behind a barrier only while barriers take less than this.
const MAX_PIPELINED_BARRIER_AGE: Duration = Duration::from_millis(10);

static INFO: LazyLock<Vec<u8>> =
    LazyLock::new(|| cmd("INFO").arg("replication").get_packed_command());
static MARKER: LazyLock<Vec<u8>> =
    LazyLock::new(|| Cmd::publish(MARKER_CHANNEL, "").get_packed_command());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BarrierCommand {
    /// Gives the start or the end of a batch.
    Info,
    Marker,
    Wait,
    /// Ends a barrier.
    FinalInfo,
}

/// The barriers of one connection.
#[derive(Default)]
pub(super) struct Barriers {
    /// The latest `INFO`, which precedes every reply that is still to come.
    pub(super) master: Option<MasterInfo>,
    master_received_at: Option<Instant>,
    /// A barrier has succeeded: the grants are in place, and older writes are reconciled.
    pub(super) is_verified: bool,
    /// A write that needs confirmation has been sent since the last barrier.
    pub(super) has_uncovered_write: bool,
    /// The last barrier left a write unconfirmed.
    pub(super) is_lagging: bool,
    pub(super) retry_at: Option<Instant>,
    in_flight_count: u8,
    last_sent_at: Option<Instant>,
    /// The errors of the barrier that is being answered.
    errors: Vec<(BarrierCommand, ServerError)>,
}

/// Why a barrier failed.
pub(super) enum BarrierError {
    Transient(ServerError),
    /// An ACL denies a command, or the server has renamed it.
    Denied(Error),
}

/// Where barrier commands are written.
pub(super) struct BarrierWriter<'a> {
    pub(super) output: &'a mut WriteBuffer,
    pub(super) in_flight: &'a mut InFlightQueue,
    pub(super) now: Instant,
}

impl BarrierWriter<'_> {
    fn write(&mut self, command: BarrierCommand, bytes: &[u8]) {
        self.output.push(bytes);
        self.in_flight.push(Entry::Barrier(command), bytes.len(), self.now);
    }
}

impl Barriers {
    pub(super) fn has_any_in_flight(&self) -> bool {
        self.in_flight_count > 0
    }

    pub(super) fn in_flight_count(&self) -> usize {
        self.in_flight_count.into()
    }

    /// Whether a batch behind the barriers in flight would soon be executed.
    pub(super) fn allows_pipelining(&self, now: Instant) -> bool {
        self.is_verified
            && !self.is_lagging
            && self.last_sent_at.is_some_and(|sent_at| now - sent_at < MAX_PIPELINED_BARRIER_AGE)
    }

    /// Call before the first write of a batch.
    pub(super) fn send_batch_start(&mut self, mut writer: BarrierWriter<'_>) {
        let is_recent =
            self.master_received_at.is_some_and(|it| writer.now - it < MAX_START_OFFSET_AGE);
        if !is_recent && !self.has_any_in_flight() {
            writer.write(BarrierCommand::Info, &INFO);
        }
    }

    /// An unverified connection runs every command even for `replica_count` 0, to check the grants.
    pub(super) fn send(&mut self, replica_count: usize, mut writer: BarrierWriter<'_>) {
        if replica_count > 0 || !self.is_verified {
            if self.has_uncovered_write {
                writer.write(BarrierCommand::Info, &INFO);
            }
            writer.write(BarrierCommand::Marker, &MARKER);
            let wait =
                cmd("WAIT").arg(replica_count).arg(WAIT_TIMEOUT.as_millis()).get_packed_command();
            writer.write(BarrierCommand::Wait, &wait);
        }
        writer.write(BarrierCommand::FinalInfo, &INFO);
        self.in_flight_count += 1;
        (self.has_uncovered_write, self.retry_at) = (false, None);
        self.last_sent_at = Some(writer.now);
    }

    pub(super) fn record_master(&mut self, master: MasterInfo, now: Instant) {
        (self.master, self.master_received_at) = (Some(master), Some(now));
    }

    pub(super) fn record_error(&mut self, command: BarrierCommand, error: ServerError) {
        self.errors.push((command, error));
    }

    /// Call on the reply to [`BarrierCommand::FinalInfo`].
    pub(super) fn finish(&mut self) -> Result<(), BarrierError> {
        self.in_flight_count -= 1;
        let errors = mem::take(&mut self.errors);
        let Some((_, first)) = errors.first() else {
            self.is_verified = true;
            return Ok(());
        };
        if let Some((_, error)) =
            errors.iter().find(|(_, it)| TransientError::from_reply(it).is_some())
        {
            return Err(BarrierError::Transient(error.clone()));
        }
        self.is_verified = false;
        let grants = [
            (BarrierCommand::FinalInfo, "+info".to_owned()),
            (BarrierCommand::Wait, "+wait".to_owned()),
            (BarrierCommand::Marker, format!("+publish &{MARKER_CHANNEL}")),
        ];
        let is_denied = |command| errors.iter().any(|(denied, _)| *denied == command);
        let missing: Vec<_> =
            grants.into_iter().filter(|it| is_denied(it.0)).map(|it| it.1).collect();
        let cause = format!(
            "cannot confirm writes on the replicas ({}): grant the data nodes' user `{}`, or set \
             `durability=master`",
            redact_server_error(first),
            missing.join(" "),
        );
        Err(BarrierError::Denied(Error::new(ErrorKind::Auth, cause)))
    }
}
