//! The extractor, HTTP statuses of errors, the readiness probe, and graceful shutdown.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use actix_redis_sentinel::{
    Client, Error, Options, Write,
    testing::{Lab, Proxy},
    web::health,
};
use actix_web::{
    App, HttpServer,
    dev::ServerHandle,
    test::{self, TestRequest},
    web::{self, Data, ServiceConfig},
};
use futures_util::{FutureExt, StreamExt};
use log::Level;

use crate::support::{
    http,
    nodes::start_standalone_server,
    parse_command, run_command, run_off_runtime,
    subprocess::{run_in_subprocess, take_log},
    topology::connect_with_options,
    wait_until,
};

/// The status, the `Retry-After` header and the body.
type Response = (u16, Option<String>, String);

fn build_response(status: u16, body: &str) -> Response {
    (status, None, body.to_owned())
}

fn build_retry_response() -> Response {
    (503, Some("1".to_owned()), "Service Unavailable".to_owned())
}

async fn execute_command(redis: Client, line: String) -> Result<String, Error> {
    redis.send::<i64>(Write::new(parse_command(&line))).await.map(|number| number.to_string())
}

async fn call_app(setup: impl FnOnce(&mut ServiceConfig), request: TestRequest) -> Response {
    let app = App::new().configure(setup);
    let app = app.route("/", web::post().to(execute_command)).route("/", web::get().to(health));
    let response = test::call_service(&test::init_service(app).await, request.to_request()).await;
    let retry_after = response.headers().get("retry-after").map(|it| it.to_str().unwrap().into());
    let status = response.status().as_u16();
    (status, retry_after, String::from_utf8(test::read_body(response).await.into()).unwrap())
}

fn build_post(line: &'static str) -> TestRequest {
    TestRequest::post().set_payload(line)
}

async fn post_command(client: &Client, line: &'static str) -> Response {
    call_app(|app| _ = app.app_data(client.clone()), build_post(line)).await
}

async fn get_health(client: &Client) -> Response {
    call_app(|app| _ = app.app_data(client.clone()), TestRequest::get()).await
}

#[actix_web::test]
async fn handler_extracts_the_client_from_plain_or_wrapped_app_data() {
    let (lab, _) = start_standalone_server();
    let client = connect_with_options(&lab, "timeout=30s").await;
    assert_eq!(post_command(&client, "INCR n").await, build_response(200, "1"));
    let wrapped = call_app(|app| _ = app.app_data(Data::new(client)), build_post("INCR n"));
    assert_eq!(wrapped.await, build_response(200, "2"));
}

#[test]
fn cause_of_a_500_is_logged_and_not_in_the_body() {
    run_in_subprocess(async || {
        assert_eq!(
            call_app(|_| (), build_post("INCR n")).await,
            build_response(500, "Internal Server Error")
        );
        assert!(take_log(Level::Error).concat().contains("add `.app_data(client.clone())`"));

        let (lab, _) = start_standalone_server();
        let client = connect_with_options(&lab, "timeout=30s").await;
        post_command(&client, "RPUSH list item").await;
        for (line, cause) in [
            ("INCR list", "WRONGTYPE"),
            ("GET missing", "GET returned nil"),
            ("WATCH list", "Client::lease"),
            ("EVALSHA 0000000000000000000000000000000000000000 0", "NOSCRIPT"),
        ] {
            assert_eq!(
                post_command(&client, line).await,
                build_response(500, "Internal Server Error")
            );
            assert!(take_log(Level::Error).concat().contains(cause), "{line}");
        }
    });
}

#[actix_web::test]
async fn unexecuted_call_is_a_503_with_retry_after() {
    let (lab, _) = start_standalone_server();
    let client = connect_with_options(&lab, "timeout=30s").await;
    let short_timeout_client = client.with(Options::new().timeout(Duration::from_secs(1)));
    let master = lab.master().unwrap();
    run_command::<()>(&lab, &master, "CONFIG SET min-replicas-to-write 1");
    assert_eq!(post_command(&short_timeout_client, "INCR n").await, build_retry_response());

    lab.kill(&master).unwrap();
    wait_until("the probe to fail", async || get_health(&client).await.0 == 503).await;
    assert_eq!(get_health(&client).await, build_response(503, r#"{"status":"down"}"#));
    assert_eq!(post_command(&short_timeout_client, "INCR n").await, build_retry_response());

    client.shutdown().await;
    assert_eq!(post_command(&client, "INCR n").await, build_retry_response());
}

#[actix_web::test]
async fn write_with_unknown_outcome_is_a_504() {
    let (lab, _) = start_standalone_server();
    let proxy = Proxy::start(&lab.master().unwrap()).unwrap();
    let client = Client::connect(format!("redis://{}", proxy.address()).parse().unwrap());
    let client = client.await.unwrap();
    proxy.cut_after_request("INCR");
    assert_eq!(post_command(&client, "INCR n").await, build_response(504, "Gateway Timeout"));
}

#[actix_web::test]
async fn probe_stays_ready_through_a_planned_failover() {
    let lab = Arc::new(Lab::start().unwrap());
    let client = Client::connect(lab.config().unwrap()).await.unwrap();
    wait_until("ready", async || get_health(&client).await.2 == r#"{"status":"ready"}"#).await;

    let mut events = client.events();
    let mut failover = Box::pin(run_off_runtime(&lab, |lab| {
        lab.fail_over().unwrap();
        lab.settle_now().unwrap();
    }));
    let mut was_degraded = false;
    while (&mut failover).now_or_never().is_none() {
        let (status, _, body) = get_health(&client).await;
        assert_eq!(status, 200, "{:?}", client.health());
        was_degraded |= body == r#"{"status":"degraded"}"#;
        // Probe after each event, so that no short-lived state is missed.
        _ = tokio::time::timeout(Duration::from_millis(5), events.next()).await;
    }
    assert!(was_degraded);
}

const UNAWAITED_PER_REQUEST: u64 = 50;

/// Responds without awaiting its writes.
async fn send_unawaited_writes(redis: Client) -> &'static str {
    (0..UNAWAITED_PER_REQUEST).for_each(|_| redis.do_send(Write::new(parse_command("INCR n"))));
    "accepted"
}

async fn send_mixed_writes(redis: Client) -> Result<&'static str, Error> {
    redis.send::<()>(Write::new(parse_command("INCR awaited"))).await?;
    Ok(send_unawaited_writes(redis).await)
}

/// Starts a real server. The future ends once it has stopped.
fn start_http_server(
    client: &Client,
) -> (SocketAddr, ServerHandle, impl Future<Output = ()> + use<>) {
    let client = client.clone();
    let server = HttpServer::new(move || {
        let app = App::new().app_data(client.clone());
        app.route("/both", web::to(send_mixed_writes))
            .route("/unawaited", web::to(send_unawaited_writes))
    });
    let server = server.workers(2).disable_signals().bind("127.0.0.1:0").unwrap();
    let address = server.addrs()[0];
    let server = server.run();
    (address, server.handle(), tokio::spawn(server).map(|outcome| outcome.unwrap().unwrap()))
}

async fn stop_under_load() {
    let (lab, _) = start_standalone_server();
    let client = connect_with_options(&lab, "timeout=30s").await;
    let (address, handle, stopped) = start_http_server(&client);
    let served = Arc::new(AtomicU64::new(0));
    let http_clients = [(); 8].map(|()| {
        let served = Arc::clone(&served);
        thread::spawn(move || {
            while let Ok(response) = http::send_request(address, "POST /both", "") {
                assert_eq!(response, (200, "accepted".to_owned()));
                served.fetch_add(1, SeqCst);
            }
        })
    });
    wait_until("load", async || served.load(SeqCst) > 200).await;
    handle.stop(true).await;
    stopped.await;
    client.shutdown().await;

    http_clients.into_iter().for_each(|http_client| http_client.join().unwrap());
    let count = |line| run_command::<u64>(&lab, &lab.master().unwrap(), line);
    assert_eq!(count("GET awaited"), served.load(SeqCst));
    assert_eq!(count("GET n"), served.load(SeqCst) * UNAWAITED_PER_REQUEST);
}

/// The workers stop before the master has executed their writes.
async fn stop_with_paused_master() {
    let (lab, _) = start_standalone_server();
    let client = connect_with_options(&lab, "timeout=30s").await;
    let master = lab.master().unwrap();
    let (address, handle, stopped) = start_http_server(&client);
    run_command::<()>(&lab, &master, "CLIENT PAUSE 60000 WRITE");
    let request =
        tokio::task::spawn_blocking(move || http::send_request(address, "POST /unawaited", ""));
    assert_eq!(request.await.unwrap().unwrap().0, 200);
    let is_waiting = || run_command::<String>(&lab, &master, "CLIENT LIST").contains("cmd=incr");
    wait_until("the writes to be sent", async || is_waiting()).await;

    handle.stop(true).await;
    stopped.await;
    let unpause = async {
        // Worker thread exit is not observable. A sleep that is too short cannot fail the test.
        tokio::time::sleep(Duration::from_millis(300)).await;
        run_command::<()>(&lab, &master, "CLIENT UNPAUSE");
    };
    tokio::join!(client.shutdown(), unpause);
    assert_eq!(run_command::<Option<u64>>(&lab, &master, "GET n"), Some(UNAWAITED_PER_REQUEST));
}

#[actix_web::test]
async fn graceful_stop_fails_no_accepted_call_under_actix() {
    stop_under_load().await;
    stop_with_paused_master().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn graceful_stop_fails_no_accepted_call_under_tokio() {
    stop_under_load().await;
    stop_with_paused_master().await;
}
