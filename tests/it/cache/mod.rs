//! The client-side cache. Only `setup::connect_requires_version_7` can run on an older server.

mod expiry;
mod faults;
mod hits;
mod own_writes;
mod setup;
mod shared_misses;

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Config,
    redis::{FromRedisValue, Value},
    testing::Lab,
};

use crate::support::{
    TEST_TIMEOUT, count_calls,
    standalone::build_read,
    topology::{has_replica_on_probation, wait_for_client},
    wait_until,
};

/// Connects with a cache whose entries outlive the test.
async fn connect_with_cache(config: Config) -> Client {
    let config = config.cache_ttl(10 * TEST_TIMEOUT).timeout(TEST_TIMEOUT);
    let client = Client::connect(config).await.unwrap();
    wait_for_client(&client, || !has_replica_on_probation(&client)).await;
    client
}

/// As [`connect_with_cache`], where no entry lapses because a heartbeat is late.
async fn connect_with_long_max_lag(config: Config) -> Client {
    connect_with_cache(config.max_lag(Duration::from_secs(600))).await
}

async fn send_read<T: FromRedisValue>(client: &Client, line: &str) -> T {
    client.send(build_read(line)).await.unwrap()
}

/// How many times all nodes together have executed the command of `line`.
fn count_reads(lab: &Lab, line: &str) -> u64 {
    let command = line.split(' ').next().unwrap();
    lab.nodes().iter().map(|node| count_calls(lab, node, command)).sum()
}

/// Repeats a read until it reaches no server.
async fn wait_until_cached(lab: &Lab, client: &Client, line: &str) {
    wait_until(&format!("`{line}` to be cached"), async || {
        let read_count = count_reads(lab, line);
        send_read::<Value>(client, line).await;
        count_reads(lab, line) == read_count
    })
    .await;
}
