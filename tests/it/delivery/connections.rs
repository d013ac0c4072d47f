//! Connections that break, stall or are closed.

use std::{thread, time::Duration};

use actix_redis_sentinel::{
    ErrorKind, Options, Read, Write,
    redis::{self, Cmd, ProtocolVersion, cmd},
};

use super::*;
use crate::support::{
    TEST_TIMEOUT,
    standalone::{Standalone, build_write, start_connected_client},
    wait_until, wait_until_blocking, with_test_timeout, with_timeout_ms,
};

#[actix_rt::test]
async fn write_with_lost_reply_may_have_executed_and_is_not_resent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let mut pipeline = redis::pipe();
    pipeline.incr("target", 1).get("target");
    let script = cmd("EVAL").arg("return redis.call('INCR', 'target')").arg(0).take();
    let writes = [
        build_write("INCR target"),
        Write::new(&pipeline),
        Write::new(pipeline.atomic()),
        Write::new(script),
    ];

    for message in writes {
        server.proxy.cut_after_request("target");
        assert_possibly_executed(
            client.send::<()>(message.clone()).await,
            ErrorKind::ConnectionLost,
        );
        server.proxy.cut_after_request("target");
        assert_possibly_executed(
            client.addr().send(message).await.unwrap(),
            ErrorKind::ConnectionLost,
        );
        assert_eq!(client.send(build_write("GETDEL target")).await, Ok(2));
    }
}

#[actix_rt::test]
async fn read_or_idempotent_write_with_lost_reply_is_resent() {
    let server = Standalone::start();
    let client = server.connect_client().await;

    server.proxy.cut_after_request("target");
    let set = build_write("SET target 1").with(Options::new().idempotent(true));
    assert_eq!(client.send(set).await, Ok(()));
    server.proxy.cut_after_request("target");
    assert_eq!(client.send(Read::new(Cmd::get("target"))).await, Ok(1));
    assert_eq!((server.count_calls("set"), server.count_calls("get")), (2, 2));
}

#[actix_rt::test]
async fn idempotent_write_may_have_executed_when_its_retry_is_rejected() {
    let server = Standalone::start();
    server.run_command::<()>("SET target 1");
    let client = server.connect_client().await.with(Options::new().idempotent(true));

    server.proxy.cut_after_request("target");
    assert_possibly_executed(
        client.send::<()>(build_write("RENAME target moved")).await,
        ErrorKind::Server,
    );
    assert!(server.run_command::<bool>("EXISTS moved"));
}

#[actix_rt::test]
async fn no_call_receives_the_reply_of_a_timed_out_or_cancelled_call() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let accepted = server.proxy.accepted();
    server.proxy.black_hole();

    let before = client.send::<String>(build_write("ECHO before"));
    let dropped = client.send::<()>(Write::new(redis::pipe().incr("n", 1).incr("n", 1)));
    let timed_out = client
        .send::<()>(Write::new(redis::pipe().atomic().incr("n", 1)).with(with_timeout_ms(300)));
    let after = client.send::<String>(build_write("ECHO after"));
    assert_possibly_executed(timed_out.await, ErrorKind::Timeout);
    drop(dropped);
    server.proxy.heal().unwrap();

    assert_eq!([before.await.unwrap(), after.await.unwrap()], ["before", "after"]);
    assert_eq!(client.send(build_write("GET n")).await, Ok(3));
    assert_eq!(server.proxy.accepted(), accepted);
}

#[actix_rt::test]
async fn unsent_call_that_timed_out_or_was_cancelled_is_never_sent() {
    let server = Standalone::start();
    server.proxy.black_hole();
    let client = Client::start(server.config()).unwrap();

    let first = client.send::<u32>(build_append(0));
    let dropped = (client.send::<()>(build_append(7)), client.addr().send(build_append(8)));
    assert_not_executed(
        client.send::<()>(build_append(9).with(with_timeout_ms(50))).await,
        ErrorKind::Timeout,
    );
    drop(dropped);
    server.proxy.heal().unwrap();

    assert_eq!(first.await, Ok(1));
    client.addr().send(build_append(1)).await.unwrap().unwrap();
    server.assert_entries(0..2);
}

#[actix_rt::test]
async fn stalled_connection_gets_no_more_requests_so_queued_writes_survive() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.proxy.half_open();

    let in_flight = client.send::<u32>(build_append(1000));
    sleep_past_stall_threshold().await;
    let queued = append_all(&client, 0..100);
    sleep_past_stall_threshold().await;
    server.proxy.cut_all();

    assert_possibly_executed(in_flight.await, ErrorKind::ConnectionLost);
    assert_all_succeed(queued).await;
    server.assert_entries(0..100);
}

#[actix_rt::test]
async fn half_open_connection_is_replaced_after_its_calls_time_out() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.proxy.half_open();

    let write = build_append(7).with(with_timeout_ms(1000));
    assert_possibly_executed(client.send::<()>(write).await, ErrorKind::Timeout);
    assert_eq!(client.send(build_append(0)).await, Ok(1));
}

#[actix_rt::test]
async fn cancelled_call_with_long_timeout_does_not_keep_a_half_open_connection() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().timeout(Duration::from_secs(1))).await;
    server.proxy.half_open();

    let dropped = client.send::<()>(build_append(7).with(Options::new().timeout(Duration::MAX)));
    sleep_past_stall_threshold().await;
    drop(dropped);
    assert_eq!(client.send(build_append(0).with(with_test_timeout())).await, Ok(1));
}

#[actix_rt::test]
async fn calls_time_out_while_the_server_is_down_and_succeed_after_restart() {
    let server = Standalone::start();
    let client = start_connected_client(server.lab.config().unwrap().timeout(TEST_TIMEOUT)).await;

    server.lab.kill(&server.node).unwrap();
    let queued = append_all(&client, 0..100);
    let error = client.send::<()>(build_append(100).with(with_timeout_ms(200))).await.unwrap_err();
    assert!(!error.may_have_executed(), "{error}");
    server.lab.restart(&server.node).unwrap();

    assert_all_succeed(queued).await;
    server.assert_entries(0..100);
}

/// Returns a directly connected client, and a predicate that is true once the server has closed its
/// idle connection.
async fn connect_with_idle_timeout(server: &Standalone) -> (Client, impl Fn() -> bool) {
    let client = start_connected_client(server.lab.config().unwrap().timeout(TEST_TIMEOUT)).await;
    let id: u64 = client.send(build_write("CLIENT ID")).await.unwrap();
    server.run_command::<()>("CONFIG SET timeout 1");
    (client, move || server.run_command::<String>(&format!("CLIENT LIST ID {id}")).is_empty())
}

#[actix_rt::test]
async fn first_write_after_server_closed_an_idle_connection_succeeds() {
    let server = Standalone::start();
    let (client, is_closed) = connect_with_idle_timeout(&server).await;
    wait_until("the close", async || is_closed()).await;
    assert_eq!(client.send(build_append(0)).await, Ok(1));
}

#[actix_rt::test]
async fn close_during_a_blocked_runtime_fails_no_write() {
    let server = Standalone::start();
    let (client, is_closed) = connect_with_idle_timeout(&server).await;
    wait_until_blocking(is_closed);
    assert_eq!(client.send(build_append(0)).await, Ok(1));
}

#[actix_rt::test]
async fn reply_received_during_a_blocked_runtime_does_not_time_out() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.proxy.black_hole();

    let reply = client.send(build_append(0).with(with_timeout_ms(1000)));
    tokio::time::sleep(Duration::from_millis(20)).await;
    // This timer and the pool's fire together, and this task runs first.
    let timer = tokio::time::sleep(Duration::from_millis(1));
    tokio::join!(biased; timer, async { std::thread::sleep(Duration::from_millis(30)) });
    server.proxy.heal().unwrap();
    std::thread::sleep(Duration::from_millis(1500));
    assert_eq!(reply.await, Ok(1));
}

#[actix_rt::test]
async fn received_replies_do_not_time_out() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_timeout_ms(2000));

    let replies = append_in_one_read(&server, &client, 0..200).await;
    std::thread::sleep(Duration::from_millis(2000));

    assert_all_succeed(replies).await;
}

#[actix_rt::test]
async fn replies_received_before_a_disconnect_are_delivered() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let mut replies = append_in_one_read(&server, &client, 0..200).await;

    let _kept = run_between_batches(replies.remove(0), move || {
        server.proxy.cut_all();
        (append_all(&client, 200..1000), client, server)
    })
    .await;

    assert_all_succeed(replies).await;
}

#[actix_rt::test]
async fn a_partly_transmitted_write_is_resent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.proxy.half_open();
    // More than the sockets hold, so that the connection breaks in the middle of it.
    let large = client.send::<usize>(Write::new(Cmd::append("large", vec![0u8; 64 << 20])));
    tokio::time::sleep(Duration::from_millis(10)).await;
    server.proxy.cut_all();
    assert_eq!(large.await, Ok(64 << 20));
}

#[actix_rt::test]
async fn an_idle_connection_with_an_unread_push_is_reused() {
    let server = Standalone::start();
    let config = server.lab.config().unwrap().protocol(ProtocolVersion::RESP3);
    let client = start_connected_client(config).await;
    let id: u64 = client.send(build_write("CLIENT ID")).await.unwrap();
    let mut tracker = server.lab.connection(&server.node).unwrap();
    parse_command(&format!("CLIENT TRACKING ON REDIRECT {id} BCAST")).exec(&mut tracker).unwrap();

    // This thread's runtime does not run between the push and the next request.
    server.run_command::<()>("SET key 1");
    thread::sleep(Duration::from_millis(50));
    assert_eq!(client.send(build_write("CLIENT ID")).await, Ok(id));
}
