//! Concurrent calls share one script call, and keep their own outcomes.

use actix_redis_sentinel::{
    ErrorKind, Write,
    redis::{Value, cmd, pipe},
};
use futures_util::future::{join_all, try_join_all};

use super::{with_generated_key, with_key};
use crate::support::standalone::{Standalone, build_append, build_write, start_connected_client};

#[actix_rt::test]
async fn concurrent_calls_share_a_script_call_and_execute_in_order() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_generated_key());

    let replies = try_join_all((0..640).map(|entry| client.send::<u32>(build_append(entry)))).await;

    assert_eq!(replies, Ok(Vec::from_iter(1..=640)));
    server.assert_entries(0..640);
    assert_eq!(server.count_calls("eval") + server.count_calls("evalsha"), 10);
}

#[actix_rt::test]
async fn each_call_in_a_batch_has_its_own_outcome() {
    for protocol in ["resp2", "resp3"] {
        let server = Standalone::start();
        let url = format!("redis://{}?protocol={protocol}&timeout=1m", server.node);
        let client = start_connected_client(url.parse().unwrap()).await;
        let aborted = pipe().atomic().rpush("entries", 9).add_command(cmd("GET")).clone();
        let calls = [
            (build_append(0), "a", Ok(Value::Int(1))),
            (build_write("INCR entries"), "b", Err((ErrorKind::Server, Some("WRONGTYPE")))),
            (build_append(0), "a", Ok(Value::Int(1))),
            (build_append(9), "a", Err((ErrorKind::IdempotencyConflict, None))),
            (Write::new(aborted), "c", Err((ErrorKind::Server, Some("EXECABORT")))),
            (build_write("LPOP missing"), "d", Ok(Value::Nil)),
            (build_append(1), "c", Ok(Value::Int(2))),
        ];
        for expected_script_call_count in 1..=2 {
            // The second time, the aborted transaction's key belongs to the last call.
            let calls = calls.iter().filter(|(_, key, expected)| {
                expected_script_call_count == 1 || *key != "c" || expected.is_ok()
            });
            let replies = calls.clone().map(|it| client.send(it.0.clone().with(with_key(it.1))));
            for (reply, (_, key, expected)) in join_all(replies).await.iter().zip(calls) {
                let actual = reply.as_ref().cloned().map_err(|it| (it.kind(), it.code()));
                assert_eq!(actual, *expected, "{protocol}, key {key}");
            }
            let script_call_count = server.count_calls("eval") + server.count_calls("evalsha");
            assert_eq!(script_call_count, expected_script_call_count);
            server.assert_entries(0..2);
        }
    }
}
