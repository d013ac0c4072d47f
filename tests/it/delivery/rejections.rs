//! Transient rejections by the master: `NOREPLICAS`, `BUSY` and `LOADING`.

use actix_redis_sentinel::{Read, Write, redis};

use super::*;
use crate::support::{
    parse_command, query_server,
    standalone::{Standalone, build_write},
    wait_until, wait_until_blocking, with_timeout_ms,
};

const WRITE_COUNT: u32 = 2000;

fn replies_with_error(server: &Standalone, code: &str) -> bool {
    let reply = query_server::<()>(&server.lab, &server.node, &parse_command("GET key"));
    reply.is_err_and(|error| error.to_string().to_uppercase().contains(code))
}

#[actix_rt::test]
async fn writes_rejected_with_noreplicas_are_resent_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");

    let mut replies = append_all(&client, 0..WRITE_COUNT);
    wait_until("a retry", async || server.count_rejected_calls("rpush") > WRITE_COUNT.into()).await;
    replies.extend(append_all(&client, WRITE_COUNT..2 * WRITE_COUNT));
    assert_eq!(read_in_other_task(&client, "LLEN entries").await, 0);
    server.run_command::<()>("CONFIG SET min-replicas-to-write 0");

    assert_all_succeed(replies).await;
    server.assert_entries(0..2 * WRITE_COUNT);
}

/// If all were resent at once, a rejection that ended mid-batch would fail the first writes.
#[actix_rt::test]
async fn first_rejected_write_is_retried_before_the_rest() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");

    let replies = (client.send::<()>(build_write("INCR first")), append_all(&client, 0..10));
    wait_until("more retries", async || server.count_rejected_calls("incr") > 3).await;
    assert_eq!(server.count_rejected_calls("rpush"), 10);
    server.run_command::<()>("CONFIG SET min-replicas-to-write 0");

    replies.0.await.unwrap();
    assert_all_succeed(replies.1).await;
}

#[actix_rt::test]
async fn writes_rejected_during_a_busy_script_are_resent_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET lua-time-limit 10");
    let [mut script_connection, mut admin_connection] =
        [(); 2].map(|()| server.lab.connection(&server.node).unwrap());
    let infinite_loop = redis::cmd("EVAL").arg("while true do end").arg(0).get_packed_command();
    script_connection.send_packed_command(&infinite_loop).unwrap();
    wait_until_blocking(|| replies_with_error(&server, "BUSY"));

    let replies = append_all(&client, 0..WRITE_COUNT);
    sleep_past_stall_threshold().await;
    parse_command("SCRIPT KILL").exec(&mut admin_connection).unwrap();

    assert_all_succeed(replies).await;
    server.assert_entries(0..WRITE_COUNT);
    assert!(server.count_rejected_calls("rpush") > 0);
}

#[actix_rt::test]
async fn writes_rejected_during_loading_are_resent_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let _loader = server.start_loading().await;

    let replies = append_all(&client, 0..100);
    wait_until("the rejections", async || server.count_rejected_calls("rpush") >= 100).await;
    server.remove_loading_delay();

    assert_all_succeed(replies).await;
    server.assert_entries(0..100);
}

#[actix_rt::test]
async fn rejected_write_is_not_resent_after_a_later_write_succeeded() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");

    // One flush contains all three, because the pool runs on this thread.
    let overtaken = client.send::<()>(build_write("SET key old"));
    client.do_send(build_write("CONFIG SET min-replicas-to-write 0"));
    client.send::<()>(build_write("SET key new")).await.unwrap();

    assert_eq!(
        overtaken.await.map_err(|it| (it.code().map(Into::into), it.may_have_executed())),
        Err((Some("NOREPLICAS".to_owned()), false))
    );
    assert_eq!(client.send(build_write("GETDEL key")).await, Ok("new".to_owned()));
    assert_eq!(server.count_calls("set"), 1);
}

#[actix_rt::test]
async fn write_behind_a_persistent_rejection_fails_with_the_server_error() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");

    let _first = client.send::<()>(build_append(0));
    let error = client.send::<()>(build_append(1).with(with_timeout_ms(1000))).await.unwrap_err();
    assert_eq!((error.code(), error.may_have_executed()), (Some("NOREPLICAS"), false), "{error}");
}

#[actix_rt::test]
async fn partly_executed_pipeline_is_not_resent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let mut pipeline = redis::pipe();
    pipeline.rpush("entries", 0).add_command(parse_command("CONFIG SET min-replicas-to-write 1"));

    let outcome = client.send::<()>(Write::new(pipeline.rpush("entries", 7))).await;
    assert_possibly_executed(outcome, ErrorKind::Server);
    server.run_command::<()>("CONFIG SET min-replicas-to-write 0");
    assert_eq!(client.send(build_append(1)).await, Ok(2));
    server.assert_entries(0..2);
}

#[actix_rt::test]
async fn rejected_script_or_mixed_pipeline_fails_no_other_write() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");

    let first = append_all(&client, 0..1);
    // A script that has published is not resent.
    let script = "EVAL redis.call('PUBLISH','news',1);redis.call('INCR','key') 0";
    let script = client.send::<()>(build_write(script));
    let mixed = client.send(Write::new(redis::pipe().exists("key").rpush("entries", 1)));
    assert_possibly_executed(script.await, ErrorKind::Server);
    server.run_command::<()>("CONFIG SET min-replicas-to-write 0");

    assert_all_succeed(first).await;
    assert_eq!(mixed.await, Ok((false, 2)));
}

#[actix_rt::test]
async fn error_returned_by_a_read_script_is_not_retried() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let script = redis::cmd("EVAL").arg("return redis.error_reply('BUSY locked')").arg(0).take();
    let error = client.send::<()>(Read::new(script).with(with_timeout_ms(2000))).await.unwrap_err();
    assert_eq!((error.code(), server.count_calls("eval")), (Some("BUSY"), 1));
}

#[actix_rt::test]
async fn partly_failed_migration_may_have_executed() {
    let (source, target) = (Standalone::start(), Standalone::start());
    source.run_command::<()>("MSET moves 1 stays 2");
    target.run_command::<()>("SET stays 3");
    let migrate = format!("MIGRATE 127.0.0.1 {}  0 5000 KEYS moves stays", target.node.port());
    assert_possibly_executed(
        source.connect_client().await.send::<()>(build_write(&migrate)).await,
        ErrorKind::Server,
    );
    assert!(!source.run_command::<bool>("EXISTS moves"));
}
