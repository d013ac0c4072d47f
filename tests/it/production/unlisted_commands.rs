//! Commands that the table lacks. `rename-command` gives every server version some.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Consistency, Durability, ErrorKind, Options, ReadFrom, Reply,
    redis::{ProtocolVersion, Value, pipe},
    testing::Lab,
};
use futures_util::future::join_all;

use super::supports_functions;
use crate::support::{
    TEST_TIMEOUT, count_calls,
    nodes::{ReplicationPause, build_slow_detection_lab, wait_for_blocked_clients},
    parse_command, run_command,
    standalone::{build_read, build_write},
    topology::connect_until_ready,
    with_timeout_ms,
};

fn start_lab(replica_count: usize) -> Lab {
    let renames = [
        "HGET X.GET",
        "LPUSHX X.PUSH",
        "BLPOP X.POP",
        "XREAD X.READ",
        "MSET X.MSET",
        "OBJECT X.OBJECT",
    ];
    let builder = renames.iter().fold(build_slow_detection_lab(replica_count), |builder, names| {
        builder.node_config(format!("rename-command {names}"))
    });
    builder.start().unwrap()
}

async fn start_deployment(replica_count: usize) -> (Lab, Client) {
    let lab = start_lab(replica_count);
    let client = connect_until_ready(lab.config().unwrap().timeout(TEST_TIMEOUT)).await;
    (lab, client)
}

/// Its one replica stays in use while its replication is paused.
async fn start_deployment_with_long_max_lag() -> (Lab, Client) {
    let lab = start_lab(1);
    let client = connect_until_ready(lab.config_with("max_lag=1m&timeout=1m").unwrap()).await;
    (lab, client)
}

fn count_lookups(lab: &Lab) -> u64 {
    let name = if supports_functions(lab) { "command|info" } else { "command" };
    lab.nodes().iter().map(|node| count_calls(lab, node, name)).sum()
}

fn with_replicas_only() -> Options {
    Options::new().read_from(ReadFrom::ReplicasOnly)
}

#[actix_rt::test]
async fn read_only_command_reaches_a_replica_through_the_redis_traits_after_one_lookup() {
    let (lab, client) = start_deployment(1).await;
    client.do_send(build_write("HSET hash field 7"));
    let read = async |line| {
        parse_command(line).query_async::<u32>(&mut client.with(with_replicas_only())).await
    };
    for _ in 0..2 {
        let reads = ["X.GET hash field", "x.get hash field"].map(read);
        assert_eq!(join_all(reads).await, [Ok(7), Ok(7)]);
    }
    assert_eq!(count_calls(&lab, &lab.master().unwrap(), "hget"), 0);
    assert_eq!(count_lookups(&lab), 1);
}

#[actix_rt::test]
async fn write_command_is_refused_in_a_read_from_its_first_use() {
    let (lab, client) = start_deployment(0).await;
    // The second name is first used in a read that is ordered after a write.
    for line in ["X.PUSH list secret", "X.PUSH list secret", "X.MSET key secret"] {
        if line.starts_with("X.MSET") {
            client.do_send(build_write("SET other 1"));
        }
        let error = client.send::<()>(build_read(line)).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Unsupported, false));
        assert!(!format!("{error} {error:?}").contains("X."), "{error}");
    }
    let master = lab.master().unwrap();
    assert_eq!(count_calls(&lab, &master, "lpushx") + count_calls(&lab, &master, "mset"), 0);
}

#[actix_rt::test]
async fn writes_stay_in_order_while_a_lookup_is_in_flight() {
    let (_lab, client) = start_deployment(1).await;
    let lines = ["LPUSH list 0", "X.PUSH list 1", "LPUSH list 2", "X.PUSH list 3"];
    let writes = lines.map(|line| client.send::<u32>(build_write(line)));
    let read = client.send::<Vec<u32>>(build_read("LRANGE list 0 -1"));
    assert_eq!(join_all(writes).await, [1, 2, 3, 4].map(Ok));
    assert_eq!(read.await, Ok(vec![3, 2, 1, 0]));
}

#[actix_rt::test]
async fn blocking_command_never_blocks_a_shared_connection() {
    let (lab, client) = start_deployment(0).await;
    let master = lab.master().unwrap();
    let push = || client.send::<()>(build_write("RPUSH jobs 7").with(with_timeout_ms(5000)));
    for _ in 0..2 {
        let pop = client.send::<(String, u32)>(build_write("X.POP jobs 0"));
        wait_for_blocked_clients(&lab, &master, 1).await;
        push().await.unwrap();
        assert_eq!(pop.await, Ok(("jobs".to_owned(), 7)));
    }

    let pop = build_write("X.POP jobs 0").with(with_timeout_ms(300));
    assert_eq!(client.send::<()>(pop).await.unwrap_err().kind(), ErrorKind::Timeout);
    wait_for_blocked_clients(&lab, &master, 0).await;
    let mut transaction = pipe();
    transaction.atomic().add_command(parse_command("X.POP jobs 0"));
    assert_eq!(transaction.query_async(&mut client.clone()).await, Ok((Value::Nil,)));
}

#[actix_rt::test]
async fn blocking_command_cancelled_on_its_first_use_consumes_nothing() {
    let (lab, client) = start_deployment(0).await;
    let pop = client.send::<()>(build_write("X.POP jobs 0"));
    wait_for_blocked_clients(&lab, &lab.master().unwrap(), 1).await;
    drop(pop);
    client.send::<()>(build_write("RPUSH jobs 7").with(with_timeout_ms(5000))).await.unwrap();
    assert_eq!(client.send(build_write("LPOP jobs")).await, Ok(7));
}

#[actix_rt::test]
async fn blocking_command_keeps_its_consistency_on_its_first_use() {
    let (lab, client) = start_deployment_with_long_max_lag().await;
    client.send::<()>(build_write("RPUSH jobs 7")).await.unwrap();
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());

    let eventual = Options::new().durability(Durability::Master).consistency(Consistency::Eventual);
    client.send::<()>(build_write("X.POP jobs 0").with(eventual)).await.unwrap();
    let read = build_read("LLEN jobs").with(with_replicas_only().timeout(TEST_TIMEOUT / 6));
    assert_eq!(client.send(read).await, Ok(1), "no read waits for an eventual write");
}

#[actix_rt::test]
async fn command_with_an_optional_block_argument_reaches_a_replica_without_it() {
    let (lab, client) = start_deployment(1).await;
    let master = lab.master().unwrap();
    let blocked = client.send::<Value>(build_read("X.READ BLOCK 0 STREAMS stream 0"));
    wait_for_blocked_clients(&lab, &master, 1).await;
    client.send::<()>(build_write("XADD stream 1-1 field 1")).await.unwrap();
    let entries = blocked.await.unwrap();

    let read = build_read("X.READ STREAMS stream 0").with(with_replicas_only());
    assert_eq!(client.send(read).await, Ok(entries));
    // Redis 6.2 has no `COMMAND DOCS`, so there the command may block with any arguments.
    let replica_calls = count_calls(&lab, &lab.replicas().unwrap()[0], "xread");
    assert_eq!(replica_calls, u64::from(supports_functions(&lab)));
}

#[actix_rt::test]
async fn subcommands_and_documentation_are_parsed_under_resp3() {
    let (lab, _) = start_deployment(1).await;
    let config = lab.config().unwrap().protocol(ProtocolVersion::RESP3).timeout(TEST_TIMEOUT);
    let mut client = connect_until_ready(config).await.with(with_replicas_only());
    for line in ["X.OBJECT encoding key", "X.READ STREAMS stream 0"] {
        parse_command(line).exec_async(&mut client).await.unwrap();
    }
    let replica = &lab.replicas().unwrap()[0];
    let name = if supports_functions(&lab) { "object|encoding" } else { "object" };
    assert_eq!(count_calls(&lab, replica, name), 1);
    assert_eq!(count_calls(&lab, replica, "xread"), u64::from(supports_functions(&lab)));
}

#[actix_rt::test]
async fn keys_come_from_the_key_positions_of_the_server() {
    let (lab, client) = start_deployment_with_long_max_lag().await;
    client.send::<()>(build_write("X.MSET first 0")).await.unwrap();
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let _unacknowledged = client.send::<()>(build_write("X.MSET first value second 2"));

    // A read that conflicts with the write waits for it, and any other does not.
    let read = |key, timeout| {
        let options = with_replicas_only().timeout(timeout);
        client.send::<Option<u32>>(build_read(&format!("GET {key}")).with(options))
    };
    let (of_value, of_key) =
        (read("value", TEST_TIMEOUT / 2), read("second", Duration::from_millis(400)));
    assert_eq!(of_value.await, Ok(None));
    assert_eq!(of_key.await.unwrap_err().kind(), ErrorKind::Timeout);
}

#[actix_rt::test]
async fn command_stays_a_write_if_the_lookup_is_denied_or_finds_nothing() {
    let (lab, client) = start_deployment(1).await;
    let mut client = client.with(with_replicas_only());
    for _ in 0..2 {
        let error = client.send::<()>(build_write("secret-name")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Server);
        assert!(!error.to_string().contains("secret"), "{error}");
    }
    assert_eq!(count_lookups(&lab), 1);

    lab.nodes().iter().for_each(|node| run_command(&lab, node, "ACL SETUSER default -command"));
    for _ in 0..2 {
        parse_command("X.GET hash field").exec_async(&mut client).await.unwrap();
    }
    assert_eq!(count_calls(&lab, &lab.master().unwrap(), "hget"), 2);
}

#[actix_rt::test]
async fn call_whose_lookup_gets_no_reply_times_out_unsent() {
    let (lab, client) = start_deployment(0).await;
    let master = lab.master().unwrap();
    client.send::<()>(build_write("RPUSH list 0")).await.unwrap();
    lab.freeze(&master).unwrap();
    let short_timeout_client = client.with(with_timeout_ms(300));
    let calls: [Reply; 2] = [
        short_timeout_client.send(build_write("X.PUSH list 1")),
        short_timeout_client.send(build_read("X.GET hash field")),
    ];
    for error in join_all(calls).await.into_iter().map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Timeout, false));
    }
    lab.resume(&master).unwrap();
    assert_eq!(client.send(build_write("X.PUSH list 2")).await, Ok(2));
}

#[actix_rt::test]
async fn shutdown_completes_the_writes_that_wait_for_a_lookup() {
    let (lab, client) = start_deployment(1).await;
    let (master, replica) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    let client = client.with(Options::new().durability(Durability::Master));
    client.send::<()>(build_write("LPUSH list 0")).await.unwrap();
    // No lookup can end before the shutdown begins.
    lab.freeze(&replica).unwrap();
    ["X.PUSH list 1", "LPUSH list 2"].into_iter().for_each(|it| client.do_send(build_write(it)));
    client.shutdown().await;
    assert_eq!(run_command::<Vec<u32>>(&lab, &master, "LRANGE list 0 -1"), [2, 1, 0]);
}
