//! From the server's replies to the result that the caller expects.

use futures_util::FutureExt;
use redis::{Cmd, Pipeline, RedisFuture, ServerError, Value, aio::ConnectionLike};

use super::PayloadFlags;
use crate::error::mark_as_executed;

/// What becomes of the replies.
#[derive(Clone)]
pub(crate) enum Shape {
    /// One reply, as `Cmd::query_async` gives it: an error anywhere in it fails the call.
    Command,
    /// One reply, for the redis crate to finish.
    RawCommand,
    /// Every reply, as `Pipeline::query_async` gives them.
    Pipeline(Box<PipelineOptions>),
    /// Every reply, for the redis crate to finish.
    RawPipeline,
}

/// A pipeline's flags, which outlive the pipeline itself.
#[derive(Clone)]
pub(crate) struct PipelineOptions {
    is_atomic: bool,
    ignores_errors: bool,
    /// Ascending indexes of the replies that are not ignored.
    returned_indexes: Vec<usize>,
}

impl Shape {
    /// The flags are private to the redis crate, so this observes how it filters synthetic replies.
    pub(super) fn from_pipeline(pipeline: &Pipeline) -> Self {
        let indexes = (0..).map(Value::Int).take(pipeline.len()).collect();
        let error = ServerError::try_from(redis::make_extension_error(String::new(), None));
        let errors = error.into_iter().map(Value::ServerError).collect();
        Self::Pipeline(Box::new(PipelineOptions {
            is_atomic: pipeline.is_transaction(),
            ignores_errors: ReplayConnection(errors).replay::<Value>(pipeline).is_some(),
            returned_indexes: ReplayConnection(indexes).replay(pipeline).unwrap_or_default(),
        }))
    }

    pub(crate) fn is_pipeline(&self) -> bool {
        matches!(self, Self::Pipeline(_) | Self::RawPipeline)
    }

    /// `reply` is the one reply, or for a pipeline an array of them all.
    pub(super) fn apply(
        &self,
        mut reply: Value,
        flags: PayloadFlags,
    ) -> Result<Value, ServerError> {
        if flags.is_opaque && matches!(self, Self::RawCommand | Self::RawPipeline) {
            self.mark_nested_errors(&mut reply, flags);
        }
        match (self, reply) {
            (_, Value::ServerError(error)) => Err(error),
            (Self::Command, reply) => extract_error(reply),
            (Self::Pipeline(options), Value::Array(replies)) => options.apply(replies),
            (_, reply) => Ok(reply),
        }
    }

    /// The redis crate raises an error that is nested in a command's reply as if it were the whole
    /// reply, which would hide that a script or `EXEC` has executed.
    fn mark_nested_errors(&self, reply: &mut Value, flags: PayloadFlags) {
        fn mark_from_depth(value: &mut Value, depth: usize) {
            match value {
                Value::ServerError(error) if depth == 0 => mark_as_executed(error),
                Value::Array(items) | Value::Set(items) => {
                    items
                        .iter_mut()
                        .for_each(|item| mark_from_depth(item, depth.saturating_sub(1)));
                }
                Value::Map(pairs) => {
                    pairs.iter_mut().for_each(|(_, item)| mark_from_depth(item, 0))
                }
                _ => {}
            }
        }
        mark_from_depth(
            reply,
            1 + usize::from(self.is_pipeline()) + usize::from(flags.is_transaction),
        );
    }
}

impl PipelineOptions {
    fn apply(&self, mut replies: Vec<Value>) -> Result<Value, ServerError> {
        if self.is_atomic {
            match replies.pop() {
                Some(Value::Array(executed)) => replies = executed,
                other => return extract_error(other.unwrap_or_default()),
            }
        }
        if !self.ignores_errors
            && let Some(error) = find_first_error(&replies)
        {
            return Err(error.clone());
        }
        if self.returned_indexes.len() < replies.len() {
            let mut returned_indexes = self.returned_indexes.iter().peekable();
            let mut indexes = 0..;
            replies.retain(|_| {
                returned_indexes.next_if_eq(&&indexes.next().unwrap_or_default()).is_some()
            });
        }
        let replies = Value::Array(replies);
        if self.ignores_errors { Ok(replies) } else { extract_error(replies) }
    }
}

pub(super) fn find_first_error(replies: &[Value]) -> Option<&ServerError> {
    replies.iter().find_map(|reply| match reply {
        Value::ServerError(error) => Some(error),
        _ => None,
    })
}

fn extract_error(reply: Value) -> Result<Value, ServerError> {
    // `Value::extract_error` makes only server errors, so the conversion back cannot fail.
    reply.extract_error().or_else(|error| ServerError::try_from(error).map_or(Ok(Value::Nil), Err))
}

/// A connection that answers a pipeline at once, with the given replies.
struct ReplayConnection(Vec<Value>);

impl ReplayConnection {
    fn replay<T: redis::FromRedisValue>(mut self, pipeline: &Pipeline) -> Option<T> {
        pipeline.query_async(&mut self).now_or_never()?.ok()
    }
}

impl ConnectionLike for ReplayConnection {
    fn req_packed_command<'a>(&'a mut self, _: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async { Ok(Value::Nil) })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        pipeline: &'a Pipeline,
        _offset: usize,
        _count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        let replies = std::mem::take(&mut self.0);
        let replies = if pipeline.is_transaction() { vec![Value::Array(replies)] } else { replies };
        Box::pin(async { Ok(replies) })
    }

    fn get_db(&self) -> i64 {
        0
    }
}
