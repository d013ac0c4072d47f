//! A call's span without the `tracing` feature: no fields, and no code.

use redis::Value;

use crate::{address::Address, config::Config, error::Error, message::Query};

#[derive(Default)]
pub(crate) struct CallSpan {}

impl CallSpan {
    pub(crate) fn start(_: &Query, _: &Config) -> Self {
        Self {}
    }

    pub(crate) fn record_node(&self, _: Option<&Address>) {}

    pub(crate) fn end(&self, _: Result<&Value, &Error>) {}
}
