//! Blocking commands: stream reads that are interrupted, and very short block times.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Reply,
    redis::{AsyncCommands, Value, streams::StreamReadReply},
};

use crate::support::{
    get_server_version,
    nodes::{build_slow_detection_lab, kill_master, wait_for_blocked_clients},
    run_command,
    standalone::{Standalone, build_read, build_write},
    topology::connect_until_ready,
    with_timeout_ms,
};

async fn get_entry_ids(reply: Reply<StreamReadReply>) -> Vec<String> {
    let reply = tokio::time::timeout(Duration::from_secs(20), reply).await;
    let streams = reply.expect("the read skipped the entry").unwrap().keys;
    streams.into_iter().flat_map(|stream| stream.ids).map(|entry| entry.id).collect()
}

fn send_read(client: &Client, line: &str) -> Reply<StreamReadReply> {
    client.send(build_read(line))
}

#[tokio::test]
async fn stream_reads_on_a_demoted_master_resume_and_skip_no_entry() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (old, new) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    let mut client = connect_until_ready(lab.config_with("timeout=30s").unwrap()).await;
    let () = client.xadd("stream", "1-1", &[("field", 1)]).await.unwrap();
    let () = client.xgroup_create("stream", "group", "$").await.unwrap();
    let reads = [
        send_read(&client, "XREAD BLOCK 0 STREAMS stream 1-1"),
        send_read(&client, "XREAD BLOCK 0 STREAMS missing stream $ $"),
        send_read(&client, "XREAD BLOCK 0 STREAMS created +"),
        client.send(build_write("XREADGROUP GROUP group me BLOCK 0 STREAMS stream >")),
    ];
    wait_for_blocked_clients(&lab, &old, reads.len()).await;

    // The entries exist before the client can learn of the new master.
    run_command::<()>(&lab, &new, "REPLICAOF NO ONE");
    for line in ["stream 2-1", "stream 3-1", "created 2-1", "created 3-1"] {
        run_command::<()>(&lab, &new, &format!("XADD {line} field 1"));
    }
    run_command::<()>(&lab, &old, &format!("REPLICAOF {} {}", new.host(), new.port()));
    let (sentinel, name) = (&lab.sentinels()[0], lab.master_name());
    run_command::<()>(&lab, sentinel, &format!("SENTINEL FAILOVER {name}"));
    for read in reads {
        assert_eq!(get_entry_ids(read).await, ["2-1", "3-1"]);
    }
}

#[tokio::test]
async fn stream_read_from_the_end_skips_no_entry_when_the_master_is_killed() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let replica = lab.replicas().unwrap().remove(0);
    let mut client = connect_until_ready(lab.config_with("timeout=60s").unwrap()).await;
    let () = client.xadd("stream", "1-1", &[("field", 1)]).await.unwrap();
    let read = send_read(&client, "XREAD BLOCK 0 STREAMS stream $");
    wait_for_blocked_clients(&lab, &lab.master().unwrap(), 1).await;

    // The entry exists before the client can learn of the new master.
    run_command::<()>(&lab, &replica, "CONFIG SET replica-read-only no");
    run_command::<()>(&lab, &replica, "XADD stream 2-1 field 1");
    kill_master(&lab);
    assert_eq!(get_entry_ids(read).await, ["2-1"]);
}

#[tokio::test]
async fn last_entry_id_returns_only_the_last_entry() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    for id in ["1-1", "2-0"] {
        server.run_command::<()>(&format!("XADD stream {id} field 1"));
    }
    assert_eq!(get_entry_ids(send_read(&client, "XREAD BLOCK 0 STREAMS stream +")).await, ["2-0"]);
}

#[tokio::test]
async fn without_the_xrevrange_grant_a_stream_read_resumes_or_fails_but_never_skips() {
    let server = Standalone::start();
    server.run_command::<()>("ACL SETUSER default -xrevrange");
    server.run_command::<()>("XADD stream 1-1 field 1");
    let client = server.connect_client().await;
    let reads = ["created", "stream"]
        .map(|key| send_read(&client, &format!("XREAD BLOCK 0 STREAMS {key} $")));
    wait_for_blocked_clients(&server.lab, &server.node, 2).await;

    server.proxy.refuse();
    server.proxy.cut_all();
    wait_for_blocked_clients(&server.lab, &server.node, 0).await;
    for key in ["created", "stream"] {
        server.run_command::<()>(&format!("XADD {key} 2-1 field 1"));
    }
    server.proxy.heal().unwrap();
    let [of_empty_stream, of_other_stream] = reads;
    assert_eq!(get_entry_ids(of_empty_stream).await, ["2-1"]);
    let has_last_entry_id = get_server_version(&server.lab) >= (7, 4)
        || server.run_command::<String>("INFO server").contains("valkey_version");
    if has_last_entry_id {
        assert_eq!(get_entry_ids(of_other_stream).await, ["2-1"]);
    } else {
        let error = of_other_stream.await.unwrap_err();
        assert!(error.to_string().contains("+xrevrange"), "{error}");
    }
}

#[tokio::test]
async fn block_time_under_a_millisecond_expires() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_timeout_ms(5000));
    for line in ["BLPOP list 0.0005", "BLPOP list 0.001", "BLMOVE a b LEFT LEFT 1e-9"] {
        assert_eq!(client.send(build_write(line)).await, Ok(Value::Nil), "{line}");
    }
}
