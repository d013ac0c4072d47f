//! A distributed rate limiter: the generic cell rate algorithm (GCRA) on the master's clock.

#[cfg(feature = "web")]
mod middleware;
mod quota;

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::Duration,
};

#[cfg(feature = "web")]
pub use middleware::{RateLimitKey, RateLimitMiddleware, RateLimitService};
pub use quota::RateLimitDecision;
use quota::{Quota, round_up_to_micros};

use super::script::{Script, create_durable_handle};
use crate::{client::Client, error::Error};

static GCRA: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("gcra.lua"), 1));

/// Limits the rate of requests for each key, across all processes and through failovers.
///
/// An idle key allows a burst of `limit` requests, and then one more every `period / limit`. So
/// any interval admits at most `limit + limit × elapsed / period`. See the
/// [module's example](super).
#[derive(Clone)]
pub struct RateLimiter {
    client: Client,
    key_format: Arc<KeyFormat>,
    quota: Result<Quota, Error>,
}

/// Stored format version 1. The suffix has the prefix's length, so two different pairs of prefix
/// and key cannot collide, and the quota, which defines the unit of the stored value.
struct KeyFormat {
    prefix: Vec<u8>,
    suffix: String,
}

impl RateLimiter {
    /// Creates a limiter that allows `limit` requests per `period` for each key. It sends nothing.
    ///
    /// Limiters share their counts if `prefix`, `limit` and `period` are all equal.
    pub fn new(client: &Client, prefix: impl AsRef<[u8]>, limit: u64, period: Duration) -> Self {
        let prefix = prefix.as_ref().to_vec();
        let suffix = format!(":{}:{limit}:{}:gcra:v1", prefix.len(), round_up_to_micros(period));
        Self {
            client: create_durable_handle(client),
            key_format: Arc::new(KeyFormat { prefix, suffix }),
            quota: Quota::new(limit, period),
        }
    }

    /// Decides on one request for `key`, and counts it if it is allowed.
    ///
    /// A check that is resent after a disconnect can count twice, which never exceeds the limit.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) if `limit` or `period` is zero or `period` is above 100
    /// years, or the error of a write that is not confirmed within the client's `timeout`.
    pub async fn check_key(&self, key: impl AsRef<[u8]>) -> Result<RateLimitDecision, Error> {
        let quota = self.quota.clone()?;
        let KeyFormat { prefix, suffix } = &*self.key_format;
        let key = [&prefix[..], b":", key.as_ref(), suffix.as_bytes()].concat();
        let packed_quota = quota.to_script_argument();
        let arguments = (key, packed_quota.as_flattened());
        let reply = GCRA.invoke(&self.client, arguments, self.client.timeout()).await?;
        Ok(quota.decode_reply(reply))
    }
}

/// Omits the prefix, which is part of a key.
impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").field("quota", &self.quota).finish_non_exhaustive()
    }
}
