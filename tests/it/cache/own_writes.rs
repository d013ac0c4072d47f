//! The client's own writes are seen at once, before the server's invalidation arrives.

use std::{thread, time::Duration};

use actix_redis_sentinel::{
    Client, Durability, ErrorKind, Options, Read, ReadFrom, Role, Write,
    coordination::RateLimiter,
    redis::{AsyncCommands, Cmd, Commands, cmd, pipe},
};
use futures_lite::future::block_on;

use super::{connect_with_long_max_lag, send_read, wait_until_cached};
use crate::support::{
    nodes::{ReplicationPause, build_slow_detection_lab},
    parse_command,
    standalone::{Standalone, build_write},
    with_timeout_ms,
};

fn build_undeclared_set(value: u32) -> Write {
    Write::new(cmd("EVAL").arg(("redis.call('SET', 'key', ARGV[1])", 0, value)))
}

/// A client with a stale entry for `key`, which only its own invalidation can remove: the replica
/// that filled the entry applies no write while the pause lasts.
async fn assert_write_is_seen(write: impl AsyncFnOnce(&Client), expected: Option<u32>) {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_with_long_max_lag(lab.config().unwrap()).await;
    client.send::<()>(build_write("SET key 0")).await.unwrap();
    let on_replica = client.with(Options::new().read_from(ReadFrom::ReplicasOnly));
    wait_until_cached(&lab, &on_replica, "GET key").await;

    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    write(&client.with(Options::new().durability(Durability::Master))).await;
    let reader = client.clone();
    let other_thread = thread::spawn(move || block_on(send_read(&reader, "GET key")));
    assert_eq!(send_read::<Option<u32>>(&client, "GET key").await, expected);
    let on_other_thread: Option<u32> = other_thread.join().unwrap();
    assert_eq!(on_other_thread, expected);
}

#[actix_rt::test]
async fn a_message_is_seen() {
    let write = async |it: &Client| it.send(build_write("SET key 1")).await.unwrap();
    assert_write_is_seen(write, Some(1)).await;
}

#[actix_rt::test]
async fn a_write_that_bypasses_the_cache_is_seen() {
    let options = Options::new().cache(false).exactly_once(true);
    let write = async |it: &Client| it.with(options).set("key", 1).await.unwrap();
    assert_write_is_seen(write, Some(1)).await;
}

#[actix_rt::test]
async fn a_transaction_on_a_lease_is_seen() {
    let write = async |client: &Client| {
        let mut lease = client.lease(Role::Master).await.unwrap();
        for line in ["MULTI", "SET key 1"] {
            parse_command(line).exec_async(&mut lease).await.unwrap();
        }
        send_read::<()>(client, "GET key").await;
        cmd("EXEC").exec_async(&mut lease).await.unwrap();
    };
    assert_write_is_seen(write, Some(1)).await;
}

#[actix_rt::test]
async fn a_write_on_the_blocking_pool_is_seen() {
    let write = async |it: &Client| it.blocking().master().unwrap().set("key", 1).unwrap();
    assert_write_is_seen(write, Some(1)).await;
}

#[actix_rt::test]
async fn an_undeclared_key_of_a_script_is_seen() {
    let write = async |it: &Client| it.send(build_undeclared_set(1)).await.unwrap();
    assert_write_is_seen(write, Some(1)).await;
}

#[actix_rt::test]
async fn swapdb_is_seen() {
    for options in [Options::new(), Options::new().declare_all_keys()] {
        let swap = build_write("SWAPDB 0 1").with(options);
        assert_write_is_seen(async |it: &Client| it.send(swap).await.unwrap(), None).await;
    }
}

#[actix_rt::test]
async fn a_failed_write_that_executed_is_seen() {
    let write = async |client: &Client| {
        let options = with_timeout_ms(1000).durability(Durability::InSync);
        let error = client.send::<()>(build_write("SET key 1").with(options)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotReplicated);
        let failing = Write::new(pipe().incr("key", 1).lpush("key", 0));
        assert_eq!(client.send::<()>(failing).await.unwrap_err().code(), Some("WRONGTYPE"));
    };
    assert_write_is_seen(write, Some(2)).await;
}

#[actix_rt::test]
async fn a_write_that_the_task_has_not_awaited_is_seen() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    for value in 1..=10 {
        wait_until_cached(&server.lab, &client, "GET key").await;
        client.do_send(match value % 2 {
            0 => Write::new(Cmd::set("key", value)),
            _ => build_undeclared_set(value),
        });
        assert_eq!(client.send::<u32>(Read::new(Cmd::get("key"))).await.unwrap(), value);
    }
}

#[actix_rt::test]
async fn a_script_keeps_the_entries_of_other_keys() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    wait_until_cached(&server.lab, &client, "GET other").await;
    let read_count = server.count_calls("get");
    client.send::<()>(build_undeclared_set(1)).await.unwrap();
    // The heartbeat ahead of this fill passes the script's fence.
    assert_eq!(send_read::<u32>(&client, "GET key").await, 1);
    send_read::<()>(&client, "GET other").await;
    assert_eq!(server.count_calls("get"), read_count + 1);
}

#[actix_rt::test]
async fn the_rate_limiter_suspends_no_entry() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    let limiter = RateLimiter::new(&client, "limit", 100, Duration::from_secs(60));
    wait_until_cached(&server.lab, &client, "STRLEN other").await;
    let read_count = server.count_calls("strlen");
    for _ in 0..10 {
        assert!(limiter.check_key("user").await.unwrap().is_allowed());
        send_read::<()>(&client, "STRLEN other").await;
    }
    assert_eq!(server.count_calls("strlen"), read_count);
}
