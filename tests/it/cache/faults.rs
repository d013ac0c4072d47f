//! Another client's write is seen within `max_lag`, whatever happens to the node that filled the entry.

use std::time::Duration;

use actix_redis_sentinel::{
    Address, Client, ErrorKind, Options, ReadFrom,
    testing::{Lab, Proxy},
};
use tokio::time::sleep;

use super::{
    connect_with_cache, connect_with_long_max_lag, count_reads, send_read, wait_until_cached,
};
use crate::support::{
    nodes::{ReplicationPause, build_slow_detection_lab, enable_fast_detection},
    run_command,
    standalone::{Standalone, build_read, build_write},
    wait_until,
};

const MAX_LAG: Duration = Duration::from_millis(500);

/// A client with an entry from the only replica, which it reaches through `proxy`.
struct Fixture {
    client: Client,
    proxy: Proxy,
    replica: Address,
    lab: Lab,
}

impl Fixture {
    async fn start(max_lag: Duration) -> Self {
        let lab = build_slow_detection_lab(1).start().unwrap();
        let replica = lab.replicas().unwrap().remove(0);
        let proxy = Proxy::start(&replica).unwrap();
        let config = lab.config().unwrap().address_map(&replica, proxy.address());
        let client = connect_with_cache(config.max_lag(max_lag)).await;
        client.send::<()>(build_write("SET key old")).await.unwrap();
        let on_replica = client.with(Options::new().read_from(ReadFrom::ReplicasOnly));
        wait_until_cached(&lab, &on_replica, "GET key").await;
        Self { client, proxy, replica, lab }
    }

    async fn assert_write_is_seen_within_max_lag(&self) {
        run_command::<()>(&self.lab, &self.lab.master().unwrap(), "SET key new");
        sleep(MAX_LAG).await;
        assert_eq!(send_read::<String>(&self.client, "GET key").await, "new");
    }
}

#[actix_rt::test]
async fn the_replica_freezes() {
    let fixture = Fixture::start(MAX_LAG).await;
    fixture.lab.freeze(&fixture.replica).unwrap();
    fixture.assert_write_is_seen_within_max_lag().await;
}

#[actix_rt::test]
async fn the_replica_answers_but_stops_replicating() {
    let fixture = Fixture::start(MAX_LAG).await;
    let _pause = ReplicationPause::start(&fixture.lab, &fixture.lab.replicas().unwrap());
    fixture.assert_write_is_seen_within_max_lag().await;
}

#[actix_rt::test]
async fn the_connections_to_the_replica_are_half_open() {
    let fixture = Fixture::start(MAX_LAG).await;
    fixture.proxy.half_open();
    fixture.assert_write_is_seen_within_max_lag().await;
}

#[actix_rt::test]
async fn the_replica_loads_a_full_copy() {
    let fixture = Fixture::start(MAX_LAG).await;
    let Fixture { lab, replica, .. } = &fixture;
    let master = lab.master().unwrap();
    run_command::<()>(lab, replica, "REPLICAOF NO ONE");
    run_command::<()>(lab, &master, "SET key resynced");
    run_command::<()>(lab, replica, &format!("REPLICAOF {} {}", master.host(), master.port()));
    sleep(MAX_LAG).await;
    assert_eq!(send_read::<String>(&fixture.client, "GET key").await, "resynced");
}

#[actix_rt::test]
async fn the_connection_to_a_single_server_is_half_open() {
    let server = Standalone::start();
    let client = connect_with_cache(server.config().max_lag(MAX_LAG)).await;
    wait_until_cached(&server.lab, &client, "GET key").await;
    server.proxy.half_open();
    server.run_command::<()>("SET key new");
    sleep(MAX_LAG).await;
    // The miss may be sent on the dead connection, as any read may.
    let read = build_read("GET key").with(Options::new().timeout(MAX_LAG));
    match client.send::<Option<String>>(read).await {
        Ok(value) => assert_eq!(value.as_deref(), Some("new")),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Timeout),
    }
    wait_until_cached(&server.lab, &client, "GET key").await;
    assert_eq!(send_read::<String>(&client, "GET key").await, "new");
}

/// With this `max_lag`, only the end of the connection's entries can make the write visible.
#[actix_rt::test]
async fn a_disconnect_drops_the_entries() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    wait_until_cached(&server.lab, &client, "GET key").await;
    server.run_command::<()>("CLIENT KILL TYPE normal");
    server.run_command::<()>("SET key new");
    wait_until("the write", async || {
        send_read::<Option<String>>(&client, "GET key").await.is_some()
    })
    .await;
}

#[actix_rt::test]
async fn a_master_change_drops_the_entries() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let config = lab.config().unwrap().read_from(ReadFrom::Master);
    let client = connect_with_long_max_lag(config).await;
    wait_until_cached(&lab, &client, "GET key").await;
    let old_master = lab.master().unwrap();
    enable_fast_detection(&lab);
    lab.freeze(&old_master).unwrap();
    run_command::<()>(&lab, &lab.wait_for_new_master(&old_master).unwrap(), "SET key new");
    wait_until("the write", async || {
        send_read::<Option<String>>(&client, "GET key").await.is_some()
    })
    .await;
}

#[actix_rt::test]
async fn hits_alone_keep_an_entry_valid_past_the_idle_timeout() {
    let fixture = Fixture::start(Duration::from_secs(5)).await;
    let read_count = count_reads(&fixture.lab, "GET");
    for _ in 0..120 {
        assert_eq!(send_read::<String>(&fixture.client, "GET key").await, "old");
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(count_reads(&fixture.lab, "GET"), read_count);
}

#[actix_rt::test]
async fn a_shutdown_ends_the_hits() {
    let server = Standalone::start();
    let client = connect_with_long_max_lag(server.config()).await;
    wait_until_cached(&server.lab, &client, "GET key").await;
    client.shutdown().await;
    let error = client.send::<()>(build_read("GET key")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Closed);
    wait_until("every socket to close", async || server.proxy.open() == 0).await;
}
