//! Scripts that a server rejects before they have written.

use actix_redis_sentinel::{
    Client, ErrorKind, Read, Reply, Write,
    redis::{Cmd, InfoDict, Script, cmd},
};
use futures_util::future::join_all;

use super::{build_eval, load_function, start_busy_script, supports_functions};
use crate::support::{
    count_calls, count_rejected_calls,
    nodes::{build_slow_detection_lab, wait_for_read_distribution},
    parse_command, run_command,
    standalone::{Standalone, build_write},
    topology::connect_until_ready,
    wait_until, with_test_timeout, with_timeout_ms,
};

const INCREMENT: &str = "return redis.call('INCR', 'count')";

/// Each form of script that increments `count`.
async fn build_increments(server: &Standalone, client: &Client) -> Vec<Cmd> {
    let digest: String =
        client.send(Write::new(cmd("SCRIPT").arg("LOAD").arg(INCREMENT))).await.unwrap();
    let mut scripts = vec![build_eval(INCREMENT), cmd("EVALSHA").arg(digest).arg(0).take()];
    if supports_functions(&server.lab) {
        scripts.push(build_eval("return redis.pcall('INCR', 'count')"));
        scripts.push(build_eval(&format!("#!lua\n{INCREMENT}")));
    }
    scripts
}

async fn assert_executed_once_in_order(replies: Vec<Reply<usize>>) {
    let expected = Vec::from_iter((1..=replies.len()).map(Ok));
    assert_eq!(join_all(replies).await, expected);
}

fn count_errors(server: &Standalone, code: &str) -> usize {
    let stats: InfoDict = server.run_command("INFO errorstats");
    let line = stats.get::<String>(&format!("errorstat_{code}"));
    line.map_or(0, |line| line.trim_start_matches("count=").parse().unwrap())
}

#[actix_rt::test]
async fn scripts_rejected_with_noreplicas_are_resent_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let scripts = build_increments(&server, &client).await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");

    let replies = Vec::from_iter(scripts.iter().map(|script| client.send(Write::new(script))));
    // Redis 6.2 does not apply `min-replicas-to-write` to scripts.
    if supports_functions(&server.lab) {
        wait_until("the rejections", async || count_errors(&server, "NOREPLICAS") >= scripts.len())
            .await;
    }
    server.run_command::<()>("CONFIG SET min-replicas-to-write 0");
    assert_executed_once_in_order(replies).await;
}

#[actix_rt::test]
async fn scripts_rejected_with_busy_are_resent_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let scripts = build_increments(&server, &client).await;
    server.run_command::<()>("CONFIG SET lua-time-limit 10");
    start_busy_script(&server.lab, &server.node, &build_eval("while true do end")).await;

    let replies = Vec::from_iter(scripts.iter().map(|script| client.send(Write::new(script))));
    // This read follows the scripts, and times out with their rejection once that has arrived.
    wait_until("a read to fail with BUSY", async || {
        let read = Read::new(build_eval("return 1")).with(with_timeout_ms(300));
        let error = client.send::<()>(read).await.unwrap_err();
        assert!(error.code() == Some("BUSY") || error.kind() == ErrorKind::Timeout, "{error}");
        error.code() == Some("BUSY")
    })
    .await;
    server.run_command::<()>("SCRIPT KILL");
    assert_executed_once_in_order(replies).await;
}

#[actix_rt::test]
async fn scripts_rejected_with_loading_are_resent_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let scripts = build_increments(&server, &client).await;
    let _loader = server.start_loading().await;

    let replies = Vec::from_iter(scripts.iter().map(|script| client.send(Write::new(script))));
    wait_until("a rejection", async || server.count_rejected_calls("eval") > 0).await;
    server.remove_loading_delay();
    assert_executed_once_in_order(replies).await;
}

#[actix_rt::test]
async fn scripts_rejected_by_a_demoted_master_are_resent_in_order() {
    let (server, other) = (Standalone::start(), Standalone::start());
    let client = server.connect_client().await;
    let scripts = build_increments(&server, &client).await;
    server.run_command::<()>(&format!("REPLICAOF {} {}", other.node.host(), other.node.port()));

    let replies = Vec::from_iter(scripts.iter().map(|script| client.send(Write::new(script))));
    let count_rejections = || count_errors(&server, "READONLY") + count_errors(&server, "ERR");
    wait_until("a rejection", async || count_rejections() > 0).await;
    server.run_command::<()>("REPLICAOF NO ONE");
    assert_executed_once_in_order(replies).await;
}

#[actix_rt::test]
async fn script_that_can_have_raised_the_rejection_itself_is_not_resent() {
    const FORGERY: &str = "redis.call('INCR', 'count') \
        return redis.error_reply('NOREPLICAS Not enough good replicas to write.')";
    let server = Standalone::start();
    let client = server.connect_client().await;
    let by_digest = cmd("EVALSHA").arg(Script::new(FORGERY).get_hash()).arg(0).take();
    // The client has not seen the source of the first `EVALSHA`, and has seen that of the second.
    let load = cmd("SCRIPT").arg("LOAD").arg(FORGERY).take();
    let mut scripts = vec![build_eval(FORGERY), by_digest.clone(), load, by_digest];
    if supports_functions(&server.lab) {
        load_function(&server.lab, FORGERY);
        scripts.push(parse_command("FCALL run 0"));
    }
    let mut error_count = 0;
    for script in &scripts {
        if let Err(error) = client.send::<()>(Write::new(script).with(with_timeout_ms(5000))).await
        {
            assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Server, true));
            error_count += 1;
        }
    }
    assert_eq!(error_count, scripts.len() - 1);
    assert_eq!(client.send(build_write("GET count")).await, Ok(error_count));
}

#[actix_rt::test]
async fn script_that_publishes_before_its_rejected_write_is_not_resent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");
    let script = build_eval(&format!("redis.call('PUBLISH', 'news', 1) {INCREMENT}"));
    let result = client.send::<()>(Write::new(script).with(with_timeout_ms(5000))).await;
    assert_eq!(result.is_err_and(|it| it.may_have_executed()), supports_functions(&server.lab));
    assert_eq!(server.count_calls("eval"), 1);
}

#[actix_rt::test]
async fn read_of_a_script_without_the_no_writes_flag_is_served_by_the_master() {
    const GET: &str = "return redis.call('GET', 'key')";
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let client = connect_until_ready(lab.config().unwrap()).await.with(with_test_timeout());
    let flagged = build_eval(&format!("#!lua\n{GET}"));
    if !supports_functions(&lab) {
        let error = client.send::<()>(Read::new(flagged)).await.unwrap_err();
        return assert!(error.to_string().contains("Error compiling script"), "{error}");
    }
    load_function(&lab, GET);
    client.send::<()>(build_write("SET key 7")).await.unwrap();
    wait_for_read_distribution(&client, &replicas).await;

    for (name, script) in [("eval", flagged), ("fcall", parse_command("FCALL run 0"))] {
        wait_until("a rejection by the replica", async || {
            assert_eq!(client.send(Read::new(&script)).await, Ok(7));
            count_rejected_calls(&lab, &replicas[0], name) > 0
        })
        .await;
        assert!(count_calls(&lab, &master, name) > 0);
    }
    assert_eq!(run_command::<u32>(&lab, &master, "DBSIZE"), 1);
}
