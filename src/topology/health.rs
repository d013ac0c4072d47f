//! Whether calls can be expected to succeed, and if not, why.
//!
//! A change of health wakes every pool, so no text here contains a time or a count.

use super::{replica_set::ReplicaSet, replica_status::ReplicaStatus};
use crate::{
    error::{Error, ErrorKind},
    snapshot::{Health, ReplicaState, Sentinel, SentinelState, Topology},
};

/// The combined error of all sentinels, or `None` if one is connected.
pub(super) fn get_sentinels_error(sentinels: &[Sentinel]) -> Option<Error> {
    let (mut causes, mut misconfiguration, mut first_error) = (Vec::new(), None, None);
    for Sentinel { address, state } in sentinels {
        match state {
            SentinelState::Connected => return None,
            SentinelState::Connecting => causes.push(format!("{address}: no reply yet")),
            SentinelState::Lost(error) => {
                causes.push(format!("{address}: {}", error.cause()));
                let kind = Some(error.kind()).filter(|kind| kind.is_misconfiguration());
                misconfiguration = misconfiguration.or(kind);
                first_error = first_error.or(Some(error));
            }
        }
    }
    let causes = causes.join("; ");
    let error = match misconfiguration {
        Some(kind) => Error::new(kind, format!("no sentinel reports the master ({causes})")),
        None => Error::new(
            ErrorKind::SentinelsUnreachable,
            format!("no sentinel is reachable; check their addresses and that they run ({causes})"),
        ),
    };
    Some(first_error.into_iter().fold(error, Error::with_source_of))
}

/// The health of a deployment that serves calls. `master_error` is a failure that a failover may
/// still repair in time.
pub(super) fn get_serving_health(
    topology: &Topology,
    replicas: &ReplicaSet,
    master_error: Option<&Error>,
) -> Health {
    let mut reasons = Vec::new();
    if let Some(error) = master_error {
        reasons.push(format!("the master is unreachable: {}", error.cause()));
    }
    if topology.is_holding_writes() {
        reasons.push("a failover is holding writes".to_owned());
    }
    if replicas.is_unreplicated() {
        reasons
            .push("no replica is in sync, so a failover can lose acknowledged writes".to_owned());
    }
    for Sentinel { address, state } in &topology.sentinels {
        if let SentinelState::Lost(error) = state {
            reasons.push(format!("sentinel {address} is lost: {}", error.cause()));
        }
    }
    for status @ ReplicaStatus { address, state, .. } in replicas.statuses() {
        match (state, status.get_error()) {
            (ReplicaState::InUse, _) => {}
            (ReplicaState::Unreachable, Some(error)) => {
                reasons.push(format!("replica {address} is {state}: {}", error.cause()));
            }
            _ => reasons.push(format!("replica {address} is {state}")),
        }
    }
    if reasons.is_empty() { Health::Ready } else { Health::Degraded(reasons.join("; ")) }
}
