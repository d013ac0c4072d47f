//! The first reply and a repeat both equal the reply of the same commands without a key.

use actix_redis_sentinel::{
    Client, Error, ErrorKind, Write,
    redis::{Cmd, Pipeline, ProtocolVersion, RedisResult, Value, cmd, pipe},
};

use super::with_key;
use crate::support::{
    assert_not_executed, get_server_version, parse_command,
    standalone::{Standalone, build_write, start_connected_client},
};

const PROTOCOLS: [ProtocolVersion; 2] = [ProtocolVersion::RESP2, ProtocolVersion::RESP3];

const SETUP: &[&str] = &[
    "FLUSHALL",
    "MSET text OK number 9007199254740990",
    "RPUSH list a b c",
    "SADD set a b c",
    "HSET hash ok 1 err 2 map 3",
    "ZADD scores 0.1 a 2 b inf c 1.5 d",
    "GEOADD cities 13.4 52.5 berlin",
    "XADD stream 1-1 field value",
    "XADD stream 1-2 field value",
    "XGROUP CREATE stream group 0",
    "XREADGROUP GROUP group consumer STREAMS stream >",
    "XDEL stream 1-2",
];

const COMMANDS: &[&str] = &[
    "SET text new",
    "SET text new NX",
    "GETSET text new",
    "TYPE text",
    "GETDEL missing",
    "INCR number",
    "DECRBY missing 9007199254740991",
    "INCRBYFLOAT missing 0.1",
    "LPOP list 2",
    "LPOP missing 2",
    "LRANGE missing 0 -1",
    "SPOP set 5",
    "SMEMBERS missing",
    "HGETALL hash",
    "HGETALL missing",
    "HMGET hash missing ok missing",
    "MGET missing text missing",
    "ZINCRBY scores 0.2 a",
    "ZINCRBY scores 1e300 b",
    "ZPOPMIN scores",
    "ZPOPMAX scores 4",
    "ZMSCORE scores missing a missing",
    "GEOPOS cities missing berlin missing",
    "BITFIELD bits OVERFLOW FAIL INCRBY u2 0 1 INCRBY u2 0 9",
    "SORT list ALPHA GET missing:*",
    "XADD stream 2-1 field value",
    "XREADGROUP GROUP group consumer STREAMS stream 0",
    "XREADGROUP GROUP group consumer STREAMS stream >",
    "XPENDING stream group",
    "PUBLISH channel message",
    "RPUSH text a",
    "INCR text",
];

/// A Lua table has no order, and Redis specifies none for maps and sets.
fn sort_unordered(value: &mut Value) {
    match value {
        Value::Map(pairs) => pairs.sort_by_key(|pair| format!("{pair:?}")),
        Value::Set(members) => members.sort_by_key(|member| format!("{member:?}")),
        Value::Array(items) => items.iter_mut().for_each(sort_unordered),
        _ => {}
    }
}

struct Fixture {
    server: Standalone,
    client: Client,
}

impl Fixture {
    async fn start(protocol: ProtocolVersion) -> Self {
        let server = Standalone::start();
        Self { client: start_connected_client(server.config().protocol(protocol)).await, server }
    }

    async fn reset_data(&self) {
        let mut setup = pipe();
        for line in SETUP {
            setup.add_command(parse_command(line));
        }
        self.client.send::<()>(Write::new(setup)).await.unwrap();
    }

    /// Asserts that `call` has the same result without a key, with a key, and as a repeat.
    async fn assert_same_result<E: PartialEq + std::fmt::Debug>(
        &self,
        description: &str,
        call: impl AsyncFn(Client) -> Result<Value, E>,
    ) {
        let call_sorted = async |client| {
            let mut result = call(client).await;
            result.iter_mut().for_each(sort_unordered);
            result
        };
        self.reset_data().await;
        let expected = call_sorted(self.client.clone()).await;
        self.reset_data().await;
        for attempt in ["first", "repeat"] {
            let actual = call_sorted(self.client.with(with_key("key"))).await;
            assert!(actual == expected, "{description}, {attempt}: {actual:?} != {expected:?}");
        }
    }

    async fn assert_same_reply(&self, description: &str, write: Write) {
        let call = async |client: Client| client.send(write.clone()).await;
        self.assert_same_result(description, call).await;
    }
}

#[actix_rt::test]
async fn a_command_keeps_its_reply() {
    for protocol in PROTOCOLS {
        let fixture = Fixture::start(protocol).await;
        for line in COMMANDS {
            fixture.assert_same_reply(&format!("{line} in {protocol:?}"), build_write(line)).await;
            assert_eq!(fixture.server.run_command::<Vec<String>>("KEYS idempotency:*").len(), 1);
        }
    }
}

#[actix_rt::test]
async fn a_pipeline_keeps_its_replies_and_flags() {
    let build_pipeline = |lines: &[&str], is_atomic, ignores_errors| {
        let mut pipeline = pipe();
        if is_atomic {
            pipeline.atomic();
        }
        if ignores_errors {
            pipeline.ignore_errors();
        }
        pipeline.incr("ignored", 1).ignore();
        for line in lines {
            pipeline.add_command(parse_command(line));
        }
        pipeline
    };
    for protocol in PROTOCOLS {
        let fixture = Fixture::start(protocol).await;
        for flags in 0..8 {
            let error_count = if flags & 4 == 0 { 2 } else { 0 };
            let lines = &COMMANDS[..COMMANDS.len() - error_count];
            let pipeline: Pipeline = build_pipeline(lines, flags & 1 != 0, flags & 2 != 0);
            let description = format!("flags {flags:03b} in {protocol:?}");
            fixture.assert_same_reply(&description, Write::new(&pipeline)).await;
            let call = async |mut client| {
                let result: RedisResult<Value> = pipeline.query_async(&mut client).await;
                result.map_err(Error::from)
            };
            fixture.assert_same_result(&description, call).await;
            assert_eq!(fixture.server.run_command::<u32>("GET ignored"), 1);
        }
    }
}

#[actix_rt::test]
async fn a_transaction_with_an_invalid_command_executes_nothing() {
    let fixture = Fixture::start(ProtocolVersion::RESP2).await;
    for line in ["SADD set", "GETSET a b c", "NOSUCHCOMMAND a"] {
        let write = Write::new(pipe().atomic().incr("counter", 1).add_command(parse_command(line)));
        fixture.assert_same_reply(line, write).await;
        assert!(!fixture.server.run_command::<bool>("EXISTS counter"));
    }
}

#[actix_rt::test]
async fn binary_and_large_values_keep_their_bytes() {
    for protocol in PROTOCOLS {
        let fixture = Fixture::start(protocol).await;
        for length in [0, 31, 256, 70_000, 3 << 20] {
            let value = Vec::from_iter((0..=255u8).rev().cycle().take(length));
            let write = Write::new(pipe().set(&value, &value).get_del(&value));
            fixture.assert_same_reply(&format!("{length} bytes"), write).await;
        }
    }
}

#[actix_rt::test]
async fn argument_counts_above_the_unpack_limit_keep_their_order() {
    let fixture = Fixture::start(ProtocolVersion::RESP2).await;
    for count in [6998, 6999, 8000, 30_001] {
        let entries = Vec::from_iter(0..count);
        let write = Write::new(pipe().atomic().rpush("long", entries).lrange("long", 0, -1));
        if count + 2 > 7000 && get_server_version(&fixture.server.lab) < (7, 0) {
            let result = fixture.client.send::<()>(write.with(with_key("large"))).await;
            assert_not_executed(result, ErrorKind::Unsupported);
        } else {
            fixture.assert_same_reply(&format!("{count} entries"), write).await;
        }
    }
    let mut pipeline = pipe();
    for _ in 0..10_000 {
        pipeline.incr("counter", 1);
    }
    fixture.assert_same_reply("10,000 commands", Write::new(pipeline)).await;
}

#[actix_rt::test]
async fn an_integer_that_lua_may_have_rounded_is_an_error() {
    let fixture = Fixture::start(ProtocolVersion::RESP2).await;
    for increment in [1 << 53, (1 << 53) + 1, -(1 << 53) - 1, i64::MAX, i64::MIN] {
        let key = increment.to_string();
        let write = Write::new(cmd("INCRBY").arg(&key).arg(increment)).with(with_key(&key));
        for _ in 0..2 {
            let error = fixture.client.send::<i64>(write.clone()).await.unwrap_err();
            assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Conversion, true));
        }
        assert_eq!(fixture.client.send(Write::new(Cmd::get(&key))).await, Ok(increment));
    }
}

#[actix_rt::test]
async fn a_repeat_in_another_protocol_returns_the_first_reply() {
    let fixture = Fixture::start(ProtocolVersion::RESP3).await;
    let resp2_client = fixture.server.connect_client().await;
    let write = Write::new(pipe().zincr("scores", "a", 1.5).get("missing")).with(with_key("key"));
    for client in [&fixture.client, &resp2_client] {
        let expected = Value::Array(vec![Value::Double(1.5), Value::Nil]);
        assert_eq!(client.send(write.clone()).await, Ok(expected));
    }
}
