//! Sentinels that are unreachable, stale, replaced or incorrect.

use std::time::Duration;

use actix_redis_sentinel::{
    Address, Client, Config, ErrorKind, Event, Health, SentinelState, Write,
    redis::Cmd,
    testing::{Lab, Proxy},
};

use super::load::Load;
use crate::support::{
    run_command,
    scripted_sentinel::{ScriptedSentinel, format_host_port},
    topology::*,
};

#[actix_rt::test]
async fn master_change_while_sentinels_are_disconnected_is_found_on_reconnect() {
    let lab = Lab::start().unwrap();
    let (config, proxies) = route_through_proxies(lab.config().unwrap(), &lab.sentinels());
    let client = connect_until_ready(config).await;
    let old = lab.master().unwrap();

    for proxy in &proxies {
        proxy.refuse();
        proxy.cut_all();
    }
    let new = lab.fail_over().unwrap();
    assert_eq!(client.topology().master(), Some(&old));
    proxies[1].heal().unwrap();
    wait_for_master(&client, &new).await;

    // Only a majority can confirm that the old master need not have the write.
    proxies[2].heal().unwrap();
    assert_writes_reach(&client, &lab, &new).await;
}

#[actix_rt::test]
async fn master_change_during_a_half_open_sentinel_connection_is_found() {
    let lab = Lab::builder().replicas(1).sentinels(0).start().unwrap();
    let [old, new] = &lab.nodes()[..] else { unreachable!() };
    let sentinel = ScriptedSentinel::start(old);
    let proxy = Proxy::start(sentinel.address()).unwrap();
    let client =
        connect_until_ready(sentinel.config().address_map(proxy.target(), proxy.address())).await;

    proxy.half_open();
    run_command::<()>(&lab, new, "REPLICAOF NO ONE");
    sentinel.switch_without_event(new);

    assert_writes_reach(&client, &lab, new).await;
}

#[actix_rt::test]
async fn startup_does_not_wait_for_a_dead_frozen_or_unresolvable_sentinel() {
    let lab = Lab::start().unwrap();
    let [dead, frozen, alive] = &lab.sentinels()[..] else { unreachable!() };
    let master = lab.master().unwrap();
    lab.kill(dead).unwrap();
    lab.freeze(frozen).unwrap();
    // The label is too long for DNS, so the resolver sends no query.
    let unresolvable = Address::new(&format!("{}.invalid", "x".repeat(64)), 26379);

    for first in [dead, frozen, &unresolvable] {
        let started = std::time::Instant::now();
        let config = Config::new("mymaster", [first, alive]).connect_timeout(TOPOLOGY_TIMEOUT * 2);
        let client = Client::connect(config.timeout(TOPOLOGY_TIMEOUT)).await.unwrap();

        let topology = client.topology();
        assert_eq!(topology.master(), Some(&master));
        let mut unanswered = topology.sentinels().iter().filter(|it| it.address() == frozen);
        assert!(unanswered.all(|sentinel| *sentinel.state() == SentinelState::Connecting));
        assert!(started.elapsed() < TOPOLOGY_TIMEOUT / 2);
    }
}

#[actix_rt::test]
async fn higher_epoch_wins_regardless_of_reply_order() {
    let lab = Lab::start().unwrap();
    let (old, sentinels) = (lab.master().unwrap(), lab.sentinels());
    let stale = &sentinels[2];
    lab.isolate(stale).unwrap();
    let new = lab.fail_over().unwrap();

    for stale_is_slow in [false, true] {
        let (config, proxies) = route_through_proxies(lab.config().unwrap(), &sentinels);
        for proxy in proxies.iter().filter(|proxy| (proxy.target() == stale) == stale_is_slow) {
            proxy.delay_replies(Duration::from_millis(10));
        }
        let client = Client::connect(config).await.unwrap();
        assert_eq!(client.topology().master(), Some(&new));
        wait_for_client(&client, || list_connected_sentinels(&client).len() == 3).await;
        assert_eq!(client.topology().master(), Some(&new));
    }
    let (_, port): (String, u16) =
        run_command(&lab, stale, "SENTINEL GET-MASTER-ADDR-BY-NAME mymaster");
    assert_eq!(port, old.port());
    assert!(run_command::<String>(&lab, &old, "INFO replication").contains("role:master"));
}

#[actix_rt::test]
async fn event_alone_does_not_change_the_master() {
    let lab = Lab::builder().replicas(1).sentinels(0).start().unwrap();
    let [master, other] = &lab.nodes()[..] else { unreachable!() };
    run_command::<()>(&lab, other, "REPLICAOF NO ONE");
    let sentinel = ScriptedSentinel::start(master);
    let client = connect_until_ready(sentinel.config()).await;
    let mut events = client.events();

    let (master_fields, other_fields) = (format_host_port(master), format_host_port(other));
    for _ in 0..2 {
        sentinel.publish("+switch-master", format!("mymaster {master_fields} {other_fields}"));
        sentinel.publish("+switch-master", format!("another {master_fields} {other_fields}"));
        sentinel.publish("+try-failover", format!("master another {master_fields}"));
        sentinel.publish("+elected-leader", format!("master mymaster {other_fields}"));
        for channel in ["+switch-master", "+try-failover", "+sdown", "+slave"] {
            for payload in [&b""[..], b" ", b"mymaster", b"master mymaster x 99999", b"\xff\r\n"] {
                sentinel.publish(channel, payload);
            }
        }
    }
    // A late event pauses writes until the next report, and marks the end of the earlier events.
    sentinel.publish(
        "+promoted-slave",
        format!("slave {other} {other_fields} @ mymaster {master_fields}"),
    );
    let mut seen = Vec::new();
    wait_for_client(&client, || {
        seen.extend(drain_master_events(&mut events));
        seen.contains(&Event::HoldEnded)
    })
    .await;

    assert_eq!(seen, [Event::HoldBegan, Event::HoldEnded]);
    assert_eq!(client.health(), Health::Ready);
    assert_writes_reach(&client, &lab, master).await;
}

#[actix_rt::test]
async fn calls_succeed_without_sentinels_and_failovers_are_followed_after_restart() {
    let lab = Lab::start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let load = Load::start(&client).await;

    lab.sentinels().iter().for_each(|sentinel| lab.kill(sentinel).unwrap());
    wait_for_client(&client, || list_connected_sentinels(&client).is_empty()).await;
    load.wait_for_more_writes().await;
    assert!(matches!(client.health(), Health::Degraded(_)));
    assert!(client.topology().replicas().iter().all(|replica| replica.is_in_use()));

    lab.sentinels().iter().for_each(|sentinel| lab.restart(sentinel).unwrap());
    lab.settle().unwrap();
    wait_for_client(&client, || client.health() == Health::Ready).await;
    let new = lab.fail_over().unwrap();
    load.finish().await.assert_no_failure_or_loss(&lab, &new);
}

#[actix_rt::test]
async fn replacement_sentinels_are_discovered() {
    let lab = Lab::builder().replicas(1).start().unwrap();
    let configured = lab.sentinels();
    let client = connect_until_ready(lab.config().unwrap()).await;

    for removed in &configured {
        let added = lab.add_sentinel().unwrap();
        wait_for_client(&client, || list_connected_sentinels(&client).contains(&added)).await;
        lab.kill(removed).unwrap();
    }
    let new = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &new).await;

    lab.restart(&configured[0]).unwrap();
    wait_for_client(&client, || list_connected_sentinels(&client).contains(&configured[0])).await;
}

#[actix_rt::test]
async fn redeployment_with_epoch_zero_is_adopted() {
    let lab = Lab::builder().replicas(1).start().unwrap();
    let (first, sentinels) = (lab.master().unwrap(), lab.sentinels());
    let client = connect_until_ready(lab.config().unwrap()).await;
    let second = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &second).await;

    for sentinel in &sentinels {
        run_command::<()>(&lab, sentinel, "SENTINEL REMOVE mymaster");
    }
    run_command::<()>(&lab, &first, "REPLICAOF NO ONE");
    run_command::<()>(&lab, &second, &format!("REPLICAOF {}", format_host_port(&first)));
    for sentinel in &sentinels {
        run_command::<()>(
            &lab,
            sentinel,
            &format!("SENTINEL MONITOR mymaster {} 2", format_host_port(&first)),
        );
    }

    assert_writes_reach(&client, &lab, &first).await;
}

#[actix_rt::test]
async fn with_all_servers_down_connect_reports_each_cause_and_start_recovers() {
    let lab = Lab::builder().replicas(0).start().unwrap();
    let (master, sentinels) = (lab.master().unwrap(), lab.sentinels());
    let servers = [&lab.nodes()[..], &sentinels].concat();
    servers.iter().rev().for_each(|server| lab.kill(server).unwrap());

    // With this timeout, only a prompt failure ends the test.
    let config = lab.config_with("timeout=1h").unwrap();
    let connect = tokio::time::timeout(TOPOLOGY_TIMEOUT, Client::connect(config.clone()));
    let error = connect.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::SentinelsUnreachable);
    for sentinel in &sentinels {
        assert!(error.to_string().contains(&format!("{sentinel}: cannot connect")), "{error}");
    }

    let client = Client::start(config).unwrap();
    let write = client.send::<()>(Write::new(Cmd::set("early", 1)));
    wait_for_client(&client, || client.health() == Health::Down(error.clone())).await;
    servers.iter().for_each(|server| lab.restart(server).unwrap());

    tokio::time::timeout(TOPOLOGY_TIMEOUT, write).await.unwrap().unwrap();
    assert_eq!(run_command::<u8>(&lab, &master, "GET early"), 1);
    wait_for_client(&client, || client.health() == Health::Ready).await;
}
