//! Counts the calls of a worker process, and times a window of them.

use std::{
    sync::{
        LazyLock, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::machine::{Cpu, read_cpu_time};

const WARM_UP: Duration = Duration::from_millis(80);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A prime, so that sampling does not align with a workload's period.
const MAX_SAMPLE_INTERVAL: usize = 61;

static CALLS: AtomicU64 = AtomicU64::new(0);
static FAILURE: OnceLock<String> = OnceLock::new();
static LATENCIES: LazyLock<Mutex<Histogram<u64>>> =
    LazyLock::new(|| Mutex::new(Histogram::new(3).expect("three digits are supported")));

/// What one client did in one round. Times are in microseconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub calls_per_second: f64,
    pub cpu_per_call: f64,
    /// The share of the time in which the servers' CPU had work. Near 1, no client could do better.
    pub servers_busy: f64,
    /// Latency percentiles, which are 0 if the job records no latency.
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
}

/// Counts a successful call.
pub fn record_call() {
    record_calls(1);
}

pub fn record_calls(calls: u64) {
    CALLS.fetch_add(calls, Relaxed);
}

/// Counts a successful call, and records its latency.
pub fn record_latency(latency: Duration) -> Result<()> {
    record_call();
    Ok(lock_latencies().record(latency.as_nanos().try_into()?)?)
}

/// Counts one caller's sequential calls, and times a sample of them to keep the overhead low.
pub struct LatencySampler {
    interval: usize,
    remaining: usize,
}

impl LatencySampler {
    /// Fewer callers make fewer calls, so they are sampled more often.
    pub fn new(caller_index: usize, caller_count: usize) -> Self {
        let interval = caller_count.clamp(1, MAX_SAMPLE_INTERVAL);
        Self { interval, remaining: caller_index % interval }
    }

    /// Returns the start time, if this call is sampled.
    pub fn start_call(&mut self) -> Option<Instant> {
        let is_sampled = self.remaining == 0;
        self.remaining = if is_sampled { self.interval } else { self.remaining } - 1;
        is_sampled.then(Instant::now)
    }

    pub fn finish_call(started: Option<Instant>) -> Result<()> {
        match started {
            Some(started) => record_latency(started.elapsed())?,
            None => record_call(),
        }
        Ok(())
    }
}

pub fn get_call_count() -> u64 {
    CALLS.load(Relaxed)
}

/// Marks the round as failed.
pub fn fail(reason: String) {
    FAILURE.get_or_init(|| reason);
}

/// Marks the round as failed if `work` fails.
pub async fn report_failure(work: impl Future<Output = Result<()>>) {
    if let Err(error) = work.await {
        fail(format!("{error:#}"));
    }
}

/// Returns the round's failure, if any.
pub fn check() -> Result<()> {
    FAILURE.get().map_or(Ok(()), |reason| bail!("{reason}"))
}

pub fn wait_for_first_call() -> Result<()> {
    Reading::wait_for_next_call(0).map(drop)
}

/// Waits for calls to flow, lets them warm up, and measures them for `window`.
pub fn measure(window: Duration, servers: Cpu) -> Result<Sample> {
    wait_for_first_call()?;
    thread::sleep(WARM_UP);
    let start = Reading::wait_for_next_call(get_call_count())?;
    let idle_before = servers.read_idle_time()?;
    lock_latencies().reset();
    thread::sleep(window);
    let end = Reading::wait_for_next_call(get_call_count())?;
    let idle = servers.read_idle_time()? - idle_before;

    let calls = (end.calls - start.calls) as f64;
    let latencies = lock_latencies();
    Ok(Sample {
        calls_per_second: calls / (end.time - start.time).as_secs_f64(),
        cpu_per_call: (end.cpu - start.cpu).as_secs_f64() * 1e6 / calls,
        servers_busy: (1.0 - idle.div_duration_f64(end.time - start.time)).max(0.0),
        p50: latencies.value_at_quantile(0.5) as f64 / 1e3,
        p99: latencies.value_at_quantile(0.99) as f64 / 1e3,
        p999: latencies.value_at_quantile(0.999) as f64 / 1e3,
    })
}

fn lock_latencies() -> MutexGuard<'static, Histogram<u64>> {
    LATENCIES.lock().expect("recording does not panic")
}

struct Reading {
    calls: u64,
    time: Instant,
    cpu: Duration,
}

impl Reading {
    /// Waits for the next completed call. Aligning a window to completions keeps it accurate with
    /// few calls.
    fn wait_for_next_call(before: u64) -> Result<Self> {
        let started = Instant::now();
        loop {
            check()?;
            let calls = get_call_count();
            if calls > before {
                return Ok(Self { calls, time: Instant::now(), cpu: read_cpu_time()? });
            }
            ensure!(started.elapsed() < CALL_TIMEOUT, "no call ended within {CALL_TIMEOUT:?}");
            thread::sleep(Duration::from_micros(500));
        }
    }
}
