//! What to send, retry, acknowledge or fail on one connection. No I/O and no clock.
//!
//! [`DeliveryState`] is the state machine, and [`retry::decide_retry`] its one retry decision.

#![deny(clippy::wildcard_enum_match_arm)]

mod access;
mod barrier;
mod call;
mod cancellation;
mod endpoint;
mod in_flight;
mod pending_acks;
mod reconciliation;
mod request;
mod retry;
mod scripts;
mod send_queue;
mod server_clock;
mod session;
mod state;
mod tracker;

pub(crate) use self::{
    access::{Access, ConnectionMode},
    call::{Call, CallResult, FillTarget, ReplyTarget, Responder},
    cancellation::{CancellationCounts, Cancellations},
    endpoint::{Endpoint, Target},
    in_flight::STALL_THRESHOLD,
    request::{MAX_TIMEOUT, Request},
    scripts::ScriptCache,
    state::{
        Completion, ConnectionInfo, DeliveryState, Disconnect, Environment, MAX_BATCH_REQUESTS,
        MIN_IDLE_TIME_FOR_CHECK, build_lease_ended_error,
    },
    tracker::Tracker,
};
