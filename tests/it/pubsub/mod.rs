//! Subscribers, through failovers and other faults.

mod failover;
mod sharing;
mod shutdown;

use std::time::Duration;

use actix_redis_sentinel::{
    Address, Client, ErrorKind, Notice, Notices, Subscriptions, Write,
    redis::{self, Cmd, ToRedisArgs},
    testing::{Lab, Proxy},
};
use futures_util::{FutureExt, StreamExt, future::try_join_all};
use tokio::time::timeout;

use crate::support::{
    nodes::start_single_master, query_server, run_command, topology::connect_with_options,
    wait_until_with_timeout,
};

const NOTICE_TIMEOUT: Duration = Duration::from_secs(30);

/// A subscriber to the channel `news`.
async fn start_subscriber(lab: &Lab, options: &str) -> (Client, Subscriptions, Notices) {
    let client = connect_with_options(lab, options).await;
    let (subscriptions, notices) = client.subscriber().await.unwrap();
    subscriptions.subscribe("news").await.unwrap();
    (client, subscriptions, notices)
}

/// Returns the number of subscribers that received the message.
fn publish_message(lab: &Lab, node: &Address, channel: &str, payload: impl ToRedisArgs) -> u32 {
    query_server(lab, node, redis::cmd("PUBLISH").arg(channel).arg(payload)).unwrap()
}

async fn wait_for_subscriber_count(lab: &Lab, node: &Address, count: u32) {
    let description = format!("{count} subscribers on {node}");
    wait_until_with_timeout(description, NOTICE_TIMEOUT, async || {
        run_command::<(String, u32)>(lab, node, "PUBSUB NUMSUB news").1 == count
    })
    .await;
}

/// The next notice, as `channel payload`, `gap` or `end`.
async fn receive_notice(notices: &mut Notices) -> String {
    match timeout(NOTICE_TIMEOUT, notices.next()).await.unwrap() {
        Some(Notice::Message(message)) => {
            format!("{} {}", message.get_channel_name(), message.get_payload::<String>().unwrap())
        }
        Some(Notice::Gap) => "gap".to_owned(),
        None => "end".to_owned(),
    }
}

#[actix_rt::test]
async fn channels_and_patterns_subscribe_and_unsubscribe_in_both_protocols() {
    for options in ["protocol=resp2", "protocol=resp3"] {
        let (lab, master) = start_single_master();
        let (_client, subscriptions, mut notices) = start_subscriber(&lab, options).await;
        subscriptions.subscribe(&["a", "b", "a"]).await.unwrap();
        subscriptions.psubscribe("user.*").await.unwrap();
        subscriptions.unsubscribe(&["a", "never"]).await.unwrap();
        subscriptions.unsubscribe(Vec::<String>::new()).await.unwrap();
        let receiver_counts =
            ["a", "b", "user.1"].map(|channel| publish_message(&lab, &master, channel, "secret"));
        assert_eq!(receiver_counts, [0, 1, 1]);
        assert_eq!(receive_notice(&mut notices).await, "b secret");

        let notice = notices.next().await.unwrap();
        assert_eq!(format!("{notice:?}"), "Message(..)");
        let Notice::Message(message) = notice else { unreachable!() };
        assert_eq!(message.get_pattern::<String>().unwrap(), "user.*");
        subscriptions.punsubscribe("user.*").await.unwrap();
        assert_eq!(publish_message(&lab, &master, "user.1", "late"), 0);
    }
}

#[actix_rt::test]
async fn fast_consumer_receives_every_message_in_order() {
    let (lab, _) = start_single_master();
    let (client, _subscriptions, mut notices) = start_subscriber(&lab, "timeout=30s").await;
    let send = |number| client.send::<()>(Write::new(Cmd::publish("news", number)));
    try_join_all((0..20_000).map(send)).await.unwrap();
    for number in 0..20_000 {
        assert_eq!(receive_notice(&mut notices).await, format!("news {number}"));
    }
}

#[actix_rt::test]
async fn subscriber_follows_a_planned_failover() {
    let lab = Lab::start().unwrap();
    let (_client, subscriptions, mut notices) = start_subscriber(&lab, "").await;
    subscriptions.psubscribe("user.*").await.unwrap();
    subscriptions.subscribe("dropped").await.unwrap();
    subscriptions.unsubscribe("dropped").await.unwrap();

    let (old, new) = (lab.master().unwrap(), lab.fail_over().unwrap());
    assert_eq!(receive_notice(&mut notices).await, "gap");
    let receiver_counts =
        ["dropped", "news", "user.1"].map(|channel| publish_message(&lab, &new, channel, "x"));
    assert_eq!(receiver_counts, [0, 1, 1]);
    assert_eq!(
        [receive_notice(&mut notices).await, receive_notice(&mut notices).await],
        ["news x", "user.1 x"]
    );
    wait_for_subscriber_count(&lab, &old, 0).await;
}

#[actix_rt::test]
async fn subscriber_survives_a_killed_master_and_a_concurrent_subscribe_waits() {
    let lab = Lab::start().unwrap();
    let (_client, subscriptions, mut notices) = start_subscriber(&lab, "timeout=30s").await;
    let old = lab.master().unwrap();
    lab.kill(&old).unwrap();
    subscriptions.subscribe("meanwhile").await.unwrap();
    assert_eq!(receive_notice(&mut notices).await, "gap");

    // A split vote can cause a second failover, and with it a second gap.
    lab.wait_for_new_master(&old).unwrap();
    lab.settle().unwrap();
    let new = lab.master().unwrap();
    wait_for_subscriber_count(&lab, &new, 1).await;
    assert_eq!(publish_message(&lab, &new, "meanwhile", "x"), 1);
    let mut messages = notices.filter(|notice| std::future::ready(!matches!(notice, Notice::Gap)));
    assert!(timeout(NOTICE_TIMEOUT, messages.next()).await.unwrap().is_some());
}

#[actix_rt::test]
async fn half_open_connection_is_replaced_and_an_idle_connection_is_not() {
    let (lab, master) = start_single_master();
    let proxy = Proxy::start(&master).unwrap();
    let options = format!("timeout=4s&address_map={}", proxy.mapping());
    let (_client, _subscriptions, mut notices) = start_subscriber(&lab, &options).await;
    // Without a reply to `PING`, the connection would be replaced after 5.25 s.
    assert!(timeout(Duration::from_secs(7), notices.next()).await.is_err());

    proxy.half_open();
    assert_eq!(receive_notice(&mut notices).await, "gap");
    publish_message(&lab, &master, "news", "back");
    assert_eq!(receive_notice(&mut notices).await, "news back");
}

#[actix_rt::test]
async fn subscription_that_timed_out_unsent_is_never_sent() {
    let (lab, master) = start_single_master();
    let proxy = Proxy::start(&master).unwrap();
    let options = format!("timeout=4s&address_map={}", proxy.mapping());
    let (_client, subscriptions, mut notices) = start_subscriber(&lab, &options).await;
    proxy.refuse();
    proxy.cut_all();
    let error = subscriptions.subscribe("late").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains("refused"), "{error}");

    proxy.heal().unwrap();
    assert_eq!(receive_notice(&mut notices).await, "gap");
    assert_eq!(publish_message(&lab, &master, "late", "x"), 0);
}

#[actix_rt::test]
async fn slow_consumer_loses_the_oldest_messages_and_receives_a_gap() {
    let (lab, master) = start_single_master();
    for (count, size) in [(100_000, 1), (600, 100_000)] {
        let (_client, subscriptions, mut notices) = start_subscriber(&lab, "timeout=30s").await;
        let mut publisher = lab.connection(&master).unwrap();
        let mut batch = redis::pipe();
        for _ in 0..count / 100 {
            batch.publish("news", "x".repeat(size));
        }
        for _ in 0..100 {
            batch.exec(&mut publisher).unwrap();
            // The confirmation follows the messages, so they are all buffered.
            subscriptions.subscribe("news").await.unwrap();
        }
        publish_message(&lab, &master, "news", "last");

        assert_eq!(receive_notice(&mut notices).await, "gap");
        let mut kept = 0;
        while receive_notice(&mut notices).await != "news last" {
            kept += 1;
        }
        assert!((count / 2..count * 7 / 10).contains(&kept), "{kept} of {count} kept");
    }
}

#[actix_rt::test]
async fn acl_rejection_is_an_error_and_is_not_retried() {
    let (lab, master) = start_single_master();
    run_command::<()>(&lab, &master, "ACL SETUSER default resetchannels &news &__sentinel__:hello");
    let (_client, subscriptions, mut notices) = start_subscriber(&lab, "").await;
    let error = subscriptions.subscribe(&["news", "secret"]).await.unwrap_err();
    assert_eq!(error.code(), Some("NOPERM"));
    assert!(!error.to_string().contains("secret"), "{error}");

    run_command::<()>(&lab, &master, "ACL SETUSER default allchannels");
    run_command::<()>(&lab, &master, "CLIENT KILL TYPE pubsub");
    assert_eq!(receive_notice(&mut notices).await, "gap");
    assert_eq!(
        ["secret", "news"].map(|channel| publish_message(&lab, &master, channel, "x")),
        [0, 1]
    );
}

#[actix_rt::test]
async fn revoked_channel_affects_no_other_and_is_restored_with_its_grant() {
    let (lab, master) = start_single_master();
    let (_client, subscriptions, mut notices) = start_subscriber(&lab, "").await;
    subscriptions.subscribe("revoked").await.unwrap();
    let mut revoke = redis::pipe();
    revoke.cmd("ACL").arg(&["SETUSER", "default", "resetchannels", "&news", "&__sentinel__:hello"]);
    // From 7.0 on, the server drops such a subscriber by itself.
    revoke.cmd("CLIENT").arg(&["KILL", "TYPE", "pubsub"]);
    revoke.exec(&mut lab.connection(&master).unwrap()).unwrap();
    assert_eq!(receive_notice(&mut notices).await, "gap");
    assert_eq!(publish_message(&lab, &master, "news", "x"), 1);
    assert_eq!(receive_notice(&mut notices).await, "news x");

    run_command::<()>(&lab, &master, "ACL SETUSER default allchannels");
    assert_eq!(receive_notice(&mut notices).await, "gap");
    assert_eq!(publish_message(&lab, &master, "revoked", "x"), 1);
}

#[actix_rt::test]
async fn shutdown_closes_both_halves() {
    let (lab, master) = start_single_master();
    let (client, subscriptions, mut notices) = start_subscriber(&lab, "").await;
    client.shutdown().await;
    assert!(matches!(notices.next().now_or_never(), Some(None)));
    assert_eq!(subscriptions.subscribe("more").await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(client.subscriber().await.unwrap_err().kind(), ErrorKind::Closed);
    wait_for_subscriber_count(&lab, &master, 0).await;
}

#[actix_rt::test]
async fn connection_stays_open_while_either_half_exists() {
    let (lab, master) = start_single_master();
    let (client, subscriptions, mut notices) = start_subscriber(&lab, "").await;
    let (other, _) = client.subscriber().await.unwrap();
    drop((client, subscriptions));
    other.subscribe("news").await.unwrap();
    assert_eq!(publish_message(&lab, &master, "news", "x"), 1);
    assert_eq!(receive_notice(&mut notices).await, "news x");

    drop(notices);
    wait_for_subscriber_count(&lab, &master, 1).await;
    drop(other);
    wait_for_subscriber_count(&lab, &master, 0).await;
}
