//! The drills: the faults of each, and the requirements on our client.

use std::time::Duration;

use anyhow::Result;

use super::{
    findings::{
        CACHE_GUARANTEES, GUARANTEES,
        Limit::{self, AtLeast, AtMost},
        Metric::*,
    },
    harness::Harness,
    load::Load,
    scenarios::*,
};
use crate::clients::ClientKind::{self, *};

pub struct Drill {
    pub name: &'static str,
    pub title: &'static str,
    /// Injects the faults. The second argument is the index of the run.
    pub script: fn(&mut Harness, usize) -> Result<()>,
    /// Requirements in addition to `GUARANTEES`.
    pub limits: &'static [Limit],
    pub load: Load,
    pub client_kinds: &'static [ClientKind],
    /// How many of the three sentinels are in the client's configuration.
    pub configured_sentinels: usize,
    /// Options for our URL.
    pub options: &'static [&'static str],
    pub exactly_once: bool,
    pub node_config: &'static [&'static str],
    /// Sentinel's `down-after-milliseconds`.
    pub down_after: Duration,
}

impl Drill {
    pub fn list_requirements(&self, client_kind: ClientKind) -> impl Iterator<Item = Limit> {
        let guarantees = if self.load == Load::Numbered { GUARANTEES } else { &[] };
        self.list_limits(client_kind).chain(guarantees.iter().copied())
    }

    /// The requirements other than `GUARANTEES`.
    pub fn list_limits(&self, client_kind: ClientKind) -> impl Iterator<Item = Limit> {
        let checks_cache = self.load == Load::Numbered && client_kind == Cached;
        self.limits.iter().chain(if checks_cache { CACHE_GUARANTEES } else { &[] }).copied()
    }

    /// Whether its CPU usage would disturb a parallel drill.
    pub fn is_heavy(&self) -> bool {
        self.load != Load::Numbered
    }
}

const fn build_drill(
    name: &'static str,
    title: &'static str,
    script: fn(&mut Harness, usize) -> Result<()>,
    limits: &'static [Limit],
) -> Drill {
    Drill {
        name,
        title,
        script,
        limits,
        load: Load::Numbered,
        client_kinds: &[Ours, Cached, Rustis, RedisRs, Deadpool, Fred],
        configured_sentinels: 3,
        options: &[],
        exactly_once: false,
        node_config: &[],
        down_after: Duration::from_secs(1),
    }
}

const RESUME_LIMIT: Limit = AtMost(Resumed, 20.0);
const NO_FAILED_WRITE: Limit = Limit::none(FailedWrites);
const CRASH_LIMITS: &[Limit] = &[AtMost(FailedWrites, 5.0), RESUME_LIMIT];
const REJOIN_LIMIT: Limit = AtMost(Rejoined, 12_000.0);
const PARTITION_LIMITS: &[Limit] = &[AtMost(FailedWrites, 5.0)];
/// The default `max_lag` plus 2 s.
const WRITE_DELAY_LIMIT: Limit = AtMost(SlowestWrite, 3000.0);

pub const DRILLS: &[Drill] = &[
    Drill {
        configured_sentinels: 2,
        ..build_drill(
            "failover/planned",
            "SENTINEL FAILOVER",
            run_planned_failover,
            &[NO_FAILED_WRITE, RESUME_LIMIT, AtMost(SlowestRead, 250.0)],
        )
    },
    build_drill(
        "failover/lagging",
        "SENTINEL FAILOVER with 300 to 400 ms of lag",
        run_planned_failover_with_lag,
        &[NO_FAILED_WRITE],
    ),
    build_drill("failover/killed", "Master killed", kill_master, CRASH_LIMITS),
    build_drill(
        "failover/frozen",
        "Master frozen for 5 s",
        freeze_master,
        &[AtMost(FailedWrites, 50.0), Limit::none(SentToOldMaster), RESUME_LIMIT],
    ),
    build_drill(
        "failover/sentinels",
        "Sentinels down for 5 s, then master killed",
        stop_sentinels_then_kill_master,
        CRASH_LIMITS,
    ),
    build_drill("failover/cuts", "Connections cut every 200 ms", cut_connections, &[]),
    Drill {
        client_kinds: &[Ours],
        exactly_once: true,
        ..build_drill(
            "exactly-once/cuts",
            "Connections cut every 200 ms, exactly_once",
            cut_connections,
            &[NO_FAILED_WRITE],
        )
    },
    Drill {
        client_kinds: &[Ours],
        exactly_once: true,
        ..build_drill(
            "exactly-once/killed",
            "Master killed, exactly_once",
            kill_master,
            &[NO_FAILED_WRITE],
        )
    },
    build_drill(
        "replica/first-sync",
        "New replica in its first sync",
        delay_first_sync,
        &[REJOIN_LIMIT],
    ),
    build_drill(
        "replica/frozen",
        "Replica frozen for 5 s",
        freeze_replica,
        &[NO_FAILED_WRITE, WRITE_DELAY_LIMIT, AtMost(SlowestRead, 100.0)],
    ),
    build_drill(
        "replica/restarted",
        "Replica killed and restarted",
        restart_replica,
        &[NO_FAILED_WRITE, REJOIN_LIMIT],
    ),
    build_drill(
        "replica/lagging",
        "Replicas lag by 50 ms to 3 s",
        lag_replicas,
        &[NO_FAILED_WRITE, WRITE_DELAY_LIMIT],
    ),
    build_drill(
        "replica/resync",
        "Replica in a full resync",
        resync_replica,
        &[NO_FAILED_WRITE, REJOIN_LIMIT],
    ),
    build_drill("replica/added", "Replica added", add_replica, &[NO_FAILED_WRITE, REJOIN_LIMIT]),
    Drill {
        load: Load::ReadBack,
        // rustis reads only from the master.
        client_kinds: &[Ours, Cached, RedisRs, Deadpool, Fred],
        ..build_drill(
            "replica/read-back",
            "Write, then read, with lag and failovers",
            alternate_lag_and_failover,
            &[AtLeast(Pairs, READ_BACK_PAIR_COUNT as f64), Limit::none(StalePairs)],
        )
    },
    Drill {
        load: Load::RandomKeys,
        ..build_drill(
            "replica/spread",
            "1,000 writes and 9,000 reads a second",
            measure_distribution,
            &[
                AtLeast(OnReplicas, 97.0),
                AtMost(Imbalance, 5.0),
                Limit::none(IncorrectReads),
                Limit::none(FailedReads),
            ],
        )
    },
    build_drill("partition/default", "Master partitioned", partition_master, PARTITION_LIMITS),
    build_drill(
        "partition/with-replica",
        "Master and one replica partitioned",
        partition_master_with_replica,
        PARTITION_LIMITS,
    ),
    Drill {
        down_after: Duration::from_secs(30),
        // The outage exceeds the call timeout, so there is no limit on failed writes.
        ..build_drill(
            "partition/slow-detection",
            "Master partitioned, down-after-milliseconds 30000",
            partition_master,
            &[],
        )
    },
    Drill {
        client_kinds: &[Ours, Cached],
        options: &["durability=all"],
        ..build_drill(
            "partition/durable",
            "Master partitioned, durability=all",
            partition_master,
            &[],
        )
    },
    Drill {
        node_config: &["min-replicas-to-write 1", "min-replicas-max-lag 1"],
        ..build_drill(
            "partition/min-replicas",
            "Master partitioned, min-replicas-max-lag 1",
            partition_master_with_open_link,
            &[],
        )
    },
];
