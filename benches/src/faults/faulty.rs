//! Tests the load and the checker with a client that has one bug of each kind.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use actix_redis_sentinel::testing::Lab;
use anyhow::{Result, bail};
use redis::{AsyncCommands, Cmd, aio::MultiplexedConnection};

use super::{
    checker::{Evidence, check},
    findings::Metric::*,
    harness,
    history::History,
    load::{self, LIST, Load, Parameters},
};
use crate::{
    clients::{ClientKind, Failover, redis_rs},
    target::Target,
};

#[derive(Clone)]
struct FaultyClient(MultiplexedConnection);

impl Failover for FaultyClient {
    async fn discover(target: &Target) -> Result<Self> {
        let client = redis_rs::build_client(target, target.master)?;
        Ok(Self(
            client
                .get_multiplexed_async_connection_with_config(&redis_rs::build_tuned_config())
                .await?,
        ))
    }

    async fn push(&self, list: &str, number: u64) -> Result<()> {
        let numbers = match number {
            10 | 30 => return Ok(()),
            20 => vec![20, 20],
            31 => vec![31, 30],
            50 => bail!("correctly reported as not executed"),
            _ => vec![number],
        };
        let () = self.0.clone().rpush(list, numbers).await?;
        if number == 40 { bail!("incorrectly reported as not executed") } else { Ok(()) }
    }

    async fn store(&self, _: &str, _: u64) -> Result<()> {
        Ok(())
    }

    async fn fetch(&self, key: &str) -> Result<Option<u64>> {
        let mut connection = self.0.clone();
        if key.starts_with("pair") {
            return Ok(None);
        }
        match connection.incr("reads", 1).await? {
            5 => Ok(None),
            6 | 7 => bail!("no reply"),
            _ => Ok(connection.get(key).await?),
        }
    }

    fn may_have_executed(_: &anyhow::Error) -> bool {
        false
    }
}

fn run_load(load: Load, is_complete: fn(&History) -> bool) -> Result<(History, Evidence)> {
    let lab = Lab::builder().replicas(0).sentinels(0).start()?;
    harness::seed_keys(&lab, load)?;
    let (stop, mut history) = (Arc::new(AtomicBool::new(false)), History::default());
    let parameters =
        Parameters { client_kind: ClientKind::RedisRs, load, target: Target::from_lab(&lab)? };
    load::apply::<FaultyClient>(&parameters, Arc::clone(&stop), |record| {
        history.add(record);
        stop.store(is_complete(&history), Relaxed);
        Ok(())
    })?;
    let list = lab.query(&lab.master()?, &Cmd::lrange(LIST, 0, -1))?;
    Ok((history, Evidence { list, ..Evidence::default() }))
}

#[test]
fn each_fault_of_a_faulty_client_is_found() -> Result<()> {
    let (history, evidence) = run_load(Load::Numbered, |history| history.writes.len() > 60)?;
    let findings = check(&history, &evidence);
    let metrics = [
        Lost,
        Duplicated,
        Reordered,
        MisreportedUnexecuted,
        FailedWrites,
        IncorrectReads,
        FailedReads,
    ];
    assert_eq!(metrics.map(|metric| findings[&metric]), [1.0, 1.0, 1.0, 1.0, 2.0, 1.0, 2.0]);
    assert!(findings[&Pairs] > 0.0 && findings[&StalePairs] == findings[&Pairs], "{findings:?}");
    Ok(())
}

#[test]
fn reads_that_miss_their_writes_are_stale() -> Result<()> {
    let (History { pairs, .. }, _) = run_load(Load::ReadBack, |history| history.pairs.done > 0)?;
    assert!(pairs.done > 0 && pairs.stale == pairs.done, "{pairs:?}");
    Ok(())
}
