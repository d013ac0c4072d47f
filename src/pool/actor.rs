//! The actor that pipelines a mailbox's requests on one connection.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    thread,
};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context, Handler, Message};
use actix_rt::ArbiterHandle;

use super::{Dispatcher, Mailbox, hedging, host};
use crate::{
    delivery::{ConnectionMode, Request, Tracker},
    driver::{AsyncDriver, ConnectionDriver},
};

/// The batch buffers keep this capacity after a burst.
const IDLE_CAPACITY: usize = 2048;

/// Runs a [`Pool`] on an arbiter.
pub(super) struct PoolActor(Option<Box<Pool>>);

/// The part of a pool that can move to another thread.
pub(super) struct Pool {
    pub(super) dispatcher: Arc<Dispatcher>,
    pub(super) mailbox: Arc<Mailbox>,
    /// Empty between batches. It is exchanged with the mailbox's vector, so neither is reallocated.
    batch: Vec<Request>,
    is_mailbox_open: bool,
    driver: AsyncDriver,
}

/// The mailbox has a batch of requests, or has been closed.
pub(super) struct TakeBatch;

/// Continue on this arbiter.
pub(super) struct Relocate(pub(super) ArbiterHandle);

impl Message for TakeBatch {
    type Result = ();
}

impl Message for Relocate {
    type Result = ();
}

impl Actor for PoolActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.spawn(DriveConnection);
    }
}

impl Handler<TakeBatch> for PoolActor {
    type Result = ();

    fn handle(&mut self, _: TakeBatch, _: &mut Context<Self>) {
        if let Some(pool) = &mut self.0 {
            pool.take_batch();
        }
    }
}

impl Handler<Relocate> for PoolActor {
    type Result = ();

    fn handle(&mut self, Relocate(arbiter): Relocate, _: &mut Context<Self>) {
        if let Some(pool) = self.0.take() {
            pool.mailbox.set_actor(None);
            host::start_on_arbiter(pool, &arbiter);
        }
    }
}

/// All I/O of a pool, as one future: no request costs a task or a timer.
struct DriveConnection;

impl ActorFuture<PoolActor> for DriveConnection {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut PoolActor,
        ctx: &mut Context<PoolActor>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        if actor.0.as_mut().is_some_and(|pool| pool.poll(cx).is_pending()) {
            return Poll::Pending;
        }
        actor.0 = None;
        ctx.stop();
        Poll::Ready(())
    }
}

/// A worker stops as soon as its handlers have returned, though their writes may be pending.
/// Closing the socket would lose those, so the pool finishes them on the data thread.
impl Drop for PoolActor {
    fn drop(&mut self) {
        let Some(mut pool) = self.0.take() else { return };
        pool.mailbox.set_actor(None);
        pool.mailbox.close();
        // A panic may have left the state inconsistent.
        if !thread::panicking() {
            pool.take_batch();
            if pool.has_work() && !pool.dispatcher.data.data_thread.is_current() {
                host::start_on_data_thread(pool);
            }
        }
    }
}

impl Pool {
    pub(super) fn new(dispatcher: Arc<Dispatcher>, mailbox: Arc<Mailbox>) -> Box<Self> {
        let data = Arc::clone(&dispatcher.data);
        let mut driver = AsyncDriver::new(ConnectionDriver::new(
            data,
            mailbox.key.to_target(),
            ConnectionMode::Shared,
        ));
        driver.inner.state.tracker = dispatcher.tracked_cache.clone().map(Tracker::new);
        Box::new(Self { dispatcher, mailbox, batch: Vec::new(), is_mailbox_open: true, driver })
    }

    /// Must be called on an arbiter.
    pub(super) fn start_actor(mut self: Box<Self>) {
        self.driver.register_with_runtime();
        PoolActor::create(|ctx| {
            self.mailbox.set_actor(Some(ctx.address()));
            self.take_batch();
            PoolActor(Some(self))
        });
    }

    fn take_batch(&mut self) {
        let pending_bytes = &self.dispatcher.data.pending_bytes;
        self.is_mailbox_open = self.mailbox.take_batch(&mut self.batch, pending_bytes);
        if !self.batch.is_empty() {
            self.driver.inner.enqueue(self.batch.drain(..));
            self.batch.shrink_to(IDLE_CAPACITY);
        }
    }

    fn has_work(&self) -> bool {
        let state = &self.driver.inner.state;
        !state.is_idle() || !state.outputs.reroutes.is_empty()
    }

    /// Ready once the mailbox is closed and every request has ended.
    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        // Another thread may have added requests since the actor handled its messages.
        if self.mailbox.get_batch_len() > 0 {
            self.take_batch();
        }
        let has_timer_fired = self.driver.poll_io(cx);
        let driver = &mut self.driver.inner;
        if has_timer_fired && driver.is_stalled() {
            hedging::avoid_stalled_node(driver, &self.dispatcher);
        }
        if driver.state.outputs.has_node_failed {
            let next_round = self.dispatcher.data.shared.written_keys.next_round();
            self.mailbox.excluded_until.raise_to(next_round);
        }
        self.mailbox.set_pool_len(driver.state.len());
        self.driver.finish_poll(cx);
        // After the completions, whose writes a rerouted read may have to see.
        for request in self.driver.inner.state.outputs.reroutes.drain(..) {
            self.dispatcher.reroute(request);
        }
        if self.is_mailbox_open || self.has_work() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for Pool {
    /// The driver fails what it holds when it is dropped.
    fn drop(&mut self) {
        self.mailbox.set_actor(None);
        self.mailbox.close();
        self.take_batch();
    }
}
