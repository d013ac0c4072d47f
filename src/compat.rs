//! Calls made through the redis crate's traits, for every kind of handle.

use std::future::ready;

use futures_util::{FutureExt, TryFutureExt};
use redis::{Cmd, Pipeline, RedisError, RedisFuture, RedisResult, Value};

use crate::{delivery::CallResult, driver::Reply, message::Query};

#[inline]
pub(crate) fn send_command(
    cmd: &Cmd,
    call: impl FnOnce(Query) -> Reply,
) -> RedisFuture<'static, Value> {
    if cmd.args_iter().len() == 0 {
        return Box::pin(ready(Err(build_empty_command_error())));
    }
    Box::pin(call(Query::from_raw_cmd(cmd)).err_into())
}

pub(crate) fn send_pipeline(
    pipeline: &Pipeline,
    offset: usize,
    count: usize,
    call: impl FnOnce(Query) -> Reply,
) -> RedisFuture<'static, Vec<Value>> {
    if pipeline.is_empty() && !pipeline.is_transaction() {
        return Box::pin(ready(Err(build_empty_command_error())));
    }
    Box::pin(
        call(Query::from_raw_pipeline(pipeline)).map(move |it| select_replies(it, offset, count)),
    )
}

/// The replies that the redis crate asked for, out of all of a pipeline's.
pub(crate) fn select_replies(
    replies: CallResult,
    offset: usize,
    count: usize,
) -> RedisResult<Vec<Value>> {
    let mut replies = replies?.into_sequence().unwrap_or_default();
    replies.drain(..offset.min(replies.len()));
    replies.truncate(count);
    Ok(replies)
}

/// What the redis crate's own connections return.
pub(crate) fn build_empty_command_error() -> RedisError {
    (redis::ErrorKind::Client, "empty command").into()
}
