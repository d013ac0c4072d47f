//! What callers send: commands, encoded once, with the caller's declared intent.

mod cursor;
mod encoded;
mod flags;
mod idempotency;
mod lookups;
mod parent_span;
mod payload;
mod replies;
mod script_rejection;
mod shape;
mod special;
mod streams;
mod task_hash;

use std::{borrow::Cow, fmt};

use redis::{Cmd, Pipeline, Value};

#[cfg(feature = "tracing")]
pub(crate) use self::parent_span::is_tracing_enabled;
pub(crate) use self::{
    cursor::CursorNodeId,
    encoded::Encoded,
    flags::{Cost, PayloadFlags},
    idempotency::{Envelope, SCRIPT as IDEMPOTENCY_SCRIPT, ServerTime},
    parent_span::ParentSpan,
    payload::{KeyHash, Payload},
    shape::Shape,
    special::BlockTime,
    streams::{StreamId, StreamStart},
    task_hash::TaskHash,
};
use crate::{config::Options, error::Error};

/// Commands that only read. They go to a replica that has every acknowledged write.
///
/// A known write command is refused unsent. A script, or a command that no server describes, is
/// assumed to only read, and may run more than once.
#[derive(Clone, Debug)]
#[must_use = "a message does nothing until it is sent"]
pub struct Read {
    pub(crate) message: Message,
    pub(crate) origin: MessageOrigin,
}

/// Commands for the master. They are executed at most once, in the order sent.
#[derive(Clone, Debug)]
#[must_use = "a message does nothing until it is sent"]
pub struct Write {
    pub(crate) message: Message,
    pub(crate) origin: MessageOrigin,
}

/// Where a message was created, which its handler on the actor's thread cannot see.
#[derive(Clone, Debug)]
pub(crate) struct MessageOrigin {
    pub(crate) task: TaskHash,
    pub(crate) span: ParentSpan,
}

impl MessageOrigin {
    #[inline]
    fn capture() -> Self {
        Self { task: TaskHash::current(), span: ParentSpan::capture() }
    }
}

impl Read {
    /// Encodes a [`Cmd`] or a [`Pipeline`].
    #[inline]
    pub fn new(query: impl Into<Query>) -> Self {
        Self { message: Message::new(query.into(), Intent::Read), origin: MessageOrigin::capture() }
    }

    /// Sets options for this message alone.
    pub fn with(self, options: Options) -> Self {
        Self { message: self.message.with(options), ..self }
    }
}

impl Write {
    /// Encodes a [`Cmd`] or a [`Pipeline`].
    #[inline]
    pub fn new(query: impl Into<Query>) -> Self {
        Self {
            message: Message::new(query.into(), Intent::Write),
            origin: MessageOrigin::capture(),
        }
    }

    /// Sets options for this message alone.
    pub fn with(self, options: Options) -> Self {
        Self { message: self.message.with(options), ..self }
    }
}

impl actix::Message for Read {
    type Result = Result<Value, Error>;
}

impl actix::Message for Write {
    type Result = Result<Value, Error>;
}

/// A [`Read`] or a [`Write`], as [`Client::send`](crate::Client::send) takes them.
#[derive(Clone, Debug)]
pub struct Message {
    pub(crate) query: Query,
    pub(crate) intent: Intent,
    /// The task that created it, if it came through `Client::addr`.
    pub(crate) creator: Option<TaskHash>,
    /// Boxed, because most messages have none, and a message is moved several times.
    options: Option<Box<Options>>,
}

/// What the caller declares that the commands do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    Write,
    /// They came through the redis crate's traits, so the command table decides.
    Undeclared,
}

impl Message {
    #[inline]
    pub(crate) fn new(query: Query, intent: Intent) -> Self {
        Self { query, intent, creator: None, options: None }
    }

    fn with(self, options: Options) -> Self {
        let options = self.options.map_or(options, |earlier| options.or(&earlier));
        Self { options: Some(Box::new(options)), ..self }
    }

    /// Its own options, completed from those of its handle.
    #[inline]
    pub(crate) fn merge_options<'a>(&self, handle: &'a Options) -> Cow<'a, Options> {
        self.options.as_ref().map_or(Cow::Borrowed(handle), |own| Cow::Owned(own.or(handle)))
    }
}

impl From<Read> for Message {
    #[inline]
    fn from(read: Read) -> Self {
        read.message
    }
}

impl From<Write> for Message {
    #[inline]
    fn from(write: Write) -> Self {
        write.message
    }
}

/// An encoded [`Cmd`] or [`Pipeline`]: what [`Read::new`] and [`Write::new`] take.
#[derive(Clone)]
pub struct Query(pub(crate) Result<Payload, Error>);

impl Query {
    #[inline]
    pub(crate) fn from_raw_cmd(cmd: &Cmd) -> Self {
        Self(Payload::from_cmd(cmd, Shape::RawCommand))
    }

    pub(crate) fn from_raw_pipeline(pipeline: &Pipeline) -> Self {
        Self(Payload::from_pipeline(pipeline, Shape::RawPipeline))
    }

    pub(crate) fn from_packed(bytes: &[u8], shape: Shape) -> Self {
        Self(Payload::parse(bytes.to_vec().into(), shape))
    }
}

/// Shows no argument: any of them could be a key or a value.
impl fmt::Debug for Query {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Ok(payload) => f.debug_list().entries(payload.commands().map(|it| it.name())).finish(),
            Err(error) => error.fmt(f),
        }
    }
}

impl From<&Cmd> for Query {
    #[inline]
    fn from(cmd: &Cmd) -> Self {
        Self(Payload::from_cmd(cmd, Shape::Command))
    }
}

impl From<&Pipeline> for Query {
    #[inline]
    fn from(pipeline: &Pipeline) -> Self {
        Self(Payload::from_pipeline(pipeline, Shape::from_pipeline(pipeline)))
    }
}

impl From<&mut Cmd> for Query {
    #[inline]
    fn from(cmd: &mut Cmd) -> Self {
        Self::from(&*cmd)
    }
}

impl From<&mut Pipeline> for Query {
    #[inline]
    fn from(pipeline: &mut Pipeline) -> Self {
        Self::from(&*pipeline)
    }
}

impl From<Cmd> for Query {
    #[inline]
    fn from(cmd: Cmd) -> Self {
        Self::from(&cmd)
    }
}

impl From<Pipeline> for Query {
    #[inline]
    fn from(pipeline: Pipeline) -> Self {
        Self::from(&pipeline)
    }
}
