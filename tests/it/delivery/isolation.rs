//! One slow or oversized request affects no other.

use actix_redis_sentinel::{
    Options, Read, ReadFrom, Write,
    redis::{AsyncTypedCommands, Cmd, cmd},
};

use super::*;
use crate::support::{
    TEST_TIMEOUT, count_calls,
    nodes::{build_slow_detection_lab, has_connection},
    standalone::{Standalone, build_read, build_write, start_connected_client},
    topology::connect_until_ready,
    with_timeout_ms,
};

/// Busy for `ARGV[1]` microseconds. On newer servers `TIME` is constant within a script until
/// `lua-time-limit` has elapsed, so the script runs at least that long.
const BUSY_LOOP: &str = "local function now() local t = redis.call('TIME') return t[1] * 1e6 + t[2] end \
                         local stop = now() + ARGV[1] while now() < stop do end return 1";

#[actix_rt::test]
async fn a_slow_read_runs_once_on_one_replica_and_other_calls_avoid_it() {
    // The script runs for more than half of its timeout, after which a cheaper read is hedged.
    let lab = build_slow_detection_lab(2).node_config("lua-time-limit 8100").start().unwrap();
    let mut client =
        connect_until_ready(lab.config_with("max_lag=500ms&timeout=30s").unwrap()).await;
    let slow =
        Read::new(cmd("EVAL").arg(BUSY_LOOP).arg(0).arg(8_000_000)).with(with_timeout_ms(15_000));
    let slow = actix_rt::spawn(client.send::<u8>(slow));
    let mut count = 0;
    while !slow.is_finished() {
        count = client.incr("count", 1).await.unwrap();
        assert_eq!(client.send(Read::new(Cmd::get("count"))).await, Ok(count));
    }
    assert_eq!((slow.await.unwrap(), count > 1), (Ok(1), true));
    let count_executions =
        |nodes: Vec<_>| nodes.iter().map(|it| count_calls(&lab, it, "eval")).sum::<u64>();
    assert_eq!((count_executions(lab.replicas().unwrap()), count_executions(lab.nodes())), (1, 1));
}

#[actix_rt::test]
async fn a_reply_over_the_output_buffer_limit_fails_only_its_own_read() {
    let lab = build_slow_detection_lab(2)
        .node_config("client-output-buffer-limit normal 1mb 0 0")
        .start()
        .unwrap();
    let client = connect_until_ready(lab.config_with("timeout=30s").unwrap()).await;
    // Valkey 9 sends a large string without copying it, and does not count it against the limit.
    let elements = vec!["x".repeat(1000); 5000];
    client.send::<()>(Write::new(Cmd::rpush("large", elements))).await.unwrap();
    let write_connection: u64 = client.send(build_write("CLIENT ID")).await.unwrap();

    for read_from in [ReadFrom::Replicas, ReadFrom::Master] {
        let client = client.with(Options::new().read_from(read_from));
        let read_other = || client.send::<Option<String>>(build_read("GET other"));
        let (before, large, after) =
            (read_other(), client.send::<()>(build_read("LRANGE large 0 -1")), read_other());
        let writes = append_all(&client, 0..100);
        let error = large.await.unwrap_err();
        assert!(error.to_string().contains("client-output-buffer-limit"), "{error}");
        assert_eq!((before.await, after.await), (Ok(None), Ok(None)));
        assert_all_succeed(writes).await;
    }
    assert!(has_connection(&lab, &lab.master().unwrap(), write_connection));
}

#[actix_rt::test]
async fn a_request_over_the_bulk_limit_names_its_size_and_fails_no_other_write() {
    let server = Standalone::start();
    server.run_command::<()>("CONFIG SET proto-max-bulk-len 1mb");
    let client = start_connected_client(server.lab.config().unwrap().timeout(TEST_TIMEOUT)).await;
    for (size, first) in [(1_100_000, 0), (30_000_000, 200)] {
        let write = Cmd::set("large", vec![0u8; size]);
        let mut replies = append_all(&client, first..first + 100);
        let large = client.send::<()>(Write::new(&write));
        replies.extend(append_all(&client, first + 100..first + 200));

        let text = large.await.unwrap_err().to_string();
        assert!(text.contains(&format!("{} bytes", write.get_packed_command().len())), "{text}");
        assert_all_succeed(replies).await;
    }
    server.assert_entries(0..400);
}
