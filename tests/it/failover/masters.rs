//! Masters that crash, freeze, restart or are demoted without an event.

use std::time::Duration;

use actix_redis_sentinel::{
    ErrorKind, Event, Health, Options, Write,
    redis::Cmd,
    testing::{Lab, Proxy},
};
use futures_util::future::join_all;

use super::load::{Load, read_numbers};
use crate::support::{
    run_command,
    scripted_sentinel::{ScriptedSentinel, format_host_port},
    topology::*,
};

/// A `down-after-milliseconds` that no test reaches.
const LONG_DOWN_AFTER: Duration = Duration::from_secs(600);

/// Longer than a split vote, which delays a failover by 10 s or more.
const LONG_TIMEOUT: &str = "timeout=35s";

#[actix_rt::test]
async fn killed_master_fails_no_read_and_only_in_flight_writes() {
    let lab = Lab::start().unwrap();
    let old = lab.master().unwrap();
    let client = connect_until_ready(lab.config_with(LONG_TIMEOUT).unwrap()).await;
    let load = Load::start(&client).await;

    lab.kill(&old).unwrap();
    let is_unreachable =
        |health| matches!(health, Health::Degraded(why) if why.contains("master is unreachable"));
    wait_for_client(&client, || is_unreachable(client.health())).await;
    let first_after_kill = load.next_number();
    wait_for_switch_without_outage(&client, &old).await;
    let new = lab.wait_for_new_master(&old).unwrap();
    assert_writes_reach(&client, &lab, &new).await;
    let sent_after_kill = Vec::from_iter(first_after_kill..load.next_number());

    let outcome = load.finish().await;
    assert_eq!(outcome.failed_reads, []);
    assert!(outcome.failed_writes.iter().all(|error| error.may_have_executed()));
    // A split vote can cause a second failover.
    let stored = read_numbers(&lab, client.topology().master().unwrap());
    assert!(!sent_after_kill.is_empty());
    for number in &sent_after_kill {
        assert!(outcome.acknowledged.contains(number), "write {number} failed");
        assert!(stored.contains(number), "write {number} was lost");
    }
    assert_eq!(stored.last(), outcome.acknowledged.last());
    assert!(matches!(client.health(), Health::Degraded(why) if why.contains(&old.to_string())));
}

#[actix_rt::test]
async fn frozen_master_is_replaced_and_receives_no_write_after_resuming() {
    let lab = Lab::start().unwrap();
    let old = lab.master().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let load = Load::start(&client).await;

    lab.freeze(&old).unwrap();
    let short_write =
        Write::new(Cmd::set("k", 1)).with(Options::new().timeout(Duration::from_millis(200)));
    assert_eq!(client.send::<()>(short_write).await.unwrap_err().kind(), ErrorKind::Timeout);
    let new = lab.wait_for_new_master(&old).unwrap();
    wait_for_master(&client, &new).await;
    let first_after_switch = load.next_number();
    lab.resume(&old).unwrap();
    load.wait_for_more_writes().await;

    assert!(read_numbers(&lab, &old).iter().all(|number| *number < first_after_switch));
    let outcome = load.finish().await;
    assert_eq!(outcome.failed_reads, []);
    assert!(outcome.acknowledged.contains(&first_after_switch));
    assert!(outcome.find_lost_writes(&lab, &new).iter().all(|number| *number < first_after_switch));
    assert_writes_reach(&client, &lab, &new).await;
}

#[actix_rt::test]
async fn black_holed_master_is_down_until_sentinel_replaces_it() {
    let lab = Lab::start().unwrap();
    let old = lab.master().unwrap();
    let (config, proxies) =
        route_through_proxies(lab.config().unwrap(), std::slice::from_ref(&old));
    let client = connect_until_ready(config.timeout(Duration::from_secs(1))).await;
    assert_writes_reach(&client, &lab, &old).await;

    proxies[0].black_hole();
    let error = client.send::<()>(Write::new(Cmd::set("k", 1))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    wait_for_client(&client, || matches!(client.health(), Health::Down(_))).await;

    let new = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &new).await;
    proxies[0].heal().unwrap();
    assert_writes_reach(&client, &lab, &new).await;
}

#[actix_rt::test]
async fn write_rejected_by_a_demoted_master_goes_to_the_new_master() {
    // Sentinel closes the connections of a node that it demotes, so demote the node directly.
    let lab = Lab::builder().replicas(1).sentinels(0).start().unwrap();
    let [old, new] = &lab.nodes()[..] else { unreachable!() };
    let sentinel = ScriptedSentinel::start(old);
    let client = connect_until_ready(sentinel.config()).await;
    assert_writes_reach(&client, &lab, old).await;

    run_command::<()>(&lab, new, "REPLICAOF NO ONE");
    run_command::<()>(&lab, old, &format!("REPLICAOF {}", format_host_port(new)));
    let write = client.send::<u64>(Write::new(Cmd::incr("count", 1)));
    wait_for_client(&client, || {
        run_command::<String>(&lab, old, "INFO errorstats").contains("READONLY")
    })
    .await;
    sentinel.switch_without_event(new);

    assert_eq!(write.await.unwrap(), 1);
    assert_eq!(run_command::<u64>(&lab, new, "GET count"), 1);
}

#[actix_rt::test]
async fn master_restart_undetected_by_sentinel_is_reported() {
    let lab = Lab::builder().down_after(LONG_DOWN_AFTER).start().unwrap();
    let master = lab.master().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let mut events = client.events();
    assert_writes_reach(&client, &lab, &master).await;

    lab.restart(&master).unwrap();

    wait_for_event(&mut events, Event::MasterRestarted(master.clone())).await;
    assert_writes_reach(&client, &lab, &master).await;
    wait_for_client(&client, || client.health() == Health::Ready).await;
    // The replicas' resync has changed the replication id again.
    assert_eq!(drain_master_events(&mut events), []);
}

#[actix_rt::test]
async fn connect_waits_for_the_failover_of_a_dead_master() {
    let lab = Lab::start().unwrap();
    let old = lab.master().unwrap();
    lab.kill(&old).unwrap();

    let client = connect_with_options(&lab, LONG_TIMEOUT).await;

    assert_ne!(client.topology().master(), Some(&old));
    assert_writes_reach(&client, &lab, &lab.wait_for_new_master(&old).unwrap()).await;
}

#[actix_rt::test]
async fn failing_calls_trigger_few_queries_and_no_new_sentinel_connection() {
    let lab = Lab::builder().replicas(0).sentinels(1).down_after(LONG_DOWN_AFTER).start().unwrap();
    let (master, sentinel) = (lab.master().unwrap(), &lab.sentinels()[0]);
    let proxy = Proxy::start(sentinel).unwrap();
    let options = format!("timeout=1s&address_map={}", proxy.mapping());
    let client = connect_until_ready(lab.config_with(&options).unwrap()).await;
    assert_writes_reach(&client, &lab, &master).await;
    let (started, bytes_before) = (std::time::Instant::now(), proxy.request_bytes());

    lab.kill(&master).unwrap();
    let calls = (0..10_000).map(|number| client.send::<()>(Write::new(Cmd::set("k", number))));
    assert!(join_all(calls).await.iter().all(Result::is_err));

    // A query is under 300 bytes. Failures trigger four per second, and polling one.
    let max_bytes = 300 * 5 * (started.elapsed().as_secs() + 1);
    let sent = proxy.request_bytes() - bytes_before;
    assert!((1..max_bytes).contains(&sent), "{sent} bytes");
    assert_eq!(proxy.accepted(), 1);
}
