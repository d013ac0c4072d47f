//! Which replicas confirm writes and serve reads, under default settings.

use std::{slice, time::Duration};

use actix_redis_sentinel::{
    Client, Consistency, Error, ErrorKind, Options, Write,
    redis::{Cmd, Value},
    testing::Lab,
};

use crate::support::{
    nodes::{
        ReplicationPause, build_slow_detection_lab, read_with_port, wait_for_read_distribution,
    },
    run_command,
    topology::*,
    wait_until, with_timeout_ms,
};

async fn set_key(client: &Client) -> Result<(), Error> {
    client.send(Write::new(Cmd::set("key", 1))).await
}

#[actix_rt::test]
async fn client_that_starts_beside_frozen_and_dead_replicas_fails_no_call() {
    let lab = build_slow_detection_lab(3).start().unwrap();
    let replicas = lab.replicas().unwrap();
    lab.freeze(&replicas[0]).unwrap();
    lab.kill(&replicas[1]).unwrap();

    let client = connect_with_options(&lab, "timeout=30s").await;
    set_key(&client).await.unwrap();
    // The exclusion stays in force, so a write no longer needs `max_lag`. Machine load can delay
    // any one attempt.
    wait_until("a write that takes less than max_lag", async || {
        wait_for_read_distribution(&client, &replicas[2..]).await;
        set_key(&client.with(with_timeout_ms(900))).await.is_ok()
    })
    .await;
}

#[actix_rt::test]
async fn unannounced_replica_must_confirm() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let replicas = lab.replicas().unwrap();
    run_command::<()>(&lab, &replicas[0], "CONFIG SET replica-announced no");
    // Sentinel sends `INFO` as soon as it has reconnected.
    run_command::<()>(&lab, &replicas[0], "CLIENT KILL TYPE normal");
    let line = format!("SENTINEL REPLICAS {}", lab.master_name());
    wait_until("Sentinel to omit the replica", async || {
        run_command::<Vec<Value>>(&lab, &lab.sentinels()[0], &line).is_empty()
    })
    .await;
    let config = lab.config().unwrap().max_lag(Duration::from_secs(60));
    let client = Client::connect(config).await.unwrap();
    assert!(client.topology().replicas().is_empty());
    set_key(&client).await.unwrap();

    let _pause = ReplicationPause::start(&lab, &replicas);
    let error = set_key(&client.with(with_timeout_ms(500))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotReplicated, "{error}");
}

#[actix_rt::test]
async fn replica_with_priority_0_delays_no_write_and_serves_only_eventual_reads() {
    let lab = build_slow_detection_lab(1).node_config("replica-priority 0").start().unwrap();
    let (master, replica) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    let client =
        Client::connect(lab.config().unwrap().max_lag(Duration::from_secs(60))).await.unwrap();
    let eventual = client.with(Options::new().consistency(Consistency::Eventual));
    wait_for_read_distribution(&eventual, slice::from_ref(&replica)).await;

    let _pause = ReplicationPause::start(&lab, slice::from_ref(&replica));
    set_key(&client).await.unwrap();
    assert_eq!(read_with_port(&client, "GET key").await, (1, master.port()));
}

#[actix_rt::test]
async fn replicas_that_the_master_lists_by_host_name_confirm_writes_and_serve_reads() {
    let builder = build_slow_detection_lab(2).node_config("replica-announce-ip localhost");
    let lab = builder.sentinel_config("sentinel resolve-hostnames yes").start().unwrap();
    let info: String = run_command(&lab, &lab.master().unwrap(), "INFO replication");
    assert!(info.contains("ip=localhost"), "{info}");
    let client = connect_until_ready(lab.config().unwrap().max_lag(Duration::from_secs(60))).await;
    assert!(client.topology().replicas().iter().all(|it| it.address().host() == "127.0.0.1"));

    set_key(&client).await.unwrap();
    wait_for_read_distribution(&client, &lab.replicas().unwrap()).await;
}

/// With this `max_lag`, a write that waited for any lease would time out.
#[actix_rt::test]
async fn writes_resume_after_a_failover_without_waiting_for_max_lag() {
    let lab = Lab::start().unwrap();
    let client = connect_until_ready(lab.config().unwrap().max_lag(Duration::from_secs(60))).await;
    let new_master = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &new_master).await;
    wait_until("reads to use a replica", async || {
        read_with_port::<()>(&client, "GET key").await.1 != new_master.port()
    })
    .await;
}
