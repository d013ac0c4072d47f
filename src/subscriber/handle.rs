//! The handle through which subscribers send commands to the task that owns their connection.

use std::{
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    buffer::BufferSender,
    connection::{Operation, Request},
    driver::Driver,
    protocol::Topic,
    registry::SubscriberId,
    state::Command,
};
use crate::{
    client::Client,
    error::{Error, ErrorKind},
    mutex::lock,
};

/// A client's pub/sub task, which runs while the client has at least one subscriber.
pub(crate) struct LazySubscriberTask(
    /// `None` after [`Self::close`].
    Mutex<Option<Weak<TaskHandle>>>,
);

impl Default for LazySubscriberTask {
    fn default() -> Self {
        Self(Mutex::new(Some(Weak::new())))
    }
}

impl LazySubscriberTask {
    fn get_or_start(&self, client: &Client) -> Result<Arc<TaskHandle>, Error> {
        let mut slot = lock(&self.0);
        if let Some(task) = slot.as_ref().ok_or_else(build_closed_error)?.upgrade() {
            return Ok(task);
        }
        let (commands, command_receiver) = mpsc::unbounded_channel();
        let (error_sender, last_error) = watch::channel(None);
        let driver = Driver::new(Arc::clone(client.shared()), command_receiver, error_sender);
        client.spawn(driver.run());
        let task = Arc::new(TaskHandle { commands, last_error, next_id: AtomicU64::new(0) });
        *slot = Some(Arc::downgrade(&task));
        Ok(task)
    }

    pub(super) fn close(&self) {
        if let Some(task) = lock(&self.0).take().and_then(|task| task.upgrade()) {
            // This fails only if the task has already stopped.
            let _ = task.commands.send(None);
        }
    }
}

/// Dropping it stops the task.
struct TaskHandle {
    commands: mpsc::UnboundedSender<Option<Command>>,
    last_error: watch::Receiver<Option<Error>>,
    next_id: AtomicU64,
}

impl TaskHandle {
    fn send_command(&self, command: Command) -> Result<(), Error> {
        self.commands.send(Some(command)).map_err(|_| build_closed_error())
    }
}

/// One subscriber. Dropping it releases its subscriptions.
pub(super) struct SubscriberHandle {
    id: SubscriberId,
    task: Arc<TaskHandle>,
    client: Client,
}

impl SubscriberHandle {
    pub(super) fn register(client: &Client, buffer: BufferSender) -> Result<Self, Error> {
        let task = client.subscriber_task().get_or_start(client)?;
        let id = SubscriberId(task.next_id.fetch_add(1, Relaxed));
        task.send_command(Command::AddSubscriber(id, buffer))?;
        Ok(Self { id, task, client: client.clone() })
    }

    pub(super) async fn send_request(
        &self,
        operation: Operation,
        topics: Vec<Topic>,
    ) -> Result<(), Error> {
        let limit = self.client.shared().config.resolve_timeout(self.client.options());
        let has_effect = !topics.is_empty();
        let (reply, reply_receiver) = oneshot::channel();
        let (mut result_sender, result) = oneshot::channel();
        let request = Request { subscriber: self.id, operation, topics, reply };
        self.task.send_command(Command::Request(request))?;
        // The timer runs on the data thread, because the caller's runtime may have none.
        self.client.spawn(async move {
            tokio::select! {
                result = timeout(limit, reply_receiver) => drop(result_sender.send(result)),
                () = result_sender.closed() => {}
            }
        });
        let error = match result.await {
            Ok(Ok(Ok(Ok(())))) => return Ok(()),
            Ok(Ok(Ok(Err(error)))) if error.kind() != ErrorKind::Server => return Err(error),
            Ok(Ok(Ok(Err(rejection)))) => rejection,
            Ok(Err(_elapsed)) => self.build_timeout_error(limit).with_may_have_executed(has_effect),
            Ok(Ok(Err(_))) | Err(_) => return Err(build_closed_error()),
        };
        let shared = self.client.shared();
        let error = error.with_master_name(shared.config.master_name());
        Err(shared.topology().master().into_iter().fold(error, Error::with_node))
    }

    fn build_timeout_error(&self, limit: Duration) -> Error {
        let Some(error) = &*self.task.last_error.borrow() else {
            return Error::no_reply(limit);
        };
        let cause = format!("no pub/sub connection within timeout={limit:?}: {}", error.cause());
        Error::new(ErrorKind::Timeout, cause).with_source_of(error)
    }
}

impl Drop for SubscriberHandle {
    fn drop(&mut self) {
        // This fails only if the task has already stopped.
        let _ = self.task.send_command(Command::RemoveSubscriber(self.id));
    }
}

fn build_closed_error() -> Error {
    Error::new(ErrorKind::Closed, "the client has shut down, or its subscribers were closed")
}
