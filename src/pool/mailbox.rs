//! The way into a pool, and what its senders can see of it.

use std::{
    mem,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use actix::Addr;

use super::actor::{PoolActor, TakeBatch};
use crate::{
    address::Address,
    config::Durability,
    delivery::{Request, Target},
    driver::PendingBytes,
    mutex::lock,
    routing::AtomicProbeRound,
};

/// A batch reserves `max_pending` in steps of this size, so that threads rarely write that counter.
const RESERVATION_STEP_BYTES: usize = 16 << 10;

/// Names a pool among those of one thread.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PoolKey {
    /// A barrier blocks its connection, so each durability has its own.
    MasterWrites(Durability),
    /// Reads that need not wait behind writes, and must not endanger their connection.
    MasterReads,
    Replica(Address),
    Deferred,
}

/// Collects requests into a batch. The first request of a batch sends the actor one message, so a
/// request costs no envelope of its own.
///
/// On an actix worker the senders and the pool share a thread, and the mutex is never contended.
pub(crate) struct Mailbox {
    pub(crate) key: PoolKey,
    batch: Mutex<Batch>,
    batch_len: AtomicUsize,
    /// How many requests the pool held after its last poll.
    pool_len: AtomicUsize,
    /// A replica's pool gets no reads until the replica has answered this probe round.
    pub(super) excluded_until: AtomicProbeRound,
}

#[derive(Default)]
struct Batch {
    requests: Vec<Request>,
    /// Reserved from `max_pending`, and not yet assigned to a request.
    spare_bytes: usize,
    /// `None` while the pool is between threads. It takes the batch when it starts.
    actor: Option<Addr<PoolActor>>,
    is_closed: bool,
}

pub(super) enum TrySendError {
    Full(Request),
    Closed(Request),
}

/// Whether a request already counts against `max_pending`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reservation {
    Needed,
    Held,
}

impl PoolKey {
    pub(super) fn to_target(&self) -> Target {
        match self {
            Self::MasterWrites(_) | Self::MasterReads => Target::Master,
            Self::Replica(address) => Target::Replica(address.clone()),
            Self::Deferred => Target::Deferred,
        }
    }
}

impl Mailbox {
    pub(super) fn new(key: PoolKey) -> Self {
        Self {
            key,
            batch: Mutex::default(),
            batch_len: AtomicUsize::new(0),
            pool_len: AtomicUsize::new(0),
            excluded_until: AtomicProbeRound::default(),
        }
    }

    #[inline(always)]
    pub(super) fn try_send(
        &self,
        request: Request,
        reservation: Reservation,
        pending_bytes: &PendingBytes,
    ) -> Result<(), TrySendError> {
        let mut batch = lock(&self.batch);
        if batch.is_closed {
            return Err(TrySendError::Closed(request));
        }
        if reservation == Reservation::Needed
            && !batch.reserve(request.pending_bytes(), pending_bytes)
        {
            return Err(TrySendError::Full(request));
        }
        batch.requests.push(request);
        self.batch_len.store(batch.requests.len(), Relaxed);
        if batch.requests.len() == 1 {
            batch.notify_actor();
        }
        Ok(())
    }

    /// Exchanges the batch for the empty `requests`. Returns whether more can follow.
    pub(super) fn take_batch(
        &self,
        requests: &mut Vec<Request>,
        pending_bytes: &PendingBytes,
    ) -> bool {
        let mut batch = lock(&self.batch);
        mem::swap(&mut batch.requests, requests);
        self.batch_len.store(0, Relaxed);
        pending_bytes.release(mem::take(&mut batch.spare_bytes));
        !batch.is_closed
    }

    /// Refuses further requests. The pool stops once it has finished those that it has.
    pub(crate) fn close(&self) {
        let mut batch = lock(&self.batch);
        if !mem::replace(&mut batch.is_closed, true) {
            batch.notify_actor();
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        lock(&self.batch).is_closed
    }

    pub(super) fn set_actor(&self, actor: Option<Addr<PoolActor>>) {
        lock(&self.batch).actor = actor;
    }

    pub(super) fn get_actor(&self) -> Option<Addr<PoolActor>> {
        lock(&self.batch).actor.clone()
    }

    /// About how many requests are pending, here or in the pool.
    #[inline]
    pub(super) fn get_load(&self) -> usize {
        self.get_batch_len() + self.get_pool_len()
    }

    #[inline]
    pub(super) fn get_batch_len(&self) -> usize {
        self.batch_len.load(Relaxed)
    }

    #[inline]
    pub(super) fn get_pool_len(&self) -> usize {
        self.pool_len.load(Relaxed)
    }

    pub(super) fn set_pool_len(&self, len: usize) {
        self.pool_len.store(len, Relaxed);
    }
}

impl Batch {
    #[inline]
    fn reserve(&mut self, bytes: usize, pending_bytes: &PendingBytes) -> bool {
        if self.spare_bytes < bytes {
            let shortfall = bytes - self.spare_bytes;
            let step = if self.requests.is_empty() { 0 } else { RESERVATION_STEP_BYTES };
            let mut amounts = [shortfall + step, shortfall].into_iter();
            let Some(reserved) = amounts.find(|it| pending_bytes.try_reserve(*it)) else {
                return false;
            };
            self.spare_bytes += reserved;
        }
        self.spare_bytes -= bytes;
        true
    }

    fn notify_actor(&self) {
        if let Some(actor) = &self.actor {
            actor.do_send(TakeBatch);
        }
    }
}
