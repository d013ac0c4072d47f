//! The supervised actor that keeps one sentinel connected.

use std::{rc::Rc, sync::Arc, time::Duration};

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, Supervised,
    Supervisor, WrapFuture,
};
use tokio::time::{Instant, sleep};

use super::{
    SentinelUpdate,
    monitor::{POLL_INTERVAL, SentinelMonitor},
};
use crate::{address::Address, routing::SharedState, telemetry, transport::Backoff};

/// Keeps a `SentinelActor` running until it is dropped.
pub(crate) struct SentinelHandle(Addr<SentinelActor>);

impl SentinelHandle {
    pub(crate) fn start(
        shared: Arc<SharedState>,
        address: Address,
        name: Option<Address>,
        master_name: Arc<str>,
        send_update: impl Fn(SentinelUpdate) + 'static,
    ) -> Self {
        let backoff = Backoff::with_max_delay(shared.config.sentinel_retry);
        let monitor = Rc::new(SentinelMonitor::new(
            shared,
            address,
            name,
            master_name,
            Box::new(send_update),
        ));
        Self(Supervisor::start(|_| SentinelActor {
            monitor,
            backoff,
            restart_delay: Duration::ZERO,
        }))
    }

    /// Requests a report before the next poll.
    pub(crate) fn query(&self) {
        self.0.do_send(Query);
    }
}

impl Drop for SentinelHandle {
    /// The actor handles this after its only `Addr` is dropped, so the supervisor does not restart
    /// it.
    fn drop(&mut self) {
        self.0.do_send(Stop);
    }
}

/// Stops when its connection is lost. The supervisor restarts it immediately, so it applies the
/// backoff itself.
struct SentinelActor {
    monitor: Rc<SentinelMonitor>,
    backoff: Backoff,
    restart_delay: Duration,
}

impl Actor for SentinelActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        let (monitor, restart_delay) = (Rc::clone(&self.monitor), self.restart_delay);
        let run = async move {
            // Even a sleep of zero lasts until the timer's next millisecond.
            if !restart_delay.is_zero() {
                sleep(restart_delay).await;
            }
            monitor.run().await
        };
        ctx.spawn(run.into_actor(self).map(|connected_at: Option<Instant>, actor, ctx| {
            // A connection that fails immediately must not reset the backoff.
            if connected_at.is_some_and(|since| since.elapsed() >= POLL_INTERVAL) {
                actor.backoff.reset();
            }
            ctx.stop();
        }));
    }
}

impl Supervised for SentinelActor {
    fn restarting(&mut self, _: &mut Context<Self>) {
        self.restart_delay = self.backoff.next_delay();
        telemetry::count_sentinel_restart(&self.monitor.address);
    }
}

struct Query;

impl Message for Query {
    type Result = ();
}

impl Handler<Query> for SentinelActor {
    type Result = ();

    fn handle(&mut self, _: Query, _: &mut Context<Self>) {
        self.monitor.query_signal.notify();
    }
}

struct Stop;

impl Message for Stop {
    type Result = ();
}

impl Handler<Stop> for SentinelActor {
    type Result = ();

    fn handle(&mut self, _: Stop, ctx: &mut Context<Self>) {
        ctx.stop();
    }
}
