//! `SENTINEL FAILOVER`, both completed and aborted.

use std::time::Duration;

use actix_redis_sentinel::{Address, Client, Event, Health, testing::Lab};

use super::load::Load;
use crate::support::{run_command, topology::*};

fn is_failing_over(lab: &Lab, sentinel: &Address) -> bool {
    let fields: Vec<String> = run_command(lab, sentinel, "SENTINEL MASTER mymaster");
    fields.iter().any(|field| field.contains("failover_in_progress"))
}

fn is_master(lab: &Lab, node: &Address) -> bool {
    run_command::<String>(lab, node, "INFO replication").contains("role:master")
}

#[actix_rt::test]
async fn failover_led_by_a_discovered_sentinel_loses_and_fails_nothing() {
    let lab = Lab::start().unwrap();
    let (old, sentinels) = (lab.master().unwrap(), lab.sentinels());
    let client = connect_until_ready(build_config(&lab, &sentinels[..1])).await;
    let (mut events, load) = (client.events(), Load::start(&client).await);

    lab.begin_failover(&sentinels[2]).unwrap();
    let mut was_degraded = false;
    wait_for_client(&client, || {
        let (health, topology) = (client.health(), client.topology());
        assert!(!matches!(health, Health::Down(_)), "{health:?}");
        was_degraded |= matches!(health, Health::Degraded(why) if why.contains("holding writes"));
        topology.master() != Some(&old) && topology.replicas().iter().any(|it| it.is_in_use())
    })
    .await;

    let new = lab.wait_for_new_master(&old).unwrap();
    load.finish().await.assert_no_failure_or_loss(&lab, &new);
    assert!(was_degraded);
    let changed = Event::MasterChanged { from: Some(old), to: new };
    assert_eq!(drain_master_events(&mut events), [Event::HoldBegan, changed, Event::HoldEnded]);
}

#[actix_rt::test]
async fn consecutive_failovers_end_on_the_current_master() {
    let lab = Lab::start().unwrap();
    let first = lab.master().unwrap();
    // Sentinel could otherwise promote it again before it has been demoted.
    run_command::<()>(&lab, &first, "CONFIG SET replica-priority 0");
    let client = connect_until_ready(lab.config().unwrap()).await;
    let load = Load::start(&client).await;

    lab.fail_over().unwrap();
    let last = lab.fail_over().unwrap();

    assert_writes_reach(&client, &lab, &last).await;
    load.finish().await.assert_no_failure_or_loss(&lab, &last);
}

#[actix_rt::test]
async fn failover_back_to_the_first_node_is_followed() {
    let lab = Lab::builder().replicas(1).start().unwrap();
    let first = lab.master().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let load = Load::start(&client).await;

    let second = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &second).await;
    lab.settle_now().unwrap();
    assert_eq!(lab.fail_over().unwrap(), first);

    assert_writes_reach(&client, &lab, &first).await;
    load.finish().await.assert_no_failure_or_loss(&lab, &first);
}

#[actix_rt::test]
async fn aborted_failover_fails_no_call() {
    let lab = Lab::start().unwrap();
    let (master, leader) = (lab.master().unwrap(), &lab.sentinels()[0]);
    for replica in lab.replicas().unwrap() {
        run_command::<()>(&lab, &replica, "ACL SETUSER lab-peer -slaveof -replicaof");
    }
    let client = connect_until_ready(lab.config().unwrap()).await;
    let (mut events, load) = (client.events(), Load::start(&client).await);

    lab.begin_failover(leader).unwrap();
    wait_for_client(&client, || !is_failing_over(&lab, leader)).await;

    load.finish().await.assert_no_failure_or_loss(&lab, &master);
    assert_eq!(drain_master_events(&mut events), [Event::HoldBegan, Event::HoldEnded]);
}

#[actix_rt::test]
async fn failover_with_a_crashed_leader_keeps_the_original_master() {
    let lab = Lab::start().unwrap();
    let (master, leader) = (lab.master().unwrap(), &lab.sentinels()[0]);
    let replicas = lab.replicas().unwrap();
    // The leader could still announce its promotion, so writes wait until that is undone.
    let client = connect_until_ready(lab.config_with("timeout=1m").unwrap()).await;
    let (mut events, load) = (client.events(), Load::start(&client).await);

    run_command::<()>(&lab, leader, "SENTINEL SIMULATE-FAILURE crash-after-promotion");
    lab.begin_failover(leader).unwrap();
    wait_for_client(&client, || !list_connected_sentinels(&client).contains(leader)).await;
    wait_for_client(&client, || !client.topology().is_holding_writes()).await;

    let promoted = replicas.iter().find(|replica| is_master(&lab, replica)).unwrap();
    wait_for_client(&client, || {
        let topology = client.topology();
        topology.replicas().iter().all(|it| it.is_in_use() == (it.address() != promoted))
    })
    .await;
    // The other sentinels would do this after about 17 s.
    run_command::<()>(&lab, promoted, &format!("REPLICAOF {} {}", master.host(), master.port()));

    load.finish().await.assert_no_failure_or_loss(&lab, &master);
    assert_eq!(drain_master_events(&mut events), [Event::HoldBegan, Event::HoldEnded]);
}

#[actix_rt::test]
async fn leader_still_reconfiguring_replicas_pauses_no_write() {
    let lab = Lab::start().unwrap();
    let (old, leader) = (lab.master().unwrap(), &lab.sentinels()[0]);
    // This replica cannot sync with the new master, and the leader waits for it.
    let unsynced_replica = &lab.replicas().unwrap()[0];
    run_command::<()>(&lab, unsynced_replica, "CONFIG SET replica-priority 0");
    run_command::<()>(&lab, unsynced_replica, "CONFIG SET masterauth wrong");
    run_command::<()>(&lab, leader, "SENTINEL SET mymaster failover-timeout 60000");
    let client = connect_until_ready(lab.config().unwrap()).await;
    wait_for_client(&client, || {
        let replicas: Vec<Vec<String>> = run_command(&lab, leader, "SENTINEL REPLICAS mymaster");
        replicas.concat().windows(2).any(|field| field == ["slave-priority", "0"])
    })
    .await;
    let load = Load::start(&client).await;

    lab.begin_failover(leader).unwrap();
    let new = lab.wait_for_new_master(&old).unwrap();
    assert_writes_reach(&client, &lab, &new).await;

    load.finish().await.assert_no_failure_or_loss(&lab, &new);
    assert!(is_failing_over(&lab, leader) && !client.topology().is_holding_writes());
}

#[actix_rt::test]
async fn failover_from_a_paused_master_fails_only_in_flight_writes() {
    // A paused master does not reply to sentinels, which must not start a second failover.
    let lab = Lab::builder().down_after(Duration::from_secs(30)).start().unwrap();
    let old = lab.master().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let load = Load::start(&client).await;

    run_command::<()>(&lab, &old, "CLIENT PAUSE 22000 WRITE");
    load.wait_for_more_writes().await;
    let new = lab.fail_over().unwrap();
    assert_writes_reach(&client, &lab, &new).await;

    let outcome = load.finish().await;
    assert_eq!(outcome.find_lost_writes(&lab, &new), [0; 0]);
    assert_eq!(outcome.failed_reads, []);
    assert!((1..50).contains(&outcome.failed_writes.len()), "{:?}", outcome.failed_writes);
    assert!(outcome.failed_writes.iter().all(|error| error.may_have_executed()));
}

#[actix_rt::test]
async fn client_connecting_during_a_failover_loses_nothing() {
    let lab = Lab::start().unwrap();
    let (old, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let observer = connect_until_ready(lab.config().unwrap()).await;
    lab.begin_failover(&lab.sentinels()[1]).unwrap();
    wait_for_client(&observer, || replicas.iter().any(|replica| is_master(&lab, replica))).await;

    let client = Client::connect(build_config(&lab, &lab.sentinels()[..1])).await.unwrap();
    let load = Load::start(&client).await;

    let new = lab.wait_for_new_master(&old).unwrap();
    load.finish().await.assert_no_failure_or_loss(&lab, &new);
}

/// Redis has no `COORDINATED` option, and runs its own planned failover here.
#[actix_rt::test]
async fn coordinated_failover_loses_and_fails_nothing() {
    let lab = Lab::start().unwrap();
    let (old, sentinel) = (lab.master().unwrap(), &lab.sentinels()[0]);
    let client = connect_until_ready(lab.config().unwrap()).await;
    let load = Load::start(&client).await;

    let help: Vec<String> = run_command(&lab, sentinel, "SENTINEL HELP");
    if help.iter().any(|line| line.contains("COORDINATED")) {
        let line = format!("SENTINEL FAILOVER {} COORDINATED", lab.master_name());
        run_command::<()>(&lab, sentinel, &line);
    } else {
        lab.begin_failover(sentinel).unwrap();
    }
    wait_for_switch_without_outage(&client, &old).await;

    let new = lab.wait_for_new_master(&old).unwrap();
    assert_writes_reach(&client, &lab, &new).await;
    load.finish().await.assert_no_failure_or_loss(&lab, &new);
}
