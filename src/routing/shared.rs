//! The state that the control thread publishes and every other thread reads.

use std::{
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use arc_swap::{ArcSwap, Cache};
use tokio::sync::{Notify, watch};

use super::WrittenKeys;
use crate::{
    config::Config,
    snapshot::{ProbeRound, StalledWrite, Term, Topology},
};

/// One per client. Only the `TopologyActor` publishes snapshots and starts probe rounds.
pub(crate) struct SharedState {
    pub(crate) config: Config,
    /// Requests an immediate sentinel query, as after an error from the master.
    pub(crate) sentinel_query_signal: Signal,
    /// Requests an early probe round, for a read that finds no readable replica.
    pub(crate) probe_signal: Signal,
    pub(crate) written_keys: WrittenKeys,
    /// Set by a connection whose `WAIT` has timed out.
    pub(crate) stalled_write: watch::Sender<Option<StalledWrite>>,
    /// When the latest read began that waits for a replica on probation.
    waiting_read: watch::Sender<Option<Instant>>,
    probation_changes: watch::Sender<()>,
    /// Zero for `None`.
    subscribed_term: AtomicU64,
    has_activity: AtomicBool,
    activity_signal: Signal,
    is_idle: AtomicBool,
    eviction_warning: Once,
    topology: Arc<ArcSwap<Topology>>,
    changes: watch::Sender<()>,
}

/// A cache of the latest snapshot that costs one atomic load to revalidate.
pub(crate) type TopologyCache = Cache<Arc<ArcSwap<Topology>>, Arc<Topology>>;

/// A request to the `TopologyActor` that bypasses its mailbox. Concurrent requests are coalesced.
#[derive(Default)]
pub(crate) struct Signal(Notify);

impl Signal {
    pub(crate) fn notify(&self) {
        self.0.notify_one();
    }

    pub(crate) async fn notified(&self) {
        self.0.notified().await;
    }
}

impl SharedState {
    pub(crate) fn new(config: Config) -> Self {
        Self {
            config,
            sentinel_query_signal: Signal::default(),
            probe_signal: Signal::default(),
            written_keys: WrittenKeys::new(),
            stalled_write: watch::Sender::new(None),
            waiting_read: watch::Sender::new(None),
            probation_changes: watch::Sender::new(()),
            subscribed_term: AtomicU64::new(0),
            has_activity: AtomicBool::new(true),
            activity_signal: Signal::default(),
            is_idle: AtomicBool::new(false),
            eviction_warning: Once::new(),
            topology: Arc::new(ArcSwap::from_pointee(Topology::unknown())),
            changes: watch::Sender::new(()),
        }
    }

    pub(crate) fn topology(&self) -> Arc<Topology> {
        self.topology.load_full()
    }

    pub(crate) fn topology_cache(&self) -> TopologyCache {
        Cache::new(Arc::clone(&self.topology))
    }

    /// Fires when a snapshot is not equivalent to the previous one.
    ///
    /// Every owner of a socket holds a receiver, and drops it when it has stopped after
    /// `Topology::closing`. [`Self::wait_until_stopped`] relies on that.
    pub(crate) fn subscribe_to_changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) async fn wait_until_stopped(&self) {
        self.changes.closed().await;
    }

    pub(crate) fn publish(&self, topology: Topology) {
        let topology = Arc::new(topology);
        let previous = self.topology.swap(Arc::clone(&topology));
        if !previous.is_equivalent_to(&topology) {
            self.changes.send_replace(());
        }
        if !previous.has_same_probation_cutoffs(&topology) {
            self.probation_changes.send_replace(());
        }
    }

    /// Fires when a read that waits for a replica on probation may be able to continue.
    pub(crate) fn subscribe_to_probation_changes(&self) -> watch::Receiver<()> {
        self.probation_changes.subscribe()
    }

    pub(crate) fn subscribe_to_waiting_reads(&self) -> watch::Receiver<Option<Instant>> {
        self.waiting_read.subscribe()
    }

    /// Requests a probe round after `started_at`, as soon as the previous one has been answered.
    pub(crate) fn record_waiting_read(&self, started_at: Instant) {
        self.waiting_read.send_if_modified(|latest| {
            let is_later = *latest < Some(started_at);
            *latest = Some(started_at).max(*latest);
            is_later
        });
    }

    /// Logs at most one warning per client. An evicted record lets a write execute twice.
    pub(crate) fn warn_if_master_can_evict(&self) {
        let warning = &self.eviction_warning;
        if !warning.is_completed() && self.topology.load().master_can_evict() {
            warning.call_once(|| {
                log::warn!(
                    "the master can evict keys, which breaks idempotency keys: \
                     set maxmemory-policy=noeviction"
                );
            });
        }
    }

    /// The latest master that the subscribers have moved to. `None` without subscribers.
    #[inline]
    pub(crate) fn get_subscribed_term(&self) -> Option<Term> {
        Some(Term(self.subscribed_term.load(Relaxed))).filter(|term| *term != Term::default())
    }

    pub(crate) fn set_subscribed_term(&self, term: Option<Term>) {
        self.subscribed_term.store(term.unwrap_or_default().0, Relaxed);
    }

    /// Records that the client has made a call.
    pub(crate) fn record_activity(&self) {
        // Written about once per second, so that the cache line stays shared.
        if !self.has_activity.load(Relaxed) {
            self.has_activity.store(true, Relaxed);
            self.activity_signal.notify();
        }
    }

    /// Waits for the next call to [`Self::record_activity`].
    pub(crate) async fn wait_for_activity(&self) {
        self.has_activity.store(false, Relaxed);
        self.activity_signal.notified().await;
    }

    /// Whether the client has made no recent call, and the master is stable.
    pub(crate) fn is_idle(&self) -> bool {
        self.is_idle.load(Relaxed)
    }

    pub(crate) fn set_idle(&self, is_idle: bool) {
        if self.is_idle() != is_idle {
            self.is_idle.store(is_idle, Relaxed);
        }
    }

    /// Must precede the round's probe of the master, so that the offset covers
    /// every write marked with this round.
    pub(crate) fn begin_round(&self) -> ProbeRound {
        self.written_keys.begin_round()
    }
}
