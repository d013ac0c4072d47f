//! Clients that contend for one lock and one rate limit during a soak, and the check of their history.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use actix::System;
use actix_redis_sentinel::{
    Client,
    coordination::{Lock, RateLimiter},
};
use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::{
    findings::{Findings, Limit, Metric},
    history::{Time, now},
};
use crate::{clients::ours, target::Target};

const CLIENT_COUNT: usize = 3;
/// Shorter than many of the soak's outages, so that locks also expire.
const LOCK_TTL: Duration = Duration::from_secs(1);
const LIMIT: u64 = 20;
const PERIOD: Duration = Duration::from_secs(1);
/// Each client checks at several times the allowed rate.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub const REQUIREMENTS: &[Limit] = &[
    Limit::none(Metric::LockOverlaps),
    Limit::none(Metric::TokenRegressions),
    Limit::none(Metric::ExcessAdmissions),
    // The zeros mean nothing unless the clients made progress.
    Limit::AtLeast(Metric::LockAcquisitions, 10.0),
    Limit::AtLeast(Metric::Admissions, 2.0 * LIMIT as f64),
];

/// An interval in which a guard reported that it held the lock.
struct Acquisition {
    held: Range<Time>,
    fencing_token: u64,
}

/// From the start to the end of a check that was allowed.
type Admission = Range<Time>;

pub struct Contention {
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Result<Findings>>,
}

impl Contention {
    pub fn start(target: Target) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stop_flag = Arc::clone(&stop);
        let thread = thread::spawn(move || System::new().block_on(contend(&target, &stop_flag)));
        Self { stop, thread }
    }

    pub fn finish(self) -> Result<Findings> {
        self.stop.store(true, Relaxed);
        self.thread.join().map_err(|_| anyhow!("the contending clients panicked"))?
    }
}

async fn contend(target: &Target, stop: &AtomicBool) -> Result<Findings> {
    let run_client = async |_| {
        let client = Client::connect(ours::build_config(target)?).await?;
        anyhow::Ok(tokio::join!(acquire_repeatedly(&client, stop), check_repeatedly(&client, stop)))
    };
    let (acquisitions, admissions): (Vec<_>, Vec<_>) =
        try_join_all((0..CLIENT_COUNT).map(run_client)).await?.into_iter().unzip();
    let mut findings = check_acquisitions(acquisitions.into_iter().flatten().collect());
    findings.append(&mut check_admissions(admissions.concat()));
    Ok(findings)
}

async fn acquire_repeatedly(client: &Client, stop: &AtomicBool) -> Vec<Acquisition> {
    let lock = Lock::new(client, "soak", LOCK_TTL);
    let mut acquisitions = Vec::new();
    while !stop.load(Relaxed) {
        sleep(Duration::from_millis(rand::random_range(1..20))).await;
        let Ok(guard) = lock.acquire(5 * LOCK_TTL).await else { continue };
        // Some last long enough to need a renewal.
        let max_duration = if rand::random_ratio(1, 20) { 2 * LOCK_TTL } else { LOCK_TTL / 50 };
        let (start, duration) = (now(), max_duration.mul_f64(rand::random()));
        let mut held_until = None;
        // The time is read first, so a pause of this process cannot extend the interval.
        while let time = now()
            && !guard.is_lost()
            && held_until.is_none_or(|until| until < start + duration)
        {
            held_until = Some(time);
            sleep(Duration::from_millis(2)).await;
        }
        let fencing_token = guard.fencing_token();
        acquisitions.extend(held_until.map(|end| Acquisition { held: start..end, fencing_token }));
        // A failed release leaves the lock to expire.
        let _ = guard.release().await;
    }
    acquisitions
}

async fn check_repeatedly(client: &Client, stop: &AtomicBool) -> Vec<Admission> {
    let limiter = RateLimiter::new(client, "soak", LIMIT, PERIOD);
    let mut admissions = Vec::new();
    while !stop.load(Relaxed) {
        let start = now();
        if limiter.check_key("key").await.is_ok_and(|decision| decision.is_allowed()) {
            admissions.push(start..now());
        }
        sleep(CHECK_INTERVAL).await;
    }
    admissions
}

fn check_acquisitions(mut acquisitions: Vec<Acquisition>) -> Findings {
    acquisitions.sort_by_key(|acquisition| acquisition.held.start);
    let (mut overlap_count, mut regression_count) = (0, 0);
    let (mut latest_end, mut max_token) = (Time::ZERO, 0);
    for Acquisition { held, fencing_token } in &acquisitions {
        overlap_count += u32::from(held.start < latest_end);
        regression_count += u32::from(*fencing_token <= max_token);
        (latest_end, max_token) = (latest_end.max(held.end), max_token.max(*fencing_token));
    }
    Findings::from([
        (Metric::LockAcquisitions, acquisitions.len() as f64),
        (Metric::LockOverlaps, overlap_count.into()),
        (Metric::TokenRegressions, regression_count.into()),
    ])
}

/// Finds the most that any interval exceeds `LIMIT + LIMIT × elapsed / PERIOD` by.
fn check_admissions(mut admissions: Vec<Admission>) -> Findings {
    let count_allowed = |time: Time| LIMIT as f64 * time.div_duration_f64(PERIOD);
    admissions.sort_by_key(|admission| admission.end);
    // Admissions `first..=last` all lie between the earliest start from `first` on and the end of
    // `last`. Their excess is a term in `first` plus a term in `last`, so one pass maximizes it.
    let (mut earliest_start, mut max_last_term, mut max_excess) = (Time::MAX, f64::MIN, 0.0_f64);
    for (index, admission) in admissions.iter().enumerate().rev() {
        earliest_start = earliest_start.min(admission.start);
        max_last_term = max_last_term.max((index + 1) as f64 - count_allowed(admission.end));
        let first_term = count_allowed(earliest_start) - index as f64;
        max_excess = max_excess.max(first_term + max_last_term - LIMIT as f64);
    }
    Findings::from([
        (Metric::Admissions, admissions.len() as f64),
        (Metric::ExcessAdmissions, max_excess.ceil()),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_interval(start_ms: u64, end_ms: u64) -> Range<Time> {
        Time::from_millis(start_ms)..Time::from_millis(end_ms)
    }

    #[test]
    fn overlapping_holders_and_tokens_that_do_not_increase_are_found() {
        let acquisitions = [(50, 60, 3), (0, 40, 1), (10, 20, 2), (30, 35, 3), (70, 80, 4)].map(
            |(start, end, fencing_token)| Acquisition {
                held: build_interval(start, end),
                fencing_token,
            },
        );
        let findings = check_acquisitions(acquisitions.into());
        assert_eq!(findings[&Metric::LockOverlaps], 2.0);
        assert_eq!(findings[&Metric::TokenRegressions], 1.0);
    }

    #[test]
    fn a_burst_is_found_even_if_the_whole_run_is_within_the_limit() {
        let find_excess = |burst_size| {
            let mut admissions = vec![build_interval(10_000, 10_010); burst_size];
            admissions.extend([build_interval(0, 1), build_interval(60_000, 60_001)]);
            check_admissions(admissions)[&Metric::ExcessAdmissions]
        };
        assert_eq!([20, 21, 40].map(find_excess), [0.0, 1.0, 20.0]);
    }
}
