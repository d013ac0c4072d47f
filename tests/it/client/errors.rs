//! Error kinds and execution status, through `Client::send` and through the redis crate's traits.

use std::time::Instant;

use actix_redis_sentinel::{
    Client, Error, ErrorKind, Read, Role, Write,
    redis::{self, AsyncTypedCommands, Cmd, RedisError, ServerErrorKind, cmd, pipe},
};

use super::{build_pipeline, build_transaction};
use crate::support::{
    assert_before_deadline, assert_not_executed, parse_command,
    standalone::{Standalone, build_write},
    with_timeout_ms,
};

#[track_caller]
fn classify_error<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>) -> (ErrorKind, bool) {
    let error = result.map_err(Into::into).unwrap_err();
    (error.kind(), error.may_have_executed())
}

#[actix_rt::test]
async fn server_error_reports_whether_any_command_executed() {
    let server = Standalone::start();
    server.run_command::<()>("SET text secret");
    let client = server.connect_client().await;
    let cases = [
        (build_write("LPUSH text x"), "WRONGTYPE", false),
        (Write::new(build_pipeline(&["LPUSH text x", "INCR text"])), "WRONGTYPE", false),
        (Write::new(build_pipeline(&["INCR n", "LPUSH text x"])), "WRONGTYPE", true),
        (Write::new(build_transaction(&["INCR n", "LPUSH text x"])), "WRONGTYPE", true),
        (Write::new(build_transaction(&["INCR n", "GET"])), "EXECABORT", false),
    ];
    for (message, code, executed) in cases {
        server.run_command::<()>("DEL n");
        let error = client.send::<()>(message).await.unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::Server, Some(code)));
        assert_eq!(
            (error.may_have_executed(), server.run_command("EXISTS n")),
            (executed, executed)
        );
        assert!(error.to_string().contains(&server.node.to_string()), "{error}");
    }
}

#[actix_rt::test]
async fn transaction_with_denied_multi_may_have_executed() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;
    server.run_command::<()>("ACL SETUSER default -multi");
    let transaction = build_transaction(&["INCR n"]);

    let sent = client.send::<()>(Write::new(&transaction)).await.unwrap_err();
    for error in [sent, transaction.exec_async(&mut client).await.unwrap_err().into()] {
        assert_eq!((error.code(), error.may_have_executed()), (Some("NOPERM"), true), "{error}");
    }
    assert_eq!(server.run_command::<u32>("GET n"), 2);
}

#[actix_rt::test]
async fn read_containing_a_write_is_rejected_unsent() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let lines = ["GET a", "set a 1"];

    let reads = [
        Read::new(parse_command(lines[1])),
        Read::new(build_pipeline(&lines)),
        Read::new(build_transaction(&lines)),
    ];
    for read in reads {
        let by_address = client.addr().send(read.clone()).await.unwrap();
        assert_eq!(classify_error(by_address), (ErrorKind::Unsupported, false));
        let text = client.send::<()>(read).await.unwrap_err().to_string();
        assert!(text.contains("SET") && text.contains("`Write`"), "{text}");
    }
    assert_eq!((server.count_calls("set"), server.count_calls("get")), (0, 0));
}

#[actix_rt::test]
async fn wrong_reply_type_is_a_conversion_error_without_the_value() {
    let server = Standalone::start();
    server.run_command::<()>("SET text secret");
    let mut client = server.connect_client().await;
    let swap = parse_command("GETSET text secret");

    let sent = client.send::<i64>(Write::new(&swap)).await.unwrap_err();
    assert!(sent.to_string().contains("i64"), "{sent}");
    for error in [sent, swap.query_async::<i64>(&mut client).await.unwrap_err().into()] {
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Conversion, true));
        assert!(!format!("{error} {error:?}").contains("secret"), "{error:?}");
    }
    let missing = Read::new(Cmd::get("missing"));
    assert_eq!(
        classify_error(client.send::<String>(missing.clone()).await).0,
        ErrorKind::Conversion
    );
    assert_eq!(client.send::<Option<String>>(missing).await, Ok(None));
}

#[actix_rt::test]
async fn client_errors_are_preserved_through_the_redis_traits() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;

    assert_eq!(
        classify_error(cmd("MULTI").exec_async(&mut client).await),
        (ErrorKind::Unsupported, false)
    );

    server.proxy.cut_after_request("doomed");
    let lost = client.incr("doomed", 1).await;
    assert!(lost.as_ref().is_err_and(RedisError::is_connection_dropped));
    assert_eq!(classify_error(lost), (ErrorKind::ConnectionLost, true));

    client.del("n").await.unwrap();
    server.proxy.black_hole();
    for was_sent in [true, false] {
        let timed_out =
            build_pipeline(&["INCR n"]).exec_async(&mut client.with(with_timeout_ms(300))).await;
        assert!(timed_out.as_ref().is_err_and(RedisError::is_timeout));
        assert_eq!(classify_error(timed_out), (ErrorKind::Timeout, was_sent));
    }

    client.shutdown().await;
    assert_eq!(classify_error(client.incr("n", 1).await), (ErrorKind::Closed, false));
}

#[actix_rt::test]
async fn server_rejection_keeps_its_redis_error_kind_and_is_not_executed() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;

    let aborted = build_transaction(&["INCR n", "GET"]).exec_async(&mut client).await.unwrap_err();
    assert_eq!(aborted.kind(), redis::ErrorKind::Server(ServerErrorKind::ExecAbort));
    assert_eq!(classify_error::<()>(Err(aborted)), (ErrorKind::Server, false));

    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");
    // The call can also time out during a retry.
    let mut client = client.with(with_timeout_ms(1000));
    let started = Instant::now();
    let rejection = loop {
        assert_before_deadline(started);
        match client.incr("n", 1).await.unwrap_err() {
            error if error.is_timeout() => {}
            error => break error,
        }
    };
    assert_eq!(rejection.code(), Some("NOREPLICAS"));
    assert_eq!(classify_error::<()>(Err(rejection)), (ErrorKind::Server, false));
}

async fn fail_after_writing(client: &mut Client, reply: &str) -> (Error, RedisError) {
    let source = "redis.call('INCR', 'runs') return redis.error_reply(ARGV[1])";
    let script = cmd("EVAL").arg(source).arg(0).arg(reply).take();
    let sent = client.send::<()>(Write::new(&script)).await.unwrap_err();
    (sent, script.exec_async(client).await.unwrap_err())
}

#[actix_rt::test]
async fn script_that_writes_then_returns_a_rejection_code_may_have_executed() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;

    for code in ["READONLY", "BUSY", "LOADING", "NOREPLICAS", "MASTERDOWN", "NOSCRIPT", "EXECABORT"]
    {
        let (sent, by_trait) = fail_after_writing(&mut client, &format!("{code} my reason")).await;
        assert_eq!((sent.code(), by_trait.code()), (Some(code), Some(code)));
        assert!(sent.may_have_executed(), "{code}");
        assert!(Error::from(by_trait).may_have_executed(), "{code}");
        assert_eq!(server.run_command::<u32>("GETDEL runs"), 2, "{code}");
    }
}

#[actix_rt::test]
async fn script_that_writes_then_returns_the_readonly_message_may_have_executed() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;

    let reply = "READONLY You can't write against a read only replica.";
    let (sent, by_trait) = fail_after_writing(&mut client, reply).await;
    for error in [sent, by_trait.into()] {
        assert_eq!((error.code(), error.may_have_executed()), (Some("READONLY"), true));
    }
    assert_eq!(server.run_command::<u32>("GET runs"), 2);
}

#[actix_rt::test]
async fn only_errors_of_an_outage_are_transient() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.run_command::<()>("SET text value");
    let send = async |write: Write| client.send::<()>(write).await.unwrap_err();

    assert!(!send(build_write("LPUSH text x")).await.is_transient());
    assert!(!send(build_write(&format!("EVALSHA {} 0", "0".repeat(40)))).await.is_transient());
    server.run_command::<()>("CONFIG SET min-replicas-to-write 1");
    let rejected = send(build_write("DEL text").with(with_timeout_ms(500))).await;
    assert!(rejected.is_transient(), "{rejected}");
    assert!(Error::new(ErrorKind::ConnectionLost, "reset").is_transient());
}

#[tokio::test]
async fn errors_without_an_effect_report_not_executed_on_every_interface() {
    let server = Standalone::start();
    server.run_command::<()>("SET text secret");
    let mut client = server.connect_client().await;
    let mut lease = client.lease(Role::Master).await.unwrap();
    let mut blocking = client.blocking().master().unwrap();
    for line in ["LPUSH text x", "INCR text"] {
        let command = parse_command(line);
        for result in [
            command.exec_async(&mut client).await,
            command.exec_async(&mut lease).await,
            command.exec(&mut *blocking),
        ] {
            assert_not_executed(result.map_err(Error::from), ErrorKind::Server);
        }
    }

    for line in ["MULTI", "INCR count", "LPUSH text x"] {
        parse_command(line).exec_async(&mut lease).await.unwrap();
    }
    let nested = parse_command("EXEC").exec_async(&mut lease).await.unwrap_err();
    assert_eq!(nested.code(), Some("WRONGTYPE"));
    assert!(Error::from(nested).may_have_executed());

    let error = client.send::<u32>(Read::new(Cmd::get("text"))).await.unwrap_err();
    assert_eq!(error.to_string(), "GET returned a string that does not convert to `u32`");
    assert!(!error.may_have_executed());

    let empty = [
        Cmd::new().exec_async(&mut client).await,
        Cmd::new().exec(&mut *blocking),
        pipe().exec(&mut *blocking),
    ];
    assert_eq!(empty.map(|result| result.unwrap_err().kind()), [redis::ErrorKind::Client; 3]);
}
