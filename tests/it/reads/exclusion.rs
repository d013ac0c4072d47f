//! Replicas that must be excluded from reads, and their readmission.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use actix_redis_sentinel::{Address, Client, Health, Read, ReplicaState, redis::Cmd, testing::Lab};
use futures_util::future::join_all;

use super::seed_and_connect;
use crate::support::{
    count_calls, count_rejected_calls,
    nodes::{
        build_slow_detection_lab, enable_fast_detection, kill_master, wait_for_read_distribution,
        wait_for_replica_state,
    },
    query_server, run_command,
    topology::{connect_until_ready, route_through_proxies},
    wait_until,
};

/// A thread that reads `key` continuously, and panics on an error or an unexpected value.
struct Reader(mpsc::Sender<()>, JoinHandle<()>);

impl Reader {
    fn start(client: &Client) -> Self {
        let (client, (stop, stopped)) = (client.clone(), mpsc::channel());
        let read = async move {
            loop {
                let reads = (0..4).map(|_| client.send(Read::new(Cmd::get("key"))));
                for value in join_all(reads).await {
                    assert_eq!(value, Ok(Some("value".to_owned())));
                }
                if stopped.recv_timeout(Duration::from_millis(2)) != Err(RecvTimeoutError::Timeout)
                {
                    break;
                }
            }
        };
        Self(stop, thread::spawn(|| actix_rt::System::new().block_on(read)))
    }

    fn finish(self) {
        drop(self.0);
        self.1.join().expect("a read failed or was wrong");
    }
}

fn set_sync_delay(lab: &Lab, seconds: u32) {
    let line = format!("CONFIG SET repl-diskless-sync-delay {seconds}");
    run_command::<()>(lab, &lab.master().unwrap(), &line);
}

/// Asserts that `replica` is out of use for `reason`, and that the other replicas serve the reads.
async fn assert_excluded(lab: &Lab, client: &Client, replica: &Address, reason: ReplicaState) {
    wait_for_replica_state(client, replica, reason).await;
    let others = Vec::from_iter(lab.replicas().unwrap().into_iter().filter(|it| it != replica));
    wait_for_read_distribution(client, &others).await;
    let health = client.health();
    let names_replica = |text: &str| text.contains(&format!("replica {replica} is"));
    assert!(matches!(&health, Health::Degraded(text) if names_replica(text)), "{health:?}");
}

#[tokio::test]
async fn added_replica_gets_reads_only_after_its_first_sync() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let reader = Reader::start(&client);
    set_sync_delay(&lab, 3600);
    let added = lab.add_replica().unwrap();
    assert_excluded(&lab, &client, &added, ReplicaState::Syncing).await;

    let new_client = Client::connect(lab.config().unwrap()).await.unwrap();
    let new_reader = Reader::start(&new_client);
    assert_excluded(&lab, &new_client, &added, ReplicaState::Syncing).await;
    assert_eq!(count_calls(&lab, &added, "get"), 0);

    set_sync_delay(&lab, 0);
    wait_for_read_distribution(&client, &lab.replicas().unwrap()).await;
    reader.finish();
    new_reader.finish();
}

#[tokio::test]
async fn killed_replica_fails_no_read_and_rejoins_after_resync() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();
    let reader = Reader::start(&client);
    wait_for_read_distribution(&client, &replicas).await;

    // It restarts empty before a probe detects the outage.
    set_sync_delay(&lab, 3600);
    lab.restart(&replicas[0]).unwrap();
    assert_excluded(&lab, &client, &replicas[0], ReplicaState::Syncing).await;
    assert_eq!(count_calls(&lab, &replicas[0], "get"), 0);
    set_sync_delay(&lab, 0);
    wait_for_read_distribution(&client, &replicas).await;

    lab.kill(&replicas[1]).unwrap();
    assert_excluded(&lab, &client, &replicas[1], ReplicaState::Down).await;
    lab.restart(&replicas[1]).unwrap();
    wait_for_read_distribution(&client, &replicas).await;
    reader.finish();
}

#[tokio::test]
async fn frozen_replica_fails_no_read_and_rejoins() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();
    let reader = Reader::start(&client);
    wait_for_read_distribution(&client, &replicas).await;

    lab.freeze(&replicas[0]).unwrap();
    assert_excluded(&lab, &client, &replicas[0], ReplicaState::Unreachable).await;
    lab.freeze(&replicas[1]).unwrap();
    wait_for_read_distribution(&client, &[lab.master().unwrap()]).await;
    replicas.iter().for_each(|replica| lab.resume(replica).unwrap());
    wait_for_read_distribution(&client, &replicas).await;
    reader.finish();
}

#[tokio::test]
async fn read_on_a_broken_or_stalled_connection_is_served_by_another_node() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();
    let (config, proxies) =
        route_through_proxies(lab.config_with("timeout=2s").unwrap(), &replicas);
    let client = connect_until_ready(config).await;
    let reader = Reader::start(&client);
    proxies[0].cut_after_request("GET");
    wait_for_read_distribution(&client, &replicas).await;
    proxies[0].half_open();
    wait_for_read_distribution(&client, &replicas).await;
    reader.finish();
}

#[tokio::test]
async fn replica_disconnected_from_the_master_gets_no_reads() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();
    let reader = Reader::start(&client);

    let (_, password): (String, String) = run_command(&lab, &replicas[0], "CONFIG GET masterauth");
    let reconnect_to_master = |replica, password: &str| {
        run_command::<()>(&lab, replica, &format!("CONFIG SET masterauth {password}"));
        run_command::<()>(&lab, replica, "CLIENT KILL TYPE master");
    };

    // With this setting it also replies `MASTERDOWN` to reads that precede the probe.
    run_command::<()>(&lab, &replicas[0], "CONFIG SET replica-serve-stale-data no");
    reconnect_to_master(&replicas[0], "wrong");
    assert_excluded(&lab, &client, &replicas[0], ReplicaState::Syncing).await;
    reconnect_to_master(&replicas[0], &password);
    wait_for_read_distribution(&client, &replicas).await;

    reconnect_to_master(&replicas[1], "wrong");
    assert_excluded(&lab, &client, &replicas[1], ReplicaState::Syncing).await;
    lab.isolate(&replicas[1]).unwrap();
    enable_fast_detection(&lab);
    assert_excluded(&lab, &client, &replicas[1], ReplicaState::Down).await;
    reader.finish();
}

#[tokio::test]
async fn loading_replica_fails_no_read() {
    let lab = build_slow_detection_lab(2).node_config("rdbcompression no").start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();
    // A loading server processes requests once per 2 MiB loaded.
    let filler = Vec::from_iter((0..300).map(|key| (key, "x".repeat(16 << 10))));
    query_server::<()>(&lab, &lab.master().unwrap(), &Cmd::mset(&filler)).unwrap();
    lab.settle().unwrap();
    run_command::<()>(&lab, &replicas[0], "CONFIG SET key-load-delay 1000");
    let reader = Reader::start(&client);

    wait_until("a read to reach the loading replica", async || {
        wait_for_read_distribution(&client, &replicas).await;
        run_command::<()>(&lab, &replicas[0], "DEBUG RELOAD");
        count_rejected_calls(&lab, &replicas[0], "get") > 0
    })
    .await;
    wait_for_read_distribution(&client, &replicas).await;
    reader.finish();
}

#[tokio::test]
async fn unrelated_server_at_a_replica_address_gets_no_reads() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let unrelated = build_slow_detection_lab(1).sentinels(0).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();

    for unrelated_node in unrelated.nodes() {
        let config = lab.config().unwrap().address_map(&replicas[0], &unrelated_node);
        let misrouted_client = Client::connect(config).await.unwrap();
        let reader = Reader::start(&misrouted_client);
        assert_excluded(&lab, &misrouted_client, &replicas[0], ReplicaState::Foreign).await;
        reader.finish();
        assert_eq!(count_calls(&unrelated, &unrelated_node, "get"), 0);
    }

    let other_master = unrelated.master().unwrap();
    let line = format!("REPLICAOF {} {}", other_master.host(), other_master.port());
    run_command::<()>(&lab, &replicas[0], &line);
    assert_excluded(&lab, &client, &replicas[0], ReplicaState::Foreign).await;
}

#[tokio::test]
async fn no_read_fails_through_a_planned_failover_and_a_killed_master() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let reader = Reader::start(&client);
    lab.fail_over().unwrap();
    lab.settle_now().unwrap();
    wait_for_read_distribution(&client, &lab.replicas().unwrap()).await;

    let excluded = [lab.master().unwrap(), kill_master(&lab)];
    let remaining = Vec::from_iter(lab.nodes().into_iter().filter(|node| !excluded.contains(node)));
    wait_for_read_distribution(&client, &remaining).await;
    reader.finish();
}
