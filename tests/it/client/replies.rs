//! Every interface returns the same result as the redis crate's own connection.

use actix_redis_sentinel::{
    Client, Error, ErrorKind, Query, Read, Write,
    redis::{self, Cmd, Pipeline, ProtocolVersion, RedisResult, Value, aio::ConnectionLike, cmd},
};

use super::{build_pipeline, build_transaction};
use crate::support::{
    parse_command,
    standalone::{Standalone, start_connected_client},
};

#[derive(Debug)]
enum Case {
    Command(Cmd),
    Pipeline(Pipeline),
}

/// A reply, or an error's code.
type Outcome = Result<Value, Option<String>>;

impl Case {
    fn to_query(&self) -> Query {
        match self {
            Self::Command(command) => command.into(),
            Self::Pipeline(pipeline) => pipeline.into(),
        }
    }

    async fn execute_on(&self, connection: &mut impl ConnectionLike) -> RedisResult<Value> {
        match self {
            Self::Command(command) => command.query_async(connection).await,
            Self::Pipeline(pipeline) => pipeline.query_async(connection).await,
        }
    }
}

fn normalize_client_result(result: Result<Value, Error>) -> Outcome {
    result.map_err(|error| error.code().map(Into::into))
}

/// The redis crate exposes the code of a pipeline's error directly only for known codes.
fn normalize_redis_result(result: RedisResult<Value>) -> Outcome {
    result.map_err(|error| match error.code() {
        Some(code) => Some(code.into()),
        None => Some(error.into_server_errors()?[0].1.code().into()),
    })
}

async fn assert_interfaces_match(cases: &[Case]) {
    let server = Standalone::start();
    let reset = || {
        let seed = build_pipeline(&["FLUSHALL", "SET text a", "HSET map f 1", "ZADD scores 1.5 m"]);
        seed.exec(&mut server.lab.connection(&server.node).unwrap()).unwrap();
    };
    for (protocol, name) in [(ProtocolVersion::RESP2, "resp2"), (ProtocolVersion::RESP3, "resp3")] {
        let mut client = start_connected_client(server.config().protocol(protocol)).await;
        let no_timeouts = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let peer = redis::Client::open(format!("redis://{}?protocol={name}", server.node)).unwrap();
        let mut peer =
            peer.get_multiplexed_async_connection_with_config(&no_timeouts).await.unwrap();
        for (number, case) in cases.iter().enumerate() {
            let context = format!("case {number} under {name}");
            reset();
            let expected = case.execute_on(&mut peer).await;
            let expected_kind = expected.as_ref().err().map(redis::RedisError::kind);
            let expected = normalize_redis_result(expected);

            reset();
            assert_eq!(
                normalize_client_result(client.send(Write::new(case.to_query())).await),
                expected,
                "{context}"
            );
            reset();
            let by_address = client.addr().send(Write::new(case.to_query())).await.unwrap();
            assert_eq!(normalize_client_result(by_address), expected, "{context}");
            reset();
            let by_trait = case.execute_on(&mut client).await;
            assert_eq!(by_trait.as_ref().err().map(|it| it.kind()), expected_kind, "{context}");
            assert_eq!(normalize_redis_result(by_trait), expected, "{context}");
        }
    }
}

#[actix_rt::test]
async fn command_replies_match_the_redis_crate() {
    let lines = [
        "PING",
        "SET k v",
        "GET text",
        "get missing",
        "INCRBY n -7",
        "MGET text missing",
        "HGETALL map",
        "ZSCORE scores m",
        "SMEMBERS missing",
        "INCR text",
        "LPUSH text x",
        "GET",
        "NO-SUCH-COMMAND",
        "EVAL return{1,{2,redis.error_reply('NESTED\\32error')}} 0",
    ];
    let every_byte = Vec::from_iter((0..=u8::MAX).cycle().take(100_000));
    let edge_cases = [cmd("ECHO").arg("").take(), cmd("ECHO").arg(every_byte).take()];
    let cases = lines.map(parse_command).into_iter().chain(edge_cases).map(Case::Command);
    assert_interfaces_match(&Vec::from_iter(cases)).await;
}

#[actix_rt::test]
async fn pipeline_replies_match_the_redis_crate_for_all_flags() {
    let bodies: [&[&str]; 9] = [
        &["GET text"],
        &["SET k v", "GET k", "HGETALL map", "GET missing"],
        &["ignored SET k v", "GET k", "ignored INCR n", "INCR n"],
        &["ignored SET k v"],
        &["INCR n", "LPUSH text x", "INCR n"],
        &["INCR n", "ignored LPUSH text x", "INCR n"],
        &["LPUSH text x", "INCR text"],
        &["INCR n", "GET", "INCR n"],
        &["INCR n", "EVAL return{redis.error_reply('NESTED\\32error')} 0"],
    ];
    let cases = bodies
        .into_iter()
        .flat_map(|body| [build_pipeline(body), build_transaction(body)])
        .flat_map(|strict| [strict.clone().ignore_errors().clone(), strict])
        .chain([build_transaction(&[])]);
    assert_interfaces_match(&Vec::from_iter(cases.map(Case::Pipeline))).await;
}

#[actix_rt::test]
async fn reads_accept_commands_and_pipelines() {
    let server = Standalone::start();
    server.run_command::<()>("MSET a 1 b 2");
    let client = server.connect_client().await;
    let lines = ["GET a", "ignored GET a", "GET b"];

    assert_eq!(client.send(Read::new(Cmd::get("a"))).await, Ok(1));
    assert_eq!(client.send(Read::new(build_pipeline(&lines))).await, Ok((1, 2)));
    assert_eq!(client.send(Read::new(build_transaction(&lines))).await, Ok((1, 2)));
    let by_address = client.addr().send(Read::new(Cmd::strlen("a"))).await.unwrap();
    assert_eq!(by_address, Ok(Value::Int(1)));
}

#[actix_rt::test]
async fn empty_pipeline_has_an_empty_reply_and_needs_no_server() {
    let server = Standalone::start();
    server.proxy.refuse();
    let mut client = Client::start(server.config()).unwrap();
    let empty_reply = Value::Array(Vec::new());

    assert_eq!(client.send(Write::new(redis::pipe())).await, Ok(empty_reply.clone()));
    assert_eq!(
        client.addr().send(Read::new(redis::pipe())).await.unwrap(),
        Ok(empty_reply.clone())
    );
    let error = redis::pipe().exec_async(&mut client).await.unwrap_err();
    assert_eq!(error.kind(), redis::ErrorKind::Client);
}

#[actix_rt::test]
async fn empty_command_is_rejected_unsent() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;
    let mut with_empty_command = build_pipeline(&["INCR n"]);
    with_empty_command.add_command(Cmd::new());

    for case in [Case::Command(Cmd::new()), Case::Pipeline(with_empty_command)] {
        let sent = client.send::<Value>(Write::new(case.to_query())).await.unwrap_err();
        for error in [sent, case.execute_on(&mut client).await.unwrap_err().into()] {
            assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Unsupported, false));
        }
    }
    assert_eq!(client.send(Write::new(Cmd::incr("n", 1))).await, Ok(1));
}
