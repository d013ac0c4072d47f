//! Queries one sentinel and receives its events.
//!
//! One RESP3 connection does both, because it can run commands while subscribed. So events and
//! reports arrive in causal order, and a load balancer cannot route them to different sentinels.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use redis::{PushKind, ServerError, Value, cmd};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    Report, SentinelEvent, SentinelUpdate,
    event::{CHANNELS, OPTIONAL_CHANNELS},
    report::{QUERY_LENGTH, ReportError, parse_master_names},
};
use crate::{
    address::Address,
    error::{Error, ErrorKind, contains_phrase, redact_server_error},
    resp::as_text,
    routing::{SharedState, Signal},
    transport::{self, Connection, OpenedConnection, Peer},
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A query costs a sentinel far more than a probe costs a data node.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(20);

/// After an event, flags such as `disconnected` change again within this time.
const REQUERY_DELAY: Duration = Duration::from_millis(250);

/// With `POLL_INTERVAL`, this detects a half-open connection within two seconds.
const REPLY_TIMEOUT: Duration = Duration::from_millis(700);

const MAX_QUERY_ATTEMPTS: usize = 3;

pub(super) struct SentinelMonitor {
    /// A signal during a query causes one more query.
    pub(super) query_signal: Signal,
    shared: Arc<SharedState>,
    pub(super) address: Address,
    /// The DNS name that resolved to `address`, for TLS verification.
    name: Option<Address>,
    master_name: Arc<str>,
    send_update: Box<dyn Fn(SentinelUpdate)>,
}

impl SentinelMonitor {
    pub(super) fn new(
        shared: Arc<SharedState>,
        address: Address,
        name: Option<Address>,
        master_name: Arc<str>,
        send_update: Box<dyn Fn(SentinelUpdate)>,
    ) -> Self {
        Self { query_signal: Signal::default(), shared, address, name, master_name, send_update }
    }

    /// Runs until the connection is lost. Returns when it was established, if it was.
    pub(super) async fn run(&self) -> Option<Instant> {
        let mut connected_at = None;
        let session = async {
            let Err(error) = self.run_session(&mut connected_at).await;
            (self.send_update)(SentinelUpdate::Lost(error.with_node(&self.address)));
        };
        tokio::join!(session, self.resolve_all_addresses());
        connected_at
    }

    async fn resolve_all_addresses(&self) {
        let config = &self.shared.config;
        let lookup = timeout(config.connect_timeout, transport::resolve(config, &self.address));
        // `open` makes the same lookup, and reports its failure.
        if let Ok(Ok(found)) = lookup.await
            && found.len() > 1
        {
            let found = found.iter().map(|it| Address::new(&it.ip().to_string(), it.port()));
            (self.send_update)(SentinelUpdate::Resolved(found.collect()));
        }
    }

    async fn open(&self) -> Result<OpenedConnection, Error> {
        let Self { shared, address, name, .. } = self;
        match (name, address.host().parse()) {
            (Some(name), Ok(ip)) => {
                let socket = SocketAddr::new(ip, address.port());
                transport::open_sentinel_at(&shared.config, name, socket).await
            }
            _ => transport::open(&shared.config, address, Peer::Sentinel).await,
        }
    }

    async fn run_session(&self, connected_at: &mut Option<Instant>) -> Result<Infallible, Error> {
        let OpenedConnection { connection, round_trip, .. } = self.open().await?;
        let reply_timeout = REPLY_TIMEOUT + round_trip * 4;
        let mut session = Session { monitor: self, connection, reply_timeout, saw_event: false };
        // The subscriptions share the first query's round trip.
        for channels in [&CHANNELS[..], &OPTIONAL_CHANNELS] {
            session.connection.queue_command(cmd("SUBSCRIBE").arg(channels));
        }
        let mut sent_at = session.send_query().await?;
        let is_subscribed = session.receive_subscription(CHANNELS.len()).await?;
        session.receive_subscription(OPTIONAL_CHANNELS.len()).await?;
        *connected_at = Some(Instant::now());
        let mut follows_event = false;
        let mut denial = (!is_subscribed).then_some(SentinelUpdate::SubscribeDenied);
        loop {
            let poll_interval = match follows_event {
                true => REQUERY_DELAY,
                false if is_subscribed && self.shared.is_idle() => IDLE_POLL_INTERVAL,
                false => POLL_INTERVAL,
            };
            (self.send_update)(SentinelUpdate::Report(session.receive_report(sent_at).await?));
            denial.take().into_iter().for_each(&self.send_update);
            session.listen(Instant::now() + poll_interval).await?;
            follows_event = std::mem::take(&mut session.saw_event);
            sent_at = session.send_query().await?;
        }
    }
}

struct Session<'a> {
    monitor: &'a SentinelMonitor,
    connection: Connection,
    reply_timeout: Duration,
    /// Whether an event has arrived since the last query was sent.
    saw_event: bool,
}

impl Session<'_> {
    /// Returns whether the ACL allows it. The channels are granted all or none.
    async fn receive_subscription(&mut self, channel_count: usize) -> Result<bool, Error> {
        let mut confirmed_count = 0;
        while confirmed_count < channel_count {
            match self.receive().await? {
                Value::Push { kind: PushKind::Subscribe, .. } => confirmed_count += 1,
                Value::ServerError(error) if error.code() == "NOPERM" => return Ok(false),
                Value::ServerError(error) => return Err(build_refusal_error(&error)),
                // The report that follows the subscription supersedes an earlier event.
                Value::Push { .. } => {}
                _ => return Err(build_protocol_error()),
            }
        }
        Ok(true)
    }

    /// Forwards events until the next query is due.
    async fn listen(&mut self, until: Instant) -> Result<(), Error> {
        while !self.saw_event {
            tokio::select! {
                frame = self.connection.receive() => {
                    if self.forward_push(frame?).is_some() {
                        return Err(build_protocol_error());
                    }
                }
                () = self.monitor.query_signal.notified() => break,
                () = sleep_until(until) => break,
            }
        }
        Ok(())
    }

    /// Returns when it was sent.
    async fn send_query(&mut self) -> Result<Instant, Error> {
        let sent_at = Instant::now();
        for command in &Report::build_query(&self.monitor.master_name) {
            self.connection.queue_command(command);
        }
        self.connection.flush().await?;
        Ok(sent_at)
    }

    /// Repeats a query whose replies are inconsistent.
    async fn receive_report(&mut self, mut sent_at: Instant) -> Result<Report, Error> {
        for attempt in 1.. {
            let mut replies = Vec::with_capacity(QUERY_LENGTH);
            while replies.len() < QUERY_LENGTH {
                replies.push(self.receive_reply().await?);
            }
            if let Some(refusal) = replies.iter().find_map(as_server_error) {
                let is_unknown = contains_phrase(refusal, "No such master");
                return Err(if is_unknown {
                    self.build_unknown_master_error().await?
                } else {
                    build_refusal_error(refusal)
                });
            }
            match Report::parse(&replies, sent_at.elapsed()) {
                Ok(report) => return Ok(report),
                Err(ReportError::Inconsistent) if attempt < MAX_QUERY_ATTEMPTS => {
                    sent_at = self.send_query().await?
                }
                Err(ReportError::Inconsistent | ReportError::Malformed) => break,
            }
        }
        Err(build_protocol_error())
    }

    async fn build_unknown_master_error(&mut self) -> Result<Error, Error> {
        self.connection.send(cmd("SENTINEL").arg("MASTERS")).await?;
        let reply = self.receive_reply().await?;
        let monitored = match parse_master_names(&reply) {
            None => String::new(),
            Some(names) if names.is_empty() => ", nor any other".into(),
            Some(mut names) => {
                names.sort_unstable();
                format!(", only {names:?}")
            }
        };
        let cause = format!("the sentinel does not monitor this master name{monitored}");
        Ok(Error::new(ErrorKind::UnknownMaster, cause))
    }

    /// The next reply. Events that precede it are forwarded immediately.
    async fn receive_reply(&mut self) -> Result<Value, Error> {
        loop {
            let frame = self.receive().await?;
            if let Some(reply) = self.forward_push(frame) {
                return Ok(reply);
            }
        }
    }

    async fn receive(&mut self) -> Result<Value, Error> {
        let to_timeout =
            |_| Error::new(ErrorKind::Timeout, "timed out waiting for the sentinel's reply");
        timeout(self.reply_timeout, self.connection.receive()).await.map_err(to_timeout)?
    }

    /// Returns `frame` if it is not a push.
    fn forward_push(&mut self, frame: Value) -> Option<Value> {
        let Value::Push { kind, data } = frame else { return Some(frame) };
        if let (PushKind::Message, [channel, payload]) = (kind, &data[..])
            && let (Some(channel), Some(payload)) = (as_text(channel), as_text(payload))
            && let Some(event) = SentinelEvent::parse(channel, payload, &self.monitor.master_name)
        {
            log::trace!("sentinel {} publishes {event:?}", self.monitor.address);
            self.saw_event = true;
            (self.monitor.send_update)(SentinelUpdate::Event(event));
        }
        None
    }
}

fn as_server_error(reply: &Value) -> Option<&ServerError> {
    if let Value::ServerError(error) = reply { Some(error) } else { None }
}

fn build_refusal_error(refusal: &ServerError) -> Error {
    let reply = redact_server_error(refusal);
    match refusal.code() {
        "NOPERM" => Error::new(
            ErrorKind::Auth,
            format!(
                "the sentinel replied {reply}; grant its user allchannels +subscribe \
                 +sentinel|myid +sentinel|master +sentinel|masters +sentinel|replicas \
                 +sentinel|sentinels +sentinel|get-master-addr-by-name"
            ),
        ),
        _ => Error::new(ErrorKind::ConnectionLost, format!("the sentinel replied {reply}")),
    }
}

fn build_protocol_error() -> Error {
    Error::new(ErrorKind::Protocol, "invalid reply to a SENTINEL query")
}
