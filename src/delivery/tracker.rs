//! A connection with `CLIENT TRACKING`: its invalidations, and the heartbeats that bound their
//! delay.
//!
//! The reply to a `PING` follows every invalidation that the node had produced before it. So once
//! it arrives, the connection's entries are as current as the node was when the `PING` was sent.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use redis::{PushKind, Value};

use super::{Endpoint, Environment, Request};
use crate::{
    address::Role,
    cache::{Cache, Fence, FillOrigin, Source},
    snapshot::{Term, Topology},
};

pub(super) const PING_COMMAND: &[u8] = b"*1\r\n$4\r\nPING\r\n";

/// Entries stay valid when a heartbeat is late by two intervals.
const HEARTBEATS_PER_MAX_LAG: u32 = 4;
const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

/// How often the tracker of an idle client checks whether it is still idle.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How soon a heartbeat that is due is tried again, as on a stalled connection.
const OVERDUE_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Tracker {
    cache: Arc<Cache>,
    connection: Option<TrackedConnection>,
    /// Loaded before the snapshot, so that the snapshot is no older than the scripts that it
    /// counts.
    fence: Fence,
    is_client_idle: bool,
    node_status: NodeStatus,
}

struct TrackedConnection {
    endpoint: Endpoint,
    has_field_ttls: bool,
    source: Arc<Source>,
    /// `None` until the first heartbeat of `source`.
    next_heartbeat_at: Option<Instant>,
    /// The fence that the last heartbeat was sent for.
    fence_count: u32,
}

/// The part of a snapshot that invalidates a node's entries when it changes.
#[derive(Default, PartialEq)]
struct NodeStatus {
    term: Option<Term>,
    is_readable: bool,
    is_in_sync: bool,
}

/// What the reply to one `PING` will prove.
pub(super) struct Heartbeat {
    source: Arc<Source>,
    valid_until: Instant,
    passed_fence_count: Option<u32>,
}

impl Tracker {
    pub(crate) fn new(cache: Arc<Cache>) -> Box<Self> {
        let (fence, node_status) = Default::default();
        Box::new(Self { cache, connection: None, fence, is_client_idle: false, node_status })
    }

    /// Call it before loading each snapshot.
    pub(crate) fn refresh(&mut self, is_client_idle: bool) {
        (self.fence, self.is_client_idle) = (self.cache.get_fence(), is_client_idle);
    }

    pub(crate) fn handle_connected(&mut self, endpoint: Endpoint, has_field_ttls: bool) {
        let replica = (endpoint.role() == Role::Replica).then(|| endpoint.address.clone());
        self.connection = Some(TrackedConnection {
            endpoint,
            has_field_ttls,
            source: Source::new(replica, has_field_ttls),
            next_heartbeat_at: None,
            fence_count: 0,
        });
    }

    pub(super) fn handle_disconnect(&mut self) {
        self.connection = None;
        self.cache.run_maintenance();
    }

    /// `endpoint` is where the snapshot says that the connection's target is.
    pub(super) fn handle_topology(&mut self, endpoint: Option<&Endpoint>, topology: &Topology) {
        self.cache.set_master_can_evict(topology.master_can_evict);
        let status = NodeStatus::new(endpoint, topology);
        if status != self.node_status {
            self.node_status = status;
            self.replace_source();
        }
    }

    pub(super) fn handle_push(&mut self, push: &Value) {
        let Value::Push { kind: PushKind::Invalidate, data } = push else { return };
        if let [Value::Array(keys)] = &data[..] {
            self.cache.invalidate_keys(keys);
        } else {
            // The node was flushed, or has loaded a new data set from its master.
            self.replace_source();
        }
    }

    pub(super) fn record_origin(&self, request: &Request) {
        if let Some((connection, started_at)) = self.connection.as_ref().zip(request.started_at) {
            request
                .call()
                .set_origin(FillOrigin { source: Arc::clone(&connection.source), started_at });
        }
    }

    /// The heartbeat to send now, ahead of any fills.
    pub(super) fn poll_heartbeat(
        &mut self,
        has_fills: bool,
        env: &Environment<'_>,
    ) -> Option<Heartbeat> {
        let connection = self.connection.as_mut()?;
        let is_due = connection.next_heartbeat_at.is_none_or(|at| at <= env.now);
        let is_fenced = has_fills && connection.fence_count != self.fence.count;
        if !is_due && !is_fenced || self.is_client_idle && !has_fills {
            return None;
        }
        let max_lag = env.config.max_lag;
        if is_due {
            let interval = MAX_HEARTBEAT_INTERVAL.min(max_lag / HEARTBEATS_PER_MAX_LAG);
            connection.next_heartbeat_at = Some(env.now + interval);
            self.cache.run_maintenance();
        }
        connection.fence_count = self.fence.count;
        if !self.node_status.is_readable || !connection.endpoint.is_current(env.topology) {
            return None;
        }
        let (mut valid_until, mut has_passed_fence) = (env.now + max_lag, true);
        if let Some(address) = &connection.source.replica {
            let replica = env.topology.replica(address)?;
            valid_until = valid_until.min(replica.readable_until?);
            has_passed_fence = replica.is_in_sync && replica.reached_round >= self.fence.min_round;
        } else if env.topology.may_have_new_master() {
            // Another process may have seen the switch first, and written to the new master.
            return None;
        }
        let passed_fence_count =
            (has_passed_fence && env.now < valid_until).then_some(self.fence.count);
        Some(Heartbeat { source: Arc::clone(&connection.source), valid_until, passed_fence_count })
    }

    pub(super) fn handle_heartbeat_reply(&self, heartbeat: &Heartbeat, reply: &Value) {
        let source = &heartbeat.source;
        let is_open = self.connection.as_ref().is_some_and(|it| Arc::ptr_eq(&it.source, source));
        if is_open && !matches!(reply, Value::ServerError(_)) {
            source.renew(self.cache.to_timestamp(heartbeat.valid_until));
            heartbeat.passed_fence_count.into_iter().for_each(|count| source.pass_fence(count));
        }
    }

    /// When to call [`Self::poll_heartbeat`] again.
    pub(super) fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let next_heartbeat_at = self.connection.as_ref()?.next_heartbeat_at;
        Some(match next_heartbeat_at {
            Some(at) if now < at => at,
            _ if self.is_client_idle => now + IDLE_CHECK_INTERVAL,
            _ => now + OVERDUE_CHECK_INTERVAL,
        })
    }

    /// Invalidates the connection's entries. The server still tracks what it reads afterwards.
    fn replace_source(&mut self) {
        if let Some(connection) = self.connection.take() {
            self.handle_connected(connection.endpoint.clone(), connection.has_field_ttls);
        }
    }
}

impl Drop for TrackedConnection {
    fn drop(&mut self) {
        self.source.close();
    }
}

impl NodeStatus {
    fn new(endpoint: Option<&Endpoint>, topology: &Topology) -> Self {
        let (is_readable, is_in_sync) = match endpoint {
            None => (false, false),
            Some(endpoint) if endpoint.role() == Role::Master => {
                (!topology.master_is_demoted, true)
            }
            Some(endpoint) => (topology.replica(&endpoint.address))
                .map_or((false, false), |replica| (replica.is_in_use(), replica.is_in_sync)),
        };
        let term = topology.master.as_ref().map(|master| master.term);
        Self { term, is_readable: is_readable && !topology.closing, is_in_sync }
    }
}
