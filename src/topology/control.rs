//! The control thread, and the client's handle on it.

use std::{
    sync::{Arc, Mutex},
    thread::JoinHandle,
};

use actix::{Addr, AsyncContext, Context, dev::channel};
use futures_util::{Stream, StreamExt};
use tokio::sync::{broadcast, mpsc, watch};
use tokio_stream::wrappers::{
    BroadcastStream, UnboundedReceiverStream, errors::BroadcastStreamRecvError,
};

use super::actor::{EventPublisher, Shutdown, TopologyActor};
use crate::{
    config::Config, driver::spawn_system_thread, error::Error, mutex::lock, pool::Dispatcher,
    routing::SharedState, snapshot::Event,
};

/// How far a reader of events may fall behind.
const EVENT_BUFFER_LEN: usize = 256;

/// Keeps the control thread running, as does any other clone of its `addr`.
pub(crate) struct Control {
    pub(crate) addr: Addr<TopologyActor>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    events: broadcast::Receiver<Event>,
    startup_result: watch::Receiver<Option<Result<(), Error>>>,
    /// Closes when the thread is about to return.
    running: watch::Receiver<()>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// Starts the control thread. It waits only for the thread's runtime to be built.
pub(crate) fn start(config: Config) -> Result<Control, Error> {
    let shared = Arc::new(SharedState::new(config));
    // With a capacity, `Addr::send` defers a message that does not fit, and so reorders.
    let (addr, mailbox) = channel::channel(0);
    let (event_sender, events) = broadcast::channel(EVENT_BUFFER_LEN);
    let (startup_result_sender, startup_result) = watch::channel(None);
    let publisher = EventPublisher { events: event_sender, startup_result: startup_result_sender };
    let (running_sender, running) = watch::channel(());

    let (dispatcher, thread) = spawn_system_thread("redis-sentinel", running_sender, move || {
        let (registrations, new_pools) = mpsc::unbounded_channel();
        let dispatcher = Dispatcher::new(shared, registrations);
        let mut ctx = Context::with_receiver(mailbox);
        ctx.add_stream(UnboundedReceiverStream::new(new_pools));
        let actor = TopologyActor::new(Arc::clone(&dispatcher), publisher, &mut ctx);
        let data = Arc::clone(&dispatcher.data);
        (dispatcher, async move {
            ctx.into_future(actor).await;
            data.data_thread.stop();
        })
    })?;
    Ok(Control {
        addr: Addr::new(addr),
        dispatcher,
        events,
        startup_result,
        running,
        thread: Mutex::new(Some(thread)),
    })
}

impl Control {
    /// The events from now on. The stream ends with the client, and does not keep it alive.
    pub(crate) fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        BroadcastStream::new(self.events.resubscribe()).map(|event| {
            event.unwrap_or_else(|BroadcastStreamRecvError::Lagged(missed)| Event::Lagged(missed))
        })
    }

    /// How start-up ended. The control thread keeps the time, so the caller needs no runtime.
    pub(crate) async fn wait_until_connected(&self) -> Result<(), Error> {
        let mut startup_result = self.startup_result.clone();
        let outcome = startup_result.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or_else(|| Err(Error::closed()))
    }

    /// Returns once the thread has ended, whoever asked first.
    pub(crate) async fn shutdown(&self) {
        self.addr.do_send(Shutdown);
        let _closed = self.running.clone().changed().await;
        // The thread is about to return, so the join does not block the runtime.
        let mut thread = lock(&self.thread);
        if thread.take().is_some_and(|thread| thread.join().is_err()) {
            log::error!("the client's thread panicked");
        }
    }
}
