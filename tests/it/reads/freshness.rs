//! Bounds on read staleness.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use actix_redis_sentinel::{
    Client, Consistency, Options, Read, ReadFrom, ReplicaState, Role, Write,
    redis::{Cmd, Pipeline, Value, pipe},
};
use actix_rt::{Arbiter, System};
use tokio::sync::oneshot;

use super::seed_and_connect;
use crate::support::{
    count_calls,
    nodes::{
        ReplicationPause, build_slow_detection_lab, kill_master, read_with_port,
        wait_for_read_distribution, wait_for_replica_state,
    },
    parse_command, run_command, wait_until,
};

#[derive(Clone, Copy, Debug)]
enum Interface {
    Send,
    Addr,
    Traits,
}

const INTERFACES: [Interface; 3] = [Interface::Send, Interface::Addr, Interface::Traits];

impl Interface {
    async fn write(self, mut client: Client, write: Pipeline) {
        match self {
            Self::Send => client.send(Write::new(write)).await.unwrap(),
            Self::Addr => drop(client.addr().send(Write::new(write)).await.unwrap().unwrap()),
            Self::Traits => write.exec_async(&mut client).await.unwrap(),
        }
    }

    async fn read(self, mut client: Client, read: Cmd) -> Value {
        match self {
            Self::Send => client.send(Read::new(read)).await.unwrap(),
            Self::Addr => client.addr().send(Read::new(read)).await.unwrap().unwrap(),
            Self::Traits => read.query_async(&mut client).await.unwrap(),
        }
    }
}

async fn run_on_worker<T: Send + 'static>(
    worker: &Arbiter,
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let (sender, receiver) = oneshot::channel();
    worker.spawn(async { drop(sender.send(work.await)) });
    receiver.await.unwrap()
}

fn build_pipeline(lines: &[&str]) -> Pipeline {
    lines.iter().fold(pipe(), |mut all, line| all.add_command(parse_command(line)).clone())
}

fn with_eventual_consistency(client: &Client) -> Client {
    client.with(Options::new().consistency(Consistency::Eventual))
}

/// Waits until the replicas have all that this client has written.
async fn wait_for_replication(client: &Client) {
    let on_a_replica = client.with(Options::new().read_from(ReadFrom::ReplicasOnly));
    read_with_port::<()>(&on_a_replica, "DBSIZE").await;
}

#[actix_rt::test]
async fn read_sees_every_kind_of_write_on_any_worker_and_interface() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "durability=master&max_lag=1m&read_from=replicas").await;
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let (writer, reader) = (Arbiter::new(), Arbiter::new());
    let cases = [
        (build_pipeline(&["SET a 1"]), "GET a"),
        (build_pipeline(&["MSET b 1 c 2"]), "MGET key c"),
        (build_pipeline(&["RENAME c d"]), "EXISTS d"),
        (build_pipeline(&["SADD set 1", "INCR a"]), "GET a"),
        (build_pipeline(&["SORT set STORE sorted"]), "LLEN sorted"),
        (build_pipeline(&["BLMOVE sorted moved LEFT LEFT 0"]), "LLEN moved"),
        (build_pipeline(&["INCR a", "INCR b"]).atomic().clone(), "GET b"),
        (build_pipeline(&["EVAL redis.call('SET','undeclared',1) 0"]), "GET undeclared"),
        (build_pipeline(&["SET e 1"]), "DBSIZE"),
        (build_pipeline(&["FLUSHDB"]), "GET key"),
    ];
    for ((write, read), writes_by) in cases.into_iter().zip(INTERFACES.into_iter().cycle()) {
        wait_for_replication(&client).await;
        let _pause = ReplicationPause::start(&lab, &replicas);
        run_on_worker(&writer, writes_by.write(client.clone(), write)).await;
        let fresh: Value = run_command(&lab, &master, read);
        assert_ne!(run_command::<Value>(&lab, &replicas[0], read), fresh, "the replica must lag");
        for reads_by in INTERFACES {
            let seen =
                run_on_worker(&reader, reads_by.read(client.clone(), parse_command(read))).await;
            assert_eq!(seen, fresh, "{read}, written by {writes_by:?} and read by {reads_by:?}");
        }
    }
}

#[tokio::test]
async fn read_sees_writes_of_a_lease_or_the_blocking_pool() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "durability=master&max_lag=1m").await;
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());

    Cmd::set("a", 1).exec(&mut *client.blocking().master().unwrap()).unwrap();
    assert_eq!(read_with_port::<Option<u8>>(&client, "GET a").await.0, Some(1));
    let mut lease = client.lease(Role::Master).await.unwrap();
    for line in ["MULTI", "SET b 2", "EXEC"] {
        parse_command(line).exec_async(&mut lease).await.unwrap();
    }
    assert_eq!(read_with_port::<Option<u8>>(&client, "GET b").await.0, Some(2));
}

#[tokio::test]
async fn only_written_keys_are_read_on_the_master_until_replicas_catch_up() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "durability=master&max_lag=1m").await;
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let [first_lag, second_lag] =
        [&replicas[..1], &replicas[1..]].map(|it| ReplicationPause::start(&lab, it));

    let others = build_pipeline(&["SET other 1", "PUBLISH channel text", "PING"]);
    client.send::<()>(Write::new(others)).await.unwrap();
    assert_eq!(read_with_port(&client, "GET other").await, (1, master.port()));
    wait_for_read_distribution(&client, &replicas).await;

    client.send::<()>(Write::new(Cmd::set("key", 2))).await.unwrap();
    wait_for_read_distribution(&client, &[master]).await;
    drop(first_lag);
    wait_for_read_distribution(&client, &replicas[..1]).await;
    drop(second_lag);
    wait_for_read_distribution(&client, &replicas).await;
}

#[tokio::test]
async fn eventual_read_uses_a_lagging_replica_and_eventual_write_is_not_tracked() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client =
        seed_and_connect(&lab, "durability=master&max_lag=1m&read_from=replicas_only").await;
    let replicas = lab.replicas().unwrap();
    let _pause = ReplicationPause::start(&lab, &replicas);
    let stale = ("value".to_owned(), replicas[0].port());

    with_eventual_consistency(&client)
        .send::<()>(Write::new(Cmd::set("key", "unmarked")))
        .await
        .unwrap();
    assert_eq!(read_with_port(&client, "GET key").await, stale);
    client.send::<()>(Write::new(Cmd::set("key", "marked"))).await.unwrap();
    assert_eq!(read_with_port(&with_eventual_consistency(&client), "GET key").await, stale);
}

#[tokio::test]
async fn replica_more_than_max_lag_behind_gets_no_reads() {
    const MAX_LAG: Duration = Duration::from_millis(500);
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = with_eventual_consistency(&seed_and_connect(&lab, "max_lag=500ms").await);
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let get_reported_lag = || client.topology().replicas()[0].lag().unwrap();

    let pause = ReplicationPause::start(&lab, &replicas);
    run_command::<()>(&lab, &master, "SET key 1");
    tokio::time::sleep(MAX_LAG).await;
    assert_eq!(read_with_port(&client, "GET key").await, ("1".to_owned(), master.port()));
    wait_for_replica_state(&client, &replicas[0], ReplicaState::Lagging).await;
    wait_until("the reported lag to exceed max_lag", async || get_reported_lag() > MAX_LAG).await;

    drop(pause);
    wait_for_read_distribution(&client, &replicas).await;
    wait_until("the reported lag to fall below max_lag", async || get_reported_lag() < MAX_LAG)
        .await;
}

/// Increments `key` and reads it back, until `stop` is set.
async fn read_own_writes(client: Client, key: usize, reads: &AtomicU64, stop: &AtomicBool) {
    while !stop.load(SeqCst) {
        // A write with an unknown outcome gives no expected value.
        let Ok(written) = client.send::<u64>(Write::new(Cmd::incr(key, 1))).await else { continue };
        for pause in [0, 0, 10, 100] {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            let read = client.send::<Option<u64>>(Read::new(Cmd::get(key)));
            assert_eq!(read.await, Ok(Some(written)));
            reads.fetch_add(1, SeqCst);
        }
    }
}

#[tokio::test]
async fn no_read_is_stale_while_replicas_lag_and_masters_change() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "timeout=30s").await;
    let shared = Arc::new((AtomicU64::new(0), AtomicBool::new(false)));
    let workers = Vec::from_iter((0..4).map(|key| {
        let (client, shared) = (client.clone(), Arc::clone(&shared));
        thread::spawn(move || {
            System::new().block_on(read_own_writes(client, key, &shared.0, &shared.1));
        })
    }));
    let wait_for_more_reads = async || {
        let target_count = shared.0.load(SeqCst) + 60;
        let has_failed = || workers.iter().any(|worker| worker.is_finished());
        wait_until("more reads", async || shared.0.load(SeqCst) > target_count || has_failed())
            .await;
    };
    for _ in 0..2 {
        // Staleness is possible only if replicas are serving these reads when the lag starts.
        let replicas = lab.replicas().unwrap();
        let count_reads = || replicas.iter().map(|it| count_calls(&lab, it, "get")).sum::<u64>();
        let initial_count = count_reads();
        wait_until("replica reads", async || count_reads() > initial_count + 4).await;
        let pause = ReplicationPause::start(&lab, &replicas);
        wait_for_more_reads().await;
        drop(pause);
        lab.settle().unwrap();
        lab.fail_over().unwrap();
        wait_for_more_reads().await;
        lab.settle_now().unwrap();
    }
    shared.1.store(true, SeqCst);
    workers.into_iter().for_each(|worker| worker.join().expect("a read was stale"));

    client.send::<()>(Write::new(Cmd::set("last", 1))).await.unwrap();
    kill_master(&lab);
    assert_eq!(read_with_port::<Option<u8>>(&client, "GET last").await.0, Some(1));
}
