//! A held lock, and the task that renews it.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use tokio::{
    sync::Notify,
    time::{sleep, sleep_until, timeout_at},
};

use super::{RETRY_DELAY, holder::Holder, validity::Validity};
use crate::error::Error;

/// A held [`Lock`](super::Lock). Dropping it releases the lock in the background.
///
/// The data thread renews the lock every third of its TTL, so the caller's runtime may block or
/// stop.
#[must_use = "dropping the guard releases the lock"]
pub struct LockGuard {
    state: Arc<GuardState>,
    fencing_token: u64,
    needs_release: bool,
}

struct GuardState {
    holder: Holder,
    /// `None` once the lock is lost or released.
    validity: Mutex<Option<Validity>>,
    invalidated: Notify,
}

impl LockGuard {
    pub(super) fn new(holder: Holder, fencing_token: u64, validity: Validity) -> Self {
        let state = Arc::new(GuardState {
            holder,
            validity: Mutex::new(Some(validity)),
            invalidated: Notify::new(),
        });
        state.holder.lock.client.spawn(RenewalTask(Arc::clone(&state)).run(validity));
        Self { state, fencing_token, needs_release: true }
    }

    /// A number greater than that of every earlier holder of this lock.
    ///
    /// A paused process can resume after its lock has expired. To be safe from that, send the token
    /// with each write, and have the protected resource reject a token below the highest it has
    /// seen.
    pub fn fencing_token(&self) -> u64 {
        self.fencing_token
    }

    /// Whether the lock can no longer be relied on. Once true, it stays true.
    pub fn is_lost(&self) -> bool {
        self.state.is_invalid()
    }

    /// Resolves when the lock can no longer be relied on. It is cancel safe.
    ///
    /// That is when a renewal finds the lock gone, when the client shuts down, or 90% of the TTL
    /// after the last confirmed renewal was sent, which is before the server frees the lock.
    pub async fn wait_until_lost(&self) {
        self.state.wait_until_invalid().await;
    }

    /// Releases the lock and wakes its waiters. If the lock was lost, this succeeds and leaves
    /// the next holder's lock in place.
    ///
    /// # Errors
    /// If the release is not confirmed within the client's `timeout`. Renewal has stopped, so the
    /// lock expires after its TTL.
    pub async fn release(mut self) -> Result<(), Error> {
        self.state.invalidate();
        let result = self.state.holder.send_release().await;
        self.needs_release = false;
        result
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        if self.needs_release {
            self.state.invalidate();
            self.state.holder.release_in_background();
        }
    }
}

impl fmt::Debug for LockGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockGuard")
            .field("fencing_token", &self.fencing_token)
            .field("is_lost", &self.is_lost())
            .finish_non_exhaustive()
    }
}

impl GuardState {
    /// Reads the clock, because after a process pause the caller can run before the renewal task.
    fn is_invalid(&self) -> bool {
        self.lock_validity().is_none_or(|validity| Instant::now() >= validity.expires_at())
    }

    async fn wait_until_invalid(&self) {
        let invalidated = self.invalidated.notified();
        if !self.is_invalid() {
            invalidated.await;
        }
    }

    fn extend_validity(&self, sent_at: Instant) -> Option<Validity> {
        let mut validity = self.lock_validity();
        *validity = validity.and_then(|validity| validity.extend(sent_at, Instant::now()));
        *validity
    }

    fn lock_validity(&self) -> MutexGuard<'_, Option<Validity>> {
        self.validity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn invalidate(&self) {
        *self.lock_validity() = None;
        self.invalidated.notify_waiters();
    }
}

/// Invalidates the guard when dropped, which includes the data thread stopping.
struct RenewalTask(Arc<GuardState>);

impl RenewalTask {
    async fn run(self, validity: Validity) {
        tokio::select! {
            biased;
            () = self.0.wait_until_invalid() => {}
            cause = self.renew_until_lost(validity) => {
                log::warn!("a lock with ttl={:?} was lost: {cause}", self.0.holder.lock.ttl);
            }
        }
    }

    /// Returns the cause of the loss.
    async fn renew_until_lost(&self, mut validity: Validity) -> &'static str {
        const NOT_CONFIRMED: &str = "no renewal was confirmed before it expired";
        loop {
            sleep_until(validity.renews_at().into()).await;
            match timeout_at(validity.expires_at().into(), self.renew_with_retries()).await {
                Ok(Some(sent_at)) => match self.0.extend_validity(sent_at) {
                    Some(extended) => validity = extended,
                    None => return NOT_CONFIRMED,
                },
                Ok(None) => return "its key is missing or has another holder",
                Err(_elapsed) => return NOT_CONFIRMED,
            }
        }
    }

    /// Returns when the confirmed renewal was sent, or `None` if the lock is no longer held.
    async fn renew_with_retries(&self) -> Option<Instant> {
        let holder = &self.0.holder;
        loop {
            let sent_at = Instant::now();
            match holder.send_renew().await {
                Ok(is_held) => return is_held.then_some(sent_at),
                Err(error) => log::debug!("a lock renewal failed, and will be retried: {error}"),
            }
            sleep(RETRY_DELAY.min(holder.lock.ttl / 10)).await;
        }
    }
}

impl Drop for RenewalTask {
    fn drop(&mut self) {
        self.0.invalidate();
    }
}
