//! A write executes at most once and in order, every call completes, and memory is bounded.

mod connections;
mod isolation;
mod load;
mod master_changes;
mod rejections;

use std::{fmt::Debug, ops::Range};

use actix_redis_sentinel::{Client, Error, ErrorKind, Read, Reply};

use crate::support::{
    assert_not_executed, parse_command,
    standalone::{Standalone, build_append},
    wait_until, wait_until_blocking,
};

fn append_all(client: &Client, entries: Range<u32>) -> Vec<Reply<u32>> {
    entries.map(|entry| client.send(build_append(entry))).collect()
}

/// Sends writes whose replies have all arrived when this thread's pool is next polled.
async fn append_in_one_read(
    server: &Standalone,
    client: &Client,
    entries: Range<u32>,
) -> Vec<Reply<u32>> {
    server.run_command::<()>("CLIENT PAUSE 60000 WRITE");
    let (before, count) = (server.proxy.request_bytes(), entries.len() as u64);
    let replies = append_all(client, entries);
    wait_until("the writes to be sent", async || {
        server.proxy.request_bytes() > before + count * 30
    })
    .await;
    server.run_command::<()>("CLIENT UNPAUSE");
    wait_until_blocking(|| server.count_calls("rpush") == count);
    server.wait_for_forwarded_replies();
    replies
}

/// Runs `work` in the task that awaits `first`, before the pool has completed the other requests.
async fn run_between_batches<T: 'static>(
    first: Reply<u32>,
    work: impl FnOnce() -> T + 'static,
) -> T {
    actix_rt::spawn(async { first.await.map(|_| work()) }).await.unwrap().unwrap()
}

/// A read that is not ordered after the calling task's unacknowledged writes.
async fn read_in_other_task(client: &Client, line: &'static str) -> u32 {
    let client = client.clone();
    let read = async move { client.send(Read::new(parse_command(line))).await };
    actix_rt::spawn(read).await.unwrap().unwrap()
}

async fn assert_all_succeed(replies: Vec<Reply<u32>>) {
    for reply in replies {
        reply.await.unwrap();
    }
}

#[track_caller]
fn assert_possibly_executed(result: Result<impl Debug, Error>, kind: ErrorKind) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (kind, true), "{error}");
}

/// Sleeps past the stall threshold of a connection with in-flight requests.
async fn sleep_past_stall_threshold() {
    tokio::time::sleep(std::time::Duration::from_millis(400)).await;
}
