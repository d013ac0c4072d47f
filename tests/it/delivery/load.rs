//! Ordering and memory limits, with thousands of calls queued.

use std::{collections::HashSet, thread, time::Instant};

use actix_redis_sentinel::{
    Write,
    redis::{Cmd, aio::ConnectionLike},
};
use futures_util::future::{join_all, try_join_all};

use super::*;
use crate::support::{
    assert_before_deadline,
    standalone::{Standalone, build_write, start_connected_client},
    wait_until, with_timeout_ms,
};

const WRITE_COUNT: u32 = 3000;
const SENDERS: [&str; 3] = ["a", "b", "c"];
const INTERFACES: [&str; 3] = ["handle", "address", "traits"];

/// Yields periodically, so that some writes are in flight while more are queued.
async fn write_through_each_interface(client: Client, sender: &str) {
    let [handle, address, traits] = INTERFACES.map(|interface| format!("{sender}:{interface}"));
    let (mut replies, mut by_address) = (Vec::new(), Vec::new());
    let topology = client.addr();
    for entry in 0..WRITE_COUNT {
        let [to_handle, to_address] =
            [&handle, &address].map(|it| Write::new(Cmd::rpush(it, entry)));
        if entry % 3 == 1 {
            client.do_send(to_handle);
            topology.do_send(to_address);
        } else {
            replies.push(client.send::<()>(to_handle));
            by_address.push(topology.send(to_address));
        }
        if entry % 100 == 0 {
            tokio::task::yield_now().await;
        }
    }
    // Awaited in reverse: the execution order must be the send order.
    try_join_all(replies.into_iter().rev()).await.unwrap();
    for reply in by_address.into_iter().rev() {
        reply.await.unwrap().unwrap();
    }

    let mut calls =
        Vec::from_iter((0..WRITE_COUNT).map(|it| (client.clone(), Cmd::rpush(&traits, it))));
    let calls = Vec::from_iter(calls.iter_mut().map(|(client, it)| client.req_packed_command(it)));
    try_join_all(calls).await.unwrap();
}

fn assert_in_order(server: &Standalone) {
    for (sender, interface) in SENDERS.iter().flat_map(|it| INTERFACES.map(|other| (it, other))) {
        let entries: Vec<u32> = server.run_command(&format!("LRANGE {sender}:{interface} 0 -1"));
        assert!(entries.into_iter().eq(0..WRITE_COUNT), "{sender} through the {interface}");
    }
}

#[actix_rt::test]
async fn writes_from_actix_workers_keep_their_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;

    let workers = SENDERS.map(|sender| {
        let writes = write_through_each_interface(client.clone(), sender);
        thread::spawn(|| actix_rt::System::new().block_on(writes))
    });
    workers.into_iter().for_each(|worker| worker.join().unwrap());
    assert_in_order(&server);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn writes_from_tokio_tasks_keep_their_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;

    let tasks = SENDERS.map(|it| tokio::spawn(write_through_each_interface(client.clone(), it)));
    try_join_all(tasks).await.unwrap();
    assert_in_order(&server);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn writes_from_a_task_that_changes_threads_keep_their_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.proxy.black_hole();

    let migrating_task = tokio::spawn(async move {
        let (mut threads, mut replies) = (HashSet::new(), Vec::new());
        let started = Instant::now();
        while threads.len() < 2 || replies.len() < 200 {
            assert_before_deadline(started);
            threads.insert(thread::current().id());
            replies.push(client.send(build_append(replies.len() as u32)));
            // A task that is woken from outside goes to any idle thread.
            tokio::task::spawn_blocking(|| ()).await.unwrap();
        }
        (client, replies)
    });
    let (_client, replies) = migrating_task.await.unwrap();
    server.proxy.heal().unwrap();

    let count = replies.len() as u32;
    assert_all_succeed(replies).await;
    server.assert_entries(0..count);
}

const MAX_PENDING: usize = 1 << 20;

fn build_write_of_size(bytes: usize) -> Write {
    Write::new(Cmd::append("payload", vec![0u8; bytes]))
}

#[actix_rt::test]
async fn outage_fills_max_pending_and_excess_requests_fail_immediately() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().max_pending(MAX_PENDING)).await;
    server.proxy.black_hole();

    let mut accepted = Vec::from_iter((0..100).map(|_| client.send(build_write_of_size(100_000))));
    for excess in accepted.split_off(10) {
        assert_not_executed(excess.await, ErrorKind::Overloaded);
    }
    // The actor address uses another pool, under the same limit.
    let excess = client.addr().send(build_write_of_size(100_000)).await.unwrap();
    assert_not_executed(excess, ErrorKind::Overloaded);
    server.proxy.heal().unwrap();

    assert_all_succeed(accepted).await;
    client.shutdown().await;
    assert_eq!(server.run_command::<usize>("STRLEN payload"), 1_000_000);
}

#[actix_rt::test]
async fn small_requests_count_their_overhead_toward_max_pending() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().max_pending(MAX_PENDING)).await;

    let mut accepted = 0;
    for reply in append_all(&client, 0..20_000) {
        accepted += u32::from(reply.await.is_ok());
    }
    assert!((1000..10_000).contains(&accepted), "{accepted}");
    server.assert_entries(0..accepted);
}

#[actix_rt::test]
async fn request_larger_than_max_pending_is_accepted_only_when_nothing_is_pending() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().max_pending(MAX_PENDING)).await;
    let large = build_write_of_size(8 * MAX_PENDING);

    let ahead = client.send::<()>(build_write("PING"));
    assert_not_executed(client.send::<()>(large.clone()).await, ErrorKind::Overloaded);
    ahead.await.unwrap();
    for count in 1..=2 {
        assert_eq!(client.send(large.clone()).await, Ok(count * 8 * MAX_PENDING));
    }
}

#[actix_rt::test]
async fn timed_out_or_cancelled_calls_release_their_pending_bytes() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().max_pending(MAX_PENDING)).await;
    server.proxy.black_hole();
    // Only an empty pool accepts a request of `MAX_PENDING` bytes.
    let is_empty = async || {
        let outcome =
            client.send::<()>(build_write_of_size(MAX_PENDING).with(with_timeout_ms(0))).await;
        outcome.unwrap_err().kind() != ErrorKind::Overloaded
    };

    let timed_out =
        (0..10).map(|_| client.send::<()>(build_write_of_size(100_000).with(with_timeout_ms(200))));
    let timed_out = join_all(timed_out);
    assert!(!is_empty().await);
    assert!(timed_out.await.iter().all(Result::is_err));
    assert!(is_empty().await);

    let dropped = append_all(&client, 0..100);
    assert!(!is_empty().await);
    drop(dropped);
    wait_until("pending bytes to be released", is_empty).await;
}
