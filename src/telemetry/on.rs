//! The metrics. Every label comes from the deployment, and none from a command.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use metrics::{
    Counter, Gauge, Histogram, Unit, counter, describe_counter, describe_gauge, describe_histogram,
    gauge, histogram,
};

use crate::{
    address::{Address, Role},
    error::ErrorKind,
    snapshot::{Event, Topology},
};

const CALLS: &str = "redis_sentinel_calls_total";
const ERRORS: &str = "redis_sentinel_errors_total";
const LATENCY: &str = "redis_sentinel_latency_seconds";
const PENDING: &str = "redis_sentinel_pending_requests";
const LAG: &str = "redis_sentinel_replica_lag_seconds";
const IN_USE: &str = "redis_sentinel_replica_in_use";
const WRITE_PAUSES: &str = "redis_sentinel_holds_total";
const FAILOVERS: &str = "redis_sentinel_failovers_total";
const RESTARTS: &str = "redis_sentinel_sentinel_restarts_total";

fn describe_metrics() {
    describe_counter!(CALLS, "Commands and pipelines that a node answered.");
    describe_counter!(ERRORS, "Calls that failed.");
    describe_histogram!(
        LATENCY,
        Unit::Seconds,
        "The longest wait of each batch of completed calls."
    );
    describe_gauge!(PENDING, "Calls that are queued or await their reply.");
    describe_gauge!(LAG, Unit::Seconds, "How far a replica may be behind; NaN if unknown.");
    describe_gauge!(IN_USE, "1 while a replica gets reads, else 0.");
    describe_counter!(WRITE_PAUSES, "Write pauses for a failover.");
    describe_counter!(FAILOVERS, "Changes of master.");
    describe_counter!(
        RESTARTS,
        "Restarts of the connection to a sentinel, failed attempts included."
    );
}

/// The metrics of one connection. The recorder is called once per batch of completions, so a call
/// costs one plain addition.
pub(crate) struct ConnectionMetrics {
    role: &'static str,
    node: Option<NodeMetrics>,
    pending: Gauge,
    reported_pending: usize,
}

struct NodeMetrics {
    reads: Counter,
    writes: Counter,
    latency: Histogram,
}

impl ConnectionMetrics {
    pub(crate) fn new(role: Role) -> Self {
        let role = match role {
            Role::Master => "master",
            Role::Replica => "replica",
        };
        Self { role, node: None, pending: gauge!(PENDING, "role" => role), reported_pending: 0 }
    }

    pub(crate) fn set_node(&mut self, node: &Address) {
        let role = self.role;
        let calls = |access: &'static str| {
            let node = node.to_string();
            counter!(CALLS, "node" => node, "role" => role, "access" => access)
        };
        let latency = histogram!(LATENCY, "node" => node.to_string(), "role" => role);
        self.node = Some(NodeMetrics { reads: calls("read"), writes: calls("write"), latency });
    }

    /// Each call is given as whether it is a read, and when it started.
    pub(crate) fn record_calls(
        &mut self,
        calls: impl Iterator<Item = (bool, Option<Instant>)>,
        now: Instant,
    ) {
        let Some(node) = &self.node else { return };
        let (mut read_count, mut write_count, mut oldest) = (0, 0, now);
        for (is_read, started_at) in calls {
            *(if is_read { &mut read_count } else { &mut write_count }) += 1;
            oldest = oldest.min(started_at.unwrap_or(now));
        }
        for (counter, count) in [(&node.reads, read_count), (&node.writes, write_count)] {
            if count > 0 {
                counter.increment(count);
            }
        }
        if read_count + write_count > 0 {
            node.latency.record(now - oldest);
        }
    }

    pub(crate) fn set_pending(&mut self, count: usize) {
        if count != self.reported_pending {
            self.pending.increment(count as f64 - self.reported_pending as f64);
            self.reported_pending = count;
        }
    }
}

impl Drop for ConnectionMetrics {
    fn drop(&mut self) {
        self.set_pending(0);
    }
}

/// One client's view of its deployment.
pub(crate) struct TopologyMetrics {
    write_pauses: Counter,
    failovers: Counter,
    replicas: HashMap<Address, ReplicaMetrics>,
}

impl TopologyMetrics {
    /// The counters exist from now, so that the first failover shows as an increase.
    pub(crate) fn new(master_name: Option<&Arc<str>>) -> Self {
        describe_metrics();
        let labels = [("master_name", master_name.cloned().unwrap_or_default())];
        Self {
            write_pauses: counter!(WRITE_PAUSES, &labels),
            failovers: counter!(FAILOVERS, &labels),
            replicas: HashMap::new(),
        }
    }

    pub(crate) fn record(&mut self, topology: &Topology, events: &[Event]) {
        for event in events {
            match event {
                Event::HoldBegan => self.write_pauses.increment(1),
                Event::MasterChanged { from: Some(_), .. } => self.failovers.increment(1),
                _ => {}
            }
        }
        self.replicas.retain(|address, _| topology.replica(address).is_some());
        for replica in topology.replicas() {
            let metrics = self.replicas.entry(replica.address().clone());
            metrics.or_insert_with_key(ReplicaMetrics::new).set(replica.lag(), replica.is_in_use());
        }
    }
}

struct ReplicaMetrics {
    lag: Gauge,
    in_use: Gauge,
}

impl ReplicaMetrics {
    fn new(node: &Address) -> Self {
        let labels = [("node", node.to_string())];
        Self { lag: gauge!(LAG, &labels), in_use: gauge!(IN_USE, &labels) }
    }

    fn set(&self, lag: Option<Duration>, in_use: bool) {
        self.lag.set(lag.map_or(f64::NAN, |lag| lag.as_secs_f64()));
        self.in_use.set(f64::from(in_use));
    }
}

/// The facade cannot remove a series, and a promoted replica must not keep its last lag.
impl Drop for ReplicaMetrics {
    fn drop(&mut self) {
        self.set(None, false);
    }
}

pub(crate) fn count_error(kind: ErrorKind, node: Option<&Address>) {
    let node = node.map(Address::to_string).unwrap_or_default();
    counter!(ERRORS, "kind" => format!("{kind:?}"), "node" => node).increment(1);
}

pub(crate) fn count_sentinel_restart(sentinel: &Address) {
    counter!(RESTARTS, "sentinel" => sentinel.to_string()).increment(1);
}
