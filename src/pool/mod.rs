//! Pipelined connections that callers share, and the way from a message to one of them.

mod actor;
mod cache;
mod command_lookup;
mod dispatcher;
mod eviction;
mod hedging;
mod host;
mod mailbox;
mod preparation;
mod router;
mod stream_ids;

pub(crate) use self::{
    dispatcher::Dispatcher,
    mailbox::{Mailbox, PoolKey},
};
