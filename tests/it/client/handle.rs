//! The `Client` handle: its trait bounds, its options, and when it enqueues a message.

use std::{fmt::Debug, time::Duration};

use actix::{Actor, Addr, Context, Handler, ResponseFuture};
use actix_redis_sentinel::{
    Client, Config, Durability, Error, ErrorKind, Event, Options, Read, TopologyActor, Write,
    redis::{self, AsyncTypedCommands, Cmd, Value, aio::ConnectionLike},
};
use futures_util::Stream;
use log::Level;

use crate::support::{
    standalone::{Standalone, build_append, build_write, start_connected_client},
    subprocess::{run_in_subprocess, take_log},
    wait_until, with_timeout_ms,
};

/// Compile-time assertions of trait bounds.
const _: fn(Client, Config) = |client, config| {
    fn assert_handle<T: Clone + Send + Sync + Debug + 'static>() {}
    fn assert_error<T: std::error::Error + Send + Sync + 'static>() {}
    fn assert_message<T: actix::Message<Result = Result<Value, Error>> + Send + 'static>(_: T) {}
    fn assert_spawnable<T>(_: impl Future<Output = T> + Send + 'static) {}
    fn assert_event_stream(_: impl Stream<Item = Event> + Send + 'static) {}

    assert_handle::<(Client, Config, Options, ErrorKind, Addr<TopologyActor>)>();
    assert_error::<Error>();
    let (mut command, mut pipeline) = (Cmd::get("key"), redis::pipe());
    _ = [Read::new(&command), Read::new(&mut command), Read::new(command)].map(assert_message);
    _ = [Write::new(&pipeline), Write::new(&mut pipeline), Write::new(pipeline)]
        .map(assert_message);
    assert_spawnable::<Result<i64, Error>>(client.send::<i64>(build_append(0)));
    assert_spawnable(Client::connect(config));
    assert_event_stream(client.events());
    assert_spawnable(
        async move { client.clone().get("key").await.map(|_| client.shutdown()).is_ok() },
    );
};

struct Counter(Addr<TopologyActor>);

struct Hit;

impl Actor for Counter {
    type Context = Context<Self>;
}

impl actix::Message for Hit {
    type Result = Result<Value, Error>;
}

impl Handler<Hit> for Counter {
    type Result = ResponseFuture<Result<Value, Error>>;

    fn handle(&mut self, _: Hit, _: &mut Context<Self>) -> Self::Result {
        self.0.do_send(build_write("INCR hits"));
        let reply = self.0.clone().recipient().send(build_write("INCR hits"));
        Box::pin(async { reply.await.unwrap() })
    }
}

#[actix_rt::test]
async fn another_actor_needs_only_the_address() {
    let server = Standalone::start();
    let address = server.connect_client().await.addr();
    let worker = actix_rt::Arbiter::new();
    let counter = Counter::start_in_arbiter(&worker.handle(), |_| Counter(address));

    for hits in [2, 4, 6] {
        assert_eq!(counter.send(Hit).await.unwrap(), Ok(Value::Int(hits)));
    }
    worker.stop();
}

#[actix_rt::test]
async fn send_enqueues_when_called_not_when_awaited() {
    let server = Standalone::start();
    let client = server.connect_client().await;

    let (first, second) =
        (client.send::<u32>(build_append(0)), client.send::<u32>(build_append(1)));
    wait_until("both writes", async || server.get_entries().len() == 2).await;
    assert_eq!((second.await, first.await), (Ok(2), Ok(1)));
}

#[test]
fn do_send_writes_and_logs_only_a_failure() {
    run_in_subprocess(async || {
        let server = Standalone::start();
        let client = server.connect_client().await;
        take_log(Level::Warn);

        client.do_send(build_write("SET text secret"));
        client.do_send(build_write("LPUSH text secret"));
        assert_eq!(client.send(build_write("STRLEN text")).await, Ok(6));
        let log = take_log(Level::Warn);
        assert!(matches!(&log[..], [it] if it.contains("WRONGTYPE") && !it.contains("secret")));
    });
}

#[actix_rt::test]
async fn options_precedence_is_message_then_handle_then_config() {
    let server = Standalone::start();
    let client = start_connected_client(server.config().timeout(Duration::from_millis(33))).await;
    server.proxy.black_hole();
    let handle = client.with(with_timeout_ms(22));
    let unrelated = Options::new().idempotent(false);

    for (reply, timeout) in [
        (client.send::<()>(build_append(0)), "33ms"),
        (client.with(unrelated).send(build_append(0).with(unrelated)), "33ms"),
        (handle.send(build_append(0)), "22ms"),
        (handle.clone().with(unrelated).send(build_append(0)), "22ms"),
        (handle.with(with_timeout_ms(44)).send(build_append(0)), "44ms"),
        (handle.send(build_append(0).with(with_timeout_ms(55)).with(unrelated)), "55ms"),
        (
            handle
                .send(Read::new(Cmd::get("a")).with(with_timeout_ms(55)).with(with_timeout_ms(11))),
            "11ms",
        ),
    ] {
        let error = reply.await.unwrap_err();
        assert!(
            error.to_string().contains(&format!("within timeout={timeout}")),
            "{timeout}: {error}"
        );
    }
}

#[actix_rt::test]
async fn zero_timeout_sends_nothing_and_maximum_timeout_works() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let unbounded = client.with(Options::new().timeout(Duration::MAX));

    let error = client.send::<()>(build_append(7).with(with_timeout_ms(0))).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Timeout, false));
    assert_eq!(unbounded.send(build_append(0)).await, Ok(1));
    assert_eq!(
        unbounded.send(build_write("BLPOP entries 1000000000")).await,
        Ok(("entries".to_owned(), 0))
    );
}

#[actix_rt::test]
async fn every_connection_selects_the_database_and_sets_the_client_name() {
    let server = Standalone::start();
    // A write can be in flight before the client has seen the kill.
    let idempotent = Options::new().idempotent(true);
    let config = server.config().database(5).client_name("shop");
    let mut client = start_connected_client(config).await.with(idempotent);
    assert_eq!(client.get_db(), 5);

    for _ in 0..2 {
        let own: String = client.send(build_write("CLIENT INFO")).await.unwrap();
        let write = build_write("CLIENT INFO").with(idempotent);
        let shared = client.addr().send(write).await.unwrap().unwrap();
        for info in [own, redis::from_redis_value(shared).unwrap()] {
            assert!(info.contains(" db=5 ") && info.contains(" name=shop "), "{info}");
        }
        server.run_command::<()>("CLIENT KILL USER default");
    }
    client.set("key", 1).await.unwrap();
    assert!(server.run_command::<String>("INFO keyspace").contains("db5:keys=1,"));
}

#[test]
fn addr_warns_once_of_the_options_that_it_drops() {
    run_in_subprocess(async || {
        let server = Standalone::start();
        let client = server.connect_client().await;
        client.addr();
        assert_eq!(take_log(Level::Warn), [""; 0]);
        let client = client.with(Options::new().durability(Durability::All));
        let _ = (client.addr(), client.addr());
        let warnings = take_log(Level::Warn);
        assert!(
            matches!(&warnings[..], [only] if only.contains("durability: Some(All)")),
            "{warnings:?}"
        );
    });
}
