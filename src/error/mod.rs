//! The one error type.

mod interop;
mod server;

use std::{
    borrow::Cow,
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
    time::Duration,
};

pub(crate) use interop::mark_as_executed;
use redis::{ServerError, Value};
#[cfg(feature = "tracing")]
pub(crate) use server::find_known_code;
pub(crate) use server::{
    TransientError, contains_phrase, find_known_phrase, is_command_unavailable, redact_server_error,
};

use crate::address::Address;

const NOT_A_MASTER: &str = "Sentinel names this node, but it is not a master";

/// Why a call or a connection failed.
///
/// The text names the node, the master name and the cause, and never a password, key or value.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone, PartialEq)]
struct Details {
    kind: ErrorKind,
    cause: Cow<'static, str>,
    node: Option<Address>,
    master_name: Option<Arc<str>>,
    reply: Option<ServerError>,
    may_have_executed: bool,
    source: Option<Source>,
    unreplicated: Option<Box<UnreplicatedWrite>>,
}

#[derive(Clone, PartialEq)]
struct UnreplicatedWrite {
    master_reply: Option<Value>,
    missing_replicas: Vec<Address>,
}

/// The underlying error. Equality ignores its value, which `cause` already describes.
#[derive(Clone)]
struct Source(Arc<dyn std::error::Error + Send + Sync>);

impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

// `Error` is immutable, so a panic cannot leave its source in an inconsistent state.
impl UnwindSafe for Source {}
impl RefUnwindSafe for Source {}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is malformed, or does not fit the servers.
    Config,
    /// No sentinel answers.
    SentinelsUnreachable,
    /// The sentinels answer, but do not watch the master name.
    UnknownMaster,
    /// A sentinel or data node refused the credentials, or an ACL denies what the client needs.
    Auth,
    /// The TLS handshake failed, or only one side speaks TLS.
    Tls,
    /// The call did not end within its timeout.
    Timeout,
    /// A connection broke, or could not be made.
    ConnectionLost,
    /// Pending requests have reached a limit such as `max_pending`, so the call was not sent.
    Overloaded,
    /// The server sent something that is not a valid reply.
    Protocol,
    /// The server answered with an error: see [`Error::code`].
    Server,
    /// The reply does not fit the type that was asked for.
    Conversion,
    /// The command cannot be sent this way. The text names the way that works.
    Unsupported,
    /// The master executed the write, but it may not survive a failover: see
    /// [`Error::master_reply`] and [`Error::missing_replicas`].
    NotReplicated,
    /// The client has shut down.
    Closed,
    /// The [`idempotency_key`](crate::Options::idempotency_key) has been used with a different
    /// command. This one was not executed.
    IdempotencyConflict,
}

impl ErrorKind {
    /// Whether a setting must change before another attempt can succeed.
    pub(crate) fn is_misconfiguration(self) -> bool {
        matches!(self, Self::Config | Self::UnknownMaster | Self::Auth | Self::Tls)
    }
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// False only when it is certain that nothing took effect, so that a retry is safe.
    pub fn may_have_executed(&self) -> bool {
        self.0.may_have_executed
    }

    /// Whether an outage or a failover can cause it, so that a later attempt may succeed. Only
    /// [`may_have_executed`](Self::may_have_executed) says whether that attempt is safe.
    pub fn is_transient(&self) -> bool {
        use ErrorKind::{ConnectionLost, NotReplicated, SentinelsUnreachable, Timeout};
        let rejection = self.server_reply().and_then(TransientError::from_reply);
        matches!(self.kind(), Timeout | ConnectionLost | SentinelsUnreachable | NotReplicated)
            || rejection.is_some_and(|it| it != TransientError::NoScript)
    }

    /// The first word of a server's error, such as `WRONGTYPE`.
    pub fn code(&self) -> Option<&str> {
        self.server_reply().map(ServerError::code)
    }

    /// The rest of a server's error. Unlike this error's own text, it can quote keys and values.
    pub fn server_message(&self) -> Option<&str> {
        self.server_reply()?.details()
    }

    /// For [`NotReplicated`](ErrorKind::NotReplicated): the result that the call would have had,
    /// unless that was itself an error.
    pub fn master_reply(&self) -> Option<&Value> {
        self.0.unreplicated.as_ref()?.master_reply.as_ref()
    }

    /// For [`NotReplicated`](ErrorKind::NotReplicated): the replicas that had not confirmed the
    /// write. It is empty where the cause is another, such as a change of master.
    pub fn missing_replicas(&self) -> &[Address] {
        self.0.unreplicated.as_ref().map_or(&[], |write| &write.missing_replicas)
    }

    pub(crate) fn server_reply(&self) -> Option<&ServerError> {
        self.0.reply.as_ref()
    }

    /// An error after which nothing took effect, for code that is built on the client. `cause` is
    /// shown in its text, so it should hold no password, key or value.
    pub fn new(kind: ErrorKind, cause: impl Into<Cow<'static, str>>) -> Self {
        Self(Arc::new(Details {
            kind,
            cause: cause.into(),
            node: None,
            master_name: None,
            reply: None,
            may_have_executed: false,
            source: None,
            unreplicated: None,
        }))
    }

    pub(crate) fn server(reply: ServerError) -> Self {
        Self::new(ErrorKind::Server, format!("the server answered {}", redact_server_error(&reply)))
            .edit(|details| details.reply = Some(reply))
    }

    pub(crate) fn not_replicated(
        cause: String,
        master_reply: Option<Value>,
        missing_replicas: Vec<Address>,
    ) -> Self {
        let write = Box::new(UnreplicatedWrite { master_reply, missing_replicas });
        Self::new(ErrorKind::NotReplicated, cause)
            .with_may_have_executed(true)
            .edit(|details| details.unreplicated = Some(write))
    }

    pub(crate) fn connection_lost(cause: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::ConnectionLost, cause)
    }

    pub(crate) fn not_sent(timeout: Duration, reason: &str) -> Self {
        Self::new(ErrorKind::Timeout, format!("not sent within timeout={timeout:?}: {reason}"))
    }

    pub(crate) fn no_reply(timeout: Duration) -> Self {
        Self::new(ErrorKind::Timeout, format!("no reply within timeout={timeout:?}"))
    }

    pub(crate) fn no_answer_yet() -> Self {
        Self::new(ErrorKind::Timeout, "no master has answered yet")
    }

    pub(crate) fn closed_by_server() -> Self {
        Self::connection_lost("the server closed the connection")
    }

    pub(crate) fn not_a_master() -> Self {
        Self::new(ErrorKind::ConnectionLost, NOT_A_MASTER)
    }

    pub(crate) fn is_not_a_master(&self) -> bool {
        self.cause() == NOT_A_MASTER
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the client has shut down")
    }

    /// The text without the node and master name, for quoting in another error.
    pub(crate) fn cause(&self) -> &str {
        &self.0.cause
    }

    pub(crate) fn with_advice(self, advice: &str) -> Self {
        self.edit(|details| details.cause = format!("{}; {advice}", details.cause).into())
    }

    pub(crate) fn with_node(self, node: &Address) -> Self {
        self.edit(|details| details.node = Some(node.clone()))
    }

    pub(crate) fn with_master_name(self, name: Option<&Arc<str>>) -> Self {
        self.edit(|details| details.master_name = name.cloned())
    }

    pub(crate) fn with_may_have_executed(self, may_have_executed: bool) -> Self {
        self.edit(|details| details.may_have_executed = may_have_executed)
    }

    /// Sets what `source()` returns. Its text must contain no password, key or value.
    pub(crate) fn with_source(
        self,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        self.edit(|details| details.source = Some(Source(Arc::new(source))))
    }

    /// Keeps the source of `original`, for an error that quotes or rewords it.
    pub(crate) fn with_source_of(self, original: &Self) -> Self {
        self.edit(|details| details.source.clone_from(&original.0.source))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, node, master_name, .. } = &*self.0;
        match (node, master_name) {
            (Some(node), Some(name)) => write!(f, "{node} ({name:?}): {cause}"),
            (Some(node), None) => write!(f, "{node}: {cause}"),
            (None, Some(name)) => write!(f, "{name:?}: {cause}"),
            (None, None) => f.write_str(cause),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind())
            .field("text", &format_args!("{self}"))
            .field("may_have_executed", &self.may_have_executed())
            .finish()
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// `source()` is the [`io::Error`](std::io::Error) or TLS error that caused this one, if any.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.0.source.as_ref()?.0)
    }
}
