//! The caller's end of a call.

use std::{
    any::type_name,
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use redis::{FromRedisValue, Value};

use crate::{
    cache::Entry,
    delivery::{Call, Request},
    error::{Error, ErrorKind},
    telemetry,
};

/// The future that [`Client::send`](crate::Client::send) returns. It needs no runtime.
///
/// Dropping it cancels a message that is still unsent.
#[must_use = "dropping a reply cancels its message: await it, or use `do_send`"]
pub struct Reply<T = Value> {
    state: ReplyState,
    /// It returns `Pending` once, although its result is ready.
    must_yield: bool,
    output: PhantomData<fn() -> T>,
}

enum ReplyState {
    Submitted(Arc<Call>),
    Cached(Arc<Entry>),
    /// The message was refused before it became a call.
    Refused(Error),
}

impl<T> Reply<T> {
    /// Passes the request to `submit`, and returns the future of its result.
    #[inline]
    pub(crate) fn submit(request: Result<Request, Error>, submit: impl FnOnce(Request)) -> Self {
        let state = request.map_or_else(ReplyState::Refused, |request| {
            let call = Arc::clone(request.responder.call());
            submit(request);
            ReplyState::Submitted(call)
        });
        Self { state, must_yield: false, output: PhantomData }
    }

    #[inline]
    pub(crate) fn from_entry(entry: Arc<Entry>, must_yield: bool) -> Self {
        Self { state: ReplyState::Cached(entry), must_yield, output: PhantomData }
    }

    pub(crate) fn with_yield(mut self, must_yield: bool) -> Self {
        self.must_yield = must_yield;
        self
    }
}

impl<T: FromRedisValue> Future for Reply<T> {
    type Output = Result<T, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.must_yield {
            self.must_yield = false;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        // The redis crate's conversion errors would print the value.
        Poll::Ready(match &self.state {
            ReplyState::Submitted(call) => {
                let value = ready!(call.poll_result(cx))?;
                let reply_type = get_type_name(&value);
                T::from_redis_value(value)
                    .map_err(|_| build_call_conversion_error(call, reply_type, type_name::<T>()))
            }
            ReplyState::Cached(entry) => T::from_redis_value_ref(&entry.value).map_err(|_| {
                let command = Some(entry.get_command_name());
                build_conversion_error(command, get_type_name(&entry.value), type_name::<T>())
            }),
            ReplyState::Refused(error) => Err(error.clone()),
        })
    }
}

#[inline]
fn get_type_name(value: &Value) -> &'static str {
    match value {
        Value::Nil => "nil",
        Value::Int(_) | Value::BigNumber(_) => "an integer",
        Value::BulkString(_) | Value::VerbatimString { .. } => "a string",
        Value::SimpleString(_) | Value::Okay => "a status",
        Value::Array(_) => "an array",
        Value::Map(_) => "a map",
        Value::Set(_) => "a set",
        Value::Double(_) => "a double",
        Value::Boolean(_) => "a boolean",
        _ => "a value",
    }
}

#[cold]
fn build_call_conversion_error(call: &Call, reply_type: &str, rust_type: &str) -> Error {
    let payload = call.payload.get_original();
    let command = (!payload.shape.is_pipeline()).then(|| payload.find_name(|_| true));
    build_conversion_error(command, reply_type, rust_type).with_may_have_executed(call.has_effect)
}

/// `command` is `None` for a pipeline.
#[cold]
fn build_conversion_error(command: Option<&str>, reply_type: &str, rust_type: &str) -> Error {
    telemetry::count_error(ErrorKind::Conversion, None);
    let (command, advice) = match (command, reply_type) {
        (None, _) => ("the pipeline", ": it has one element per command that is not ignored"),
        (Some(command), "nil") => (command, ": a missing key needs an `Option`"),
        (Some(command), _) => (command, ""),
    };
    let cause =
        format!("{command} returned {reply_type} that does not convert to `{rust_type}`{advice}");
    Error::new(ErrorKind::Conversion, cause)
}

impl<T> Drop for Reply<T> {
    #[inline]
    fn drop(&mut self) {
        if let ReplyState::Submitted(call) = &self.state {
            call.abandon();
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}
