//! Pub/sub that follows the master, on one connection for all of a client's subscribers.

mod buffer;
mod connection;
mod driver;
mod handle;
mod node;
mod protocol;
mod registry;
mod state;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::Stream;
use redis::{Msg, ToRedisArgs};

pub(crate) use self::handle::LazySubscriberTask;
use self::{
    buffer::{BufferReceiver, create_buffer},
    connection::Operation,
    handle::SubscriberHandle,
    protocol::{Topic, TopicKind},
};
use crate::{client::Client, error::Error};

impl Client {
    /// Creates a subscriber, which follows the master and resubscribes automatically.
    ///
    /// All subscribers of a client share one connection, so one per request is cheap. This returns
    /// once that connection is open. Dropping both halves releases the subscriptions, and dropping
    /// the last subscriber closes the connection.
    ///
    /// ```no_run
    /// # use actix_redis_sentinel::{Client, Error, Notice};
    /// # use futures_util::StreamExt;
    /// # async fn example(client: Client) -> Result<(), Error> {
    /// let (subscriptions, mut notices) = client.subscriber().await?;
    /// subscriptions.subscribe("news").await?;
    /// while let Some(notice) = notices.next().await {
    ///     match notice {
    ///         Notice::Message(message) => println!("on {}", message.get_channel_name()),
    ///         Notice::Gap => println!("messages may have been missed"),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn subscriber(&self) -> Result<(Subscriptions, Notices), Error> {
        let (sender, buffer) = create_buffer();
        let handle = Arc::new(SubscriberHandle::register(self, sender)?);
        handle.send_request(Operation::Subscribe, Vec::new()).await?;
        Ok((Subscriptions { handle: Arc::clone(&handle) }, Notices { buffer, _handle: handle }))
    }

    /// Ends every [`Notices`] stream of this client, after the notices that it has buffered.
    /// Later subscriber calls fail as [`Closed`](crate::ErrorKind::Closed). Other calls still work.
    ///
    /// Call it when a graceful shutdown begins. An HTTP server waits for open responses, and one
    /// that streams from a subscriber would otherwise never end.
    pub fn close_subscribers(&self) {
        self.subscriber_task().close();
    }
}

/// Chooses what a subscriber receives. Clones act on the same subscriber.
///
/// Each method takes one name or a list, and returns once the server has confirmed. While there is
/// no connection, subscribing waits for one, within the client's `timeout`. After a
/// [`Timeout`](crate::ErrorKind::Timeout) the change may still take effect; repeating it is safe.
#[derive(Clone)]
pub struct Subscriptions {
    handle: Arc<SubscriberHandle>,
}

impl Subscriptions {
    /// Starts to receive what is published on these channels. If an ACL denies one, none is added.
    pub async fn subscribe(&self, channels: impl ToRedisArgs) -> Result<(), Error> {
        self.send_request(Operation::Subscribe, TopicKind::Channel, channels.to_redis_args()).await
    }

    /// Starts to receive what is published on channels that match these glob patterns.
    pub async fn psubscribe(&self, patterns: impl ToRedisArgs) -> Result<(), Error> {
        self.send_request(Operation::Subscribe, TopicKind::Pattern, patterns.to_redis_args()).await
    }

    /// Undoes [`subscribe`](Self::subscribe). An empty list removes nothing.
    pub async fn unsubscribe(&self, channels: impl ToRedisArgs) -> Result<(), Error> {
        self.send_request(Operation::Unsubscribe, TopicKind::Channel, channels.to_redis_args())
            .await
    }

    /// Undoes [`psubscribe`](Self::psubscribe). An empty list removes nothing.
    pub async fn punsubscribe(&self, patterns: impl ToRedisArgs) -> Result<(), Error> {
        self.send_request(Operation::Unsubscribe, TopicKind::Pattern, patterns.to_redis_args())
            .await
    }

    async fn send_request(
        &self,
        operation: Operation,
        kind: TopicKind,
        names: Vec<Vec<u8>>,
    ) -> Result<(), Error> {
        let topics = names.into_iter().map(|name| Topic { kind, name }).collect();
        self.handle.send_request(operation, topics).await
    }
}

impl fmt::Debug for Subscriptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriptions").finish_non_exhaustive()
    }
}

/// What a subscriber receives, as a [`Stream`] that ends at [`Client::close_subscribers`] or
/// [`Client::shutdown`].
///
/// It buffers about 65,000 messages or 32 MiB, and all streams of a client 256 MiB together. Past
/// that, a [`Notice::Gap`] replaces the oldest, so a slow reader delays no other.
pub struct Notices {
    buffer: BufferReceiver,
    _handle: Arc<SubscriberHandle>,
}

impl Stream for Notices {
    type Item = Notice;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        self.buffer.poll_next(cx)
    }
}

impl fmt::Debug for Notices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notices").finish_non_exhaustive()
    }
}

/// One item of [`Notices`].
#[derive(Clone)]
pub enum Notice {
    /// A published message.
    Message(Msg),
    /// Messages may have been missed, because of a failover, a reconnect or a buffer overflow.
    ///
    /// The subscriptions are active again by now, so reload any state that the messages update.
    Gap,
}

/// Omits the channel and the payload.
impl fmt::Debug for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Message(_) => f.debug_tuple("Message").finish_non_exhaustive(),
            Self::Gap => f.write_str("Gap"),
        }
    }
}
