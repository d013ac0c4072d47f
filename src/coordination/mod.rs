//! A distributed lock and a rate limiter that keep their guarantees through failovers.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use actix_redis_sentinel::coordination::{Lock, RateLimiter};
//!
//! # async fn build_report(_: u64) {}
//! # use actix_redis_sentinel::{Client, Error};
//! # async fn example(client: Client) -> Result<(), Error> {
//! let lock = Lock::new(&client, "nightly-report", Duration::from_secs(10));
//! let guard = lock.acquire(Duration::from_secs(30)).await?;
//! tokio::select! {
//!     () = guard.wait_until_lost() => {}
//!     () = build_report(guard.fencing_token()) => {}
//! }
//! guard.release().await?;
//!
//! let limiter = RateLimiter::new(&client, "login", 100, Duration::from_secs(60));
//! let decision = limiter.check_key("203.0.113.7").await?;
//! if !decision.is_allowed() {
//!     println!("retry in {:?}", decision.retry_after());
//! }
//! # Ok(()) }
//! ```
//!
//! Both run Lua scripts on the master, and wait for every in-sync replica even if the handle's
//! `durability` is weaker. `docs/coordination.md` has the stored formats and the ACL grants.

mod lock;
mod rate_limiter;
mod script;

use std::time::Duration;

pub use lock::{Lock, LockGuard};
pub use rate_limiter::{RateLimitDecision, RateLimiter};
#[cfg(feature = "web")]
pub use rate_limiter::{RateLimitKey, RateLimitMiddleware, RateLimitService};

use crate::error::{Error, ErrorKind};

/// 100 years. Added to the Unix time in microseconds, it stays below 2^53, so Lua adds it exactly.
const MAX_DURATION: Duration = Duration::from_hours(36_525 * 24);

fn validate_duration(parameter: &str, value: Duration) -> Result<(), Error> {
    if value.is_zero() || value > MAX_DURATION {
        let cause = format!("{parameter} must be above zero and at most 100 years, got {value:?}");
        return Err(Error::new(ErrorKind::Config, cause));
    }
    Ok(())
}
