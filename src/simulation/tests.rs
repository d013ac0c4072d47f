//! Runs ranges of seeds.

use std::env;

use super::{
    Simulation,
    coverage::{Counter::*, Coverage},
    faults::{PARTITION_COUNT, Schedule},
};

fn read_variable(name: &str) -> Option<u64> {
    let value = env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name}={value} is not a number")))
}

/// Panics with every seed that violates a guarantee.
fn run_seeds(
    schedule: Schedule,
    seeds: impl IntoIterator<Item = u64>,
    is_tracing: bool,
) -> Coverage {
    // A `DataPlane` needs the handle of an arbiter, on which the simulation runs nothing.
    let _system = actix_rt::System::new();
    let (mut total, mut violations) = (Coverage::default(), Vec::new());
    for seed in seeds {
        match Simulation::new(seed, is_tracing).run(schedule, seed) {
            Ok(coverage) => total.merge(coverage),
            Err(violation) => violations.push(format!("SIMULATION_SEED={seed}: {violation}")),
        }
    }
    println!("{total:?}");
    assert!(violations.is_empty(), "{}", violations.join("\n"));
    total
}

/// `None` after a replay of one seed.
fn run_configured_seeds(schedule: Schedule, default_count: u64) -> Option<Coverage> {
    if let Some(seed) = read_variable("SIMULATION_SEED") {
        run_seeds(schedule, [seed], true);
        return None;
    }
    let count = read_variable("SIMULATION_SEED_COUNT").unwrap_or_default().max(default_count);
    Some(run_seeds(schedule, 0..count, false))
}

#[test]
fn guarantees_hold_in_every_partition() {
    let Some(coverage) = run_configured_seeds(Schedule::Partition, PARTITION_COUNT) else {
        return;
    };
    coverage.assert_minimums(&[
        (AcknowledgedWrites, 4000),
        (ResentWrites, 100),
        (UnknownOutcomes, 100),
        (CheckedReads, 5000),
        (ReplicaReads, 2000),
        (MasterReads, 3000),
        (Promotions, 20),
    ]);
}

#[test]
fn guarantees_hold_under_random_faults() {
    let Some(coverage) = run_configured_seeds(Schedule::Random, 16) else { return };
    coverage.assert_minimums(&[
        (AcknowledgedWrites, 800),
        (AcknowledgedLeaseWrites, 30),
        (AcknowledgedPops, 50),
        (UnexecutedWrites, 50),
        (DroppedCalls, 30),
        (ReplicaReads, 400),
        (Rejections, 5),
        (PartialWrites, 100),
        (FullResyncs, 5),
    ]);
}

#[test]
fn guarantees_hold_during_failovers() {
    let Some(coverage) = run_configured_seeds(Schedule::Failover, 16) else { return };
    coverage.assert_minimums(&[(AcknowledgedWrites, 800), (Promotions, 12), (SecondPromotions, 1)]);
}

#[test]
fn guarantees_hold_with_the_cache() {
    let Some(coverage) = run_configured_seeds(Schedule::WithCache, 24) else { return };
    coverage.assert_minimums(&[
        (CacheHits, 2000),
        (CacheInvalidations, 800),
        (CacheRevalidations, 10),
        (FullResyncs, 3),
        (Promotions, 8),
    ]);
}

#[test]
fn a_seed_determines_its_history() {
    let run_seed = || run_seeds(Schedule::Failover, [1], false);
    assert_eq!(run_seed(), run_seed());
}
