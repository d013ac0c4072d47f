//! Derives user-visible events from two consecutive snapshots.

use crate::snapshot::{Event, ReplicaState, SentinelState, Topology};

pub(super) fn derive_events(before: &Topology, after: &Topology) -> Vec<Event> {
    let mut events = Vec::new();
    if let Some(master) = after.master.as_ref().filter(|_| before.master != after.master) {
        let from = before.master().cloned();
        events.push(Event::MasterChanged { from, to: master.address.clone() });
    }
    if before.write_pause_since != after.write_pause_since {
        events.extend(before.write_pause_since.map(|_| Event::HoldEnded));
        events.extend(after.write_pause_since.map(|_| Event::HoldBegan));
    }

    for previous in before.replicas.iter().filter(|replica| replica.is_in_use()) {
        // A replica that is no longer listed has been promoted, or removed from Sentinel.
        let reason = after.replica(&previous.address).map_or(ReplicaState::Foreign, |it| it.state);
        if reason != ReplicaState::InUse {
            events.push(Event::ReplicaOutOfUse { address: previous.address.clone(), reason });
        }
    }
    for replica in after.replicas.iter().filter(|replica| replica.is_in_use()) {
        if !before.replica(&replica.address).is_some_and(|previous| previous.is_in_use()) {
            events.push(Event::ReplicaInUse(replica.address.clone()));
        }
    }

    for sentinel in &after.sentinels {
        let address = &sentinel.address;
        match (before.get_sentinel_state(address), &sentinel.state) {
            (Some(SentinelState::Connected), SentinelState::Lost(_)) => {
                events.push(Event::SentinelLost(address.clone()));
            }
            (Some(SentinelState::Lost(_)), SentinelState::Connected) => {
                events.push(Event::SentinelBack(address.clone()));
            }
            _ => {}
        }
    }
    events
}
