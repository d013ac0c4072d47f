//! What the client's monitoring detects, reports and costs.

use std::time::{Duration, Instant};

use actix_redis_sentinel::{
    Address, Client, Event, Health, Read, SentinelState,
    redis::{Cmd, InfoDict},
    testing::Lab,
};
use futures_util::{FutureExt, StreamExt, future::join_all};
use log::Level;
use tokio::time::sleep;

use crate::support::{
    count_calls,
    nodes::read_with_port,
    run_command,
    scripted_sentinel::{ScriptedSentinel, format_host_port},
    subprocess::{run_in_subprocess, take_log},
    topology::*,
    wait_until,
};

fn get_stat(lab: &Lab, server: &Address, field: &str) -> u64 {
    run_command::<InfoDict>(lab, server, "INFO stats").get(field).unwrap()
}

#[actix_rt::test]
async fn sentinel_of_another_deployment_is_ignored() {
    let (lab, foreign) = (Lab::start().unwrap(), Lab::start().unwrap());
    foreign.fail_over().unwrap();
    let foreign_sentinel = &foreign.sentinels()[..1];
    let config = build_config(&lab, &[foreign_sentinel, &lab.sentinels()].concat());
    let client = Client::connect(config).await.unwrap();

    wait_for_client(&client, || {
        client.topology().sentinels().iter().all(|it| *it.state() != SentinelState::Connecting)
    })
    .await;
    assert_eq!(list_connected_sentinels(&client), lab.sentinels());
    assert!(matches!(client.health(), Health::Degraded(why) if why.contains("another deployment")));
    assert_writes_reach(&client, &lab, &lab.master().unwrap()).await;
    assert_writes_reach(&client, &lab, &lab.fail_over().unwrap()).await;
}

#[test]
fn sentinel_user_without_subscribe_polls_and_warns_once() {
    run_in_subprocess(async || {
        let user = "user poller on >secret -@all +hello +ping +sentinel|get-master-addr-by-name \
                    +sentinel|master +sentinel|myid +sentinel|replicas +sentinel|sentinels";
        let lab = Lab::builder().sentinel_config(user).start().unwrap();
        let config = lab.config().unwrap().sentinel_username("poller").sentinel_password("secret");
        let client = connect_until_ready(config).await;

        assert_writes_reach(&client, &lab, &lab.fail_over().unwrap()).await;
        let warnings = take_log(Level::Warn);
        assert_eq!(
            warnings.iter().filter(|it| it.contains("+subscribe")).count(),
            1,
            "{warnings:?}"
        );
    });
}

#[actix_rt::test]
async fn abort_of_a_coordinated_failover_ends_the_write_pause() {
    let lab = Lab::builder().replicas(0).sentinels(1).start().unwrap();
    let master = lab.master().unwrap();
    let sentinel = ScriptedSentinel::start(&master);
    let client = connect_until_ready(sentinel.config()).await;
    let mut events = client.events();
    sentinel.begin_failover();
    wait_for_event(&mut events, Event::HoldBegan).await;

    // The sentinel's reports still show the failover, so only the event can end the pause and let
    // the next report start another.
    let payload = format!("master mymaster {}", format_host_port(&master));
    sentinel.publish("-failover-abort-master-timeout", payload);
    wait_for_event(&mut events, Event::HoldEnded).await;
    wait_for_event(&mut events, Event::HoldBegan).await;
}

#[actix_rt::test]
async fn eviction_policy_is_known_at_connect_and_refreshed() {
    let lab =
        Lab::builder().replicas(0).sentinels(1).node_config("maxmemory 100mb").start().unwrap();
    let client = Client::connect(lab.config().unwrap()).await.unwrap();
    assert!(!client.topology().master_can_evict());

    run_command::<()>(&lab, &lab.master().unwrap(), "CONFIG SET maxmemory-policy volatile-lru");
    let later_client = Client::connect(lab.config().unwrap()).await.unwrap();
    assert!(later_client.topology().master_can_evict());
    wait_for_client(&client, || client.topology().master_can_evict()).await;
}

#[test]
fn master_without_aof_is_logged_once() {
    run_in_subprocess(async || {
        for (line, expected_count) in [("appendonly no", 1), ("appendonly yes", 0)] {
            let lab = Lab::builder().replicas(1).sentinels(1).node_config(line).start().unwrap();
            let client = Client::connect(lab.config().unwrap()).await.unwrap();
            assert_writes_reach(&client, &lab, &lab.fail_over().unwrap()).await;
            let warnings = take_log(Level::Warn);
            let count = warnings.iter().filter(|line| line.contains("appendonly")).count();
            assert_eq!(count, expected_count, "{warnings:?}");
        }
    });
}

#[actix_rt::test]
async fn health_names_the_absence_of_an_in_sync_replica() {
    let lab = Lab::builder().replicas(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    lab.kill(&lab.replicas().unwrap()[0]).unwrap();
    wait_for_client(&client, || {
        matches!(client.health(), Health::Degraded(why) if why.contains("no replica is in sync"))
    })
    .await;
}

/// The budgets correspond to 5% of a CPU for 1,000 processes, at 150 µs per `INFO` and 100 µs per
/// `SENTINEL` command.
#[actix_rt::test]
async fn idle_fleet_sends_few_commands_and_few_connections_on_failover() {
    const CLIENT_COUNT: u64 = 20;
    const WINDOW: Duration = Duration::from_secs(20);
    let lab = Lab::builder().down_after(Duration::from_secs(30)).start().unwrap();
    let (nodes, sentinel) = (lab.nodes(), &lab.sentinels()[0]);
    let count_commands = || {
        let counts = nodes.iter().map(|node| count_calls(&lab, node, "info"));
        let counts = counts.chain([get_stat(&lab, sentinel, "total_commands_processed")]);
        counts.collect::<Vec<_>>()
    };
    let clients =
        join_all((0..CLIENT_COUNT).map(|_| connect_until_ready(lab.config().unwrap()))).await;
    let mut events = clients[0].events();

    wait_until("the clients to become idle", async || {
        let before = count_commands();
        sleep(Duration::from_millis(1500)).await;
        count_commands().iter().zip(before).all(|(after, before)| after - before < CLIENT_COUNT)
    })
    .await;
    let (started, before) = (Instant::now(), count_commands());
    sleep(WINDOW).await;
    let client_seconds = CLIENT_COUNT as f64 * started.elapsed().as_secs_f64();
    let rates = count_commands().into_iter().zip(before).map(|(after, before)| after - before);
    let rates: Vec<_> = rates.map(|count| count as f64 / client_seconds).collect();
    println!("commands per client and second, on each node and on a sentinel: {rates:?}");
    assert!(rates[..3].iter().all(|rate| *rate < 0.33) && rates[3] < 0.5, "{rates:?}");
    assert_eq!((clients[0].health(), events.next().now_or_never()), (Health::Ready, None));

    let master = lab.master().unwrap();
    clients[0].send::<()>(Read::new(Cmd::get("key"))).await.unwrap();
    wait_until("reads to return to the replicas", async || {
        read_with_port::<()>(&clients[0], "GET key").await.1 != master.port()
    })
    .await;

    let count_connections =
        || nodes.iter().map(|it| get_stat(&lab, it, "total_connections_received"));
    let before: u64 = count_connections().sum();
    let new_master = lab.fail_over().unwrap();
    join_all(clients.iter().map(|client| wait_for_master(client, &new_master))).await;
    let connection_count = count_connections().sum::<u64>() - before;
    println!("connections to all nodes during the failover: {connection_count}");
    assert!(connection_count < 8 * CLIENT_COUNT, "{connection_count} connections");
}
