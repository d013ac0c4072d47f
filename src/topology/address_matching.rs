//! Matches Sentinel's replica addresses to the master's.
//!
//! Sentinel copies them from the master, so they are normally equal. They differ when Sentinel
//! resolves or announces host names, and for a former master that was configured by another
//! address.

use std::collections::BTreeSet;

use super::replica_status::ReplicaStatus;
use crate::{address::Address, snapshot::MasterInfo};

/// Sets each status's `listed_as`. A replica without a match keeps its previous value.
pub(super) fn match_master_addresses(statuses: &mut [ReplicaStatus], info: &MasterInfo) {
    for status in statuses.iter_mut().filter(|status| !status.has_exact_match) {
        if info.lists_replica(&status.address) {
            status.has_exact_match = true;
            status.set_listed_as(vec![status.address.clone()]);
        }
    }
    for index in 0..statuses.len() {
        if is_unmatched(&statuses[index]) {
            let candidates = list_candidates(&statuses[index], statuses, info);
            if !candidates.is_empty() {
                statuses[index].set_listed_as(candidates);
            }
        }
    }
}

fn is_unmatched(status: &ReplicaStatus) -> bool {
    !status.has_exact_match && status.is_attached()
}

fn list_candidates(
    status: &ReplicaStatus,
    all: &[ReplicaStatus],
    info: &MasterInfo,
) -> Vec<Address> {
    let identified = all.iter().filter(|other| other.has_exact_match && other.run_id.is_some());
    let find_alias =
        |of: &ReplicaStatus| identified.clone().find(|other| other.run_id == of.run_id);
    if let Some(alias) = find_alias(status) {
        return vec![alias.address.clone()];
    }
    let mut candidates: Vec<_> = info.online_replicas().map(|it| it.address.clone()).collect();
    candidates.retain(|address| identified.clone().all(|other| other.address != *address));

    // With more processes than entries, one of them replicates through another replica.
    let unmatched = all.iter().filter(|other| is_unmatched(other) && find_alias(other).is_none());
    if unmatched.map(|other| &other.run_id).collect::<BTreeSet<_>>().len() > candidates.len() {
        return Vec::new();
    }
    let has_same_port = |address: &Address| address.port() == status.address.port();
    if candidates.iter().any(has_same_port) {
        candidates.retain(has_same_port);
    }
    candidates
}
