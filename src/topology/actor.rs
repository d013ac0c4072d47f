//! The driver of `TopologyState`: it passes inputs, publishes snapshots, and runs the monitors.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::{Duration, Instant},
};

use actix::{
    Actor, ActorContext, ActorFuture, ActorFutureExt, AsyncContext, Context, Handler, Message,
    StreamHandler, WrapFuture,
};
use tokio::{
    sync::{broadcast, mpsc, watch},
    time::{sleep, timeout},
};
use tokio_stream::{
    StreamExt,
    wrappers::{UnboundedReceiverStream, WatchStream},
};

use super::{
    logger::TopologyLogger,
    node_monitor::NodeMonitor,
    probe::{ProbeRequest, ProbeTarget},
    registry::PoolRegistry,
    scheduler::{MIN_ROUND_INTERVAL, RoundStart},
    state::{Input, TopologyState},
};
use crate::{
    address::Address,
    error::Error,
    pool::{Dispatcher, Mailbox},
    routing::SharedState,
    sentinel::SentinelHandle,
    snapshot::{Event, Health, Topology},
    telemetry::TopologyMetrics,
};

/// The minimum interval between sentinel queries that `sentinel_query_signal` triggers.
const MIN_QUERY_INTERVAL: Duration = Duration::from_millis(250);

/// How often a client that makes calls reports activity.
const ACTIVITY_INTERVAL: Duration = Duration::from_secs(1);

const STALLED_WRITE_INTERVAL: Duration = Duration::from_millis(50);

/// The time that pools get to stop after `timeout`, when their last calls end.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_millis(250);

/// The actor that monitors the deployment, on the client's control thread.
///
/// Other actors can send it a [`Read`](crate::Read) or a [`Write`](crate::Write): see
/// [`Client::addr`](crate::Client::addr). It stops once the last client and address are dropped.
pub struct TopologyActor {
    pub(super) dispatcher: Arc<Dispatcher>,
    pools: PoolRegistry,
    state: TopologyState,
    logger: TopologyLogger,
    metrics: TopologyMetrics,
    /// Separate from the mailbox, so that a failover never queues behind user messages.
    inputs: mpsc::UnboundedSender<Input>,
    probe_requests: watch::Sender<Option<ProbeRequest>>,
    sentinels: Vec<(Address, SentinelHandle)>,
    monitors: Vec<(ProbeTarget, NodeMonitor)>,
    /// The earliest time for which a timer is set.
    timer_deadline: Option<Instant>,
    publisher: EventPublisher,
}

/// The channels for events and for the result of `Client::connect`.
pub(super) struct EventPublisher {
    pub(super) events: broadcast::Sender<Event>,
    pub(super) startup_result: watch::Sender<Option<Result<(), Error>>>,
}

impl TopologyActor {
    pub(super) fn new(
        dispatcher: Arc<Dispatcher>,
        publisher: EventPublisher,
        ctx: &mut Context<Self>,
    ) -> Self {
        let shared = dispatcher.shared();
        let (inputs, received) = mpsc::unbounded_channel();
        ctx.add_stream(UnboundedReceiverStream::new(received));
        actix_rt::spawn(forward_signals(Arc::clone(shared), inputs.clone()));
        Self {
            state: TopologyState::new(&shared.config, Instant::now()),
            logger: TopologyLogger::new(shared.config.master_name()),
            metrics: TopologyMetrics::new(shared.config.master_name()),
            dispatcher,
            pools: PoolRegistry::default(),
            inputs,
            probe_requests: watch::Sender::new(None),
            sentinels: Vec::new(),
            monitors: Vec::new(),
            timer_deadline: None,
            publisher,
        }
    }

    pub(super) fn advance(&mut self, input: Input, ctx: &mut Context<Self>) {
        let now = Instant::now();
        self.apply_input(input, now);
        if self.state.get_next_round_at(now) <= now {
            // `now` precedes `begin_round`, so the round's offset covers every write before `now`.
            let round_start = RoundStart { round: self.dispatcher.shared().begin_round(), at: now };
            self.apply_input(Input::RoundStarted(round_start), now);
            self.probe_requests.send_replace(Some(self.state.build_probe_request(round_start)));
        }
        self.reconcile_monitors();
        self.schedule_timer(now, ctx);
    }

    fn apply_input(&mut self, input: Input, now: Instant) {
        let step = self.state.step(input, now);
        let shared = self.dispatcher.shared();
        let before = shared.topology();
        // Published first, so that the receiver of an event finds the snapshot that it describes.
        shared.publish(step.topology.clone());
        self.pools.apply_topology(&step.topology);
        shared.set_idle(self.state.is_idle());
        if step.needs_sentinel_query {
            shared.sentinel_query_signal.notify();
        }
        self.logger.log_step(&before, &step);
        self.metrics.record(&step.topology, &step.events);
        for event in step.events {
            // This fails only if every client has been dropped.
            let _ = self.publisher.events.send(event);
        }
        if self.publisher.startup_result.borrow().is_none()
            && let Some(result) = self.state.get_startup_result()
        {
            self.publisher.startup_result.send_replace(Some(result.clone()));
        }
    }

    /// Starts and stops sentinel actors and node monitors to match the state.
    fn reconcile_monitors(&mut self) {
        let shared = self.dispatcher.shared();
        reconcile(&mut self.monitors, self.state.list_targets(), |target| {
            NodeMonitor::start(
                Arc::clone(shared),
                target,
                self.probe_requests.subscribe(),
                self.inputs.clone(),
            )
        });
        let Some(master_name) = shared.config.master_name() else { return };
        reconcile(&mut self.sentinels, self.state.list_sentinels(), |address| {
            let (inputs, source) = (self.inputs.clone(), address.clone());
            let send_update =
                move |update| drop(inputs.send(Input::Sentinel(source.clone(), update)));
            let name = self.state.get_dns_name(&address).cloned();
            SentinelHandle::start(
                Arc::clone(shared),
                address,
                name,
                Arc::clone(master_name),
                send_update,
            )
        });
    }

    /// An obsolete timer is not cancelled, because an extra `Input::Deadline` has no effect.
    fn schedule_timer(&mut self, now: Instant, ctx: &mut Context<Self>) {
        self.timer_deadline.take_if(|scheduled| *scheduled <= now);
        let next_round_at = self.state.get_next_round_at(now);
        let deadline =
            self.state.get_deadline(now).map_or(next_round_at, |it| it.min(next_round_at));
        if self.timer_deadline.is_none_or(|scheduled| deadline < scheduled) {
            self.timer_deadline = Some(deadline);
            ctx.run_later(deadline - now, |actor, ctx| actor.advance(Input::Deadline, ctx));
        }
    }

    /// All signals raised during `delay` result in one query at its end.
    fn wait_for_query_signal(&self, delay: Duration, ctx: &mut Context<Self>) {
        let shared = Arc::clone(self.dispatcher.shared());
        let signal = async move {
            sleep(delay).await;
            shared.sentinel_query_signal.notified().await;
        };
        ctx.spawn(signal.into_actor(self).map(|(), actor, ctx| {
            actor.sentinels.iter().for_each(|(_, sentinel)| sentinel.query());
            actor.wait_for_query_signal(MIN_QUERY_INTERVAL, ctx);
        }));
    }
}

/// Turns the data path's signals into inputs. Only a waiting read is not rate-limited.
async fn forward_signals(shared: Arc<SharedState>, inputs: mpsc::UnboundedSender<Input>) {
    let activity = async {
        while inputs.send(Input::Activity).is_ok() {
            sleep(ACTIVITY_INTERVAL).await;
            shared.wait_for_activity().await;
        }
    };
    let probe_requests = async {
        loop {
            shared.probe_signal.notified().await;
            let Ok(()) = inputs.send(Input::ProbeRequested) else { return };
            sleep(MIN_ROUND_INTERVAL).await;
        }
    };
    let waiting_reads = async {
        let mut reads = WatchStream::new(shared.subscribe_to_waiting_reads()).filter_map(|it| it);
        while let Some(started_at) = reads.next().await {
            let Ok(()) = inputs.send(Input::ReadWaiting(started_at)) else { return };
        }
    };
    let stalled_writes = async {
        let mut receiver = shared.stalled_write.subscribe();
        while receiver.changed().await.is_ok() {
            let write = receiver.borrow_and_update().clone();
            if write.is_some_and(|write| inputs.send(Input::WriteStalled(write)).is_err()) {
                return;
            }
            sleep(STALLED_WRITE_INTERVAL).await;
        }
    };
    tokio::join!(activity, probe_requests, waiting_reads, stalled_writes);
}

fn reconcile<K: Clone + PartialEq, V>(
    active: &mut Vec<(K, V)>,
    desired: impl Iterator<Item = K> + Clone,
    mut start: impl FnMut(K) -> V,
) {
    active.retain(|(key, _)| desired.clone().any(|desired| desired == *key));
    for key in desired {
        if active.iter().all(|(active, _)| *active != key) {
            active.push((key.clone(), start(key)));
        }
    }
}

impl Actor for TopologyActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        self.advance(Input::Deadline, ctx);
        self.wait_for_query_signal(Duration::ZERO, ctx);
        // Sent through the mailbox, so that queued messages are dispatched first.
        ctx.spawn(AddressesDropped.map(|(), _, ctx| ctx.address().do_send(Shutdown)));
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        let shared = self.dispatcher.shared();
        let last = Topology::clone(&shared.topology());
        shared.publish(Topology { health: Health::Down(Error::closed()), closing: true, ..last });
    }
}

impl StreamHandler<Input> for TopologyActor {
    fn handle(&mut self, input: Input, ctx: &mut Context<Self>) {
        self.advance(input, ctx);
    }
}

impl StreamHandler<Arc<Mailbox>> for TopologyActor {
    fn handle(&mut self, pool: Arc<Mailbox>, _: &mut Context<Self>) {
        self.pools.register(pool, &self.dispatcher.shared().topology());
    }
}

/// Completes when no `Addr` remains. Dropping the last one wakes the actor, which polls this.
struct AddressesDropped;

impl ActorFuture<TopologyActor> for AddressesDropped {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        _: &mut TopologyActor,
        ctx: &mut Context<TopologyActor>,
        _: &mut task::Context<'_>,
    ) -> Poll<()> {
        if ctx.connected() { Poll::Pending } else { Poll::Ready(()) }
    }
}

pub(super) struct Shutdown;

impl Message for Shutdown {
    type Result = ();
}

impl Handler<Shutdown> for TopologyActor {
    type Result = ();

    /// Monitoring continues while the pools complete their accepted requests.
    fn handle(&mut self, _: Shutdown, ctx: &mut Context<Self>) {
        let shared = Arc::clone(self.dispatcher.shared());
        if shared.topology().closing {
            return;
        }
        self.advance(Input::Closing, ctx);
        let limit = shared.config.timeout.saturating_add(SHUTDOWN_GRACE_PERIOD);
        let drained = async move { timeout(limit, shared.wait_until_stopped()).await };
        ctx.spawn(drained.into_actor(self).map(|_, _, ctx| ctx.stop()));
    }
}
