//! `durability` set to a number or to `all`.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Durability, ErrorKind, Options, Role, Write,
    redis::{AsyncTypedCommands, Cmd, pipe},
    testing::{Lab, Proxy},
};
use futures_util::{FutureExt, future::join_all};
use tokio::time::timeout;

use super::{
    REPLICATION_TIMEOUT, SHORT_TIMEOUT, assert_not_replicated, push_number, with_durability,
    write_during_fault,
};
use crate::support::{
    TEST_TIMEOUT, assert_before_deadline, count_calls,
    nodes::{
        ReplicationPause, build_slow_detection_lab, enable_fast_detection, kill_master,
        wait_for_blocked_clients,
    },
    parse_command, run_command,
    topology::connect_until_ready,
    wait_until,
};

#[actix_rt::test]
async fn one_wait_covers_a_whole_flush() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=2").unwrap()).await;
    let master = lab.master().unwrap();
    let before = count_calls(&lab, &master, "wait");
    join_all((0..500).map(|number| push_number(&client, number)))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    // One `WAIT`, plus one retry for each scheduling stall.
    assert!((1..10).contains(&(count_calls(&lab, &master, "wait") - before)));
    for replica in lab.replicas().unwrap() {
        assert_eq!(
            run_command::<Vec<u32>>(&lab, &replica, "LRANGE list 0 -1"),
            Vec::from_iter(0..500)
        );
    }
}

#[tokio::test]
async fn write_waits_for_the_requested_replica_count_and_other_calls_do_not() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let mut client = connect_until_ready(lab.config_with("durability=master").unwrap()).await;
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap()[..1]);
    let mut pending_write =
        push_number(&with_durability(&client, Durability::All, TEST_TIMEOUT), 0);

    push_number(&with_durability(&client, Durability::Replicas(1), TEST_TIMEOUT), 1).await.unwrap();
    assert_not_replicated(
        push_number(&with_durability(&client, Durability::Replicas(2), SHORT_TIMEOUT), 2).await,
    );
    push_number(&client, 3).await.unwrap();
    assert_eq!(with_durability(&client, Durability::All, TEST_TIMEOUT).llen("list").await, Ok(4));
    client.ping().await.unwrap();

    assert_eq!((&mut pending_write).now_or_never(), None);
    drop(pause);
    pending_write.await.unwrap();
}

#[tokio::test]
async fn high_latency_replica_confirms_continuous_writes() {
    let lab = Lab::builder().replicas(1).sentinels(0).start().unwrap();
    let replication_proxy = Proxy::start(&lab.master().unwrap()).unwrap();
    let line = format!(
        "REPLICAOF {} {}",
        replication_proxy.address().host(),
        replication_proxy.address().port()
    );
    run_command::<()>(&lab, &lab.replicas().unwrap()[0], &line);
    let client = connect_until_ready(lab.config_with("durability=1&timeout=10s").unwrap()).await;
    push_number(&client, 0).await.unwrap();

    replication_proxy.delay_replies(Duration::from_millis(350));
    let mut first = pin!(push_number(&client, 1));
    let mut later = Vec::new();
    let started = Instant::now();
    let outcome = loop {
        assert_before_deadline(started);
        later.push(push_number(&client, 2));
        if let Ok(outcome) = timeout(Duration::from_millis(20), &mut first).await {
            break outcome;
        }
    };
    outcome.unwrap();
    join_all(later).await.into_iter().for_each(Result::unwrap);
}

#[tokio::test]
async fn all_means_every_linked_replica_and_at_least_one() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=all&timeout=30s").unwrap()).await;
    let replicas = lab.replicas().unwrap();
    enable_fast_detection(&lab);
    lab.kill(&replicas[0]).unwrap();
    push_number(&client, 0).await.unwrap();
    assert_eq!(run_command::<u32>(&lab, &replicas[1], "LLEN list"), 1);

    lab.kill(&replicas[1]).unwrap();
    assert_not_replicated(
        push_number(&with_durability(&client, Durability::All, Duration::from_secs(3)), 1).await,
    );
}

#[tokio::test]
async fn lease_waits_for_replicas_after_a_write_or_exec_but_not_inside_multi() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=1&timeout=1m").unwrap()).await;
    let replicas = lab.replicas().unwrap();
    client.lease(Role::Master).await.unwrap().set("a", 1).await.unwrap();
    assert_eq!(run_command::<u32>(&lab, &replicas[0], "GET a"), 1);

    let client = client.with(Options::new().timeout(REPLICATION_TIMEOUT));
    let mut lease = client.lease(Role::Master).await.unwrap();
    let _pause = ReplicationPause::start(&lab, &replicas);
    assert_not_replicated(lease.set("a", 2).await);
    for line in ["MULTI", "SET a 3"] {
        parse_command(line).exec_async(&mut lease).await.unwrap();
    }
    assert_not_replicated(parse_command("EXEC").exec_async(&mut lease).await);
    assert_not_replicated(Cmd::set("a", 4).exec(&mut *client.blocking().master().unwrap()));
}

#[tokio::test]
async fn unreplicated_pop_times_out_and_blocks_nothing_when_cancelled() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=master").unwrap()).await;
    let master = lab.master().unwrap();
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let pop = |call_timeout| {
        with_durability(&client, Durability::Replicas(1), call_timeout)
            .send(Write::new(parse_command("BLPOP jobs 0")))
    };

    run_command::<()>(&lab, &master, "RPUSH jobs 1 2");
    assert_not_replicated(
        timeout(TEST_TIMEOUT / 4, pop(SHORT_TIMEOUT)).await.expect("the pop did not time out"),
    );

    let unconfirmed = pop(TEST_TIMEOUT);
    wait_until("the pop", async || !run_command::<bool>(&lab, &master, "EXISTS jobs")).await;
    drop(unconfirmed);
    push_number(&client, 0).await.unwrap();
}

#[tokio::test]
async fn pop_that_blocked_also_waits_for_replicas() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=1&timeout=2s").unwrap()).await;
    let master = lab.master().unwrap();
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let mut pop = client.send::<(String, u8)>(Write::new(parse_command("BLPOP jobs 0")));
    timeout(Duration::from_millis(2200), &mut pop).await.expect_err("the list is empty");
    run_command::<()>(&lab, &master, "RPUSH jobs 7");
    timeout(SHORT_TIMEOUT / 2, &mut pop).await.expect_err("the replica lacks the pop");
    drop(pause);
    assert_eq!(pop.await.unwrap().1, 7);

    run_command::<()>(&lab, &master, "ACL SETUSER default -publish");
    run_command::<()>(&lab, &master, "RPUSH jobs 8");
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let error = client.send::<()>(Write::new(parse_command("BLPOP jobs 0"))).await.unwrap_err();
    assert!(error.to_string().contains("+publish"), "{error}");
    assert_not_replicated(Err::<(), _>(error));
}

#[tokio::test]
async fn standalone_wait_is_rejected_and_pipelined_wait_blocks_no_other_call() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=master").unwrap()).await;
    let error = client.send::<()>(Write::new(parse_command("WAIT 1 0"))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("durability"), "{error}");

    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let manual_wait =
        Write::new(pipe().set("a", 1).ignore().add_command(parse_command("WAIT 1 0")));
    let manual_wait = client.send(manual_wait);
    wait_for_blocked_clients(&lab, &lab.master().unwrap(), 1).await;
    push_number(&client, 0).await.unwrap();
    drop(pause);
    assert_eq!(manual_wait.await, Ok((1,)));
}

#[tokio::test]
async fn no_acknowledged_write_is_lost_to_a_planned_failover_or_a_killed_master() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=all&timeout=30s").unwrap()).await;
    assert_eq!(write_during_fault(&lab, &client, || drop(lab.fail_over().unwrap())).await, []);
    lab.settle_now().unwrap();
    write_during_fault(&lab, &client, || drop(kill_master(&lab))).await;
}

#[tokio::test]
async fn partitioned_master_acknowledges_no_durable_write() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("durability=all&timeout=30s").unwrap()).await;
    let old = lab.master().unwrap();
    let errors = write_during_fault(&lab, &client, || {
        lab.isolate(&old).unwrap();
        let plain = with_durability(&client, Durability::Master, TEST_TIMEOUT);
        futures_lite::future::block_on(plain.send::<()>(Write::new(Cmd::set("plain", 1)))).unwrap();
        enable_fast_detection(&lab);
        lab.wait_for_new_master(&old).unwrap();
    })
    .await;
    assert!(errors.len() <= 5, "{errors:?}");
    errors.into_iter().for_each(|error| assert_not_replicated(Err::<(), _>(error)));
    assert!(
        !run_command::<bool>(&lab, &lab.master().unwrap(), "EXISTS plain"),
        "the partition lost nothing"
    );
}

/// From Redis 7.2 on, `WAIT` alone returns at once after a write that changed nothing.
#[tokio::test]
async fn write_that_changes_nothing_waits_for_the_state_that_it_saw() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let set_if_absent = |timeout| {
        with_durability(&client, Durability::All, timeout)
            .send::<bool>(Write::new(Cmd::set_nx("key", 1)))
    };
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    run_command::<()>(&lab, &lab.master().unwrap(), "SET key 0");

    assert_not_replicated(set_if_absent(SHORT_TIMEOUT).await.map(drop));
    drop(pause);
    assert_eq!(set_if_absent(TEST_TIMEOUT).await, Ok(false));
}
