//! Reads of a client that has just connected, which cannot yet rely on other processes' writers.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Client, Consistency, Options, Read, ReadFrom, Role,
    redis::Cmd,
    testing::{Lab, Proxy},
};
use tokio::time::timeout;

use crate::support::{
    assert_before_deadline,
    nodes::{ReplicationPause, build_slow_detection_lab, read_with_port},
    run_command,
    topology::{has_replica_on_probation, route_through_proxies, wait_for_client},
};

fn build_replica_read() -> Read {
    Read::new(Cmd::get("key")).with(Options::new().read_from(ReadFrom::ReplicasOnly))
}

/// A client, with a proxy to the master, for which the lab's only replica stays on probation: its
/// replication is paused, behind a write, before the probation ends.
async fn connect_on_probation(lab: &Lab) -> (Client, Proxy, ReplicationPause<'_>) {
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let started = Instant::now();
    loop {
        assert_before_deadline(started);
        run_command::<()>(lab, &master, "SET key old");
        let config = lab.config_with("max_lag=1m&timeout=1m").unwrap();
        let (config, mut proxies) = route_through_proxies(config, std::slice::from_ref(&master));
        let client = Client::connect(config).await.unwrap();
        let get_replica = || client.topology().replicas()[0].clone();
        wait_for_client(&client, || get_replica().is_in_use()).await;
        let pause = ReplicationPause::start(lab, &replicas);
        run_command::<()>(lab, &master, "SET key new");
        wait_for_client(&client, || get_replica().lag() > Some(Duration::from_millis(500))).await;
        if has_replica_on_probation(&client) {
            return (client, proxies.remove(0), pause);
        }
    }
}

#[actix_rt::test]
async fn every_interface_reads_a_replica_that_has_stayed_connected() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (client, _proxy, _pause) = connect_on_probation(&lab).await;

    let mut lease = client.lease(Role::Replica).await.unwrap();
    let values: [String; 3] = [
        client.send(build_replica_read()).await.unwrap(),
        Cmd::get("key").query_async(&mut lease).await.unwrap(),
        Cmd::get("key").query(&mut *client.blocking().replica().unwrap()).unwrap(),
    ];
    assert_eq!(values, ["old"; 3], "no writer of this library acknowledges `new` yet");
}

#[actix_rt::test]
async fn no_read_uses_a_replica_that_may_have_reconnected_between_two_probes() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (client, _proxy, pause) = connect_on_probation(&lab).await;
    let master = lab.master().unwrap();

    // This changes the count of synchronizations. A real one would give the replica the write.
    run_command::<()>(&lab, &master, "CONFIG RESETSTAT");
    assert_eq!(read_with_port(&client, "GET key").await, ("new".to_owned(), master.port()));
    let mut read = pin!(client.send::<String>(build_replica_read()));
    timeout(Duration::from_millis(300), &mut read).await.expect_err("the replica lacks the write");
    drop(pause);
    assert_eq!(read.await.unwrap(), "new");
}

#[actix_rt::test]
async fn a_read_that_waits_for_a_lost_probe_delays_no_other() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (client, proxy, _pause) = connect_on_probation(&lab).await;
    let (master, replica) = (lab.master().unwrap(), &lab.replicas().unwrap()[0]);
    let eventual = client.with(Options::new().consistency(Consistency::Eventual));
    read_with_port::<()>(&eventual, "GET key").await;

    // The probe's connection is replaced after a second.
    proxy.half_open();
    let waiting = client.send::<String>(build_replica_read());
    assert_eq!(read_with_port(&client, "GET key").await, ("new".to_owned(), master.port()));
    let eventual = eventual.with(Options::new().read_from(ReadFrom::ReplicasOnly));
    assert_eq!(read_with_port(&eventual, "GET key").await, ("old".to_owned(), replica.port()));
    assert_eq!(waiting.await.unwrap(), "old");
}
