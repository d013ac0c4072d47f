//! Malformed, oversized and very large replies.

use std::{
    io::{self, Write as _},
    net::TcpStream,
};

use actix_redis_sentinel::{
    Client, ErrorKind, Options, Write,
    redis::{self, Cmd},
};

use crate::support::{
    mock_server::start_mock_server, nodes::start_single_master, topology::connect_with_options,
};

/// Replies to `GETSET key bytes` with those raw bytes, and to `INCR` with `connection_index`.
fn write_reply(
    mut socket: &TcpStream,
    connection_index: usize,
    command: &[String],
) -> io::Result<()> {
    let info = "run_id:1\r\nrole:master\r\nmaster_replid:1\r\nmaster_repl_offset:0";
    let reply = match command[0].as_str() {
        "HELLO" => "*4\r\n+mode\r\n+standalone\r\n+role\r\n+master\r\n".to_owned(),
        "INFO" => format!("${}\r\n{info}\r\n", info.len()),
        "GETSET" => command[2].clone(),
        "EVAL" => "not RESP\r\n".to_owned(),
        "TIME" => "*2\r\n$10\r\n1800000000\r\n$1\r\n0\r\n".to_owned(),
        "INCR" | "INCRBY" => format!(":{connection_index}\r\n"),
        _ => "+OK\r\n".to_owned(),
    };
    socket.write_all(reply.as_bytes())
}

async fn connect_to_mock_server() -> Client {
    let url = format!("redis://{}", start_mock_server(write_reply));
    Client::connect(url.parse().unwrap()).await.unwrap()
}

#[actix_rt::test]
async fn invalid_reply_is_a_protocol_error_and_the_connection_is_replaced() {
    let client = connect_to_mock_server().await;
    let get_connection_index = || client.send::<usize>(Write::new(redis::cmd("INCR").arg("key")));
    let mut before = get_connection_index().await.unwrap();
    for reply in [
        "secret\r\n",
        ":secret\r\n",
        "$1\r\nsecret\r\n",
        "$-7\r\n",
        "$9223372036854775807\r\n",
        "*9223372036854775807\r\n",
        &"*1\r\n".repeat(10_000),
    ] {
        let error = client.send::<()>(Write::new(Cmd::getset("key", reply))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol, "{reply:.30?}: {error}");
        assert!(error.may_have_executed());
        assert!(!error.to_string().contains("secret"), "{error}");

        let after = get_connection_index().await.unwrap();
        assert_ne!(after, before);
        before = after;
    }
}

#[actix_rt::test]
async fn invalid_reply_to_an_exactly_once_write_is_a_protocol_error() {
    let client = connect_to_mock_server().await;
    let write = Write::new(Cmd::incr("key", 1));
    let connection_index: usize = client.send(write.clone()).await.unwrap();

    let keyed = write.clone().with(Options::new().idempotency_key("key"));
    let error = client.send::<()>(keyed).await.unwrap_err();

    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Protocol, true), "{error}");
    assert_eq!(client.send(write).await, Ok(connection_index + 1), "it must not be resent");
}

#[actix_rt::test]
async fn value_of_100_megabytes_round_trips() {
    let (lab, _) = start_single_master();
    let client = connect_with_options(&lab, "timeout=60s").await;
    let value = b"0123456\r\n".repeat(11_111_112);
    client.send::<()>(Write::new(Cmd::set("key", &value))).await.unwrap();
    let actual: redis::Value = client.send(Write::new(Cmd::get("key"))).await.unwrap();
    assert!(actual == redis::Value::BulkString(value));
}

#[actix_rt::test]
async fn array_of_a_million_elements_round_trips() {
    let (lab, _) = start_single_master();
    let client = connect_with_options(&lab, "timeout=60s").await;
    let numbers: Vec<u32> = (0..1_000_000).collect();
    for part in numbers.chunks(100_000) {
        client.send::<()>(Write::new(Cmd::rpush("list", part))).await.unwrap();
    }
    let actual: Vec<u32> = client.send(Write::new(Cmd::lrange("list", 0, -1))).await.unwrap();
    assert!(actual == numbers);
}

#[actix_rt::test]
async fn resp3_replies_match_the_redis_crate() {
    let (lab, _) = start_single_master();
    let client = connect_with_options(&lab, "protocol=resp3").await;
    let url = format!("redis://{}?protocol=resp3", lab.master().unwrap());
    let mut reference = redis::Client::open(url).unwrap().get_connection().unwrap();
    redis::pipe()
        .hset("h", "f", 1)
        .sadd("s", "m")
        .zadd("z", "m", 1.5)
        .exec(&mut reference)
        .unwrap();
    for line in ["HGETALL h", "SMEMBERS s", "ZRANGE z 0 -1 WITHSCORES", "GET x", "LATENCY DOCTOR"] {
        let mut command = Cmd::new();
        command.arg(line.split(' ').collect::<Vec<_>>());
        let actual: redis::Value = client.send(Write::new(&command)).await.unwrap();
        assert_eq!(actual, command.query(&mut reference).unwrap(), "{line}");
    }
}
