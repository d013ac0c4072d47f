//! Distinguishes this deployment's sentinels from those of another with the same master name, as
//! when a configured address has been reassigned.

use std::collections::BTreeSet;

use crate::{
    address::{Address, RunId},
    sentinel::{Liveness, Report},
};

/// The sentinels and data nodes of one deployment.
#[derive(Default)]
pub(super) struct DeploymentIdentity {
    sentinel_ids: BTreeSet<RunId>,
    nodes: BTreeSet<Address>,
}

impl DeploymentIdentity {
    /// Whether `report` shares a sentinel or a data node with this deployment.
    pub(super) fn matches(&self, report: &Report) -> bool {
        list_sentinel_ids(report).any(|id| self.sentinel_ids.contains(id))
            || list_nodes(report).any(|node| self.nodes.contains(node))
    }

    /// The deployment of `seeds`, and of all `reports` that are transitively related to them.
    fn from_reports<'a>(
        seeds: impl IntoIterator<Item = &'a Report>,
        reports: &[&'a Report],
    ) -> Self {
        let mut identity = Self::default();
        let (mut related, mut remaining) = (Vec::from_iter(seeds), reports.to_vec());
        while let Some(report) = related.pop() {
            identity.sentinel_ids.extend(list_sentinel_ids(report).cloned());
            identity.nodes.extend(list_nodes(report).cloned());
            related.extend(remaining.extract_if(.., |other| identity.matches(other)));
        }
        identity
    }

    /// The deployment at the most configured addresses, or none in a tie. `votes` are the reports
    /// from those addresses.
    pub(super) fn select(votes: &[&Report], reports: &[&Report]) -> Self {
        let candidates = votes.iter().map(|vote| Self::from_reports([*vote], reports));
        let Some(best) = candidates.max_by_key(|candidate| candidate.count_matches(votes)) else {
            return Self::from_reports(reports.first().copied(), reports);
        };
        let mut others = votes.iter().filter(|vote| !best.matches(vote));
        let is_tied = others.any(|vote| {
            Self::from_reports([*vote], reports).count_matches(votes) == best.count_matches(votes)
        });
        if is_tied { Self::default() } else { best }
    }

    /// Follows changes of membership. Another deployment replaces this one only if it has a
    /// majority of the `configured_count` addresses, and a single sentinel never overrides
    /// reachable ones.
    pub(super) fn update(
        &mut self,
        votes: &[&Report],
        configured_count: usize,
        reports: &[&Report],
    ) {
        let own: Vec<_> = reports.iter().copied().filter(|report| self.matches(report)).collect();
        if own.len() < reports.len() {
            let challenger = Self::select(votes, reports);
            let vote_count = challenger.count_matches(votes);
            if vote_count > configured_count / 2 && (vote_count > 1 || own.is_empty()) {
                *self = challenger;
                return;
            }
        }
        if !own.is_empty() {
            *self = Self::from_reports(own, reports);
        }
    }

    fn count_matches(&self, reports: &[&Report]) -> usize {
        reports.iter().filter(|report| self.matches(report)).count()
    }
}

fn list_sentinel_ids(report: &Report) -> impl Iterator<Item = &RunId> {
    report.peers.iter().filter_map(|peer| peer.id.as_ref()).chain([&report.id])
}

/// Omits replicas that are down, whose addresses may have been reassigned.
fn list_nodes(report: &Report) -> impl Iterator<Item = &Address> {
    let replicas = report.replicas.iter().filter(|replica| replica.liveness != Liveness::Down);
    replicas.map(|replica| &replica.address).chain([&report.master])
}
