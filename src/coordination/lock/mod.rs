//! A distributed lock with fencing tokens.

mod acquisition;
mod guard;
mod holder;
mod validity;

use std::{fmt, sync::Arc, time::Duration};

use acquisition::{Acquisition, Attempt, create_timeout_error};
pub use guard::LockGuard;

use super::{script::create_durable_handle, validate_duration};
use crate::{client::Client, error::Error};

/// The delay before an acquire or a renewal is repeated after an error.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A named lock with at most one holder across all processes, through failovers.
///
/// It is not reentrant, and waiters acquire it in no particular order. It requires a master that
/// does not evict keys. See the [module's example](super).
#[derive(Clone)]
pub struct Lock {
    client: Client,
    key: Arc<[u8]>,
    ttl: Duration,
}

impl Lock {
    /// Creates a handle on the lock called `name`. It sends nothing.
    ///
    /// `ttl` is how long the lock stays held after its holder crashes. A holder keeps the lock
    /// through an outage of up to half of `ttl`, so choose twice the time that a failover takes.
    pub fn new(client: &Client, name: impl AsRef<[u8]>, ttl: Duration) -> Self {
        let key = holder::format_key(name.as_ref()).into();
        Self { client: create_durable_handle(client), key, ttl }
    }

    /// Acquires the lock, waiting up to `timeout` for its holder or for an outage to end.
    ///
    /// A zero `timeout` makes one attempt, as [`try_acquire`](Self::try_acquire) does. If the
    /// future is dropped or fails, a lock that it may have acquired is released in the background.
    ///
    /// # Errors
    /// [`Timeout`](crate::ErrorKind::Timeout) after `timeout`. [`Config`](crate::ErrorKind::Config)
    /// if the TTL is zero or above 100 years. Any error that waiting cannot fix, such as `NOPERM`.
    pub async fn acquire(&self, timeout: Duration) -> Result<LockGuard, Error> {
        if timeout.is_zero() {
            return self.try_acquire().await?.ok_or_else(|| create_timeout_error(timeout, None));
        }
        self.start_acquisition(timeout)?.wait_until_acquired().await
    }

    /// Acquires the lock if it is free, and returns `None` if it has a holder.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if the TTL is zero or above 100 years, or the error of
    /// a write that is not confirmed within the client's `timeout`.
    pub async fn try_acquire(&self) -> Result<Option<LockGuard>, Error> {
        Ok(match self.start_acquisition(self.client.timeout())?.try_acquire().await? {
            Attempt::Acquired(guard) => Some(guard),
            Attempt::HeldByOther { .. } => None,
        })
    }

    fn start_acquisition(&self, timeout: Duration) -> Result<Acquisition<'_>, Error> {
        validate_duration("the lock's ttl", self.ttl)?;
        Ok(Acquisition::new(self, timeout))
    }
}

/// Omits the name, which is part of a key.
impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").field("ttl", &self.ttl).finish_non_exhaustive()
    }
}
