//! Cut connections, late attempts and failovers.

use std::{thread, time::Duration};

use actix_redis_sentinel::{Client, Durability, ErrorKind};
use futures_util::future::try_join_all;

use super::{with_generated_key, with_key};
use crate::support::{
    nodes::{
        ReplicationPause, build_slow_detection_lab, enable_fast_detection, kill_master,
        wait_for_repeated_barrier,
    },
    run_command,
    standalone::{Standalone, build_append},
    topology::{connect_until_ready, route_through_proxies},
    wait_until,
};

#[actix_rt::test]
async fn a_write_is_resent_through_many_disconnects_and_a_lost_reply() {
    for options in [with_key("key"), with_generated_key()] {
        let server = Standalone::start();
        let client = server.connect_client().await;
        server.run_command::<()>("CLIENT PAUSE 60000 WRITE");
        let reply = client.send::<u32>(build_append(0).with(options));
        for _ in 0..8 {
            // Each connection sends the script's source, which is larger than its handshake.
            let min_bytes = server.proxy.request_bytes() + 3000;
            wait_until("an attempt", async || server.proxy.request_bytes() > min_bytes).await;
            server.proxy.cut_all();
        }
        server.proxy.cut_after_request("RPUSH");
        server.run_command::<()>("CLIENT UNPAUSE");
        assert_eq!(reply.await, Ok(1));
        assert!(server.count_calls("eval") >= 2);
        server.assert_entries(0..1);
    }
}

#[actix_rt::test]
async fn pipelined_writes_keep_their_order_and_replies_through_cut_connections() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_generated_key());
    let mut replies = Vec::new();
    for entry in 0..1000 {
        replies.push(client.send::<u32>(build_append(entry)));
        if entry % 200 == 199 {
            server.proxy.cut_after_request("RPUSH");
            let accepted_count = server.proxy.accepted();
            wait_until("a reconnect", async || server.proxy.accepted() > accepted_count).await;
        }
    }
    assert_eq!(try_join_all(replies).await, Ok(Vec::from_iter(1..=1000)));
    server.assert_entries(0..1000);
}

#[actix_rt::test]
async fn the_server_refuses_an_attempt_that_arrives_after_the_timeout() {
    let server = Standalone::start();
    let client = server.connect_client().await.with(with_generated_key());
    client.send::<()>(build_append(0)).await.unwrap();

    server.proxy.black_hole();
    let late = build_append(1).with(with_generated_key().timeout(Duration::from_secs(2)));
    let error = client.send::<()>(late).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Timeout, true));
    server.proxy.heal().unwrap();
    wait_until("the late attempt", async || server.count_calls("evalsha") == 1).await;
    server.assert_entries(0..1);
}

#[actix_rt::test]
async fn the_server_refuses_a_resend_after_the_record_has_expired() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    server.proxy.refuse();
    server.proxy.cut_after_request("RPUSH");
    let options = with_key("key").idempotency_ttl(Duration::from_millis(50));
    let reply = client.send::<()>(build_append(0).with(options));
    wait_until("the record to expire", async || {
        server.get_entries() == [0] && server.run_command::<Vec<String>>("KEYS *") == ["entries"]
    })
    .await;

    server.proxy.heal().unwrap();
    let error = reply.await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Timeout, true));
    assert!(error.to_string().contains("idempotency_ttl"), "{error}");
    server.assert_entries(0..1);
}

#[tokio::test]
async fn a_repeat_waits_for_the_replicas_and_the_record_survives_the_master() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config_with("max_lag=1m&timeout=1m").unwrap()).await;
    let write = build_append(0).with(with_key("key"));
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let unreplicated = client.with(with_key("key").durability(Durability::Master));
    assert_eq!(unreplicated.send(write.clone()).await, Ok(1));

    let master = lab.master().unwrap();
    let mut repeat = client.send::<u32>(write.clone());
    wait_for_repeated_barrier(&lab, &master).await;
    assert!(futures_util::FutureExt::now_or_never(&mut repeat).is_none());
    drop(pause);
    assert_eq!(repeat.await, Ok(1));

    let new = kill_master(&lab);
    assert_eq!(client.send(write).await, Ok(1));
    assert_eq!(run_command::<Vec<u32>>(&lab, &new, "LRANGE entries 0 -1"), [0]);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_with_its_master_gets_that_reply_from_the_next() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (old, replica) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    let (config, proxies) = route_through_proxies(lab.config_with("timeout=1m").unwrap(), &[old]);
    let client = connect_until_ready(config).await.with(with_generated_key());
    client.send::<()>(build_append(0)).await.unwrap();

    proxies[0].refuse();
    proxies[0].cut_after_request("RPUSH");
    let reply = client.send::<u32>(build_append(1));
    wait_until("replication", async || run_command::<u32>(&lab, &replica, "LLEN entries") == 2)
        .await;
    let new = kill_master(&lab);
    assert_eq!(reply.await, Ok(2));
    assert_eq!(run_command::<Vec<u32>>(&lab, &new, "LRANGE entries 0 -1"), [0, 1]);
}

#[tokio::test]
async fn an_unconfirmed_write_is_resent_when_offsets_cannot_show_whether_it_survived() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let master = lab.master().unwrap();
    let config = lab.config_with("max_lag=1m&timeout=1m").unwrap();
    let (config, proxies) = route_through_proxies(config, std::slice::from_ref(&master));
    let client = connect_until_ready(config).await;
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let with_record = client.send::<u32>(build_append(0).with(with_generated_key()));
    let without_record = client.send::<u32>(build_append(1));
    wait_until("both writes", async || run_command::<u32>(&lab, &master, "LLEN entries") == 2)
        .await;
    wait_for_repeated_barrier(&lab, &master).await;

    proxies[0].refuse();
    proxies[0].cut_all();
    wait_until("the disconnect", async || proxies[0].open() == 0).await;
    run_command::<()>(&lab, &master, "DEBUG CHANGE-REPL-ID");
    proxies[0].heal().unwrap();
    assert_eq!(without_record.await.unwrap_err().kind(), ErrorKind::NotReplicated);
    drop(pause);
    // The replica takes the new replication id in a full resync.
    run_command::<()>(&lab, &master, "CLIENT KILL TYPE replica");
    assert_eq!(with_record.await, Ok(1));
    assert_eq!(run_command::<Vec<u32>>(&lab, &master, "LRANGE entries 0 -1"), [0, 1]);
}

/// Sends writes until `fault` returns, and asserts that each executed once, in order.
async fn assert_exactly_once_during(client: &Client, fault: impl FnOnce() + Send) {
    let client = client.with(with_generated_key());
    client.send::<()>(build_append(0)).await.unwrap();
    let mut replies = Vec::new();
    thread::scope(|scope| {
        let fault = scope.spawn(fault);
        while !fault.is_finished() {
            replies.push(client.send::<u32>(build_append(replies.len() as u32 + 1)));
            thread::sleep(Duration::from_millis(1));
        }
    });
    let length = replies.len() as u32 + 1;
    assert_eq!(try_join_all(replies).await, Ok(Vec::from_iter(2..=length)));
    assert_eq!(client.send(build_append(length)).await, Ok(length + 1));
}

#[tokio::test]
async fn no_write_fails_when_the_master_is_killed_or_partitioned_or_replaced() {
    for fault in ["kill", "partition", "planned"] {
        let lab = build_slow_detection_lab(2).start().unwrap();
        let client = connect_until_ready(lab.config_with("timeout=1m").unwrap()).await;
        let old = lab.master().unwrap();
        assert_exactly_once_during(&client, || match fault {
            "kill" => drop(kill_master(&lab)),
            "partition" => {
                lab.isolate(&old).unwrap();
                enable_fast_detection(&lab);
                lab.wait_for_new_master(&old).unwrap();
            }
            _ => drop(lab.fail_over().unwrap()),
        })
        .await;
    }
}
