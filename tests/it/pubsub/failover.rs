//! Messages that are published during and after a planned failover.

use std::{
    cell::Cell,
    sync::{Arc, mpsc},
    time::Duration,
};

use actix_redis_sentinel::{Write, redis::Cmd, testing::Lab};

use super::{publish_message, receive_notice, start_subscriber};
use crate::support::{run_off_runtime, topology::wait_for_master, wait_until};

#[actix_rt::test]
async fn own_messages_arrive_once_and_in_order() {
    let lab = Arc::new(Lab::start().unwrap());
    let (client, subscriptions, mut notices) = start_subscriber(&lab, "timeout=30s").await;
    // These are restored before `news`, so a move that starts only at the switch is too late.
    subscriptions.subscribe(Vec::from_iter(0..2_000)).await.unwrap();
    let has_switched = Cell::new(false);
    let fail_over = async {
        let master = run_off_runtime(&lab, |lab| lab.fail_over().unwrap()).await;
        wait_until("the new master", async || client.topology().master() == Some(&master)).await;
        has_switched.set(true);
    };
    let publish = async {
        let mut replies = Vec::new();
        while !has_switched.get() {
            replies.push(client.send::<()>(Write::new(Cmd::publish("news", replies.len()))));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        replies
    };
    let ((), replies) = tokio::join!(fail_over, publish);
    client.send::<()>(Write::new(Cmd::publish("news", "last"))).await.unwrap();

    let (mut received, mut gap_count) = (Vec::new(), 0);
    loop {
        match receive_notice(&mut notices).await.strip_prefix("news ") {
            Some("last") => break,
            Some(number) => received.push(number.parse::<usize>().unwrap()),
            None => gap_count += 1,
        }
    }
    assert_eq!(received, Vec::from_iter(0..replies.len()));
    assert!(gap_count > 0, "other processes may have published on the new master first");
}

#[actix_rt::test]
async fn own_message_waits_until_the_subscribers_have_moved() {
    let lab = Lab::start().unwrap();
    let (client, _subscriptions, mut notices) = start_subscriber(&lab, "timeout=30s").await;
    // The subscribers' thread is blocked until a write has reached the new master.
    let (unblock, blocked) = mpsc::channel::<()>();
    client.spawn(async move { _ = blocked.recv() });
    let new = lab.fail_over().unwrap();
    wait_for_master(&client, &new).await;

    let write = client.send::<()>(Write::new(Cmd::set("key", 1)));
    let publish = client.send::<u32>(Write::new(Cmd::publish("news", "first")));
    write.await.unwrap();
    drop(unblock);

    assert_eq!(publish.await, Ok(1));
    assert_eq!(receive_notice(&mut notices).await, "gap");
    assert_eq!(receive_notice(&mut notices).await, "news first");
}

#[actix_rt::test]
async fn message_on_the_replaced_master_is_reported_by_a_gap() {
    let lab = Lab::start().unwrap();
    let (_client, _subscriptions, mut notices) = start_subscriber(&lab, "").await;
    let (old, new) = (lab.master().unwrap(), lab.fail_over().unwrap());
    assert_eq!(receive_notice(&mut notices).await, "gap");
    publish_message(&lab, &old, "news", "outdated");
    assert_eq!(receive_notice(&mut notices).await, "gap");
    publish_message(&lab, &new, "news", "current");
    assert_eq!(receive_notice(&mut notices).await, "news current");
}
