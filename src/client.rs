//! The handle that an app holds.

use std::{
    fmt,
    sync::{Arc, Once},
    time::Duration,
};

use actix::Addr;
use futures_util::Stream;
use redis::{Cmd, FromRedisValue, Pipeline, RedisFuture, Value, aio::ConnectionLike};

use crate::{
    compat,
    config::{Config, Durability, Options},
    delivery::ReplyTarget,
    driver::Reply,
    error::Error,
    message::{Intent, Message, Query, Write},
    pool::Dispatcher,
    routing::SharedState,
    snapshot::{Event, Health, Topology},
    subscriber::LazySubscriberTask,
    topology::{self, Control, TopologyActor},
};

/// A handle on one Redis deployment. Make one per process, and clone it freely.
///
/// It works on actix-web's workers, in any tokio runtime, and after the runtime that made it has
/// stopped. As a [`ConnectionLike`] it runs code written for the redis crate, on the master unless
/// `read_from` is set.
///
/// ```no_run
/// use actix_redis_sentinel::{Client, Read, Write, redis::Cmd};
///
/// # async fn example() -> Result<(), actix_redis_sentinel::Error> {
/// let client = Client::connect("redis+sentinel://s1,s2,s3/mymaster".parse()?).await?;
/// let hits: i64 = client.send(Write::new(Cmd::incr("hits", 1))).await?;
/// let seen: i64 = client.send(Read::new(Cmd::get("hits"))).await?;
/// assert!(seen >= hits);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    inner: Arc<Inner>,
    options: Options,
}

struct Inner {
    control: Control,
    subscriber_task: LazySubscriberTask,
    addr_options_warning: Once,
}

impl Client {
    /// Connects, and returns once the master has accepted a connection.
    ///
    /// # Errors
    /// If a setting is wrong, or no master can be reached. The text says what to check.
    pub async fn connect(config: Config) -> Result<Self, Error> {
        let client = Self::start(config)?;
        client.inner.control.wait_until_connected().await?;
        client.dispatcher().check_cache().await?;
        Ok(client)
    }

    /// Returns at once and connects in the background, for apps that must boot while Redis is
    /// down. It needs no runtime. Calls wait for a master, up to their timeout.
    ///
    /// # Errors
    /// If a setting is malformed. What only a server can tell shows in [`health`](Self::health).
    pub fn start(config: Config) -> Result<Self, Error> {
        config.validate()?;
        let inner = Inner {
            control: topology::start(config)?,
            subscriber_task: LazySubscriberTask::default(),
            addr_options_warning: Once::new(),
        };
        Ok(Self { inner: Arc::new(inner), options: Options::new() })
    }

    /// Queues a [`Read`](crate::Read) or a [`Write`] now, and returns its reply as a `T`.
    #[inline]
    pub fn send<T: FromRedisValue>(&self, message: impl Into<Message>) -> Reply<T> {
        self.dispatcher().call(message.into(), &self.options)
    }

    /// Queues a write and asks for no reply. A failure is logged as a warning.
    pub fn do_send(&self, write: Write) {
        self.dispatcher().submit(write.into(), &self.options, ReplyTarget::Detached);
    }

    /// A handle on the same connections, whose calls use `options` before this handle's.
    #[must_use]
    pub fn with(&self, options: Options) -> Self {
        Self { inner: Arc::clone(&self.inner), options: options.or(&self.options) }
    }

    /// The `timeout` of this handle's calls: from its options, or else from the [`Config`].
    pub fn timeout(&self) -> Duration {
        self.shared().config.resolve_timeout(&self.options)
    }

    /// The `durability` of this handle's writes: from its options, or else from the [`Config`].
    pub fn durability(&self) -> Durability {
        self.shared().config.resolve_durability(&self.options)
    }

    /// The address at which other actors can send `Read` and `Write`.
    ///
    /// It keeps the client alive. Messages sent to it do not get this handle's options, and a
    /// warning names any that are set. They cross to the control thread, where their timeout starts
    /// and `max_pending` counts them, so [`send`](Self::send) is faster.
    pub fn addr(&self) -> Addr<TopologyActor> {
        if self.options != Options::new() {
            self.inner.addr_options_warning.call_once(|| {
                log::warn!(
                    "messages sent to `Client::addr` do not get the handle's {:?}: set them with \
                 `Write::with` and `Read::with`, or use `Client::send`",
                    self.options
                )
            });
        }
        self.inner.control.addr.clone()
    }

    /// Runs `future` on the client's data thread, where tokio's timers work, so that it continues
    /// while the caller's runtime is blocked or after that has stopped. A lock is renewed this way.
    ///
    /// It starts within about a millisecond, and a shutdown drops it. It must not block, because
    /// connections share the thread.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.dispatcher().data.data_thread.spawn_batched(Box::pin(future));
    }

    /// The deployment as the client last saw it.
    pub fn topology(&self) -> Arc<Topology> {
        self.shared().topology()
    }

    /// Whether calls can be expected to work, and if not, why.
    pub fn health(&self) -> Health {
        self.topology().health.clone()
    }

    /// The changes of topology from now until the client ends.
    pub fn events(&self) -> impl Stream<Item = Event> + Send + Unpin + use<> {
        self.inner.control.events()
    }

    /// Ends the client, for all its handles.
    ///
    /// Accepted work has `timeout` to finish. Blocking calls, leases and subscribers end with
    /// [`Closed`](crate::ErrorKind::Closed). On return, every socket is closed and the client's
    /// threads have ended. Dropping the last handle and address does the same in the background.
    pub async fn shutdown(&self) {
        self.inner.control.shutdown().await;
    }

    #[inline]
    pub(crate) fn dispatcher(&self) -> &Dispatcher {
        &self.inner.control.dispatcher
    }

    /// A handle that only keeps the client running, for layers that cannot name `Client`.
    pub(crate) fn clone_keep_alive(&self) -> Arc<dyn Send + Sync> {
        self.inner.clone()
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    pub(crate) fn shared(&self) -> &Arc<SharedState> {
        self.dispatcher().shared()
    }

    pub(crate) fn subscriber_task(&self) -> &LazySubscriberTask {
        &self.inner.subscriber_task
    }

    fn call(&self, query: Query) -> Reply {
        self.send(Message::new(query, Intent::Undeclared))
    }
}

impl ConnectionLike for Client {
    fn req_packed_command<'a>(&'a mut self, cmd: &'a Cmd) -> RedisFuture<'a, Value> {
        compat::send_command(cmd, |query| self.call(query))
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        compat::send_pipeline(pipeline, offset, count, |query| self.call(query))
    }

    fn get_db(&self) -> i64 {
        self.shared().config.database.into()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("master", &self.topology().master())
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
