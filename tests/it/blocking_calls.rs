//! Blocking commands such as `BLPOP`, sent through `Client`.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Client, ErrorKind, Read, Reply, Role, Write,
    redis::{AsyncTypedCommands, InfoDict, Value, pipe, streams::StreamReadReply},
};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::support::{
    TEST_TIMEOUT,
    nodes::{build_slow_detection_lab, has_connection, kill_master, wait_for_blocked_clients},
    parse_command, run_command,
    standalone::{Standalone, build_append},
    topology::connect_until_ready,
    wait_until, with_timeout_ms,
};

type Popped = Option<(String, u32)>;

fn send_blocking_pop(client: &Client, list: &str, seconds: u64) -> Reply<Popped> {
    client.send(Write::new(parse_command("BLPOP").arg(list).arg(seconds)))
}

#[actix_rt::test]
async fn more_consumers_than_pool_size_do_not_block_each_other_or_other_calls() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let mut client = connect_until_ready(lab.config_with("pool_size=2").unwrap()).await;
    let consumers = Vec::from_iter((0..40).map(|_| send_blocking_pop(&client, "jobs", 0)));
    wait_for_blocked_clients(&lab, &lab.master().unwrap(), 40).await;

    let mut lease = client.lease(Role::Master).await.unwrap();
    pipe().atomic().rpush("jobs", Vec::from_iter(0..20)).exec_async(&mut lease).await.unwrap();
    client.rpush("jobs", Vec::from_iter(20..40)).await.unwrap();
    let jobs = join_all(consumers).await.into_iter().map(|job| job.unwrap().unwrap().1);
    assert_eq!(BTreeSet::from_iter(jobs), (0..40).collect());
}

#[tokio::test]
async fn call_timeout_does_not_shorten_the_block_timeout() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("timeout=1m").unwrap()).await;
    let client = client.with(with_timeout_ms(4000));
    let master = lab.master().unwrap();
    run_command::<()>(&lab, &master, "XGROUP CREATE stream group $ MKSTREAM");
    let unbounded_pop = send_blocking_pop(&client, "jobs", 0);

    let started = Instant::now();
    let expiring = [
        "BLPOP list 5",
        "BLMOVE list other LEFT RIGHT 5",
        "BZPOPMIN zset 5.0",
        "XREAD BLOCK 5000 STREAMS stream $",
        "XREADGROUP GROUP group me BLOCK 5000 STREAMS stream >",
    ];
    let expiring =
        expiring.map(async |line| parse_command(line).query_async(&mut client.clone()).await);
    assert_eq!(join_all(expiring).await, [const { Ok(Value::Nil) }; 5]);
    assert!(started.elapsed() >= Duration::from_secs(5));

    run_command::<()>(&lab, &master, "RPUSH jobs 7");
    assert_eq!(unbounded_pop.await, Ok(Some(("jobs".to_owned(), 7))));
}

#[actix_rt::test]
async fn cancelled_pop_does_not_consume_the_next_pushed_item() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let mut client = connect_until_ready(lab.config().unwrap()).await;
    let master = lab.master().unwrap();
    for _ in 0..30 {
        let consumer = send_blocking_pop(&client, "jobs", 0);
        wait_for_blocked_clients(&lab, &master, 1).await;
        drop(consumer);
        client.rpush("jobs", 1).await.unwrap();
        assert_eq!(client.lpop("jobs", None).await, Ok(Some(1)));
    }

    let by_address = client.addr().send(Write::new(parse_command("BLPOP jobs 0")));
    wait_for_blocked_clients(&lab, &master, 1).await;
    drop(by_address);
    wait_for_blocked_clients(&lab, &master, 0).await;
}

#[actix_rt::test]
async fn repeated_cancellations_do_not_starve_a_write() {
    let server = Standalone::start();
    let route = Arc::new(Mutex::new(Some(server.proxy.address().clone())));
    let mapped = Arc::clone(&route);
    let config =
        server.lab.config().unwrap().address_mapper(move |_| mapped.lock().unwrap().clone());
    let client = Client::connect(config.timeout(TEST_TIMEOUT)).await.unwrap();
    let mut consumers = Vec::from_iter((0..100).map(|_| send_blocking_pop(&client, "jobs", 0)));
    wait_for_blocked_clients(&server.lab, &server.node, 100).await;
    // The server no longer sees a cancellation, so each one delays writes until after the next.
    server.proxy.black_hole();
    route.lock().unwrap().take();

    consumers.pop();
    let mut write = client.send::<()>(build_append(0));
    while timeout(Duration::from_millis(50), &mut write).await.is_err() {
        assert!(consumers.pop().is_some(), "the write waited for every later drop");
    }
    server.assert_entries(0..1);
}

#[actix_rt::test]
async fn cancelled_calls_trigger_no_sentinel_queries() {
    const COMMANDS_PER_POLL: u64 = 6;
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let count_sentinel_commands = || -> u64 {
        let stats: InfoDict = run_command(&lab, &lab.sentinels()[0], "INFO stats");
        stats.get("total_commands_processed").unwrap()
    };
    let master = lab.master().unwrap();
    let (started, before) = (Instant::now(), count_sentinel_commands());
    while started.elapsed() < Duration::from_secs(3) {
        let consumer = send_blocking_pop(&client, "jobs", 0);
        wait_for_blocked_clients(&lab, &master, 1).await;
        drop(consumer);
        wait_for_blocked_clients(&lab, &master, 0).await;
    }
    let polls = (count_sentinel_commands() - before) / COMMANDS_PER_POLL;
    assert!(polls <= started.elapsed().as_secs() + 2, "{polls} polls");
}

#[tokio::test]
async fn consumer_connection_is_reused_and_closed_when_idle() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("pool_idle_timeout=1s").unwrap()).await;
    let mut client_id_query = pipe();
    client_id_query.blpop("jobs", 0.01).ignore().cmd("CLIENT").arg("ID");
    let get_connection_id =
        async || client.send::<(u64,)>(Write::new(&client_id_query)).await.unwrap().0;
    // Under machine load, `pool_idle_timeout` can elapse between two calls.
    let mut id = 0;
    wait_until("a reused connection", async || {
        id = get_connection_id().await;
        get_connection_id().await == id
    })
    .await;
    wait_until("a close", async || !has_connection(&lab, &lab.master().unwrap(), id)).await;
}

#[tokio::test]
async fn consumers_follow_a_planned_failover_and_keep_their_deadline() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let old = lab.master().unwrap();
    run_command::<()>(&lab, &old, "XGROUP CREATE stream group $ MKSTREAM");
    let mut client = connect_until_ready(lab.config_with("timeout=30s").unwrap()).await;
    let job = send_blocking_pop(&client, "jobs", 0);
    let entry = "XREADGROUP GROUP group me BLOCK 0 STREAMS stream >";
    let entry = client.send::<StreamReadReply>(Write::new(parse_command(entry)));
    let started = Instant::now();
    let expiring = send_blocking_pop(&client, "empty", 16);
    let mut pipeline = pipe();
    pipeline.add_command(parse_command("XREAD BLOCK 16000 STREAMS none $")).exists("none");
    let pipeline = client.send(Read::new(pipeline));
    wait_for_blocked_clients(&lab, &old, 4).await;
    sleep(Duration::from_secs(8)).await;

    let new = lab.fail_over().unwrap();
    wait_for_blocked_clients(&lab, &old, 0).await;
    client.rpush("jobs", 7).await.unwrap();
    client.xadd("stream", "1-1", &[("field", 1)]).await.unwrap();
    assert_eq!(job.await, Ok(Some(("jobs".to_owned(), 7))));
    assert_eq!(entry.await.unwrap().keys[0].ids[0].id, "1-1");

    // Restarting the block timeout on the new master would take over 24 s.
    assert_eq!(expiring.await, Ok(None));
    assert_eq!(pipeline.await, Ok((Value::Nil, false)));
    assert!((16..24).contains(&started.elapsed().as_secs()), "{:?}", started.elapsed());
    wait_for_blocked_clients(&lab, &new, 0).await;
}

#[tokio::test]
async fn killed_master_fails_a_pop_as_possibly_executed_and_a_blocked_read_resumes() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let mut client = connect_until_ready(lab.config_with("timeout=30s").unwrap()).await;
    let job = send_blocking_pop(&client, "jobs", 0);
    let entry = Read::new(parse_command("XREAD BLOCK 0 STREAMS stream 0"));
    let entry = client.send::<StreamReadReply>(entry);
    wait_for_blocked_clients(&lab, &lab.master().unwrap(), 2).await;

    kill_master(&lab);
    let error = job.await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::ConnectionLost, true));
    let job = send_blocking_pop(&client, "jobs", 0);
    client.rpush("jobs", 7).await.unwrap();
    client.xadd("stream", "1-1", &[("field", 1)]).await.unwrap();
    assert_eq!(job.await, Ok(Some(("jobs".to_owned(), 7))));
    assert_eq!(entry.await.unwrap().keys[0].ids[0].id, "1-1");
}

#[tokio::test]
async fn shutdown_fails_blocked_calls_as_closed() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let master = lab.master().unwrap();
    let job = send_blocking_pop(&client, "jobs", 0);
    wait_for_blocked_clients(&lab, &master, 1).await;
    client.shutdown().await;
    assert_eq!(job.await.unwrap_err().kind(), ErrorKind::Closed);
    wait_for_blocked_clients(&lab, &master, 0).await;
}

#[actix_rt::test]
async fn small_negative_block_timeout_is_rejected_unsent() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_timeout_ms(2000));

    let error =
        client.send::<Popped>(Write::new(parse_command("BLPOP jobs -0.0004"))).await.unwrap_err();

    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Unsupported, false));
    assert!(error.to_string().contains("timeout"), "{error}");
}
