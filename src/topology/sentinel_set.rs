//! Which sentinels to connect to, and the latest report of each.

use std::time::{Duration, Instant};

use super::identity::DeploymentIdentity;
use crate::{
    address::{Address, RunId},
    error::{Error, ErrorKind},
    sentinel::{ListedNode, Liveness, Report},
    snapshot::{Sentinel, SentinelState},
};

/// How long a discovered sentinel is retried after it last reported, or was listed as up.
const RETENTION_PERIOD: Duration = Duration::from_secs(30);

/// The configured sentinels, then the discovered ones.
pub(super) struct SentinelSet {
    members: Vec<Member>,
    identity: DeploymentIdentity,
    /// A master has been selected, so `identity` no longer follows the plurality of reports.
    is_identity_established: bool,
}

struct Member {
    address: Address,
    is_configured: bool,
    /// The DNS name that resolved to `address`, if it was discovered that way.
    dns_name: Option<Address>,
    /// The id in its last report, or in the other sentinels' lists.
    id: Option<RunId>,
    /// False while it is only listed as down. Sentinels list dead peers indefinitely.
    is_confirmed: bool,
    last_seen_at: Instant,
    connection: ConnectionState,
    /// Its report is about another deployment.
    is_foreign: bool,
}

enum ConnectionState {
    Connecting,
    Connected(LatestReport),
    Lost(Error),
}

/// The latest report of a reachable sentinel, and when it was received.
pub(super) struct LatestReport {
    pub(super) report: Report,
    pub(super) at: Instant,
}

impl Member {
    fn new(address: Address, is_configured: bool, now: Instant) -> Self {
        Self {
            address,
            is_configured,
            dns_name: None,
            id: None,
            is_confirmed: is_configured,
            last_seen_at: now,
            connection: ConnectionState::Connecting,
            is_foreign: false,
        }
    }

    /// Whether the configuration names it, directly or through DNS.
    fn is_seed(&self) -> bool {
        self.is_configured || self.dns_name.is_some()
    }

    fn get_unfiltered_report(&self) -> Option<&LatestReport> {
        match &self.connection {
            ConnectionState::Connected(latest) => Some(latest),
            ConnectionState::Connecting | ConnectionState::Lost(_) => None,
        }
    }

    fn get_report(&self) -> Option<&LatestReport> {
        self.get_unfiltered_report().filter(|_| !self.is_foreign)
    }
}

impl SentinelSet {
    pub(super) fn new(configured: &[Address], now: Instant) -> Self {
        let mut members = Vec::<Member>::new();
        for address in configured {
            if members.iter().all(|member| member.address != *address) {
                members.push(Member::new(address.clone(), true, now));
            }
        }
        Self { members, identity: DeploymentIdentity::default(), is_identity_established: false }
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = &Address> + Clone {
        self.members.iter().map(|member| &member.address)
    }

    /// One report for each reachable sentinel of this deployment, however many addresses it has.
    pub(super) fn list_reports(&self) -> Vec<&LatestReport> {
        self.members
            .iter()
            .filter(|it| self.is_primary(it))
            .filter_map(Member::get_report)
            .collect()
    }

    /// The latest report from `address`, if that is its sentinel's primary address.
    pub(super) fn get_report(&self, address: &Address) -> Option<&Report> {
        let member = self.members.iter().find(|member| member.address == *address)?;
        member.get_report().filter(|_| self.is_primary(member)).map(|latest| &latest.report)
    }

    pub(super) fn get_dns_name(&self, address: &Address) -> Option<&Address> {
        self.members.iter().find(|member| member.address == *address)?.dns_name.as_ref()
    }

    pub(super) fn contains_id(&self, id: &RunId) -> bool {
        self.members.iter().any(|member| member.id.as_ref() == Some(id))
    }

    pub(super) fn are_all_attempted(&self) -> bool {
        !self.members.iter().any(|member| matches!(member.connection, ConnectionState::Connecting))
    }

    pub(super) fn apply_report(
        &mut self,
        address: &Address,
        report: Report,
        has_master: bool,
        now: Instant,
    ) {
        self.is_identity_established = has_master;
        let Some(member) = self.find_member_mut(address) else { return };
        if !member.is_configured && member.id.as_ref().is_some_and(|id| *id != report.id) {
            let cause =
                "its id differs from the one that the other sentinels list for this address";
            let error = Error::new(ErrorKind::ConnectionLost, cause).with_node(address);
            member.connection = ConnectionState::Lost(error);
            return;
        }
        let is_first = member.get_report().is_none();
        let peers = report.peers.clone();
        member.id = Some(report.id.clone());
        (member.is_confirmed, member.last_seen_at) = (true, now);
        member.connection = ConnectionState::Connected(LatestReport { report, at: now });
        self.update_identity();
        if self.find_member_mut(address).is_none_or(|member| member.is_foreign) {
            return;
        }

        for peer in peers {
            if peer.liveness != Liveness::Down {
                self.record_live_peer(peer, now);
            } else if is_first {
                // The reporting sentinel may be the partitioned one, so these get one attempt.
                self.add_discovered(peer.address, peer.id, now);
            }
        }
        self.remove_obsolete(now);
    }

    pub(super) fn add_resolved(&mut self, name: &Address, addresses: Vec<Address>, now: Instant) {
        for address in addresses {
            if self.find_member_mut(&address).is_none() {
                let dns_name = Some(name.clone());
                self.members.push(Member { dns_name, ..Member::new(address, false, now) });
            }
        }
    }

    pub(super) fn mark_lost(&mut self, address: &Address, error: Error) {
        if let Some(member) = self.find_member_mut(address) {
            member.connection = ConnectionState::Lost(error);
        }
    }

    /// Applies a `+sdown` event before the report that it triggers arrives.
    pub(super) fn mark_replica_down(&mut self, address: &Address, replica: &Address) {
        if let Some(member) = self.find_member_mut(address)
            && let ConnectionState::Connected(LatestReport { report, .. }) = &mut member.connection
            && let Some(entry) = report.replicas.iter_mut().find(|it| it.address == *replica)
        {
            entry.liveness = Liveness::Down;
        }
    }

    /// Omits unconfirmed sentinels, and unreachable second addresses of configured ones.
    pub(super) fn build_snapshot(&self) -> Vec<Sentinel> {
        let is_unreachable_alias = |member: &Member| {
            let mut configured = self.members.iter().filter(|other| other.is_configured);
            !member.is_configured
                && member.get_report().is_none()
                && configured.any(|other| other.id.is_some() && other.id == member.id)
        };
        let visible = self.members.iter().filter(|it| it.is_confirmed && !is_unreachable_alias(it));
        visible
            .map(|it| Sentinel { address: it.address.clone(), state: self.get_state(it) })
            .collect()
    }

    fn get_state(&self, member: &Member) -> SentinelState {
        match &member.connection {
            ConnectionState::Connected(_) if !member.is_foreign => SentinelState::Connected,
            ConnectionState::Connected(LatestReport { report, .. })
                if self.is_identity_established || self.are_all_attempted() =>
            {
                let cause = format!(
                    "it monitors another deployment under this master name (master {}), and is \
                     ignored; check the configured sentinel addresses",
                    report.master
                );
                SentinelState::Lost(Error::new(ErrorKind::Config, cause).with_node(&member.address))
            }
            ConnectionState::Connecting | ConnectionState::Connected(_) => {
                SentinelState::Connecting
            }
            ConnectionState::Lost(error) => SentinelState::Lost(error.clone()),
        }
    }

    fn update_identity(&mut self) {
        let seeds = self.members.iter().filter(|member| member.is_seed());
        let votes = seeds.clone().filter_map(Member::get_unfiltered_report);
        let votes: Vec<_> = votes.map(|latest| &latest.report).collect();
        let reports = self.members.iter().filter_map(Member::get_unfiltered_report);
        let reports: Vec<_> = reports.map(|latest| &latest.report).collect();
        if self.is_identity_established {
            self.identity.update(&votes, seeds.count(), &reports);
        } else {
            self.identity = DeploymentIdentity::select(&votes, &reports);
        }
        self.members.retain_mut(|member| {
            let latest = member.get_unfiltered_report();
            member.is_foreign = latest.is_some_and(|it| !self.identity.matches(&it.report));
            member.is_seed() || !member.is_foreign
        });
    }

    fn find_member_mut(&mut self, address: &Address) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.address == *address)
    }

    /// The first member that is connected to the sentinel with this `id`.
    fn find_primary(&self, id: Option<&RunId>) -> Option<&Member> {
        self.members.iter().find(|it| it.get_unfiltered_report().is_some() && it.id.as_ref() == id)
    }

    fn is_primary(&self, member: &Member) -> bool {
        self.find_primary(member.id.as_ref()).is_some_and(|first| first.address == member.address)
    }

    fn add_discovered(&mut self, address: Address, id: Option<RunId>, now: Instant) {
        if self.find_primary(id.as_ref()).is_none() && self.find_member_mut(&address).is_none() {
            self.members.push(Member { id, ..Member::new(address, false, now) });
        }
    }

    fn record_live_peer(&mut self, peer: ListedNode, now: Instant) {
        self.add_discovered(peer.address.clone(), peer.id.clone(), now);
        let member = self.find_member_mut(&peer.address);
        if let Some(member) = member.filter(|it| it.get_unfiltered_report().is_none()) {
            (member.id, member.is_confirmed, member.last_seen_at) = (peer.id, true, now);
        }
    }

    /// Runs only on a report, so nothing is removed while no sentinel is reachable.
    fn remove_obsolete(&mut self, now: Instant) {
        let is_needed = |member: &Member| match self.find_primary(member.id.as_ref()) {
            _ if member.is_configured => true,
            Some(primary) => primary.address == member.address,
            None => now.duration_since(member.last_seen_at) < RETENTION_PERIOD,
        };
        let mut needed = self.members.iter().map(is_needed).collect::<Vec<_>>().into_iter();
        self.members.retain(|_| needed.next() == Some(true));
    }
}
