//! One call to acquire a lock: its attempts, and the waits between them.

use std::{
    sync::Once,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, StreamExt};
use tokio::sync::oneshot;

use super::{
    Lock, LockGuard, RETRY_DELAY,
    holder::{AcquireReply, Holder},
    validity::Validity,
};
use crate::{
    client::Client,
    coordination::script::{compute_deadline, get_remaining_time},
    error::{Error, ErrorKind},
    subscriber::Notices,
};

/// How often one attempt is sent while its replies arrive too late to rely on.
const MAX_SEND_COUNT: usize = 3;

/// Releases in the background if dropped while the server may have granted the lock.
pub(super) struct Acquisition<'a> {
    lock: &'a Lock,
    /// Set from when an acquire is sent until it is refused or a guard takes over.
    pending_holder: Option<Holder>,
    timeout: Duration,
    deadline: Instant,
}

pub(super) enum Attempt {
    Acquired(LockGuard),
    HeldByOther { expires_at: Instant },
}

impl<'a> Acquisition<'a> {
    pub(super) fn new(lock: &'a Lock, timeout: Duration) -> Self {
        Self { lock, pending_holder: None, timeout, deadline: compute_deadline(timeout) }
    }

    /// Makes one attempt. After an error, the next attempt reuses the holder id, and so takes over
    /// a lock that was granted without confirmation.
    pub(super) async fn try_acquire(&mut self) -> Result<Attempt, Error> {
        let Lock { client, ttl, .. } = self.lock;
        for send_index in 0..MAX_SEND_COUNT {
            let holder = self.pending_holder.get_or_insert_with(|| Holder::new(self.lock.clone()));
            let validity = Validity::new(Instant::now(), *ttl);
            let timeout = get_remaining_time(self.deadline).min(client.timeout());
            let fencing_token = match holder.send_acquire(timeout).await? {
                AcquireReply::Acquired { fencing_token } => fencing_token,
                AcquireReply::HeldByOther { expires_at } => {
                    self.pending_holder = None;
                    return Ok(Attempt::HeldByOther { expires_at });
                }
            };
            // A reply that a failover delayed leaves little of the TTL. Sending again restarts it.
            let now = Instant::now();
            let is_last_send = send_index + 1 == MAX_SEND_COUNT || now >= self.deadline;
            let accept_until =
                if is_last_send { validity.expires_at() } else { validity.renews_at() };
            if let Some(holder) = self.pending_holder.take_if(|_| now < accept_until) {
                warn_if_master_can_evict(client);
                return Ok(Attempt::Acquired(LockGuard::new(holder, fencing_token, validity)));
            }
            if is_last_send {
                break;
            }
        }
        let cause = format!("the lock expired before the server's reply arrived: ttl={ttl:?}");
        Err(Error::new(ErrorKind::Timeout, cause))
    }

    /// Repeats attempts until one succeeds or the deadline passes.
    pub(super) async fn wait_until_acquired(&mut self) -> Result<LockGuard, Error> {
        let mut notices = None;
        loop {
            let last_error = match self.try_acquire().await {
                Ok(Attempt::Acquired(guard)) => return Ok(guard),
                Ok(Attempt::HeldByOther { expires_at }) => {
                    // Boxed to keep the future of an uncontended acquire small.
                    Box::pin(self.wait_for_release(&mut notices, expires_at)).await.err()
                }
                Err(error) => Some(error),
            };
            if let Some(error) = &last_error {
                if !error.is_transient() {
                    return Err(error.clone());
                }
                self.sleep_until(Instant::now() + RETRY_DELAY).await;
            }
            if Instant::now() >= self.deadline {
                return Err(create_timeout_error(self.timeout, last_error.as_ref()));
            }
        }
    }

    /// Returns when the lock may be free: on a release, a gap in the notices, or `expires_at`.
    /// The first call returns once subscribed, because a release may have preceded that.
    async fn wait_for_release(
        &self,
        notices: &mut Option<Notices>,
        expires_at: Instant,
    ) -> Result<(), Error> {
        let wait_for_notice = async {
            let Some(notices) = notices else {
                *notices = Some(subscribe_to_releases(&self.lock.client, &self.lock.key).await?);
                return Ok(());
            };
            notices
                .next()
                .await
                .ok_or_else(|| Error::new(ErrorKind::Closed, "the subscriber has ended"))?;
            // The next attempt covers every release so far.
            while let Some(Some(_)) = notices.next().now_or_never() {}
            Ok(())
        };
        let result: Result<(), Error> = tokio::select! {
            result = wait_for_notice => result,
            () = self.sleep_until(expires_at) => Ok(()),
        };
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Closed) {
            // After `close_subscribers` it polls. After a shutdown, the next attempt fails.
            self.sleep_until(expires_at.min(Instant::now() + RETRY_DELAY)).await;
            return Ok(());
        }
        result
    }

    /// Sleeps until `wake_at` or the deadline, on the data thread: the caller may have no timer.
    async fn sleep_until(&self, wake_at: Instant) {
        let wake_at = wake_at.min(self.deadline);
        let (mut sender, receiver) = oneshot::channel::<()>();
        self.lock.client.spawn(async move {
            let _ = tokio::time::timeout_at(wake_at.into(), sender.closed()).await;
        });
        // Dropping the sender is the signal, so a shutdown also ends the sleep.
        let _ = receiver.await;
    }
}

impl Drop for Acquisition<'_> {
    fn drop(&mut self) {
        if let Some(holder) = &self.pending_holder {
            holder.release_in_background();
        }
    }
}

async fn subscribe_to_releases(client: &Client, channel: &[u8]) -> Result<Notices, Error> {
    let (subscriptions, notices) = client.subscriber().await?;
    subscriptions.subscribe(channel).await?;
    Ok(notices)
}

/// Logs at most one warning per process.
fn warn_if_master_can_evict(client: &Client) {
    static WARNING: Once = Once::new();
    if !WARNING.is_completed() && client.topology().master_can_evict() {
        WARNING.call_once(|| {
            log::warn!(
                "the master can evict keys, which breaks locks: set maxmemory-policy=noeviction"
            );
        });
    }
}

pub(super) fn create_timeout_error(timeout: Duration, last_error: Option<&Error>) -> Error {
    let reason = last_error.map_or_else(|| "it has another holder".to_owned(), Error::to_string);
    let cause = format!("the lock was not acquired within timeout={timeout:?}: {reason}");
    Error::new(ErrorKind::Timeout, cause)
}
