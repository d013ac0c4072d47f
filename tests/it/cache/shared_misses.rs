//! Concurrent misses share one request, and get no value that is older than a write they know of.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Durability, ErrorKind, Options, ReadFrom, Reply, testing::Proxy,
};
use futures_util::future::join_all;

use super::{connect_with_long_max_lag, send_read};
use crate::support::{
    count_calls,
    nodes::{ReplicationPause, build_slow_detection_lab},
    standalone::{Standalone, build_read, build_write},
    wait_until, with_timeout_ms,
};

/// Starts a miss that the server has executed, and whose reply is delayed.
async fn start_delayed_miss() -> (Standalone, Client, Reply<u8>) {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    server.run_command::<()>("SET key 1");
    server.proxy.delay_replies(Duration::from_millis(700));
    let first = client.send(build_read("GET key"));
    wait_until("the fill", async || server.count_calls("get") == 1).await;
    (server, client, first)
}

#[actix_rt::test]
async fn concurrent_misses_make_one_request() {
    let (server, client, first) = start_delayed_miss().await;
    // The others do not depend on the caller that started the fill.
    drop(first);
    let replies = join_all((0..100).map(|_| send_read::<u8>(&client, "GET key"))).await;
    assert_eq!(replies, [1; 100]);
    assert_eq!(server.count_calls("get"), 1);
}

#[actix_rt::test]
async fn a_caller_that_joins_sees_an_earlier_write_of_another_client() {
    let (server, client, first) = start_delayed_miss().await;
    server.run_command::<()>("SET key 2");
    let joined = client.send::<u8>(build_read("GET key"));
    assert_eq!((first.await, joined.await), (Ok(1), Ok(2)));
}

/// The replica that answers the fill applies no write, and so sends no invalidation.
#[actix_rt::test]
async fn an_invalidation_that_overtakes_a_fill_wins() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let replicas = lab.replicas().unwrap();
    let proxy = Proxy::start(&replicas[0]).unwrap();
    let config = lab.config().unwrap().address_map(&replicas[0], proxy.address());
    let client = connect_with_long_max_lag(config).await;
    client.send::<()>(build_write("SET key 1")).await.unwrap();
    let on_replica = client.with(Options::new().read_from(ReadFrom::ReplicasOnly));
    send_read::<()>(&on_replica, "STRLEN other").await;

    let _pause = ReplicationPause::start(&lab, &replicas);
    proxy.delay_replies(Duration::from_millis(700));
    let fill = on_replica.send::<u8>(build_read("GET key"));
    wait_until("the fill", async || count_calls(&lab, &replicas[0], "get") == 1).await;
    let write = build_write("SET key 2").with(Options::new().durability(Durability::Master));
    client.send::<()>(write).await.unwrap();
    assert_eq!(fill.await, Ok(1));
    assert_eq!(send_read::<u8>(&client, "GET key").await, 2);
}

#[actix_rt::test]
async fn each_caller_keeps_its_own_timeout() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    server.run_command::<()>("SET key 1");
    server.lab.freeze(&server.node).unwrap();
    let send = |options| client.send::<u8>(build_read("GET key").with(options));
    let replies = [with_timeout_ms(100), Options::new(), with_timeout_ms(50)].map(send);
    let [first, longer, shorter] = replies;
    assert_eq!(first.await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(shorter.await.unwrap_err().kind(), ErrorKind::Timeout);
    server.lab.resume(&server.node).unwrap();
    assert_eq!(longer.await, Ok(1));
}

#[actix_rt::test]
async fn callers_that_join_count_against_max_pending() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config().max_pending(16 << 10)).await;
    server.lab.freeze(&server.node).unwrap();
    let replies = Vec::from_iter((0..100).map(|_| client.send::<()>(build_read("GET key"))));
    server.lab.resume(&server.node).unwrap();
    let results = join_all(replies).await;
    assert_eq!(results[..10], vec![Ok(()); 10]);
    assert_eq!(results[99].as_ref().unwrap_err().kind(), ErrorKind::Overloaded);
}
