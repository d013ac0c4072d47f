//! Polling with a timeout that reports the last error.

use std::{
    fmt::Display,
    io, thread,
    time::{Duration, Instant},
};

/// Longer than a sentinel's TILT period, so that a stalled machine slows a test but does not fail
/// it.
const TIMEOUT: Duration = Duration::from_secs(60);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(40);

/// Repeats `attempt` until it succeeds.
pub(super) fn wait_until<T>(
    description: &str,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let started = Instant::now();
    let mut interval = MIN_POLL_INTERVAL;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) if started.elapsed() > TIMEOUT => {
                let text =
                    format!("timed out after {TIMEOUT:?} waiting for {description}: {error}");
                return Err(io::Error::new(io::ErrorKind::TimedOut, text));
            }
            Err(_) => thread::sleep(interval),
        }
        interval = MAX_POLL_INTERVAL.min(interval * 2);
    }
}

pub(super) fn ensure(condition: bool, message: impl Display) -> io::Result<()> {
    if condition { Ok(()) } else { Err(io::Error::other(message.to_string())) }
}
