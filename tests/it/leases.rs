//! Dedicated connections, and the commands that are rejected without one.

use std::{collections::BTreeSet, pin::pin, sync::Mutex, time::Duration};

use actix_redis_sentinel::{
    Client, Error, ErrorKind, Lease, Options, Role, Write,
    redis::{AsyncTypedCommands, FromRedisValue, Pipeline, Value, aio::transaction_async, pipe},
};
use futures_util::{FutureExt, future::join_all};
use tokio::time::timeout;

use crate::support::{
    assert_not_executed, count_calls,
    nodes::{
        ReplicationPause, build_slow_detection_lab, has_connection, kill_master,
        wait_for_blocked_clients,
    },
    parse_command, run_command,
    standalone::{Standalone, start_connected_client},
    topology::{connect_until_ready, wait_for_master},
    wait_until,
};

const SHORT_TIMEOUT: Duration = Duration::from_millis(300);

async fn query_lease<T: FromRedisValue>(lease: &Lease, line: &str) -> Result<T, Error> {
    Ok(parse_command(line).query_async(&mut lease.clone()).await?)
}

async fn get_connection_id(lease: &Lease) -> u64 {
    query_lease(lease, "CLIENT ID").await.unwrap()
}

async fn lease_master(client: &Client) -> Lease {
    client.lease(Role::Master).await.unwrap()
}

async fn increment_counter(client: &Client) -> Result<(), Error> {
    let lease = client.lease(Role::Master).await?;
    let attempt = |mut lease: Lease, mut transaction: Pipeline| async move {
        let count = lease.get_int("count").await?.unwrap_or(0);
        transaction.set("count", count + 1).query_async(&mut lease).await
    };
    Ok(transaction_async(lease, &["count"], attempt).await?)
}

#[actix_rt::test]
async fn contending_transactions_lose_no_increment() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("timeout=1m").unwrap()).await;
    join_all((0..100).map(|_| increment_counter(&client)))
        .await
        .into_iter()
        .for_each(Result::unwrap);
    let master = lab.master().unwrap();
    assert_eq!(run_command::<u32>(&lab, &master, "GET count"), 100);
    assert!(count_calls(&lab, &master, "exec") > 100, "no transaction conflicted");
}

#[tokio::test]
async fn callers_beyond_pool_size_wait_in_fifo_order_until_their_timeout() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("pool_size=2&timeout=1m").unwrap()).await;
    let (_kept, released) = (lease_master(&client).await, lease_master(&client).await);
    let connection = get_connection_id(&released).await;

    let acquisition_order = Mutex::new(Vec::new());
    let mut waiters = pin!(join_all((0..10).map(async |index| {
        let lease = lease_master(&client).await;
        acquisition_order.lock().unwrap().push(index);
        assert_eq!(get_connection_id(&lease).await, connection);
    })));
    assert!(waiters.as_mut().now_or_never().is_none());

    let short_timeout_client = client.with(Options::new().timeout(SHORT_TIMEOUT));
    let error = assert_not_executed(
        short_timeout_client.lease(Role::Master).await.map(drop),
        ErrorKind::Timeout,
    );
    assert!(error.to_string().contains("pool_size"), "{error}");
    client.clone().ping().await.expect("ordinary calls need no lease");

    drop(released);
    let last_waiter = async {
        let _lease = lease_master(&client).await;
        acquisition_order.lock().unwrap().push(10);
    };
    tokio::join!(biased; last_waiter, waiters);
    assert_eq!(*acquisition_order.lock().unwrap(), Vec::from_iter(0..=10));
}

#[tokio::test]
async fn only_a_clean_connection_is_reused() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("pool_size=1").unwrap()).await;
    let master = lab.master().unwrap();
    let cases: [(&[&str], bool); 8] = [
        (&["SET a 1"], true),
        (&["WATCH a", "UNWATCH"], true),
        (&["WATCH a", "MULTI", "INCR a", "EXEC"], true),
        (&["WATCH a", "MULTI", "DISCARD"], true),
        (&["WATCH a"], false),
        (&["MULTI", "SET abandoned 1"], false),
        (&["SELECT 1"], false),
        (&["CLIENT SETNAME mine"], false),
    ];
    for (lines, is_clean) in cases {
        let lease = lease_master(&client).await;
        let first = get_connection_id(&lease).await;
        for line in lines {
            query_lease::<()>(&lease, line).await.unwrap();
        }
        drop(lease);

        run_command::<()>(&lab, &master, "SET a 10");
        let mut next = lease_master(&client).await;
        assert_eq!(get_connection_id(&next).await == first, is_clean, "{lines:?}");
        let seen = pipe().atomic().get("a").exists("abandoned").query_async(&mut next).await;
        assert_eq!(seen, Ok((10, false)), "{lines:?}");
        wait_until("a close", async || has_connection(&lab, &master, first) == is_clean).await;
    }
}

#[tokio::test]
async fn lease_dropped_during_a_call_leaves_no_reply_for_the_next_user() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("pool_size=1").unwrap()).await;
    let master = lab.master().unwrap();
    let lease = lease_master(&client).await;
    tokio::select! {
        popped = query_lease::<Value>(&lease, "BLPOP list 0") => panic!("{popped:?}"),
        () = wait_for_blocked_clients(&lab, &master, 1) => drop(lease),
    }
    let next = lease_master(&client).await;
    assert_eq!(query_lease(&next, "RPUSH list item").await, Ok(1));
    assert_eq!(query_lease(&next, "LLEN list").await, Ok(1));
}

#[tokio::test]
async fn idle_connection_closes_and_a_leased_connection_does_not() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config_with("pool_idle_timeout=200ms").unwrap()).await;
    let master = lab.master().unwrap();
    let (kept, returned) = (lease_master(&client).await, lease_master(&client).await);
    let (kept_id, returned_id) =
        (get_connection_id(&kept).await, get_connection_id(&returned).await);
    let clone = kept.clone();
    drop((kept, returned));
    wait_until("a close", async || !has_connection(&lab, &master, returned_id)).await;
    assert_eq!(get_connection_id(&clone).await, kept_id);
}

#[tokio::test]
async fn lease_never_reconnects_and_closes_with_the_client() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let master = lab.master().unwrap();
    let lease = lease_master(&client).await;
    run_command::<()>(
        &lab,
        &master,
        &format!("CLIENT KILL ID {}", get_connection_id(&lease).await),
    );
    assert_eq!(
        query_lease::<()>(&lease, "PING").await.unwrap_err().kind(),
        ErrorKind::ConnectionLost
    );
    assert_not_executed(query_lease::<()>(&lease, "SET a 1").await, ErrorKind::ConnectionLost);
    drop(lease);

    let lease = lease_master(&client).await;
    assert_eq!(query_lease(&lease, "EXISTS a").await, Ok(false));
    client.shutdown().await;
    assert_not_executed(query_lease::<()>(&lease, "SET a 1").await, ErrorKind::Closed);
    assert_not_executed(client.lease(Role::Master).await.map(drop), ErrorKind::Closed);
}

#[tokio::test]
async fn no_write_reaches_a_replaced_master() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("timeout=30s").unwrap()).await;
    let old = lab.master().unwrap();
    let (old_lease, idle) = (lease_master(&client).await, lease_master(&client).await);
    let idle_id = get_connection_id(&idle).await;
    drop(idle);
    query_lease::<()>(&old_lease, "WATCH count").await.unwrap();

    lab.begin_failover(&lab.sentinels()[0]).unwrap();
    wait_until("the write pause", async || {
        let topology = client.topology();
        topology.is_holding_writes() || topology.master() != Some(&old)
    })
    .await;
    let (late, lease) =
        tokio::join!(query_lease::<()>(&old_lease, "SET late 1"), lease_master(&client));
    assert_not_executed(late, ErrorKind::ConnectionLost);
    assert_eq!(*lease.address(), lab.wait_for_new_master(&old).unwrap());
    assert!(!run_command::<bool>(&lab, &old, "EXISTS late"));
    wait_until("a close", async || !has_connection(&lab, &old, idle_id)).await;
    increment_counter(&client).await.unwrap();

    let last = kill_master(&lab);
    assert_not_executed(query_lease::<()>(&lease, "SET late 1").await, ErrorKind::ConnectionLost);
    increment_counter(&client).await.unwrap();
    wait_for_master(&client, &last).await;
    assert_eq!(run_command::<u32>(&lab, &last, "GET count"), 2);
}

#[tokio::test]
async fn replica_lease_waits_for_own_writes_and_falls_back_to_the_master() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let mut client =
        connect_until_ready(lab.config_with("durability=master&max_lag=1m&timeout=30s").unwrap())
            .await;
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let lease = client.lease(Role::Replica).await.unwrap();
    assert_eq!(*lease.address(), replicas[0]);
    assert_eq!(query_lease::<()>(&lease, "SET b 1").await.unwrap_err().code(), Some("READONLY"));

    let pause = ReplicationPause::start(&lab, &replicas);
    client.set("a", 1).await.unwrap();
    assert_eq!(query_lease(&lease, "EXISTS other").await, Ok(false));
    let mut read = pin!(query_lease::<Option<u8>>(&lease, "GET a"));
    timeout(SHORT_TIMEOUT, &mut read).await.expect_err("the replica lacks the write");
    drop(pause);
    assert_eq!(read.await, Ok(Some(1)));

    lab.kill(&replicas[0]).unwrap();
    assert_eq!(
        query_lease::<()>(&lease, "GET a").await.unwrap_err().kind(),
        ErrorKind::ConnectionLost
    );
    assert_eq!(*client.lease(Role::Replica).await.unwrap().address(), master);
}

#[tokio::test]
async fn connection_state_commands_are_rejected_with_an_alternative() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let lease = lease_master(&client).await;
    let rejections = [
        ("Client::lease", &["WATCH a", "UNWATCH", "MULTI", "EXEC", "DISCARD", "RESET"][..]),
        ("Config", &["SELECT 1", "AUTH word", "HELLO 3", "CLIENT SETNAME a", "select 1"]),
        ("Client::subscriber", &["SUBSCRIBE a", "PSUBSCRIBE a", "UNSUBSCRIBE"]),
        ("redis-cli", &["MONITOR", "CLIENT REPLY OFF"]),
    ];
    for (alternative, lines) in rejections {
        for line in lines {
            let mut pipeline = pipe();
            pipeline.set("sent", 1).add_command(parse_command(line));
            let mut outcomes = vec![
                client.send(Write::new(parse_command(line))).await,
                parse_command(line).exec_async(&mut client.clone()).await.map_err(Error::from),
                client.send(Write::new(&pipeline)).await,
                client.send(Write::new(pipeline.atomic())).await,
            ];
            if matches!(alternative, "Client::subscriber" | "redis-cli") {
                outcomes.push(query_lease(&lease, line).await);
            }
            for outcome in outcomes {
                let error = assert_not_executed(outcome, ErrorKind::Unsupported);
                assert!(error.to_string().contains(alternative), "{line}: {error}");
            }
        }
    }
    assert_eq!(query_lease(&lease, "EXISTS sent").await, Ok(false));
}

#[actix_rt::test]
async fn a_write_before_an_open_multi_is_refused_unsent() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let mut lease = lease_master(&client).await;
    let result = pipe().set("key", 1).cmd("MULTI").exec_async(&mut lease).await;
    assert_eq!(Error::from(result.unwrap_err()).kind(), ErrorKind::Unsupported);

    pipe().get("key").cmd("MULTI").incr("key", 1).exec_async(&mut lease).await.unwrap();
    assert_eq!(query_lease(&lease, "EXEC").await, Ok(vec![1]));
}

#[tokio::test]
async fn a_lease_sends_what_follows_a_blocking_command() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let lease = client.lease(Role::Master).await.unwrap();
    let (mut first, mut second, mut third) = (lease.clone(), lease.clone(), lease);
    let (before, popped, after) =
        tokio::join!(biased; first.incr("n", 1), second.blpop("jobs", 0.2), third.incr("n", 1));
    assert_eq!((before, popped, after), (Ok(1), Ok(None), Ok(2)));
}

#[tokio::test]
async fn a_connection_that_is_closed_at_checkin_is_not_checked_out_again() {
    let server = Standalone::start();
    let client = start_connected_client(server.lab.config().unwrap().pool_size(1)).await;
    let mut ids = BTreeSet::new();
    for _ in 0..50 {
        let mut lease = client.lease(Role::Master).await.unwrap();
        let id: u64 = parse_command("CLIENT ID").query_async(&mut lease).await.unwrap();
        server.run_command::<()>(&format!("CLIENT KILL ID {id}"));
        lease.ping().await.unwrap_err();
        drop(lease);

        let mut blocking = client.blocking().master().unwrap();
        let blocking_id: u64 = parse_command("CLIENT ID").query(&mut *blocking).unwrap();
        drop(blocking);
        server.run_command::<()>(&format!("CLIENT KILL ID {blocking_id}"));
        ids.extend([id, blocking_id]);
    }
    assert_eq!(ids.len(), 100);
}
