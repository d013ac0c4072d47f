//! What a key means on each interface, and how it is stored.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Durability, ErrorKind, Options, Read, Role, Write,
    coordination::RateLimiter,
    redis::{AsyncCommands, Cmd, Commands, Value, pipe},
};
use futures_util::future::try_join_all;

use super::{with_generated_key, with_key};
use crate::support::{
    assert_not_executed, get_server_version,
    nodes::{ReplicationPause, build_slow_detection_lab},
    query_server,
    standalone::{Standalone, build_append, build_write},
    topology::connect_until_ready,
    wait_until,
};

/// The record of the key `order-1`.
const RECORD_KEY: &str = "idempotency:0bafe22156d2698c143b86040446d366:v1";

#[actix_rt::test]
async fn every_interface_returns_the_first_reply() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let write = build_append(0).with(with_key("order-1"));
    assert_eq!(client.send(write.clone()).await, Ok(1));
    client.send::<()>(build_append(1)).await.unwrap();

    let mut handle = client.with(with_key("order-1"));
    assert_eq!(client.send(write.clone()).await, Ok(1));
    assert_eq!(client.addr().send(write).await.unwrap(), Ok(Value::Int(1)));
    assert_eq!(handle.send(build_append(0)).await, Ok(1));
    assert_eq!(handle.rpush("entries", 0).await, Ok(1));
    assert_eq!(pipe().rpush("entries", 0).query_async(&mut handle).await, Ok((1,)));
    assert_eq!(handle.lease(Role::Master).await.unwrap().rpush("entries", 0).await, Ok(1));
    let pool = handle.blocking();
    let blocking = tokio::task::spawn_blocking(move || pool.master().unwrap().rpush("entries", 0));
    assert_eq!(blocking.await.unwrap(), Ok(1));
    server.assert_entries(0..2);
}

#[actix_rt::test]
async fn concurrent_duplicates_from_several_clients_execute_once() {
    let server = Standalone::start();
    let clients = [server.connect_client().await, server.connect_client().await];
    let replies = (0..200).flat_map(|entry| {
        let write = build_append(entry).with(with_key(&format!("order-{entry}")));
        clients.each_ref().map(|client| client.send::<u32>(write.clone()))
    });
    let expected = (1..=200).flat_map(|length| [length; 2]).collect();
    assert_eq!(try_join_all(replies).await, Ok(expected));
    server.assert_entries(0..200);
}

#[actix_rt::test]
async fn a_key_on_a_handle_covers_one_write_and_no_read() {
    let server = Standalone::start();
    let mut handle = server.connect_client().await.with(with_key("order-1"));
    for entry_count in 0..2 {
        assert_eq!(handle.send(Read::new(Cmd::llen("entries"))).await, Ok(entry_count));
        assert_eq!(handle.llen("entries").await, Ok(entry_count));
        handle.send::<()>(build_append(0)).await.unwrap();
    }
    let conflict = ErrorKind::IdempotencyConflict;
    assert_not_executed(handle.send::<()>(build_append(1)).await, conflict);
    assert_not_executed(handle.rpush::<_, _, ()>("entries", 1).await, conflict);
    assert_not_executed(
        handle.send::<()>(build_append(1).with(with_generated_key())).await,
        conflict,
    );

    handle.send::<()>(build_append(1).with(with_key("order-2"))).await.unwrap();
    handle.send::<()>(build_append(2).with(Options::new().exactly_once(false))).await.unwrap();
    server.assert_entries(0..3);
    let limiter = RateLimiter::new(&handle, "login", 1, Duration::from_hours(1));
    assert!(limiter.check_key("key").await.unwrap().is_allowed());
}

#[actix_rt::test]
async fn each_exactly_once_call_has_its_own_key_which_expires_after_its_timeout() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let write = build_append(0).with(with_generated_key().timeout(Duration::from_secs(30)));
    assert_eq!(client.send(write.clone()).await, Ok(1));
    assert_eq!(client.send(write).await, Ok(2));
    let records: [String; 2] = server.run_command("KEYS idempotency:*");
    for record in records {
        assert!((10_000..=31_000).contains(&server.run_command::<i64>(&format!("PTTL {record}"))));
    }
    assert_eq!((server.count_calls("eval"), server.count_calls("evalsha")), (1, 1));
}

#[actix_rt::test]
async fn a_key_is_remembered_for_its_ttl() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let write = build_append(0).with(with_key("order-1").idempotency_ttl(Duration::from_nanos(1)));
    client.send::<()>(write).await.unwrap();
    let exists = format!("EXISTS {RECORD_KEY}");
    wait_until("the record to expire", async || !server.run_command::<bool>(&exists)).await;

    client.send::<()>(build_append(1).with(with_key("order-1"))).await.unwrap();
    assert!((86_300..=86_400).contains(&server.run_command::<i64>(&format!("TTL {RECORD_KEY}"))));
    let unlimited = with_key("order-2").idempotency_ttl(Duration::MAX);
    client.send::<()>(build_append(2).with(unlimited)).await.unwrap();
    server.assert_entries(0..3);
}

#[actix_rt::test]
async fn the_record_has_stored_format_version_1() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let write = build_append(0).with(with_key("order-1"));
    client.send::<()>(write.clone()).await.unwrap();
    let fingerprint = 0xb21cad0b_8600de49_b34df0f7_c274bc31_u128.to_be_bytes();
    let record: Vec<u8> = server.run_command(&format!("GET {RECORD_KEY}"));
    assert_eq!(record, [&fingerprint[..], b"2\x01"].concat());

    for length in [3, 17] {
        query_server::<()>(&server.lab, &server.node, &Cmd::set(RECORD_KEY, &record[..length]))
            .unwrap();
        let error = client.send::<()>(write.clone()).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Protocol, true));
    }
    server.assert_entries(0..1);
}

#[actix_rt::test]
async fn a_key_is_data_and_is_never_shown() {
    let server = Standalone::start();
    let options = with_key("secret\r\n'\"]] return 1 --\0");
    let client = server.connect_client().await.with(options);
    client.send::<()>(build_append(0)).await.unwrap();
    let error = client.send::<()>(build_append(1)).await.unwrap_err();
    assert!(!format!("{client:?} {error:?}").contains("secret"));
    assert_eq!(format!("{options:?}"), format!("{:?}", with_key("other")));
    assert_ne!(options, with_key("other"));
}

#[actix_rt::test]
async fn a_write_invalidates_the_cached_values_of_its_own_keys() {
    let server = Standalone::start();
    let result = Client::connect(server.config().cache_ttl(Duration::from_hours(1))).await;
    if get_server_version(&server.lab) < (7, 0) {
        return drop(assert_not_executed(result, ErrorKind::Config));
    }
    let client = result.unwrap().with(with_generated_key());
    for expected in 1..=100 {
        client.send::<()>(build_write("INCR counter")).await.unwrap();
        assert_eq!(client.send(Read::new(Cmd::get("counter"))).await, Ok(expected));
    }
}

#[actix_rt::test]
async fn reads_follow_the_write_by_its_own_keys() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let config = lab.config_with("max_lag=1m&timeout=1m").unwrap().durability(Durability::Master);
    let client: Client = connect_until_ready(config).await.with(with_generated_key());
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let transaction = Write::new(pipe().atomic().incr("other", 1).incr("counter", 1));
    for (write, expected) in [(build_write("INCR counter"), 1), (transaction, 2)] {
        let unacknowledged = client.send::<()>(write);
        assert_eq!(client.send(Read::new(Cmd::get("counter"))).await, Ok(expected));
        unacknowledged.await.unwrap();
        assert_eq!(client.send(Read::new(Cmd::get("counter"))).await, Ok(expected));
    }
}
