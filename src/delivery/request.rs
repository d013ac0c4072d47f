//! A call on its way to a server, with what has happened to it so far.

use std::time::{Duration, Instant};

use super::{Access, Call, Responder, reconciliation::RolledBackAttempt, retry::Idempotency};
use crate::{
    config::Durability,
    error::Error,
    message::{BlockTime, Cost, Payload, StreamStart},
    routing::ReadCriteria,
};

/// Longer than any process lives, and short enough to add to an `Instant`.
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// The memory of a call and its queue entries, apart from the payload.
const REQUEST_OVERHEAD_BYTES: usize = 640;

/// The lowest value of `proto-max-bulk-len` and `client-query-buffer-limit`. A server closes the
/// connection on a command that exceeds either.
const MIN_SERVER_SIZE_LIMIT: usize = 1 << 20;

/// A blocking command that lasted this long did not cause the disconnect that ended it.
const MIN_STABLE_BLOCK_TIME: Duration = Duration::from_secs(1);

/// Boxed, because it moves through several queues, and moving its fields costs more than
/// allocating.
pub(crate) type Request = Box<RequestState>;

pub(crate) struct RequestState {
    pub(crate) responder: Responder,
    pub(crate) access: Access,
    /// Its position in the order of its connection's requests.
    pub(super) sequence: u64,
    /// Set by the first `SendQueue` to take it, which reads the clock once for a whole batch.
    /// Time spent blocked on the server moves it forward.
    pub(super) started_at: Option<Instant>,
    history: Option<Box<AttemptHistory>>,
}

/// Allocated only for a request that blocks, or that has an unsuccessful attempt.
#[derive(Default)]
pub(super) struct AttemptHistory {
    /// How many connections closed while it was in flight.
    pub(super) disconnect_count: u8,
    /// An earlier attempt may have taken effect.
    pub(super) may_have_executed: bool,
    /// Why a server last rejected it.
    pub(super) rejection: Option<Error>,
    pub(super) has_reloaded_scripts: bool,
    pub(super) is_hedged: bool,
    pub(super) rolled_back: Vec<RolledBackAttempt>,
    pub(super) blocked_since: Option<Instant>,
    pub(super) blocked_for: Duration,
}

impl Responder {
    #[inline]
    pub(crate) fn into_request(self, access: Access) -> Request {
        Box::new(RequestState {
            responder: self,
            access,
            sequence: 0,
            started_at: None,
            history: None,
        })
    }
}

impl RequestState {
    #[inline]
    pub(crate) fn call(&self) -> &Call {
        self.responder.call()
    }

    #[inline]
    pub(crate) fn payload(&self) -> &Payload {
        &self.call().payload
    }

    /// What it counts against `max_pending`.
    #[inline]
    pub(crate) fn pending_bytes(&self) -> usize {
        REQUEST_OVERHEAD_BYTES + self.payload().bytes.len()
    }

    pub(crate) fn started_at(&self) -> Option<Instant> {
        self.started_at
    }

    /// Continues the timeout of a request that this one replaces.
    pub(crate) fn set_started_at(&mut self, started_at: Instant) {
        self.started_at = Some(started_at);
    }

    /// Whether it has been blocked on a stream, from an id that a second attempt would not keep.
    pub(super) fn would_skip_stream_entries(&self) -> bool {
        self.payload().get_stream_start() == StreamStart::Unresolvable
            && self.history().is_some_and(|history| !history.blocked_for.is_zero())
    }

    /// How long its caller has waited, without time blocked on the server.
    pub(crate) fn get_elapsed(&self, now: Instant) -> Duration {
        self.started_at.map_or(Duration::ZERO, |started_at| now - started_at)
    }

    /// When it times out, unless it is blocked on a server.
    pub(super) fn get_deadline(&self, now: Instant) -> Instant {
        self.started_at.unwrap_or(now) + self.call().timeout
    }

    pub(super) fn is_expired_or_abandoned(&self, now: Instant) -> bool {
        self.get_deadline(now) <= now || self.call().is_abandoned()
    }

    /// When it times out while in flight. `None` for an unlimited block.
    pub(super) fn get_reply_deadline(&self, now: Instant) -> Option<Instant> {
        let blocked_for = self.history().map(|it| it.blocked_for).unwrap_or_default();
        match self.payload().block_time() {
            None => Some(self.get_deadline(now)),
            Some(BlockTime::Limited(limit)) => {
                Some(self.get_deadline(now) + limit.min(MAX_TIMEOUT).saturating_sub(blocked_for))
            }
            Some(BlockTime::Unlimited) => None,
        }
    }

    /// Takes the time since it was sent off its block time, and not off its timeout.
    pub(super) fn record_unblocked(&mut self, now: Instant) {
        let limit = self.payload().block_time();
        let Some(history) = &mut self.history else { return };
        let Some(since) = history.blocked_since.take() else { return };
        let blocked = match limit {
            Some(BlockTime::Limited(limit)) => {
                (now - since).min(limit.saturating_sub(history.blocked_for))
            }
            Some(BlockTime::Unlimited) | None => now - since,
        };
        history.blocked_for += blocked;
        if blocked >= MIN_STABLE_BLOCK_TIME {
            history.disconnect_count = 0;
        }
        self.started_at = self.started_at.map(|started_at| started_at + blocked);
    }

    #[inline]
    pub(super) fn history(&self) -> Option<&AttemptHistory> {
        self.history.as_deref()
    }

    pub(super) fn history_mut(&mut self) -> &mut AttemptHistory {
        self.history.get_or_insert_default()
    }

    /// The durability that its acknowledgement needs. Only what changes data needs any.
    #[inline]
    pub(super) fn get_durability(&self) -> Durability {
        let policy = self.access.write_policy().filter(|_| self.payload().flags.may_write());
        policy.map_or(Durability::Master, |policy| policy.durability)
    }

    pub(super) fn get_idempotency(&self) -> Idempotency {
        let payload = self.payload();
        match self.access.write_policy() {
            _ if self.would_skip_stream_entries() => Idempotency::RelativeRead,
            None => Idempotency::Read,
            Some(_) if payload.envelope().is_some() => Idempotency::Deduplicated,
            Some(policy) if policy.is_idempotent => Idempotency::Idempotent,
            Some(_) if payload.flags.has_side_effect || payload.block_time().is_some() => {
                Idempotency::Observable
            }
            Some(_) => Idempotency::AtMostOnce,
        }
    }

    /// Whether it has a command so large that a server may close the connection instead of
    /// replying.
    #[inline(always)]
    pub(super) fn may_exceed_server_limit(&self) -> bool {
        self.payload().bytes.len() >= MIN_SERVER_SIZE_LIMIT && self.has_large_command()
    }

    #[cold]
    fn has_large_command(&self) -> bool {
        self.payload().commands().any(|it| it.packed().len() >= MIN_SERVER_SIZE_LIMIT)
    }

    pub(crate) fn is_hedged(&self) -> bool {
        self.history().is_some_and(|history| history.is_hedged)
    }

    /// A copy for another node. This request stays in flight, since its node may only be slow.
    pub(crate) fn hedge(&mut self, criteria: ReadCriteria) -> Request {
        self.history_mut().is_hedged = true;
        let mut copy = self.responder.duplicate().into_request(Access::Read(criteria));
        copy.started_at = self.started_at;
        // A read that can itself stall a node is copied only once.
        if self.payload().get_cost() != Cost::Constant {
            copy.history_mut().is_hedged = true;
        }
        copy
    }
}
