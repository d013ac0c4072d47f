//! The lock and the rate limiter.

mod deployment;
mod faults;
mod lock;
mod middleware;
mod rate_limiter;

use std::time::Duration;

use crate::support::{standalone::Standalone, wait_until};

/// A TTL or period that does not elapse during a test.
const HOUR: Duration = Duration::from_hours(1);

/// The key and the channel of the lock called `job`.
const JOB_KEY: &str = "lock:job:holder:v1";

fn is_job_locked(server: &Standalone) -> bool {
    server.run_command(&format!("EXISTS {JOB_KEY}"))
}

async fn wait_for_job_subscribers(server: &Standalone, expected_count: usize) {
    wait_until(&format!("{expected_count} subscribers"), async || {
        let (_, count): (String, usize) = server.run_command(&format!("PUBSUB NUMSUB {JOB_KEY}"));
        count == expected_count
    })
    .await;
}
