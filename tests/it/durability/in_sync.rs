//! The default durability: every in-sync replica has a write before it is acknowledged.

use actix_redis_sentinel::{
    Client, Durability, Error, ErrorKind, Options, Read, ReplicaState, Role, Write,
    redis::{AsyncTypedCommands, Cmd, Script, Value, pipe},
    session::Store,
    testing::Lab,
};
use actix_session::storage::SessionStore;
use actix_web::cookie::time::Duration as CookieDuration;
use futures_util::future::join_all;

use super::{
    REPLICATION_TIMEOUT, SHORT_TIMEOUT, assert_not_replicated, push_number, with_durability,
};
use crate::support::{
    TEST_TIMEOUT, count_calls,
    nodes::{ReplicationPause, build_slow_detection_lab, read_with_port, wait_for_replica_state},
    parse_command, run_command,
    topology::connect_until_ready,
    wait_until, with_timeout_ms,
};

#[actix_rt::test]
async fn no_interface_acknowledges_a_write_that_a_replica_lacks() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let mut client = connect_until_ready(lab.config_with("max_lag=1m&timeout=1m").unwrap()).await;
    let replicas = lab.replicas().unwrap();
    let script = Script::new("return redis.call('INCR', 'count')");
    script.load_async(&mut client).await.unwrap();
    run_command::<()>(&lab, &lab.master().unwrap(), "RPUSH jobs 1");
    // Opens the connections that the checkouts below reuse.
    drop((client.lease(Role::Master).await.unwrap(), client.blocking().master().unwrap()));
    let options = Options::new().timeout(REPLICATION_TIMEOUT);
    let client = client.with(options);
    let (mut lease, mut blocking) =
        (client.lease(Role::Master).await.unwrap(), client.blocking().master().unwrap());
    let _pause = ReplicationPause::start(&lab, &replicas[..1]);

    let increment = Cmd::incr("count", 1);
    let messages = [
        Write::new(&increment),
        Write::new(pipe().incr("count", 1).get("count")),
        Write::new(pipe().atomic().incr("count", 1)),
        Write::new(Cmd::blpop("jobs", 0.0)),
    ];
    let (mut for_traits, mut for_script) = (client.clone(), client.clone());
    let (store, ttl) = (Store::new(client.clone()), CookieDuration::HOUR);
    let (sent, by_address, by_trait, by_script, by_lease, saved) = tokio::join!(
        join_all(messages.map(|write| client.send::<()>(write))),
        client.addr().send(Write::new(&increment).with(options)),
        increment.exec_async(&mut for_traits),
        script.invoke_async::<_, ()>(&mut for_script),
        increment.exec_async(&mut lease),
        store.save(Default::default(), &ttl),
    );
    sent.into_iter().chain([by_address.unwrap().map(drop)]).for_each(assert_not_replicated);
    [by_trait, by_script, by_lease, increment.exec(&mut *blocking)]
        .into_iter()
        .for_each(assert_not_replicated);
    assert!(saved.is_err());
}

#[tokio::test]
async fn not_replicated_names_the_missing_replicas_and_has_the_masters_reply() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("max_lag=1m").unwrap()).await;
    let replicas = lab.replicas().unwrap();
    push_number(&client, 0).await.unwrap();
    let _pause = ReplicationPause::start(&lab, &replicas[1..]);

    let error =
        client.with(with_timeout_ms(1000)).rpush("list", 1).await.map_err(Error::from).unwrap_err();
    assert_eq!(
        (error.missing_replicas(), error.master_reply()),
        (&replicas[1..], Some(&Value::Int(2)))
    );
    assert!(error.to_string().contains(&format!("missing: {}", replicas[1])), "{error}");
}

#[tokio::test]
async fn another_client_reads_every_acknowledged_write_from_a_lagging_replica() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let config = lab.config_with("max_lag=30s&timeout=30s").unwrap();
    let (writer, reader) =
        (connect_until_ready(config.clone()).await, connect_until_ready(config).await);
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    for number in 0..20 {
        replicas.iter().for_each(|it| run_command(&lab, it, "CLIENT PAUSE 50 WRITE"));
        writer.send::<()>(Write::new(Cmd::set("key", number))).await.unwrap();
        let (value, port) = read_with_port::<Option<u32>>(&reader, "GET key").await;
        assert_eq!((value, port == master.port()), (Some(number), false));
    }
}

#[actix_rt::test]
async fn reads_stay_on_the_replicas_when_every_request_runs_a_script() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("max_lag=30s&timeout=30s").unwrap()).await;
    let handle_requests = async |mut client: Client| {
        for _ in 0..25 {
            let script = Script::new("return redis.call('INCR', KEYS[1])");
            let count: u32 = script.key("count").invoke_async(&mut client).await.unwrap();
            assert!(client.send::<u32>(Read::new(Cmd::get("count"))).await.unwrap() >= count);
        }
    };
    let workers = join_all((0..8).map(|_| actix_rt::spawn(handle_requests(client.clone()))));
    workers.await.into_iter().for_each(Result::unwrap);
    assert!(count_calls(&lab, &lab.master().unwrap(), "get") < 50);
}

#[tokio::test]
async fn frozen_killed_and_added_replicas_fail_no_write() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = connect_until_ready(lab.config_with("max_lag=300ms&timeout=30s").unwrap()).await;
    let replicas = lab.replicas().unwrap();
    lab.freeze(&replicas[0]).unwrap();
    push_number(&client, 0).await.unwrap();
    lab.kill(&replicas[1]).unwrap();
    push_number(&client, 1).await.unwrap();

    run_command::<()>(&lab, &lab.master().unwrap(), "CONFIG SET repl-diskless-sync-delay 3600");
    let added = lab.add_replica().unwrap();
    push_number(&client, 2).await.unwrap();
    wait_for_replica_state(&client, &added, ReplicaState::Syncing).await;
    push_number(&client, 3).await.unwrap();

    lab.resume(&replicas[0]).unwrap();
    wait_for_replica_state(&client, &replicas[0], ReplicaState::InUse).await;
    push_number(&client, 4).await.unwrap();
    assert_eq!(run_command::<u32>(&lab, &replicas[0], "LLEN list"), 5);
}

#[tokio::test]
async fn without_replicas_no_marker_or_wait_is_sent() {
    for sentinel_count in [0, 1] {
        let lab = build_slow_detection_lab(0).sentinels(sentinel_count).start().unwrap();
        let master = lab.master().unwrap();
        run_command::<()>(&lab, &master, "CONFIG RESETSTAT");
        let client = connect_until_ready(lab.config().unwrap()).await;
        push_number(&client, 0).await.unwrap();
        assert_eq!(["rpush", "wait"].map(|it| count_calls(&lab, &master, it)), [1, 0]);
    }
}

#[tokio::test]
async fn without_the_grants_reads_work_and_writes_fail_unsent() {
    let user = "user app on >secret resetchannels -@all +info ~* +get +rpush +multi +exec";
    let lab = Lab::builder()
        .replicas(1)
        .sentinels(1)
        .down_after(TEST_TIMEOUT)
        .node_config(user)
        .start()
        .unwrap();
    let client =
        connect_until_ready(lab.config().unwrap().username("app").password("secret")).await;
    let master = lab.master().unwrap();
    assert_eq!(client.send(Read::new(Cmd::get("key"))).await, Ok(None::<u32>));

    let mut lease = client.lease(Role::Master).await.unwrap();
    let errors = [
        push_number(&client, 0).await.unwrap_err(),
        lease.rpush("list", 0).await.unwrap_err().into(),
        parse_command("MULTI").exec_async(&mut lease).await.unwrap_err().into(),
    ];
    for error in errors {
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Auth, false));
        let text = error.to_string();
        assert!(
            text.contains("`+wait +publish &__durability__`")
                && text.contains("`durability=master`"),
            "{text}"
        );
    }
    assert_eq!(count_calls(&lab, &master, "rpush"), 0);

    push_number(&with_durability(&client, Durability::Master, TEST_TIMEOUT), 1).await.unwrap();
    run_command::<()>(&lab, &master, "ACL SETUSER app +wait +publish &__durability__");
    push_number(&client, 2).await.unwrap();
}

#[tokio::test]
async fn a_read_of_the_master_does_not_wait_behind_another_tasks_write() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let mut client = connect_until_ready(lab.config_with("max_lag=1m&timeout=30s").unwrap()).await;
    let pause = ReplicationPause::start(&lab, &lab.replicas().unwrap());
    let writer = client.clone();
    let write = tokio::spawn(async move { push_number(&writer, 0).await });

    wait_until("the write to execute", async || client.llen("list").await == Ok(1)).await;
    tokio::time::sleep(SHORT_TIMEOUT).await;
    assert!(!write.is_finished());
    drop(pause);
    write.await.unwrap().unwrap();
}
