//! The two documented limits of the guarantees, decided from the model and not from a client's
//! view.
//!
//! - A write can be lost if Sentinel promotes a replica that was out of sync.
//! - A client that cannot reach the current master can read stale data.

use std::{
    array,
    time::{Duration, Instant},
};

use super::{
    Simulation,
    clock::millis,
    coverage::Counter,
    history::{CallRecord, WriteId},
    network::{CLIENT_COUNT, Host, NODE_COUNT, SENTINEL_COUNT},
    node::{Entry, list_values},
    sentinel::MAJORITY,
};

/// The longest that a client takes to reconnect to a host that has become reachable.
const RECONNECT_TIME: Duration = millis(1300);

#[derive(Default)]
pub(super) struct Limits {
    promotions: Vec<Promotion>,
    /// By master, then by replica.
    last_out_of_sync_at: [[Option<Instant>; NODE_COUNT]; NODE_COUNT],
    isolations: Vec<Isolation>,
}

struct Promotion {
    node: usize,
    log: Vec<Entry>,
    has_lost_data: bool,
}

/// A period in which a client could not reach the current master or learn its address, or had no
/// connection to the leader of a failover.
struct Isolation {
    client: usize,
    since: Instant,
    until: Option<Instant>,
}

/// The state of the deployment from a write's last execution to its acknowledgement.
#[derive(Clone, Copy, Default)]
pub(super) struct Acknowledgement {
    /// How many promotions there had been once the write's master was promoted.
    promotion_count: usize,
    out_of_sync: [bool; NODE_COUNT],
}

impl Acknowledgement {
    pub(super) fn merge(&mut self, later: Self) {
        self.promotion_count = later.promotion_count;
        self.out_of_sync = array::from_fn(|it| self.out_of_sync[it] || later.out_of_sync[it]);
    }
}

impl Simulation {
    pub(super) fn record_promotion(&mut self, node: usize) {
        let (log, has_lost_data) = (self.nodes[node].log.clone(), self.nodes[node].has_lost_data);
        self.coverage.add(Counter::Promotions, 1);
        self.coverage
            .add(Counter::SecondPromotions, usize::from(self.limits.promotions.len() == 1));
        self.limits.promotions.push(Promotion { node, log, has_lost_data });
    }

    /// Call periodically, when a fault starts or ends, and when the current master changes.
    pub(super) fn update_limits(&mut self) {
        (0..NODE_COUNT).for_each(|master| self.update_out_of_sync(master));
        let master = self.get_current_master();
        for client in 0..CLIENT_COUNT {
            let can_reach = |host| self.can_reach(Host::Client(client), host);
            let mut informed =
                (0..SENTINEL_COUNT).filter(|it| self.sentinels[*it].master == master);
            let is_isolated = !can_reach(Host::Node(master))
                || !informed.any(|it| can_reach(Host::Sentinel(it)))
                || self.sentinels.iter().zip(&self.clients[client].control.sentinel_monitors).any(
                    |(sentinel, monitor)| sentinel.is_failing_over() && !monitor.is_subscribed,
                );
            let isolations = &mut self.limits.isolations;
            match isolations.iter_mut().find(|it| it.client == client && it.until.is_none()) {
                Some(isolation) if !is_isolated => isolation.until = Some(self.now),
                None if is_isolated => {
                    isolations.push(Isolation { client, since: self.now, until: None })
                }
                Some(_) | None => {}
            }
        }
    }

    fn update_out_of_sync(&mut self, master: usize) {
        for replica in (0..NODE_COUNT).filter(|it| *it != master) {
            if self.nodes[master].is_master() && self.is_out_of_sync(master, replica) {
                self.limits.last_out_of_sync_at[master][replica] = Some(self.now);
            }
        }
    }

    /// A replica is out of sync if it is stopped, if it has yet to synchronize, or if it has
    /// stalled for `max_lag` and a majority of sentinels has reached the master since the stall
    /// began.
    fn is_out_of_sync(&self, master: usize, replica: usize) -> bool {
        let (node, replica_node) = (&self.nodes[master], &self.nodes[replica]);
        let link = node.downstreams[replica].as_ref().filter(|it| it.acked_offset > 0);
        let Some(link) = link.filter(|_| !replica_node.is_stopped && !replica_node.has_lost_data)
        else {
            return true;
        };
        let behind_since = node.log.get(link.acked_offset).map(|entry| entry.created_at);
        behind_since.into_iter().chain(link.disconnected_at).min().is_some_and(|since| {
            let sentinels = self.sentinels.iter().filter(|it| it.master == master);
            let contact_count = sentinels.filter(|it| it.nodes[master].replied_at > since).count();
            self.now > since + self.config.max_lag && contact_count >= MAJORITY
        })
    }

    /// A replica that has caught up counts as in sync after `max_lag`.
    pub(super) fn describe_acknowledgement(&mut self, master: usize) -> Acknowledgement {
        self.update_out_of_sync(master);
        let promotion_index = self.limits.promotions.iter().rposition(|it| it.node == master);
        let is_recent =
            |at: Option<Instant>| at.is_some_and(|at| self.now < at + self.config.max_lag);
        Acknowledgement {
            promotion_count: promotion_index.map_or(0, |index| index + 1),
            out_of_sync: self.limits.last_out_of_sync_at[master].map(is_recent),
        }
    }

    /// Whether a later master was promoted without the write, while it was out of sync.
    pub(super) fn is_loss_permitted(&self, id: WriteId) -> bool {
        let write = &self.history[id];
        let Acknowledgement { promotion_count, out_of_sync } = write.acknowledgement;
        self.limits.promotions[promotion_count..].iter().any(|promotion| {
            (out_of_sync[promotion.node] || promotion.has_lost_data)
                && !list_values(&promotion.log, write.key).any(|it| it == id)
        })
    }

    /// Whether `read` started in an isolation that began before a write was acknowledged.
    pub(super) fn is_stale_read_permitted(
        &self,
        read: &CallRecord,
        acknowledged_at: Instant,
    ) -> bool {
        self.limits.isolations.iter().any(|isolation| {
            isolation.client == read.client
                && isolation.since <= acknowledged_at
                && isolation.until.is_none_or(|until| read.started_at < until + RECONNECT_TIME)
        })
    }
}
