//! The fault sequence of each drill. The second argument of each is the index of the run.

use std::{collections::HashMap, slice, thread::sleep, time::Duration};

use anyhow::Result;
use redis::cmd;

use super::{
    harness::{Harness, build_client_kill, wait_until},
    history::now,
    load::Load,
};
use crate::info::Info;

pub const READ_BACK_PAIR_COUNT: u64 = 1_000_000;

/// How long the load continues after the last fault.
const RECOVERY_TIME: Duration = Duration::from_secs(2);
const OUTAGE: Duration = Duration::from_secs(5);
/// How long a partition lasts after the master has been replaced.
const HEAL_DELAY: Duration = Duration::from_secs(3);

/// The first run uses the sentinel that is missing from the client's configuration.
pub fn run_planned_failover(harness: &mut Harness, run: usize) -> Result<()> {
    let (old, sentinels) = (harness.lab.master()?, harness.lab.sentinels());
    harness.watch_for_switch()?;
    harness.lab.begin_failover(&sentinels[(run + 2) % sentinels.len()])?;
    harness.lab.wait_for_new_master(&old)?;
    harness.wait_for_demotion(&old)?;
    sleep(RECOVERY_TIME);
    Ok(())
}

pub fn run_planned_failover_with_lag(harness: &mut Harness, run: usize) -> Result<()> {
    let (old, sentinels) = (harness.lab.master()?, harness.lab.sentinels());
    harness.watch_for_switch()?;
    harness.begin_failover_with_lag(&sentinels[run % sentinels.len()])?;
    harness.lab.wait_for_new_master(&old)?;
    sleep(RECOVERY_TIME);
    Ok(harness.lab.settle_now()?)
}

pub fn kill_master(harness: &mut Harness, _: usize) -> Result<()> {
    harness.watch_for_switch()?;
    harness.kill_master()?;
    sleep(RECOVERY_TIME);
    Ok(())
}

pub fn freeze_master(harness: &mut Harness, _: usize) -> Result<()> {
    harness.watch_for_switch()?;
    let old = harness.freeze_master(OUTAGE)?;
    harness.wait_for_demotion(&old)?;
    sleep(RECOVERY_TIME);
    Ok(())
}

pub fn stop_sentinels_then_kill_master(harness: &mut Harness, run: usize) -> Result<()> {
    harness.stop_sentinels(OUTAGE)?;
    kill_master(harness, run)
}

pub fn cut_connections(harness: &mut Harness, _: usize) -> Result<()> {
    for _ in 0..25 {
        let next = now() + Duration::from_millis(200);
        harness.cut_connections()?;
        sleep(next.saturating_sub(now()));
    }
    Ok(())
}

pub fn delay_first_sync(harness: &mut Harness, _: usize) -> Result<()> {
    // The replica waits behind a snapshot that outlasts the ten seconds which the sentinels may take
    // to find it. The snapshot's process would inherit the client's sockets and keep them from
    // closing, so they are closed just before it starts.
    let delay = Duration::from_secs(14).as_micros() as u64 / Load::Numbered.key_count();
    let mut slow_snapshot = redis::pipe();
    slow_snapshot.cmd("CONFIG").arg(&["SET", "rdb-key-save-delay"]).arg(delay);
    slow_snapshot.add_command(build_client_kill()).cmd("BGSAVE");
    slow_snapshot.cmd("CONFIG").arg(&["SET", "rdb-key-save-delay", "0"]);
    let mut master = harness.lab.connection(&harness.lab.master()?)?;
    harness.inject_fault(|_| Ok(slow_snapshot.exec(&mut master)?))?;
    let replica = harness.lab.add_replica()?;

    let list_replicas = cmd("SENTINEL").arg("REPLICAS").arg(harness.lab.master_name()).take();
    wait_until("the sentinels to find the replica", || {
        let listed: Vec<HashMap<String, String>> =
            harness.lab.query(&harness.lab.sentinels()[0], &list_replicas)?;
        Ok(listed.len() == harness.lab.nodes().len() - 1)
    })?;
    wait_until("the first sync", || {
        harness.cut_connections()?;
        sleep(Duration::from_millis(400));
        Ok(Info::query(&harness.lab, &replica)?.is_linked())
    })?;
    harness.measure_rejoin_time(&replica)
}

pub fn freeze_replica(harness: &mut Harness, _: usize) -> Result<()> {
    let replica = harness.find_busiest_replica()?;
    harness.lab.freeze(&replica)?;
    sleep(OUTAGE);
    harness.lab.resume(&replica)?;
    sleep(RECOVERY_TIME);
    Ok(())
}

pub fn restart_replica(harness: &mut Harness, _: usize) -> Result<()> {
    let replica = harness.find_busiest_replica()?;
    harness.lab.kill(&replica)?;
    sleep(Duration::from_secs(3));
    harness.lab.restart(&replica)?;
    wait_until("the sync", || Ok(Info::query(&harness.lab, &replica)?.is_linked()))?;
    harness.measure_rejoin_time(&replica)
}

/// Lag on both replicas below the default `max_lag` of 1 s, then above it on one and on both.
pub fn lag_replicas(harness: &mut Harness, _: usize) -> Result<()> {
    let replicas = harness.lab.replicas()?;
    for (lag_ms, repeat_count) in [(50, 20), (400, 3)] {
        for _ in 0..repeat_count {
            harness.lag_replicas(&replicas, Duration::from_millis(lag_ms))?;
            sleep(Duration::from_millis(10));
        }
    }
    for lagging in [slice::from_ref(&harness.find_busiest_replica()?), &replicas] {
        harness.lag_replicas(lagging, Duration::from_secs(3))?;
        sleep(RECOVERY_TIME * 2);
    }
    Ok(())
}

pub fn resync_replica(harness: &mut Harness, _: usize) -> Result<()> {
    let (master, replica) = (harness.lab.master()?, harness.find_busiest_replica()?);
    let count_full_syncs = || Info::query(&harness.lab, &master)?.get_number("sync_full");
    let initial_count = count_full_syncs()?;
    delay_syncs(harness)?;
    // A promotion changes the replication ID, which rules out a partial resync.
    let mut resync = redis::pipe();
    resync.atomic().cmd("REPLICAOF").arg(&["NO", "ONE"]);
    resync.cmd("REPLICAOF").arg(master.host()).arg(master.port());
    resync.exec(&mut harness.lab.connection(&replica)?)?;
    wait_until("the full resync", || {
        Ok(count_full_syncs()? > initial_count && Info::query(&harness.lab, &replica)?.is_linked())
    })?;
    harness.measure_rejoin_time(&replica)?;
    sleep(RECOVERY_TIME);
    Ok(())
}

pub fn add_replica(harness: &mut Harness, _: usize) -> Result<()> {
    delay_syncs(harness)?;
    let replica = harness.lab.add_replica()?;
    wait_until("the first sync", || Ok(Info::query(&harness.lab, &replica)?.is_linked()))?;
    harness.measure_rejoin_time(&replica)?;
    sleep(RECOVERY_TIME);
    Ok(())
}

/// Makes a full sync last longer than the default `max_lag`.
fn delay_syncs(harness: &Harness) -> Result<()> {
    let command = cmd("CONFIG").arg(&["SET", "repl-diskless-sync-delay", "3"]).take();
    Ok(harness.lab.query(&harness.lab.master()?, &command)?)
}

/// Ends early for a client that has read a stale value.
pub fn alternate_lag_and_failover(harness: &mut Harness, _: usize) -> Result<()> {
    let deadline = now() + Duration::from_secs(180);
    for failovers in 0.. {
        for _ in 0..4 {
            harness.lag_replicas(&harness.lab.replicas()?, Duration::from_millis(500))?;
            sleep(Duration::from_millis(200));
        }
        let pairs = harness.get_pairs();
        if pairs.stale > 0
            || (pairs.done >= READ_BACK_PAIR_COUNT && failovers >= 2)
            || now() > deadline
        {
            break;
        }
        harness.lab.settle()?;
        harness.lab.fail_over()?;
        harness.lab.settle_now()?;
    }
    Ok(())
}

pub fn measure_distribution(harness: &mut Harness, _: usize) -> Result<()> {
    sleep(Duration::from_secs(5));
    harness.measure_read_distribution()
}

pub fn partition_master(harness: &mut Harness, _: usize) -> Result<()> {
    run_partition(harness, 0)
}

pub fn partition_master_with_replica(harness: &mut Harness, _: usize) -> Result<()> {
    run_partition(harness, 1)
}

pub fn partition_master_with_open_link(harness: &mut Harness, _: usize) -> Result<()> {
    harness.add_unresponsive_replica()?;
    run_partition(harness, 0)
}

fn run_partition(harness: &mut Harness, replica_count: usize) -> Result<()> {
    harness.watch_for_switch()?;
    harness.partition_master(replica_count, HEAL_DELAY)?;
    sleep(RECOVERY_TIME);
    Ok(())
}
