//! Topology discovery and events.

use std::time::Duration;

use actix_redis_sentinel::{
    Address, Client, ErrorKind, Event, Health, ReplicaState, SentinelState,
    testing::{Lab, Proxy},
};
use futures_util::StreamExt;

use crate::support::{
    nodes::start_standalone_server,
    run_command,
    scripted_sentinel::{ScriptedSentinel, format_host_port},
    topology::*,
};

fn sort_addresses(addresses: impl IntoIterator<Item = Address>) -> Vec<Address> {
    let mut addresses = Vec::from_iter(addresses);
    addresses.sort();
    addresses
}

fn get_replica_state(client: &Client, replica: &Address) -> Option<ReplicaState> {
    client.topology().replicas().iter().find(|it| it.address() == replica).map(|it| it.state())
}

fn count_subscribers(lab: &Lab, sentinel: &Address) -> usize {
    run_command::<String>(lab, sentinel, "CLIENT LIST TYPE pubsub").lines().count()
}

#[actix_rt::test]
async fn one_sentinel_discovers_the_whole_deployment() {
    let lab = Lab::start().unwrap();
    let client = connect_until_ready(build_config(&lab, &lab.sentinels()[..1])).await;

    let topology = client.topology();
    assert_eq!(topology.master(), Some(&lab.master().unwrap()));
    assert_eq!(sort_addresses(list_connected_sentinels(&client)), sort_addresses(lab.sentinels()));
    let replicas = topology.replicas();
    assert_eq!(
        sort_addresses(replicas.iter().map(|it| it.address().clone())),
        sort_addresses(lab.replicas().unwrap())
    );
    assert!(replicas.iter().all(|it| it.is_in_use() && it.lag().and(it.round_trip()).is_some()));
}

#[actix_rt::test]
async fn sentinel_known_by_name_and_address_is_deduplicated() {
    let lab = Lab::builder().replicas(0).start().unwrap();
    let by_name = lab.sentinels().into_iter().map(|it| Address::new("localhost", it.port()));
    let by_name = sort_addresses(by_name);
    let client = connect_until_ready(
        build_config(&lab, &by_name).sentinel_retry(Duration::from_millis(100)),
    )
    .await;

    wait_for_client(&client, || sort_addresses(list_connected_sentinels(&client)) == by_name).await;
    for sentinel in lab.sentinels() {
        wait_for_client(&client, || count_subscribers(&lab, &sentinel) == 1).await;
    }
}

#[actix_rt::test]
async fn unreachable_discovered_sentinels_do_not_affect_failover() {
    let lab = Lab::start().unwrap();
    let sentinels = lab.sentinels();
    let (config, proxies) =
        route_through_proxies(build_config(&lab, &sentinels[..1]), &sentinels[1..]);
    proxies[0].refuse();
    proxies[1].black_hole();
    let client = Client::connect(config).await.unwrap();

    let new = lab.fail_over().unwrap();

    assert_writes_reach(&client, &lab, &new).await;
    assert_eq!(list_connected_sentinels(&client), sentinels[..1]);
}

#[actix_rt::test]
async fn new_replica_comes_into_use() {
    let lab = Lab::builder().replicas(0).sentinels(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let mut events = client.events();

    let replica = lab.add_replica().unwrap();

    wait_for_event(&mut events, Event::ReplicaInUse(replica)).await;
    assert_eq!(client.health(), Health::Ready);
}

#[actix_rt::test]
async fn replica_is_out_of_use_while_sentinel_reports_it_down() {
    let lab = Lab::builder().replicas(1).sentinels(1).start().unwrap();
    let replica = lab.replicas().unwrap().remove(0);
    let client = connect_until_ready(lab.config().unwrap()).await;
    let mut events = client.events();

    // It still replicates and serves the client, so only Sentinel's report can exclude it.
    run_command::<()>(&lab, &replica, "ACL SETUSER lab-peer -ping");
    let reason = ReplicaState::Down;
    wait_for_event(&mut events, Event::ReplicaOutOfUse { address: replica.clone(), reason }).await;
    assert!(matches!(client.health(), Health::Degraded(why) if why.contains(&replica.to_string())));

    run_command::<()>(&lab, &replica, "ACL SETUSER lab-peer +ping");
    wait_for_event(&mut events, Event::ReplicaInUse(replica)).await;
    assert_eq!(client.health(), Health::Ready);
}

#[actix_rt::test]
async fn each_event_triggers_an_immediate_query() {
    const REPEAT_COUNT: u32 = 40;
    let (_lab, master) = start_standalone_server();
    let sentinel = ScriptedSentinel::start(&master);
    let client = connect_until_ready(sentinel.config()).await;
    let master = format_host_port(&master);
    let about_replica = format!("slave 127.0.0.1:1 127.0.0.1 1 @ mymaster {master}");
    let switch = format!("mymaster {master} {master}");

    for (channel, payload) in [
        ("+switch-master", &switch),
        ("+slave", &about_replica),
        ("+sdown", &about_replica),
        ("-sdown", &about_replica),
    ] {
        let mut waited = Duration::ZERO;
        for _ in 0..REPEAT_COUNT {
            let queries = sentinel.query_count();
            sentinel.publish(channel, payload);
            waited += wait_for_client(&client, || sentinel.query_count() > queries).await;
        }
        // Timer-driven queries are at least 250 ms apart.
        assert!(waited < Duration::from_millis(200) * REPEAT_COUNT, "{channel}: {waited:?}");
    }
}

#[actix_rt::test]
async fn lost_sentinel_is_reported_and_reconnected_after_restart() {
    let lab = Lab::builder().replicas(1).sentinels(1).start().unwrap();
    let sentinel = lab.sentinels().remove(0);
    let client = connect_until_ready(lab.config().unwrap()).await;
    let mut events = client.events();

    for _ in 0..2 {
        lab.kill(&sentinel).unwrap();
        wait_for_event(&mut events, Event::SentinelLost(sentinel.clone())).await;
        assert!(matches!(client.topology().sentinels()[0].state(), SentinelState::Lost(_)));
        assert!(matches!(client.health(), Health::Degraded(why) if why.contains("is lost")));
        lab.restart(&sentinel).unwrap();
        wait_for_event(&mut events, Event::SentinelBack(sentinel.clone())).await;
    }

    assert_eq!(count_subscribers(&lab, &sentinel), 1);
    let new = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &new).await;
}

#[actix_rt::test]
async fn failing_sentinel_is_retried_with_backoff() {
    let (_lab, not_a_sentinel) = start_standalone_server();
    let proxy = Proxy::start(&not_a_sentinel).unwrap();
    let url = format!("redis+sentinel://{}/mymaster?sentinel_retry=400ms", proxy.address());
    let client = Client::start(url.parse().unwrap()).unwrap();

    let elapsed = wait_for_client(&client, || proxy.accepted() >= 8).await;

    // The minimum backoff delays are 12, 25, 50, 100, 200, 200 and 200 ms.
    assert!(elapsed > Duration::from_millis(500), "{elapsed:?}");
    assert!(matches!(client.health(), Health::Down(error) if error.kind() == ErrorKind::Config));
}

#[actix_rt::test]
async fn half_open_probe_is_replaced_and_delays_no_other_probe() {
    let lab = Lab::builder().sentinels(1).start().unwrap();
    let replicas = lab.replicas().unwrap();
    let (config, proxies) = route_through_proxies(lab.config().unwrap(), &replicas[..1]);
    let client = connect_until_ready(config).await;

    proxies[0].black_hole();
    wait_for_client(&client, || {
        assert_eq!(get_replica_state(&client, &replicas[1]), Some(ReplicaState::InUse));
        get_replica_state(&client, &replicas[0]) == Some(ReplicaState::Unreachable)
    })
    .await;
    proxies[0].half_open();
    proxies[0].heal().unwrap();

    wait_for_client(&client, || client.health() == Health::Ready).await;
}

#[actix_rt::test]
async fn standalone_server_is_monitored_without_sentinels() {
    let (lab, server) = start_standalone_server();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let mut events = client.events();
    assert!(client.topology().sentinels().is_empty());

    lab.kill(&server).unwrap();
    wait_for_client(&client, || matches!(client.health(), Health::Down(_))).await;
    let error = Client::connect(lab.config().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionLost);

    lab.restart(&server).unwrap();
    wait_for_event(&mut events, Event::MasterRestarted(server.clone())).await;
    assert_eq!(client.health(), Health::Ready);
    assert_writes_reach(&client, &lab, &server).await;
}

#[actix_rt::test]
async fn slow_event_consumer_receives_lagged() {
    let (_lab, master) = start_standalone_server();
    let sentinel = ScriptedSentinel::start(&master);
    let client = connect_until_ready(sentinel.config()).await;
    let (mut slow, mut fast) = (client.events(), client.events());

    for _ in 0..200 {
        sentinel.publish("+try-failover", format!("master mymaster {}", format_host_port(&master)));
        wait_for_event(&mut fast, Event::HoldEnded).await;
    }

    let Some(Event::Lagged(missed)) = slow.next().await else { panic!("expected Event::Lagged") };
    assert_eq!(missed as usize + drain_master_events(&mut slow).len(), 400);
}
