//! A call's span, with OpenTelemetry's database attributes. None of them quotes an argument.

use std::{mem, sync::Mutex};

use redis::Value;
use tracing::{Span, field, info_span};

use crate::{
    address::Address,
    config::Config,
    error::{Error, find_known_code},
    message::{Payload, Query, is_tracing_enabled},
    mutex::lock,
};

/// It closes at [`Self::end`], and not when the caller drops its `Reply`.
#[derive(Default)]
pub(crate) struct CallSpan(Option<Box<Mutex<Span>>>);

impl CallSpan {
    /// Starts a child of the current span.
    #[inline]
    pub(crate) fn start(query: &Query, config: &Config) -> Self {
        if is_tracing_enabled() { Self::create(query, config) } else { Self(None) }
    }

    #[cold]
    fn create(query: &Query, config: &Config) -> Self {
        let payload = query.0.as_ref().ok();
        let span = info_span!(
            target: "actix_redis_sentinel",
            "redis",
            otel.name = payload.and_then(get_operation_name),
            otel.kind = "client",
            otel.status_code = field::Empty,
            db.system.name = "redis",
            db.namespace = %config.database,
            db.operation.name = payload.and_then(get_operation_name),
            db.operation.batch.size = payload.and_then(get_batch_size),
            db.response.status_code = field::Empty,
            "error.type" = field::Empty,
            server.address = field::Empty,
            server.port = field::Empty,
        );
        Self((!span.is_disabled()).then(|| Box::new(Mutex::new(span))))
    }

    #[inline]
    pub(crate) fn record_node(&self, node: Option<&Address>) {
        if let (Some(span), Some(node)) = (&self.0, node) {
            let port = i64::from(node.port());
            lock(span).record("server.address", node.host()).record("server.port", port);
        }
    }

    #[inline]
    pub(crate) fn end(&self, result: Result<&Value, &Error>) {
        if let Some(span) = &self.0 {
            close_span(span, result.err());
        }
    }
}

#[cold]
fn close_span(span: &Mutex<Span>, error: Option<&Error>) {
    let span = mem::replace(&mut *lock(span), Span::none());
    let Some(error) = error else { return };
    span.record("otel.status_code", "ERROR");
    match error.server_reply().and_then(find_known_code) {
        Some(code) => span.record("db.response.status_code", code).record("error.type", code),
        None => span.record("error.type", field::debug(error.kind())),
    };
}

/// `None` for a command that the table lacks, whose name could be anything.
fn get_operation_name(payload: &Payload) -> Option<&'static str> {
    if payload.flags.is_transaction {
        Some("MULTI")
    } else if payload.command_count == 1 {
        payload.commands().next().filter(|it| !it.spec().is_unlisted()).map(|it| it.name())
    } else {
        Some("PIPELINE")
    }
}

/// OpenTelemetry counts only two or more commands as a batch.
fn get_batch_size(payload: &Payload) -> Option<i64> {
    let size = payload.command_count - if payload.flags.is_transaction { 2 } else { 0 };
    i64::try_from(size).ok().filter(|size| *size > 1)
}
