//! What a caller and its request share: the payload, and the slot for its result.

use std::{
    mem,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use redis::Value;
use tokio::sync::oneshot;

use super::{MAX_TIMEOUT, cancellation::CancellationGuard};
use crate::{cache::FillOrigin, error::Error, message::Payload, mutex::lock, telemetry::CallSpan};

pub(crate) type CallResult = Result<Value, Error>;

/// Shared by the caller's future and the request. The caller normally frees it, so its next call
/// finds the memory in the allocator's thread cache.
pub(crate) struct Call {
    pub(crate) payload: Payload,
    pub(crate) timeout: Duration,
    /// Whether executing it changes anything.
    pub(crate) has_effect: bool,
    pub(crate) span: CallSpan,
    /// The caller has its result, or has dropped its future.
    is_finished: AtomicBool,
    replies_to_actor: bool,
    slot: Mutex<Slot>,
    cancellation: Option<Box<CancellationGuard>>,
}

struct Slot {
    state: SlotState,
    /// More than one while a read is hedged.
    responder_count: u32,
}

enum SlotState {
    Waiting(ReplyTarget),
    Ready(CallResult),
    Consumed,
}

/// Who receives the result.
pub(crate) enum ReplyTarget {
    /// A future that calls [`Call::poll_result`].
    Future(Option<Waker>),
    /// The sender of a message to the `TopologyActor`'s address.
    Actor(oneshot::Sender<CallResult>),
    /// Nobody, as after `do_send`. A failure is logged.
    Detached,
    /// The client-side cache.
    Fill(Box<dyn FillTarget>),
}

/// Receives the result of a request on a tracking connection.
pub(crate) trait FillTarget: Send {
    /// Precedes [`Self::complete`] if a server has replied.
    fn set_origin(&mut self, origin: FillOrigin);

    fn complete(self: Box<Self>, result: CallResult);
}

/// The right to complete a call. Dropping it unused fails the call.
pub(crate) struct Responder {
    call: Arc<Call>,
    is_used: bool,
}

impl ReplyTarget {
    /// Delivers `result`, unless this is a future, which must find it in its call.
    pub(crate) fn send(self, result: CallResult) {
        match (self, result) {
            (Self::Actor(sender), result) => drop(sender.send(result)),
            (Self::Fill(target), result) => target.complete(result),
            (Self::Detached, Err(error)) => {
                log::warn!("a command sent without waiting for its reply failed: {error}");
            }
            (Self::Detached, Ok(_)) | (Self::Future(_), _) => {}
        }
    }
}

impl Call {
    #[inline]
    pub(crate) fn start(
        payload: Payload,
        timeout: Duration,
        has_effect: bool,
        target: ReplyTarget,
        cancellation: Option<Box<CancellationGuard>>,
        span: CallSpan,
    ) -> Responder {
        let call = Arc::new(Self {
            payload,
            timeout: timeout.min(MAX_TIMEOUT),
            has_effect,
            span,
            is_finished: AtomicBool::new(false),
            replies_to_actor: matches!(target, ReplyTarget::Actor(_)),
            slot: Mutex::new(Slot { state: SlotState::Waiting(target), responder_count: 1 }),
            cancellation,
        });
        Responder { call, is_used: false }
    }

    #[inline(always)]
    pub(crate) fn poll_result(&self, cx: &Context<'_>) -> Poll<CallResult> {
        let mut slot = lock(&self.slot);
        if let SlotState::Waiting(ReplyTarget::Future(waker)) = &mut slot.state {
            match waker {
                Some(waker) => waker.clone_from(cx.waker()),
                None => *waker = Some(cx.waker().clone()),
            }
            return Poll::Pending;
        }
        Poll::Ready(match mem::replace(&mut slot.state, SlotState::Consumed) {
            SlotState::Ready(result) => result,
            SlotState::Waiting(_) | SlotState::Consumed => Err(Error::closed()),
        })
    }

    /// Records that the caller has dropped its future.
    #[inline]
    pub(crate) fn abandon(&self) {
        self.is_finished.store(true, Relaxed);
        if let Some(cancellation) = &self.cancellation {
            cancellation.begin();
        }
    }

    /// Whether nobody needs a result any more.
    #[inline]
    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_finished.load(Relaxed)
            || self.replies_to_actor
                && matches!(&lock(&self.slot).state,
                    SlotState::Waiting(ReplyTarget::Actor(sender)) if sender.is_closed())
    }

    /// Ready once the caller of a blocking command has gone.
    pub(crate) fn poll_abandoned(&self, cx: &mut Context<'_>) -> Poll<()> {
        if let SlotState::Waiting(ReplyTarget::Actor(sender)) = &mut lock(&self.slot).state {
            return sender.poll_closed(cx);
        }
        self.cancellation.as_ref().map_or(Poll::Pending, |guard| guard.poll_begun(cx))
    }

    pub(super) fn set_origin(&self, origin: FillOrigin) {
        if let SlotState::Waiting(ReplyTarget::Fill(target)) = &mut lock(&self.slot).state {
            target.set_origin(origin);
        }
    }

    /// Records that no server is blocked on this call any more.
    pub(super) fn end_blocking(&self) {
        if let Some(cancellation) = &self.cancellation {
            cancellation.end();
        }
    }
}

impl Responder {
    #[inline]
    pub(crate) fn call(&self) -> &Arc<Call> {
        &self.call
    }

    /// The first reply wins. A failure is delivered only if no other responder can still reply.
    #[inline]
    pub(crate) fn complete(mut self, result: CallResult) {
        self.deliver(result);
    }

    /// A second responder for a hedged read.
    pub(super) fn duplicate(&self) -> Self {
        lock(&self.call.slot).responder_count += 1;
        Self { call: Arc::clone(&self.call), is_used: false }
    }

    #[inline(always)]
    fn deliver(&mut self, result: CallResult) {
        self.is_used = true;
        let mut slot = lock(&self.call.slot);
        slot.responder_count -= 1;
        let is_reply = result.as_ref().err().is_none_or(|error| error.code().is_some());
        if !is_reply && slot.responder_count > 0 {
            return;
        }
        let SlotState::Waiting(target) = &mut slot.state else { return };
        self.call.is_finished.store(true, Relaxed);
        self.call.span.end(result.as_ref());
        if let ReplyTarget::Future(waker) = target {
            let waker = waker.take();
            slot.state = SlotState::Ready(result);
            drop(slot);
            waker.into_iter().for_each(Waker::wake);
        } else if let SlotState::Waiting(target) =
            mem::replace(&mut slot.state, SlotState::Consumed)
        {
            drop(slot);
            target.send(result);
        }
    }
}

impl Drop for Responder {
    #[inline]
    fn drop(&mut self) {
        if !self.is_used {
            self.deliver(Err(Error::closed().with_may_have_executed(self.call.has_effect)));
        }
    }
}
