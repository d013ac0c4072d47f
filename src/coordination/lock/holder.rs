//! The lock's stored format, version 1, and the three scripts that operate on it.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use super::Lock;
use crate::{
    coordination::script::{Script, compute_deadline},
    error::Error,
};

/// One counter serves every name, so a released lock leaves no key behind.
const TOKEN_COUNTER_KEY: &str = "lock:token:v1";

static ACQUIRE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("acquire.lua"), 2));
static RENEW: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("renew.lua"), 1));
static RELEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("release.lua"), 1));

/// The suffix differs from that of the counter and of the rate limiter, so no name can collide.
pub(super) fn format_key(name: &[u8]) -> Vec<u8> {
    [b"lock:", name, b":holder:v1"].concat()
}

/// One acquisition of a lock. The scripts compare its random id, which makes them safe to resend.
pub(super) struct Holder {
    pub(super) lock: Lock,
    id: String,
}

pub(super) enum AcquireReply {
    Acquired { fencing_token: u64 },
    HeldByOther { expires_at: Instant },
}

impl Holder {
    pub(super) fn new(lock: Lock) -> Self {
        Self { lock, id: format!("{:032x}", rand::random::<u128>()) }
    }

    /// Succeeds if the lock is free or already has this id. Either way the TTL restarts.
    pub(super) async fn send_acquire(&self, timeout: Duration) -> Result<AcquireReply, Error> {
        let arguments = (&*self.lock.key, TOKEN_COUNTER_KEY, &self.id, self.ttl_millis());
        let reply: i64 = ACQUIRE.invoke(&self.lock.client, arguments, timeout).await?;
        Ok(if reply > 0 {
            AcquireReply::Acquired { fencing_token: reply.unsigned_abs() }
        } else {
            // A key still exists during the millisecond in which its `PTTL` is 0.
            let remaining_ttl = Duration::from_millis(reply.unsigned_abs() + 1);
            AcquireReply::HeldByOther { expires_at: compute_deadline(remaining_ttl) }
        })
    }

    /// Returns whether the lock still had this id.
    pub(super) async fn send_renew(&self) -> Result<bool, Error> {
        let Lock { client, key, .. } = &self.lock;
        RENEW.invoke(client, (&**key, &self.id, self.ttl_millis()), client.timeout()).await
    }

    pub(super) async fn send_release(&self) -> Result<(), Error> {
        let Lock { client, key, .. } = &self.lock;
        RELEASE.invoke(client, (&**key, &self.id), client.timeout()).await
    }

    /// Queued from the calling thread, so it executes after an acquire that is still in flight.
    pub(super) fn release_in_background(&self) {
        RELEASE.invoke_in_background(&self.lock.client, (&*self.lock.key, &self.id));
    }

    /// Rounded up, so that the key outlasts the guard's validity.
    fn ttl_millis(&self) -> u128 {
        self.lock.ttl.as_nanos().div_ceil(1_000_000)
    }
}
