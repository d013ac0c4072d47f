//! Shared test helpers: polling with a timeout, and direct queries to the lab's servers.

pub(crate) mod connections;
pub(crate) mod http;
pub(crate) mod measurements;
pub(crate) mod mock_server;
pub(crate) mod nodes;
pub(crate) mod scripted_sentinel;
pub(crate) mod standalone;
pub(crate) mod subprocess;
pub(crate) mod topology;

use std::{
    collections::HashMap,
    fmt::{Debug, Display},
    io, panic,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Address, Error, ErrorKind, Options,
    redis::{Cmd, FromRedisValue, InfoDict, cmd},
    testing::Lab,
};

/// The timeout for an expected event. Long enough for a heavily loaded machine.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

const POLL_INTERVAL: Duration = Duration::from_millis(5);

const MAX_QUERY_ATTEMPTS: usize = 4;

pub(crate) fn with_test_timeout() -> Options {
    Options::new().timeout(TEST_TIMEOUT)
}

pub(crate) fn with_timeout_ms(timeout: u64) -> Options {
    Options::new().timeout(Duration::from_millis(timeout))
}

/// [`wait_until_with_timeout`] with `TEST_TIMEOUT`.
pub(crate) async fn wait_until(description: &str, condition: impl AsyncFnMut() -> bool) {
    wait_until_with_timeout(description, TEST_TIMEOUT, condition).await;
}

/// Polls `condition` until it is true, without blocking the runtime. Panics after `timeout`.
pub(crate) async fn wait_until_with_timeout(
    description: impl Display,
    timeout: Duration,
    mut condition: impl AsyncFnMut() -> bool,
) {
    let started = Instant::now();
    while !condition().await {
        assert!(
            started.elapsed() < timeout,
            "timed out after {timeout:?} waiting for {description}"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Panics once `TEST_TIMEOUT` has elapsed since `started`. For loops that are not polls.
#[track_caller]
pub(crate) fn assert_before_deadline(started: Instant) {
    assert!(started.elapsed() < TEST_TIMEOUT, "the loop timed out after {TEST_TIMEOUT:?}");
}

/// Polls `condition` until it is true, blocking the thread. Panics after `TEST_TIMEOUT`.
#[track_caller]
pub(crate) fn wait_until_blocking(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert_before_deadline(started);
        thread::sleep(POLL_INTERVAL);
    }
}

/// Runs a blocking lab operation on another thread, so that this thread's tasks keep running.
pub(crate) async fn run_off_runtime<T: Send + 'static>(
    lab: &Arc<Lab>,
    operation: impl FnOnce(&Lab) -> T + Send + 'static,
) -> T {
    let lab = Arc::clone(lab);
    let outcome = tokio::task::spawn_blocking(move || operation(&lab)).await;
    outcome.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
}

/// Parses space-separated arguments into a command.
pub(crate) fn parse_command(line: &str) -> Cmd {
    Cmd::new().arg(Vec::from_iter(line.split(' '))).take()
}

/// [`Lab::query`], retried if the server closes the connection. Sentinel sends `CLIENT KILL` to a
/// node when it promotes or reconfigures it.
pub(crate) fn query_server<T: FromRedisValue>(
    lab: &Lab,
    server: &Address,
    command: &Cmd,
) -> io::Result<T> {
    for _ in 1..MAX_QUERY_ATTEMPTS {
        match lab.query(server, command) {
            Err(error) if is_connection_closed(&error) => {}
            result => return result,
        }
    }
    lab.query(server, command)
}

/// The lab's errors contain their cause only as text.
fn is_connection_closed(error: &io::Error) -> bool {
    let text = error.to_string().to_lowercase();
    ["connection reset", "broken pipe", "end of file"].iter().any(|cause| text.contains(cause))
}

/// Runs a command on one server, as the lab's administrator.
#[track_caller]
pub(crate) fn run_command<T: FromRedisValue>(lab: &Lab, server: &Address, line: &str) -> T {
    query_server(lab, server, &parse_command(line)).unwrap()
}

/// How many times a node has executed a command, such as `get` or `script|load`.
pub(crate) fn count_calls(lab: &Lab, node: &Address, command: &str) -> u64 {
    get_command_stat(lab, node, command, "calls")
}

/// How many times a node has rejected a command without executing it.
pub(crate) fn count_rejected_calls(lab: &Lab, node: &Address, command: &str) -> u64 {
    get_command_stat(lab, node, command, "rejected_calls")
}

fn get_command_stat(lab: &Lab, node: &Address, command: &str, field: &str) -> u64 {
    let info: String = query_server(lab, node, cmd("INFO").arg("commandstats")).unwrap();
    let prefix = format!("cmdstat_{}:", command.to_lowercase());
    info.lines().find_map(|line| line.strip_prefix(&prefix)).map_or(0, |line| {
        let fields: HashMap<_, _> = line.split(',').filter_map(|it| it.split_once('=')).collect();
        fields[field].parse().unwrap()
    })
}

/// Asserts that `result` is an error of `kind` whose command was not executed, and returns it.
#[track_caller]
pub(crate) fn assert_not_executed(
    result: Result<impl Debug, impl Into<Error>>,
    kind: ErrorKind,
) -> Error {
    let error = result.map_err(Into::into).unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (kind, false), "{error}");
    error
}

/// The major and minor version of Redis that the servers are, or are compatible with.
pub(crate) fn get_server_version(lab: &Lab) -> (u32, u32) {
    let info: InfoDict = run_command(lab, &lab.master().unwrap(), "INFO server");
    let version: String = info.get("redis_version").unwrap();
    let mut numbers = version.split('.').map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}
