//! The commands that a node monitor sends, and their replies.

use std::time::Duration;

use redis::{Cmd, Value, cmd};
use tokio::time::{Instant, timeout};

use super::probe::{MasterSettings, ProbeReply, ProbeRequest};
use crate::{
    error::{Error, ErrorKind},
    resp::find_info_field,
    snapshot::{MARKER_CHANNEL, ReplicationInfo, SyncCount},
    transport::Connection,
};

/// After this time without a reply, the connection is assumed to be half-open.
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

const SETTINGS_REFRESH_INTERVAL: Duration = Duration::from_secs(5);
const IDLE_SETTINGS_REFRESH_INTERVAL: Duration = Duration::from_secs(60);

/// The server checks a `WAIT` timeout only when its event loop wakes. Sent this much later, the
/// probe wakes it after the timeout of 1 ms.
const MAX_ACK_DELAY: Duration = Duration::from_millis(2);

pub(super) struct ProbeConnection {
    connection: Connection,
    reply_timeout: Duration,
    /// Only the first request has a marker, for a fast start, because `CLIENT PAUSE` blocks it.
    is_marker_due: bool,
    is_wait_allowed: bool,
    /// How many replicas were online in the last reply.
    replica_count: usize,
    settings_read_at: Option<Instant>,
}

impl ProbeConnection {
    pub(super) fn new(connection: Connection, round_trip: Duration, is_first: bool) -> Self {
        Self {
            connection,
            reply_timeout: REPLY_TIMEOUT + round_trip * 4,
            is_marker_due: is_first,
            is_wait_allowed: true,
            replica_count: 0,
            settings_read_at: None,
        }
    }

    /// Reading between probes detects a closed connection immediately. It is cancel safe.
    pub(super) async fn wait_for_error(&mut self) -> Error {
        self.connection.receive().await.err().unwrap_or_else(build_protocol_error)
    }

    pub(super) async fn probe_replica(&mut self) -> Result<ProbeReply, Error> {
        self.connection.send(&build_info_command("replication")).await?;
        Ok(parse_reply(self.receive().await?))
    }

    pub(super) async fn probe_master(
        &mut self,
        request: ProbeRequest,
    ) -> Result<ProbeReply, Error> {
        let is_waiting = request.needs_acks && self.request_acks().await?;
        if request.needs_sync_count {
            self.connection.queue_command(&build_info_command("stats"));
        }
        self.connection.send(&build_info_command("replication")).await?;
        if is_waiting {
            self.is_wait_allowed = self.receive_success().await?;
        }
        let sync_count = match request.needs_sync_count {
            true => SyncCount::from_reply(&self.receive().await?),
            false => None,
        };
        let mut reply = parse_reply(self.receive().await?);
        if let ProbeReply::Replication(ReplicationInfo::Master(master)) = &mut reply {
            self.replica_count = master.online_replicas().count();
            master.sync_count = sync_count;
        }
        Ok(reply)
    }

    /// A `WAIT` that blocks makes the master request an acknowledgement from each replica. Returns
    /// whether its reply is still to come.
    async fn request_acks(&mut self) -> Result<bool, Error> {
        if !self.is_wait_allowed || self.replica_count == 0 {
            return Ok(false);
        }
        let mut has_marker = false;
        if std::mem::take(&mut self.is_marker_due) {
            self.connection.send(&Cmd::publish(MARKER_CHANNEL, "")).await?;
            has_marker = self.receive_success().await?;
        }
        // From Redis 7.2 on, only an impossible count blocks a connection that has written nothing.
        let count = if has_marker { self.replica_count } else { u16::MAX.into() };
        self.connection.send(cmd("WAIT").arg(count).arg(1)).await?;
        let Ok(is_allowed) = timeout(MAX_ACK_DELAY, self.receive_success()).await else {
            return Ok(true);
        };
        self.is_wait_allowed = is_allowed?;
        Ok(false)
    }

    /// `None` if no refresh is due, or if the master does not report its settings.
    pub(super) async fn refresh_settings(
        &mut self,
        is_idle: bool,
    ) -> Result<Option<MasterSettings>, Error> {
        let interval =
            if is_idle { IDLE_SETTINGS_REFRESH_INTERVAL } else { SETTINGS_REFRESH_INTERVAL };
        if self.settings_read_at.is_some_and(|at| at.elapsed() < interval) {
            return Ok(None);
        }
        self.settings_read_at = Some(Instant::now());
        // Redis 6.2 accepts one section per command.
        self.connection.queue_command(&build_info_command("memory"));
        self.connection.send(&build_info_command("persistence")).await?;
        Ok(parse_settings(&self.receive().await?, &self.receive().await?))
    }

    async fn receive_success(&mut self) -> Result<bool, Error> {
        Ok(!matches!(self.receive().await?, Value::ServerError(_)))
    }

    async fn receive(&mut self) -> Result<Value, Error> {
        let to_error =
            |_| Error::new(ErrorKind::Timeout, "timed out waiting for the reply to a probe");
        timeout(self.reply_timeout, self.connection.receive()).await.map_err(to_error)?
    }
}

fn build_info_command(section: &str) -> Cmd {
    cmd("INFO").arg(section).take()
}

fn parse_reply(reply: Value) -> ProbeReply {
    match reply {
        Value::ServerError(error) if matches!(error.code(), "NOPERM" | "ERR") => ProbeReply::Denied,
        Value::ServerError(error) => ProbeReply::Failed(Error::server(error)),
        reply => ReplicationInfo::from_reply(&reply)
            .map_or_else(|| ProbeReply::Failed(build_protocol_error()), ProbeReply::Replication),
    }
}

fn parse_settings(memory: &Value, persistence: &Value) -> Option<MasterSettings> {
    Some(MasterSettings {
        can_evict: find_info_field(memory, "maxmemory")? != "0"
            && find_info_field(memory, "maxmemory_policy")? != "noeviction",
        is_aof_enabled: find_info_field(persistence, "aof_enabled")? == "1",
    })
}

fn build_protocol_error() -> Error {
    Error::new(ErrorKind::Protocol, "invalid reply to INFO replication")
}
