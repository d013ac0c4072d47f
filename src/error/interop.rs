//! Conversions to and from the redis crate's errors.

use std::{error::Error as _, io, sync::Arc};

use redis::{RedisError, ServerError, Value};

use super::{Error, ErrorKind, find_known_phrase};
use crate::resp::parse_blob;

/// Ends the text of a server's error that would otherwise read as "not executed".
const EXECUTED_SUFFIX: &str = " (the command may have executed)";

/// A server's error stays the redis crate's own. Any other is wrapped in an [`io::Error`].
impl From<Error> for RedisError {
    fn from(error: Error) -> Self {
        if let Some(mut reply) = error.0.reply.clone() {
            if error.may_have_executed() {
                mark_as_executed(&mut reply);
            }
            return reply.into();
        }
        let kind = match error.kind() {
            ErrorKind::Config => io::ErrorKind::InvalidInput,
            ErrorKind::SentinelsUnreachable => io::ErrorKind::ConnectionRefused,
            ErrorKind::UnknownMaster => io::ErrorKind::NotFound,
            ErrorKind::Auth | ErrorKind::Tls => io::ErrorKind::PermissionDenied,
            ErrorKind::Timeout => io::ErrorKind::TimedOut,
            ErrorKind::ConnectionLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Overloaded => io::ErrorKind::ResourceBusy,
            ErrorKind::Protocol | ErrorKind::Conversion => io::ErrorKind::InvalidData,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Closed => io::ErrorKind::NotConnected,
            ErrorKind::IdempotencyConflict => io::ErrorKind::AlreadyExists,
            ErrorKind::Server | ErrorKind::NotReplicated => io::ErrorKind::Other,
        };
        io::Error::new(kind, error).into()
    }
}

/// Recovers the kind, and whether the command may have executed, after a call made through the
/// redis crate's traits.
impl From<RedisError> for Error {
    fn from(error: RedisError) -> Self {
        if let Some(wrapped) = find_wrapped_error(&error) {
            return wrapped.clone();
        }
        let error = match ServerError::try_from(error) {
            Ok(reply) => {
                let executed = !rules_out_execution(&reply);
                return Self::server(reply).with_may_have_executed(executed);
            }
            Err(error) => error,
        };
        let kind = error.kind();
        let in_pipeline = error.into_server_errors();
        if let Some((_, first)) = in_pipeline.as_deref().and_then(<[_]>::first) {
            return Self::server(first.clone()).with_may_have_executed(true);
        }
        // The redis crate's own texts print values, so they are dropped.
        match kind {
            redis::ErrorKind::Parse | redis::ErrorKind::UnexpectedReturnType => Self::new(
                ErrorKind::Conversion,
                "the reply cannot be converted to the requested type",
            ),
            redis::ErrorKind::Client => {
                return Self::new(
                    ErrorKind::Unsupported,
                    "the redis crate refused the call, as it does an empty command",
                );
            }
            redis::ErrorKind::Io => Self::new(ErrorKind::ConnectionLost, "an I/O error"),
            _ => Self::new(ErrorKind::Unsupported, format!("the redis crate failed: {kind:?}")),
        }
        .with_may_have_executed(true)
    }
}

fn find_wrapped_error(error: &RedisError) -> Option<&Error> {
    let source = error.source()?.downcast_ref::<Arc<dyn std::error::Error + Send + Sync>>()?;
    source.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()
}

/// Decided without the command. [`mark_as_executed`] has changed every error for which that is
/// wrong.
fn rules_out_execution(reply: &ServerError) -> bool {
    let is_marked = |text: &str| text.ends_with(EXECUTED_SUFFIX) || text.contains("script:");
    find_known_phrase(reply).is_some() && !reply.details().is_some_and(is_marked)
}

/// Makes `may_have_executed` survive the conversion to a [`RedisError`] and back. The redis crate's
/// server errors have no field for it.
pub(crate) fn mark_as_executed(reply: &mut ServerError) {
    if rules_out_execution(reply) {
        let text =
            format!("{} {}{EXECUTED_SUFFIX}", reply.code(), reply.details().unwrap_or_default());
        if let Ok(Value::ServerError(marked)) = parse_blob('!', text.as_bytes()) {
            *reply = marked;
        }
    }
}
