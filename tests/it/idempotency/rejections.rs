//! A write that the client or the server rejects has no effect and no record.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, ErrorKind, Role, Write,
    redis::{Cmd, Value, cmd, pipe},
};
use log::Level;

use super::{with_generated_key, with_key};
use crate::support::{
    TEST_TIMEOUT, assert_not_executed, get_server_version,
    nodes::build_slow_detection_lab,
    run_command,
    standalone::{Standalone, build_append, build_write},
    subprocess::{run_in_subprocess, take_log},
    topology::connect_until_ready,
    wait_until,
};

const MANUAL: &str = include_str!("../../../docs/idempotency.md");

#[actix_rt::test]
async fn what_a_script_cannot_run_is_refused_unsent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let lines = [
        "EVAL return 0",
        "EVALSHA 0000000000000000000000000000000000000000 0",
        "FCALL name 0",
        "BLPOP list 0",
        "XREADGROUP GROUP group consumer BLOCK 0 STREAMS stream >",
        "CONFIG SET maxmemory 1",
        "FUNCTION FLUSH",
    ];
    let mut writes = Vec::from(lines.map(build_write));
    writes.push(Write::new(pipe().atomic().set("a", 1).blpop("list", 0.0)));
    writes.push(Write::new(pipe().set("a", 1).cmd("WAIT").arg(0).arg(0)));
    writes.push(Write::new(Cmd::rpush("list", vec![""; 200_000])));
    for options in [with_key("key"), with_generated_key()] {
        for write in &writes {
            let result = client.send::<()>(write.clone().with(options)).await;
            assert_not_executed(result, ErrorKind::Unsupported);
        }
        let mut lease = client.with(options).lease(Role::Master).await.unwrap();
        let result = cmd("WATCH").arg("a").exec_async(&mut lease).await;
        assert_not_executed(result, ErrorKind::Unsupported);
    }
    assert_eq!(server.count_calls("eval"), 0);
}

#[actix_rt::test]
async fn a_zero_ttl_and_an_empty_key_are_config_errors() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    for (options, parameter) in [
        (with_key("key").idempotency_ttl(Duration::ZERO), "idempotency_ttl"),
        (with_key(""), "idempotency_key"),
    ] {
        let result = client.send::<()>(build_append(0).with(options)).await;
        assert!(assert_not_executed(result, ErrorKind::Config).to_string().contains(parameter));
    }
    server.assert_entries(0..0);
}

#[actix_rt::test]
async fn a_write_rejected_for_memory_is_not_recorded() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let recorded = build_append(0).with(with_key("recorded"));
    client.send::<()>(recorded.clone()).await.unwrap();

    server.run_command::<()>("CONFIG SET maxmemory 1");
    assert_eq!(client.send(recorded).await, Ok(1));
    // The server accepts `LPOP` when it is out of memory.
    let write = Write::new(pipe().lpop("entries", None).rpush("entries", 1)).with(with_key("new"));
    let error = assert_not_executed(client.send::<()>(write.clone()).await, ErrorKind::Server);
    assert_eq!(error.code(), Some("OOM"));

    server.run_command::<()>("CONFIG SET maxmemory 0");
    assert_eq!(client.send(write).await, Ok((0, 1)));
}

#[actix_rt::test]
async fn a_write_rejected_for_lack_of_replicas_is_resent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");
    let reply = client.send(build_append(0).with(with_key("key")));
    // Redis 6.2 does not apply the setting to scripts.
    if get_server_version(&server.lab) >= (7, 0) {
        wait_until("a retry", async || server.count_calls("evalsha") > 0).await;
        assert_eq!(server.run_command::<u32>("DBSIZE"), 0);
        server.run_command::<()>("CONFIG SET min-replicas-to-write 0");
    }
    assert_eq!(reply.await, Ok(1));
}

#[actix_rt::test]
async fn a_write_rejected_by_a_replica_is_not_recorded() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let client = client.with(with_key("key").timeout(TEST_TIMEOUT));
    let mut replica = client.lease(Role::Replica).await.unwrap();
    let result = Cmd::rpush("entries", 0).exec_async(&mut replica).await;
    assert_eq!(assert_not_executed(result, ErrorKind::Server).code(), Some("READONLY"));
    assert_eq!(client.send(build_append(0)).await, Ok(1));
}

#[actix_rt::test]
async fn the_script_is_loaded_again_after_a_flush() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_generated_key());
    client.send::<()>(build_append(0)).await.unwrap();
    server.run_command::<()>("SCRIPT FLUSH");
    let replies = (1..300).map(|entry| client.send::<()>(build_append(entry)));
    futures_util::future::try_join_all(replies).await.unwrap();
    server.assert_entries(0..300);
}

#[actix_rt::test]
async fn the_documented_grants_suffice_and_a_denied_write_is_not_recorded() {
    let acl_line = MANUAL.lines().find(|line| line.starts_with("user shop ")).unwrap();
    let lab = build_slow_detection_lab(1).node_config(acl_line).start().unwrap();
    let config = lab.config().unwrap().username("shop").password("secret").timeout(TEST_TIMEOUT);
    let client = Client::connect(config.clone()).await.unwrap();
    let master = lab.master().unwrap();
    for options in [with_key("allowed"), with_key("allowed"), with_generated_key()] {
        let write = Write::new(pipe().atomic().rpush("orders", 1)).with(options);
        client.send::<()>(write).await.unwrap();
    }
    assert_eq!(run_command::<Vec<Value>>(&lab, &master, "ACL LOG"), []);

    let denied = build_write("LPOP orders").with(with_key("denied"));
    assert_not_executed(client.send::<()>(denied.clone()).await, ErrorKind::Server);
    run_command::<()>(&lab, &master, "ACL SETUSER shop +lpop -time");
    assert_eq!(client.send(denied).await, Ok(1));

    let client = Client::connect(config).await.unwrap().with(with_generated_key());
    let error = assert_not_executed(client.send::<()>(build_append(0)).await, ErrorKind::Auth);
    assert!(error.to_string().contains("`+time`"), "{error}");
}

#[test]
fn a_master_that_can_evict_causes_one_warning() {
    run_in_subprocess(async || {
        let builder = build_slow_detection_lab(1).node_config("maxmemory 1gb");
        let lab = builder.node_config("maxmemory-policy volatile-lru").start().unwrap();
        let client = Client::connect(lab.config().unwrap().timeout(TEST_TIMEOUT)).await.unwrap();
        wait_until("the policy", async || client.topology().master_can_evict()).await;
        for options in [with_key("key"), with_generated_key()] {
            client.send::<()>(build_append(0).with(options)).await.unwrap();
        }
        let warnings = take_log(Level::Warn);
        let count = warnings.iter().filter(|line| line.contains("maxmemory-policy")).count();
        assert_eq!(count, 1, "{warnings:?}");
    });
}
