//! Writes that a former master executed are acknowledged if the new one has them, and else resent.

use actix_redis_sentinel::{
    Address, Client, Error, ErrorKind, Write,
    redis::{Cmd, Value, pipe},
    testing::Lab,
};
use futures_util::future::try_join_all;

use super::{assert_not_replicated, push_number, write_during_fault};
use crate::support::{
    count_calls,
    nodes::{
        ReplicationPause, build_slow_detection_lab, enable_fast_detection,
        wait_for_repeated_barrier,
    },
    parse_command, run_command,
    topology::{connect_until_ready, route_through_proxies},
    wait_until,
};

async fn start_lab() -> (Lab, Client, Address) {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("max_lag=1m&timeout=1m").unwrap()).await;
    push_number(&client, 0).await.unwrap();
    let master = lab.master().unwrap();
    (lab, client, master)
}

async fn wait_for_length(lab: &Lab, node: &Address, length: u32) {
    wait_until("the writes to execute", async || {
        run_command::<u32>(lab, node, "LLEN list") == length
    })
    .await;
}

fn replace_isolated_master(lab: &Lab, old: &Address) -> Address {
    enable_fast_detection(lab);
    lab.wait_for_new_master(old).unwrap()
}

#[tokio::test]
async fn writes_on_a_partitioned_master_are_resent_in_order_with_the_new_masters_replies() {
    let (lab, client, old) = start_lab().await;
    lab.isolate(&old).unwrap();
    // The new master will not have this, so the two masters give different replies.
    run_command::<()>(&lab, &old, "RPUSH list 1000");
    let writes =
        Vec::from_iter((1..300).map(|it| client.send::<u32>(Write::new(Cmd::rpush("list", it)))));
    wait_for_length(&lab, &old, 301).await;

    let new = replace_isolated_master(&lab, &old);
    assert_eq!(try_join_all(writes).await, Ok(Vec::from_iter(2..=300)));
    assert_eq!(run_command::<Vec<u32>>(&lab, &new, "LRANGE list 0 -1"), Vec::from_iter(0..300));
}

#[tokio::test]
async fn a_write_that_the_new_master_inherited_is_not_resent() {
    let (lab, client, old) = start_lab().await;
    let replicas = lab.replicas().unwrap();
    let pause = ReplicationPause::start(&lab, &replicas[..1]);
    let write = push_number(&client, 1);
    wait_for_length(&lab, &replicas[1], 2).await;
    wait_for_repeated_barrier(&lab, &old).await;

    lab.kill(&old).unwrap();
    drop(pause);
    let new = replace_isolated_master(&lab, &old);
    write.await.unwrap();
    assert_eq!(run_command::<Vec<u32>>(&lab, &new, "LRANGE list 0 -1"), [0, 1]);
}

#[tokio::test]
async fn a_rolled_back_write_that_others_have_observed_is_not_resent() {
    let (lab, client, old) = start_lab().await;
    lab.isolate(&old).unwrap();
    let published = client.send::<()>(Write::new(pipe().rpush("list", 1).publish("news", 1)));
    wait_for_length(&lab, &old, 2).await;
    let popped = client.send::<()>(Write::new(Cmd::blpop("list", 0.0)));
    wait_for_length(&lab, &old, 1).await;

    let new = replace_isolated_master(&lab, &old);
    let errors: [Error; 2] = [published.await.unwrap_err(), popped.await.unwrap_err()];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::NotReplicated, "{error}");
        assert!(matches!(error.master_reply(), Some(Value::Array(_))), "{error}");
    }
    assert_eq!(run_command::<Vec<u32>>(&lab, &new, "LRANGE list 0 -1"), [0]);
}

#[tokio::test]
async fn a_rolled_back_pipeline_that_was_partly_rejected_is_not_resent() {
    let (lab, client, old) = start_lab().await;
    lab.isolate(&old).unwrap();
    let mut pipeline = pipe();
    pipeline.rpush("list", 1);
    pipeline.add_command(parse_command("EVAL return{err='LOADING'} 0"));
    let write = client.send::<()>(Write::new(pipeline));
    wait_for_length(&lab, &old, 2).await;
    wait_for_repeated_barrier(&lab, &old).await;

    let new = replace_isolated_master(&lab, &old);
    assert_not_replicated(write.await);
    assert_eq!(run_command::<Vec<u32>>(&lab, &new, "LRANGE list 0 -1"), [0]);
}

#[tokio::test]
async fn an_executed_write_is_confirmed_on_a_new_connection_to_the_same_master() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let master = lab.master().unwrap();
    let config = lab.config_with("max_lag=1m&timeout=1m").unwrap();
    let (config, proxies) = route_through_proxies(config, std::slice::from_ref(&master));
    let client = connect_until_ready(config).await;
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let write = push_number(&client, 0);
    wait_for_length(&lab, &master, 1).await;
    wait_for_repeated_barrier(&lab, &master).await;

    proxies[0].cut_all();
    drop(pause);
    write.await.unwrap();
    assert_eq!(count_calls(&lab, &master, "rpush"), 1);
}

#[tokio::test]
async fn a_partition_with_a_replica_on_the_masters_side_loses_nothing() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("timeout=30s").unwrap()).await;
    let (old, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let errors = write_during_fault(&lab, &client, || {
        lab.isolate_with_replicas(&old, &replicas[..1]).unwrap();
        replace_isolated_master(&lab, &old);
    })
    .await;
    assert!(errors.len() <= 5, "{errors:?}");
}
