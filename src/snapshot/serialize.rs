//! The JSON shapes of the topology, its events and the health report.
//!
//! They are defined separately from the types, so that they stay stable when the types change.

use std::time::Duration;

use serde::{Serialize, Serializer};

use super::{Event, Health, Replica, ReplicaState, Sentinel, SentinelState, Topology};
use crate::address::Address;

/// As `{"master", "holding_writes", "replicas", "sentinels"}`.
impl Serialize for Topology {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Shape<'a> {
            master: Option<&'a Address>,
            holding_writes: bool,
            replicas: &'a [Replica],
            sentinels: &'a [Sentinel],
        }
        let (master, holding_writes) = (self.master(), self.is_holding_writes());
        Shape { master, holding_writes, replicas: &self.replicas, sentinels: &self.sentinels }
            .serialize(serializer)
    }
}

/// As `{"address", "state", "lag_ms", "round_trip_ms"}`.
impl Serialize for Replica {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Shape<'a> {
            address: &'a Address,
            state: ReplicaState,
            lag_ms: Option<f64>,
            round_trip_ms: Option<f64>,
        }
        let millis = |time: Duration| time.as_micros() as f64 / 1000.0;
        let (lag_ms, round_trip_ms) = (self.lag.map(millis), self.round_trip.map(millis));
        Shape { address: &self.address, state: self.state, lag_ms, round_trip_ms }
            .serialize(serializer)
    }
}

/// As `{"address", "state"}`, with a `"reason"` if the state is `"lost"`.
impl Serialize for Sentinel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Shape<'a> {
            address: &'a Address,
            state: &'static str,
            #[serde(skip_serializing_if = "Option::is_none")]
            reason: Option<&'a str>,
        }
        let (state, reason) = match &self.state {
            SentinelState::Connecting => ("connecting", None),
            SentinelState::Connected => ("connected", None),
            SentinelState::Lost(error) => ("lost", Some(error.cause())),
        };
        Shape { address: &self.address, state, reason }.serialize(serializer)
    }
}

/// As `{"status": "ready"}`, or `"degraded"` or `"down"` with a `"reason"`.
impl Serialize for Health {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(tag = "status", content = "reason", rename_all = "snake_case")]
        enum Shape<'a> {
            Ready,
            Degraded(&'a str),
            Down(String),
        }
        match self {
            Self::Ready => Shape::Ready,
            Self::Degraded(reason) => Shape::Degraded(reason),
            Self::Down(error) => Shape::Down(error.to_string()),
        }
        .serialize(serializer)
    }
}

/// As `{"event": "master_changed", "from", "to"}` and so on.
impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        #[serde(tag = "event", rename_all = "snake_case")]
        enum Shape<'a> {
            MasterChanged { from: &'a Option<Address>, to: &'a Address },
            MasterRestarted { address: &'a Address },
            HoldBegan,
            HoldEnded,
            ReplicaInUse { address: &'a Address },
            ReplicaOutOfUse { address: &'a Address, reason: &'a ReplicaState },
            SentinelLost { address: &'a Address },
            SentinelBack { address: &'a Address },
            Lagged { missed: &'a u64 },
        }
        match self {
            Self::MasterChanged { from, to } => Shape::MasterChanged { from, to },
            Self::MasterRestarted(address) => Shape::MasterRestarted { address },
            Self::HoldBegan => Shape::HoldBegan,
            Self::HoldEnded => Shape::HoldEnded,
            Self::ReplicaInUse(address) => Shape::ReplicaInUse { address },
            Self::ReplicaOutOfUse { address, reason } => Shape::ReplicaOutOfUse { address, reason },
            Self::SentinelLost(address) => Shape::SentinelLost { address },
            Self::SentinelBack(address) => Shape::SentinelBack { address },
            Self::Lagged(missed) => Shape::Lagged { missed },
        }
        .serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{json, to_value};

    use super::*;
    use crate::{
        error::{Error, ErrorKind},
        snapshot::{Master, ProbeRound, Term},
    };

    #[test]
    fn a_topology_shows_each_node_and_nothing_internal() {
        let lost = SentinelState::Lost(Error::new(ErrorKind::Timeout, "timed out"));
        let topology = Topology {
            master: Some(Master { address: Address::new("::1", 1), term: Term(1) }),
            replicas: vec![Replica {
                address: Address::new("b", 2),
                state: ReplicaState::InUse,
                is_in_sync: true,
                probation_cutoff: None,
                lag: None,
                round_trip: Some(Duration::from_micros(250)),
                run_id: None,
                replied_round: ProbeRound(1),
                reached_round: ProbeRound(1),
                readable_until: None,
            }],
            sentinels: vec![Sentinel { address: Address::new("s", 3), state: lost }],
            ..Topology::unknown()
        };
        let expected = json!({
            "master": "[::1]:1",
            "holding_writes": false,
            "replicas": [
                {"address": "b:2", "state": "in_use", "lag_ms": null, "round_trip_ms": 0.25},
            ],
            "sentinels": [{"address": "s:3", "state": "lost", "reason": "timed out"}],
        });
        assert_eq!(to_value(topology).unwrap(), expected);
    }

    #[test]
    fn health_and_events_are_tagged() {
        assert_eq!(to_value(Health::Ready).unwrap(), json!({"status": "ready"}));
        let down = json!({"status": "down", "reason": "the client has shut down"});
        assert_eq!(to_value(Health::Down(Error::closed())).unwrap(), down);
        let lost = Event::SentinelLost(Address::new("s", 3));
        assert_eq!(to_value(lost).unwrap(), json!({"event": "sentinel_lost", "address": "s:3"}));
    }
}
