//! Several subscribers on one connection.

use actix_redis_sentinel::redis;
use futures_util::future::try_join_all;

use super::{publish_message, receive_notice, start_subscriber, wait_for_subscriber_count};
use crate::support::{
    nodes::start_single_master, run_command, topology::connect_with_options, wait_until,
};

#[actix_rt::test]
async fn subscribers_share_one_connection_that_closes_with_the_last() {
    let (lab, master) = start_single_master();
    let client = connect_with_options(&lab, "timeout=30s").await;
    let mut streams = try_join_all((0..300).map(async |_| {
        let (subscriptions, notices) = client.subscriber().await?;
        subscriptions.subscribe("news").await.map(|()| notices)
    }))
    .await
    .unwrap();
    assert_eq!(publish_message(&lab, &master, "news", "x"), 1);
    for notices in &mut streams {
        assert_eq!(receive_notice(notices).await, "news x");
    }

    let connections: String = run_command(&lab, &master, "CLIENT LIST TYPE pubsub");
    let connection = connections.lines().find(|line| !line.contains("name=sentinel"));
    let id_field = connection.unwrap().split(' ').next().unwrap();
    let list_command = format!("CLIENT LIST ID {}", id_field.trim_start_matches("id="));
    let unsubscribed = client.subscriber().await.unwrap();
    drop(streams);
    wait_for_subscriber_count(&lab, &master, 0).await;
    assert!(!run_command::<String>(&lab, &master, &list_command).is_empty());
    drop(unsubscribed);
    let is_closed = async || run_command::<String>(&lab, &master, &list_command).is_empty();
    wait_until("the connection to close", is_closed).await;

    let (subscriptions, _notices) = client.subscriber().await.unwrap();
    subscriptions.subscribe("news").await.unwrap();
    assert_eq!(publish_message(&lab, &master, "news", "x"), 1);
}

#[actix_rt::test]
async fn unsubscribe_and_acl_errors_affect_only_their_own_subscriber() {
    let (lab, master) = start_single_master();
    let grants = "ACL SETUSER default resetchannels &news &other &__sentinel__:hello";
    run_command::<()>(&lab, &master, grants);
    let (client, _first, mut first_notices) = start_subscriber(&lab, "").await;
    let (second, mut second_notices) = client.subscriber().await.unwrap();
    second.subscribe(&["news", "other"]).await.unwrap();
    second.unsubscribe("news").await.unwrap();
    assert_eq!(second.subscribe(&["news", "secret"]).await.unwrap_err().code(), Some("NOPERM"));

    for channel in ["other", "news", "other"] {
        publish_message(&lab, &master, channel, "x");
    }
    assert_eq!(receive_notice(&mut first_notices).await, "news x");
    assert_eq!(receive_notice(&mut second_notices).await, "other x");
    assert_eq!(receive_notice(&mut second_notices).await, "other x");
}

#[actix_rt::test]
async fn slow_subscriber_gets_a_gap_and_a_fast_one_gets_every_message() {
    let (lab, master) = start_single_master();
    let (client, _slow, mut slow_notices) = start_subscriber(&lab, "timeout=30s").await;
    let (fast, mut fast_notices) = client.subscriber().await.unwrap();
    fast.subscribe("news").await.unwrap();
    let (mut publisher, padding) = (lab.connection(&master).unwrap(), "x".repeat(1 << 20));
    for number in 0..40 {
        let payload = format!("{number}{padding}");
        redis::Cmd::publish("news", &payload).exec(&mut publisher).unwrap();
        assert!(receive_notice(&mut fast_notices).await == format!("news {payload}"));
    }
    assert!(receive_notice(&mut slow_notices).await == "gap");
}

#[actix_rt::test]
async fn durability_markers_are_not_delivered() {
    let (lab, master) = start_single_master();
    for options in ["protocol=resp2", "protocol=resp3"] {
        let (_client, subscriptions, mut notices) = start_subscriber(&lab, options).await;
        subscriptions.subscribe("__durability__").await.unwrap();
        subscriptions.psubscribe("__d*").await.unwrap();
        assert!(publish_message(&lab, &master, "__durability__", "") >= 2);
        publish_message(&lab, &master, "news", "x");
        assert_eq!(receive_notice(&mut notices).await, "news x");
    }
}
