//! Replica reads of a master that evicts keys.

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Options, Read, ReadFrom, Write,
    redis::{Cmd, pipe},
    testing::Lab,
};
use futures_util::future::try_join_all;
use tokio::time::sleep;

use crate::support::{
    TEST_TIMEOUT, count_calls, nodes::build_slow_detection_lab, run_command,
    standalone::build_read, topology::connect_until_ready, wait_until, with_timeout_ms,
};

const HOT_KEY_COUNT: usize = 500;

async fn start_deployment(policy: &str) -> (Lab, Client) {
    // Valkey's default backlog would fill `maxmemory`.
    let builder = build_slow_detection_lab(1).node_config("repl-backlog-size 1mb");
    let builder = builder.node_config("maxmemory 8mb");
    let lab = builder.node_config(format!("maxmemory-policy {policy}")).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap().timeout(TEST_TIMEOUT)).await;
    wait_until("the eviction policy", async || client.topology().master_can_evict()).await;
    write_keys(&client, "hot", HOT_KEY_COUNT).await;
    (lab, client)
}

async fn write_keys(client: &Client, prefix: &str, count: usize) {
    let mut writes = pipe();
    (0..count).for_each(|index| _ = writes.set(format!("{prefix}:{index}"), &[b'x'; 1000]));
    client.send::<()>(Write::new(writes)).await.unwrap();
}

async fn read_hot_keys(client: &Client) {
    let read = |index| client.send::<()>(Read::new(Cmd::get(format!("hot:{index}"))));
    try_join_all((0..HOT_KEY_COUNT).map(read)).await.unwrap();
}

async fn assert_hot_keys_stay(policy: &str) {
    const ROUND_COUNT: usize = 60;
    let (lab, client) = start_deployment(policy).await;
    // The LRU clock has a resolution of one second, so the cold keys must last for several.
    for round in 0..ROUND_COUNT {
        read_hot_keys(&client).await;
        write_keys(&client, &format!("cold:{round}"), 150).await;
        sleep(Duration::from_millis(100)).await;
    }

    let master = lab.master().unwrap();
    let hot_keys: Vec<String> = run_command(&lab, &master, "KEYS hot:*");
    let key_count: usize = run_command(&lab, &master, "DBSIZE");
    let touch_count = count_calls(&lab, &master, "touch");
    assert!(key_count < 7000, "the master must have evicted keys, but has {key_count}");
    assert_eq!(hot_keys.len(), HOT_KEY_COUNT);
    assert!(touch_count < (ROUND_COUNT * HOT_KEY_COUNT / 100) as u64);
}

#[actix_rt::test]
async fn hot_keys_stay_under_lru() {
    assert_hot_keys_stay("allkeys-lru").await;
}

#[actix_rt::test]
async fn hot_keys_stay_under_lfu() {
    assert_hot_keys_stay("allkeys-lfu").await;
}

#[actix_rt::test]
async fn without_the_touch_grant_a_sample_of_reads_is_repeated_on_the_master() {
    let (lab, client) = start_deployment("allkeys-lru").await;
    let (master, replica) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    run_command::<()>(&lab, &master, "ACL SETUSER default -touch");
    // A read that the master serves in place of the replica is not repeated there.
    let mut read_count = 0;
    wait_until("repeated reads", async || {
        read_hot_keys(&client).await;
        read_count += HOT_KEY_COUNT as u64;
        count_calls(&lab, &master, "get") + count_calls(&lab, &replica, "get") > read_count + 500
    })
    .await;
    let total_count = count_calls(&lab, &master, "get") + count_calls(&lab, &replica, "get");
    assert!(read_count > 10 * 500, "{total_count} GETs for {read_count} reads");
}

#[actix_rt::test]
async fn replicas_only_reads_and_exists_are_not_reported_to_the_master() {
    let (lab, client) = start_deployment("allkeys-lfu").await;
    let master = lab.master().unwrap();
    let get_frequency = |key| run_command::<u32>(&lab, &master, &format!("OBJECT FREQ {key}"));
    read_hot_keys(&client.with(Options::new().read_from(ReadFrom::ReplicasOnly))).await;
    client.send::<()>(build_read("EXISTS hot:1")).await.unwrap();
    wait_until("a TOUCH", async || {
        client.send::<()>(build_read("GET hot:2")).await.unwrap();
        count_calls(&lab, &master, "touch") > 0
    })
    .await;
    // A new key has a frequency of 5, which its first access raises.
    assert!(get_frequency("hot:0").max(get_frequency("hot:1")) <= 5);
}

#[actix_rt::test]
async fn replica_reads_succeed_while_the_master_is_frozen() {
    let (lab, client) = start_deployment("allkeys-lru").await;
    lab.freeze(&lab.master().unwrap()).unwrap();
    for _ in 0..15 {
        read_hot_keys(&client.with(with_timeout_ms(5000))).await;
        sleep(Duration::from_millis(100)).await;
    }
}
