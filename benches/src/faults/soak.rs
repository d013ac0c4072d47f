//! The `soak` command: one random fault after another, under the drills' load and checker.
//!
//! No client can keep a write if the master fails while no replica is in sync. So every fault
//! starts from a converged deployment, and lag combined with a master fault stays below `max_lag`.

use std::{thread::sleep, time::Duration};

use actix_redis_sentinel::testing::Lab;
use anyhow::{Context, Result, ensure};
use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use super::{
    contention::{self, Contention},
    findings::{self, GUARANTEES},
    harness::Harness,
    history::now,
    load::{Load, Parameters},
};
use crate::{clients::ClientKind, machine::Usage, markdown, target::Target};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 30.0)]
    minutes: f64,
    /// Repeats the faults of an earlier soak.
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    PlannedFailover,
    PlannedFailoverWithLag,
    KillMaster,
    KillMasterWithLag,
    FreezeMaster,
    PartitionMaster,
    PartitionMasterWithReplica,
    KillReplica,
    FreezeReplica,
    PartitionReplica,
    LagReplica,
    LagAllReplicas,
    KillSentinel,
    KillAllSentinels,
    CutConnections,
}

impl Fault {
    const ALL: [Self; 15] = [
        Self::PlannedFailover,
        Self::PlannedFailoverWithLag,
        Self::KillMaster,
        Self::KillMasterWithLag,
        Self::FreezeMaster,
        Self::PartitionMaster,
        Self::PartitionMasterWithReplica,
        Self::KillReplica,
        Self::FreezeReplica,
        Self::PartitionReplica,
        Self::LagReplica,
        Self::LagAllReplicas,
        Self::KillSentinel,
        Self::KillAllSentinels,
        Self::CutConnections,
    ];

    /// Injects the fault, reverts it, and waits for the servers to converge.
    fn apply(self, harness: &mut Harness, random: &mut StdRng) -> Result<()> {
        let duration = Duration::from_millis(random.random_range(200..5000));
        let replica = harness.lab.replicas()?.choose(random).context("no replica")?.clone();
        let sentinel = harness.lab.sentinels().choose(random).context("no sentinel")?.clone();
        let lab = &harness.lab;
        match self {
            Self::PlannedFailover => {
                lab.fail_over_through(&sentinel)?;
                sleep(duration);
            }
            Self::PlannedFailoverWithLag => {
                let old = lab.master()?;
                harness.begin_failover_with_lag(&sentinel)?;
                lab.wait_for_new_master(&old)?;
                sleep(duration);
            }
            Self::KillMaster => {
                let old = harness.kill_master()?;
                sleep(duration);
                harness.lab.restart(&old)?;
            }
            // Every write since the start of the lag is still in flight at the crash.
            Self::KillMasterWithLag => {
                harness.inject_fault(|harness| {
                    let replicas = harness.lab.replicas()?;
                    harness.pause_replication(&replicas, Duration::from_millis(500))?;
                    sleep(Duration::from_millis(300));
                    Ok(())
                })?;
                Self::KillMaster.apply(harness, random)?;
            }
            Self::FreezeMaster => drop(harness.freeze_master(duration)?),
            Self::PartitionMaster => harness.partition_master(0, duration)?,
            Self::PartitionMasterWithReplica => harness.partition_master(1, duration)?,
            Self::KillReplica | Self::KillSentinel => {
                let server = if matches!(self, Self::KillReplica) { replica } else { sentinel };
                lab.kill(&server)?;
                sleep(duration);
                lab.restart(&server)?;
            }
            Self::FreezeReplica => {
                lab.freeze(&replica)?;
                sleep(duration);
                lab.resume(&replica)?;
            }
            Self::PartitionReplica => {
                lab.isolate(&replica)?;
                sleep(duration);
                lab.heal(&replica)?;
            }
            Self::LagReplica => harness.lag_replicas(&[replica], duration)?,
            Self::LagAllReplicas => harness.lag_replicas(&lab.replicas()?, duration)?,
            Self::KillAllSentinels => harness.stop_sentinels(duration)?,
            Self::CutConnections => harness.cut_connections()?,
        }
        Ok(harness.lab.settle_now()?)
    }
}

/// Long enough for the clients to reconnect, and to count every replica as in sync again.
const RECOVERY_TIME: Duration = Duration::from_millis(2500);

pub fn run(args: &Args) -> Result<()> {
    let seed = args.seed.unwrap_or_else(rand::random);
    println!("Seed {seed}\n");
    let mut random = StdRng::seed_from_u64(seed);
    let lab = Lab::start()?;
    let parameters = Parameters {
        client_kind: ClientKind::Ours,
        load: Load::Numbered,
        target: Target::from_lab(&lab)?,
    };
    let mut harness = Harness::start(lab, &parameters)?;
    let contention = Contention::start(parameters.target);

    let (started, duration) = (now(), Duration::try_from_secs_f64(args.minutes * 60.0)?);
    let mut samples = Vec::new();
    markdown::print_header(&[
        "second",
        "fault",
        "failed writes",
        "failed reads",
        "stale so far",
        "sockets",
        "threads",
        "resident KiB",
    ]);
    let mut round = Vec::new();
    while now() - started < duration {
        // Shuffled rounds, so that even a short soak covers every fault.
        if round.is_empty() {
            round.extend(Fault::ALL);
            round.shuffle(&mut random);
        }
        let (start, fault) = (now(), round.pop().context("no fault")?);
        eprintln!("{} of {} s: {fault:?}", (start - started).as_secs(), duration.as_secs());
        fault.apply(&mut harness, &mut random).with_context(|| format!("in {fault:?}"))?;
        sleep(RECOVERY_TIME);

        let (usage, (writes, reads)) =
            (harness.measure_usage()?, harness.count_failures_since(start));
        let mut row = vec![(start - started).as_secs().to_string(), format!("{fault:?}")];
        row.extend(
            [
                writes,
                reads,
                harness.get_pairs().stale as usize,
                usage.sockets,
                usage.threads,
                usage.resident_kib,
            ]
            .map(|n| n.to_string()),
        );
        markdown::print_row(&row);
        samples.push(usage);
    }

    let mut findings = contention.finish()?;
    findings.append(&mut harness.finish()?);
    let requirements = [GUARANTEES, contention::REQUIREMENTS].concat();
    println!();
    markdown::print_header(&["metric", "actual", "required"]);
    for (&metric, &value) in &findings {
        let limit = requirements.iter().find(|limit| limit.metric() == metric);
        let required = limit.map(ToString::to_string).unwrap_or_default();
        markdown::print_row(&[metric.title(), &findings::format_value(value), &required]);
    }
    let violations = requirements.iter().filter_map(|limit| limit.find_violation(&findings));
    let problems: Vec<_> = violations.chain(detect_growth(&samples)).collect();
    ensure!(problems.is_empty(), "with seed {seed}:\n{}", problems.join("\n"));
    Ok(())
}

/// Lists the resources whose minimum in the last third of `samples` exceeds their maximum in the
/// first.
fn detect_growth(samples: &[Usage]) -> Vec<String> {
    let third = samples.len().div_ceil(3);
    let grown = |name, of: fn(&Usage) -> usize, tolerance| {
        let before = samples.iter().take(third).map(of).max()?;
        let after = samples.iter().rev().take(third).map(of).min()?;
        (after > before + tolerance).then(|| format!("{name} grew from {before} to {after}"))
    };
    // The allocator retains the memory used during the longest outage.
    let growths = [
        grown("sockets", |usage| usage.sockets, 0),
        grown("threads", |usage| usage.threads, 0),
        grown("resident KiB", |usage| usage.resident_kib, 2048),
    ];
    growths.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sustained_increase_is_growth_and_a_spike_is_not() {
        let usage = |sockets| Usage { sockets, threads: 3, resident_kib: 9000 };
        assert_eq!(detect_growth(&[9, 10, 14, 10, 10, 13].map(usage)), [""; 0]);
        assert_eq!(
            detect_growth(&[9, 10, 10, 11, 11, 12].map(usage)),
            ["sockets grew from 10 to 11"]
        );
    }
}
