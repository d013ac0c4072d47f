//! What is cached, through which interfaces, and in which shape.

use actix_redis_sentinel::{
    ErrorKind, Options, Read, ReadFrom, Write,
    redis::{AsyncCommands, Cmd, ProtocolVersion, Value, pipe},
};

use super::{connect_with_long_max_lag, send_read, wait_until_cached};
use crate::support::{
    nodes::{ReplicationPause, build_slow_detection_lab},
    run_command,
    standalone::{Standalone, build_read},
    wait_until,
};

#[actix_rt::test]
async fn every_interface_hits_until_another_client_writes() {
    let server = Standalone::start();
    let mut client = connect_with_long_max_lag(server.config()).await;
    server.run_command::<()>("SET key old");
    for _ in 0..100 {
        assert_eq!(send_read::<String>(&client, "GET key").await, "old");
        assert_eq!(client.get::<_, String>("key").await.unwrap(), "old");
        let reply = client.addr().send(build_read("GET key")).await.unwrap();
        assert_eq!(reply.unwrap(), Value::BulkString("old".into()));
    }
    assert_eq!(server.count_calls("get"), 1);

    for (line, expected) in [("SET key new", Some("new")), ("FLUSHALL", None)] {
        server.run_command::<()>(line);
        wait_until("the invalidation", async || {
            send_read::<Option<String>>(&client, "GET key").await.as_deref() == expected
        })
        .await;
        wait_until_cached(&server.lab, &client, "GET key").await;
    }
}

#[actix_rt::test]
async fn other_reads_reach_the_server() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    wait_until_cached(&server.lab, &client, "GET key").await;
    let read_count = server.count_calls("get");
    let (get, bypass) = (Cmd::get("key"), Options::new().cache(false));
    client.send::<()>(Read::new(&get).with(bypass)).await.unwrap();
    client.with(bypass).send::<()>(Read::new(&get)).await.unwrap();
    client.send::<()>(Write::new(&get)).await.unwrap();
    client.send::<()>(Read::new(pipe().get("key"))).await.unwrap();
    assert_eq!(server.count_calls("get"), read_count + 4);

    for _ in 0..3 {
        send_read::<()>(&client, "SRANDMEMBER key").await;
    }
    assert_eq!(server.count_calls("srandmember"), 3);
}

#[actix_rt::test]
async fn misses_and_hits_have_the_shape_of_uncached_replies() {
    let server = Standalone::start();
    for line in ["SET s text", "RPUSH l a b", "SADD t 1 2", "HSET h f 1 g 2", "ZADD z 0.1 a inf b"]
    {
        server.run_command::<()>(line);
    }
    let reads = "GET s,GET none,MGET s none l,GETRANGE s 0 1,STRLEN s,GETBIT s 1,BITCOUNT s,\
        BITPOS s 1,BITFIELD_RO s GET u8 0,LINDEX l 0,LLEN l,LPOS l b,LRANGE l 0 -1,SCARD t,\
        SISMEMBER t 1,SMEMBERS t,SMEMBERS none,SMISMEMBER t 1 3,HGET h f,HMGET h f none,\
        HEXISTS h f,HSTRLEN h f,HKEYS h,HGETALL h,HGETALL none,ZCARD z,ZCOUNT z 0 1,\
        ZLEXCOUNT z - +,ZSCORE z a,ZSCORE z b,ZMSCORE z a none,ZRANK z a,ZREVRANK z none,\
        ZRANGE z 0 -1,ZRANGE z 0 -1 WITHSCORES,ZREVRANGE z 0 -1 WITHSCORES,ZRANGEBYLEX z - +,\
        ZREVRANGEBYLEX z + -,ZRANGEBYSCORE z 0 inf WITHSCORES,ZREVRANGEBYSCORE z 1 0 WITHSCORES";
    for protocol in [ProtocolVersion::RESP2, ProtocolVersion::RESP3] {
        let client = connect_with_long_max_lag(server.config().protocol(protocol)).await;
        let uncached = client.with(Options::new().cache(false));
        for line in reads.split(',') {
            let expected: Value = send_read(&uncached, line).await;
            assert_eq!(send_read::<Value>(&client, line).await, expected, "miss of {line}");
            // `MGET` has a key of another type, which is never cached.
            if !line.starts_with("MGET") {
                wait_until_cached(&server.lab, &client, line).await;
            }
            assert_eq!(send_read::<Value>(&client, line).await, expected, "hit of {line}");
        }
        for line in ["GET l", "GET", "GET s s", "MGET"] {
            let expected = uncached.send::<()>(build_read(line)).await.unwrap_err();
            assert_eq!(client.send::<()>(build_read(line)).await, Err(expected), "{line}");
        }
        let expected = uncached.send::<i64>(build_read("GET s")).await.unwrap_err();
        assert_eq!(expected.kind(), ErrorKind::Conversion);
        assert_eq!(client.send::<i64>(build_read("GET s")).await, Err(expected));
    }
}

#[actix_rt::test]
async fn mget_is_cached_per_key() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    server.run_command::<()>("MSET a 1 b 2 c 3");
    assert_eq!(send_read::<u8>(&client, "GET b").await, 2);
    let expected = [Some(1), Some(2), None, Some(3), Some(1)];
    for _ in 0..3 {
        assert_eq!(send_read::<Vec<Option<u8>>>(&client, "MGET a b none c a").await, expected);
    }
    assert_eq!(send_read::<u8>(&client, "GET c").await, 3);
    assert_eq!((server.count_calls("get"), server.count_calls("mget")), (1, 1));

    let ttl_count = server.count_calls("pttl");
    client.send::<()>(Write::new(Cmd::set("none", 4))).await.unwrap();
    assert_eq!(send_read::<Vec<u8>>(&client, "MGET a b none c").await, [1, 2, 4, 3]);
    assert_eq!(server.count_calls("pttl"), ttl_count + 1, "only one key is fetched");
}

#[actix_rt::test]
async fn cache_size_evicts_entries_and_keeps_the_hot_ones() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config().cache_size(256 << 10)).await;
    let keys = Vec::from_iter((0..200).map(|index| format!("GET key:{index}")));
    for index in 0..keys.len() {
        server.run_command::<()>(&format!("SETRANGE key:{index} 10000 x"));
    }
    for line in keys.iter().chain(&keys) {
        send_read::<()>(&client, line).await;
        send_read::<()>(&client, "GET hot").await;
    }
    // At most 26 values fit.
    assert!((1 + 200 + 174..=1 + 400).contains(&server.count_calls("get")));
}

#[actix_rt::test]
async fn a_task_that_only_hits_lets_other_tasks_run() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    wait_until_cached(&server.lab, &client, "GET key").await;
    let other_task = actix_rt::spawn(async {});
    for _ in 0..1000 {
        send_read::<()>(&client, "GET key").await;
    }
    assert!(other_task.is_finished());
}

#[actix_rt::test]
async fn a_master_read_is_not_served_from_a_replica_entry() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_with_long_max_lag(lab.config().unwrap()).await;
    let from_replica = client.with(Options::new().read_from(ReadFrom::ReplicasOnly));
    wait_until_cached(&lab, &from_replica, "GET key").await;

    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    run_command::<()>(&lab, &lab.master().unwrap(), "SET key new");
    let from_master = build_read("GET key").with(Options::new().read_from(ReadFrom::Master));
    assert_eq!(client.send::<String>(from_master).await.unwrap(), "new");
}

#[actix_rt::test]
async fn hits_refresh_the_lru_clock_of_a_master_that_can_evict() {
    let server = Standalone::start();
    server.run_command::<()>("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru");
    server.run_command::<()>("SET key value");
    let client = connect_with_long_max_lag(server.config()).await;
    wait_until("three refreshes", async || {
        send_read::<()>(&client, "GET key").await;
        server.count_calls("touch") >= 3
    })
    .await;
    assert_eq!(server.count_calls("get"), 1);
}
