//! `shutdown`, and dropping the last handle.

use std::time::Duration;

use actix_redis_sentinel::{Client, ErrorKind, Health, Write, redis::Cmd, testing::Lab};
use actix_rt::System;
use futures_lite::future::block_on;
use futures_util::{
    FutureExt, StreamExt,
    future::{join, join_all},
};
use tokio::time::timeout;

use crate::support::{
    run_command,
    standalone::{Standalone, build_append, build_write, start_connected_client},
    topology::{TOPOLOGY_TIMEOUT, connect_until_ready, route_through_proxies, wait_for_client},
    wait_until, wait_until_blocking, with_test_timeout,
};

#[actix_rt::test]
async fn shutdown_completes_accepted_calls_and_rejects_new_calls() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let (other, address) = (client.clone(), client.addr());
    server.proxy.delay_replies(Duration::from_millis(100));

    (0..3000).for_each(|entry| client.do_send(build_append(entry)));
    (0..3000).for_each(|_| address.do_send(build_write("INCR by-address")));
    let last = client.send(build_append(3000));
    join(client.shutdown(), other.shutdown()).await;

    assert_eq!(last.now_or_never(), Some(Ok(3001)));
    server.assert_entries(0..3001);
    assert_eq!(server.run_command::<u32>("GET by-address"), 3000);
    let error = other.send::<()>(build_append(0)).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Closed, false));
    assert!(address.send(build_append(0)).await.is_err());
    assert!(matches!(other.health(), Health::Down(error) if error.kind() == ErrorKind::Closed));
    client.shutdown().await;
}

#[actix_rt::test]
async fn shutdown_completes_calls_accepted_before_connecting() {
    let server = Standalone::start();
    let client = Client::start(server.config()).unwrap();
    client.do_send(build_append(0));
    client.shutdown().await;
    server.assert_entries(0..1);
}

#[actix_rt::test]
async fn shutdown_waits_for_a_stalled_server_only_until_the_timeout() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().timeout(Duration::from_millis(300)))
        .await
        .with(with_test_timeout());
    server.proxy.black_hole();

    let sent = client.send::<()>(build_append(0));
    tokio::time::sleep(Duration::from_millis(400)).await;
    let unsent = client.send::<()>(build_append(1));
    client.shutdown().await;

    for (reply, was_sent) in [(sent, true), (unsent, false)] {
        let error = reply.await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Closed, was_sent));
    }
}

#[actix_rt::test]
async fn dropping_the_last_handle_completes_accepted_calls() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let events = client.events();

    (0..3000).for_each(|entry| client.do_send(build_append(entry)));
    (0..3000).for_each(|_| client.addr().do_send(build_write("INCR by-address")));
    let last = client.send(build_append(3000));
    drop(client);

    assert_eq!(last.await, Ok(3001));
    events.count().await;
    assert_eq!(server.run_command::<u32>("GET by-address"), 3000);
    wait_until("every socket to close", async || server.proxy.open() == 0).await;
}

#[test]
fn worker_that_drops_the_last_handle_and_stops_loses_no_queued_write() {
    let server = Standalone::start();
    let system = System::new();
    let client = system.block_on(async {
        let client = server.connect_client().await;
        (0..1000).for_each(|entry| client.do_send(build_append(entry)));
        client
    });
    let events = client.events();

    drop(client);
    // The client has begun to close by the time that the worker stops.
    std::thread::sleep(Duration::from_millis(200));
    drop(system);

    block_on(events.count());
    server.assert_entries(0..1000);
    wait_until_blocking(|| server.proxy.open() == 0);
}

#[actix_rt::test]
async fn shutdown_flushes_sent_writes_and_closes_every_socket() {
    let lab = Lab::builder().replicas(1).sentinels(1).start().unwrap();
    let servers = [lab.nodes(), lab.sentinels()].concat();
    let (config, proxies) = route_through_proxies(lab.config().unwrap(), &servers);
    let client = connect_until_ready(config).await;
    let (events, addr) = (client.events(), client.addr());

    (0..1000).for_each(|_| addr.do_send(Write::new(Cmd::incr("count", 1))));
    join_all([client.clone(), client.clone()].iter().map(Client::shutdown)).await;

    assert_eq!(run_command::<u64>(&lab, &lab.master().unwrap(), "GET count"), 1000);
    assert!(matches!(client.health(), Health::Down(error) if error.kind() == ErrorKind::Closed));
    assert!(!addr.connected());
    timeout(TOPOLOGY_TIMEOUT, events.chain(client.events()).count()).await.unwrap();
    wait_for_client(&client, || proxies.iter().all(|proxy| proxy.open() == 0)).await;
    client.shutdown().await;
}

#[actix_rt::test]
async fn actor_address_keeps_the_client_alive_and_an_event_stream_does_not() {
    let lab = Lab::builder().replicas(1).sentinels(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let (events, addr) = (client.events(), client.addr());

    drop(client);
    addr.send(Write::new(Cmd::incr("count", 1))).await.unwrap().unwrap();
    (1..1000).for_each(|_| addr.do_send(Write::new(Cmd::incr("count", 1))));
    drop(addr);

    timeout(TOPOLOGY_TIMEOUT, events.count()).await.unwrap();
    assert_eq!(run_command::<u64>(&lab, &lab.master().unwrap(), "GET count"), 1000);
}
