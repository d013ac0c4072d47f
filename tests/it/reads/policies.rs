//! Read routing in a healthy deployment.

use std::{
    slice,
    sync::{Arc, Mutex},
    time::Duration,
};

use actix_redis_sentinel::{
    Client, ErrorKind, Health, Options, Read, ReadFrom, ReplicaState, Write,
    redis::{AsyncTypedCommands, Cmd},
};
use futures_util::future::join_all;

use super::seed_and_connect;
use crate::support::{
    count_calls,
    nodes::{
        PortReply, ReplicationPause, build_slow_detection_lab, read_with_port,
        wait_for_read_distribution, wait_for_replica_state, with_port_query,
    },
    parse_command, run_command,
    topology::{connect_until_ready, route_through_proxies},
    wait_until,
};

fn with_read_from(client: &Client, policy: ReadFrom) -> Client {
    client.with(Options::new().read_from(policy))
}

/// The port of the node that serves a command sent through the redis crate's traits.
async fn get_port_through_traits(client: &Client, line: &str) -> u16 {
    with_port_query(line).query_async::<((), PortReply)>(&mut client.clone()).await.unwrap().1.1
}

#[actix_rt::test]
async fn equal_replicas_get_equal_shares_unless_the_master_is_requested() {
    let lab = build_slow_detection_lab(3).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let replicas = lab.replicas().unwrap();
    wait_for_read_distribution(&client, &replicas).await;
    for policy in [ReadFrom::Replicas, ReadFrom::Random, ReadFrom::ReplicasOnly] {
        wait_for_read_distribution(&with_read_from(&client, policy), &replicas).await;
    }

    let master = lab.master().unwrap().port();
    assert_eq!(
        read_with_port::<()>(&with_read_from(&client, ReadFrom::Master), "GET key").await.1,
        master
    );
    let message =
        Read::new(with_port_query("GET key")).with(Options::new().read_from(ReadFrom::Master));
    let reply = with_read_from(&client, ReadFrom::ReplicasOnly).send::<((), PortReply)>(message);
    assert_eq!(reply.await.unwrap().1.1, master, "a message's options come before its handle's");
}

#[tokio::test]
async fn slow_replica_gets_fewer_reads_and_is_not_the_nearest() {
    const DELAY: Duration = Duration::from_millis(25);
    let lab = build_slow_detection_lab(2).start().unwrap();
    let replicas = lab.replicas().unwrap();
    let (config, proxies) = route_through_proxies(lab.config().unwrap(), &replicas[..1]);
    proxies[0].delay_replies(DELAY);
    let client = connect_until_ready(config).await;

    wait_until("the slow replica to get under a fifth", async || {
        let callers = (0..8).map(async |_| {
            let mut ports = Vec::new();
            for _ in 0..50 {
                ports.push(read_with_port::<()>(&client, "GET key").await.1);
            }
            ports
        });
        let ports = join_all(callers).await.concat();
        let share =
            |replica: usize| ports.iter().filter(|it| **it == replicas[replica].port()).count();
        (1..share(1) / 4).contains(&share(0))
    })
    .await;
    wait_for_read_distribution(&with_read_from(&client, ReadFrom::Nearest), &replicas[1..]).await;

    wait_until("the round trips to distinguish the replicas", async || {
        client.topology().replicas().iter().all(|replica| {
            (replica.round_trip().unwrap() >= DELAY) == (*replica.address() == replicas[0])
        })
    })
    .await;
}

#[tokio::test]
async fn callback_chooses_among_sufficiently_fresh_replicas() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    let offered = Arc::new(Mutex::new(Vec::new()));
    let (seen, preferred) = (Arc::clone(&offered), replicas[0].clone());
    let config = lab.config_with("max_lag=1m&durability=master").unwrap().replica_choice(
        move |candidates| {
            *seen.lock().unwrap() = candidates.iter().map(|it| it.address.clone()).collect();
            candidates.iter().position(|it| *it.address == preferred)
        },
    );
    let client = connect_until_ready(config).await;
    wait_for_read_distribution(&client, &replicas[..1]).await;

    let _pause = ReplicationPause::start(&lab, &replicas[..1]);
    client.send::<()>(Write::new(Cmd::set("key", 1))).await.unwrap();
    wait_until("the other replica alone to be offered", async || {
        assert_eq!(read_with_port(&client, "GET key").await, (1, master.port()));
        *offered.lock().unwrap() == replicas[1..]
    })
    .await;
}

#[tokio::test]
async fn panicking_callback_routes_the_read_to_the_master() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client =
        connect_until_ready(lab.config().unwrap().replica_choice(|_| panic!("a bug in the app")))
            .await;
    client.addr().send(Read::new(parse_command("GET key"))).await.unwrap().unwrap();
    assert_eq!(read_with_port::<()>(&client, "GET key").await.1, lab.master().unwrap().port());
}

#[actix_rt::test]
async fn pipelined_reads_stay_batched_and_are_balanced() {
    const READ_COUNT: usize = 3000;
    let lab = build_slow_detection_lab(3).node_config("replica-read-only no").start().unwrap();
    let client = seed_and_connect(&lab, "max_lag=1m").await;
    let replicas = lab.replicas().unwrap();
    for replica in &replicas {
        run_command::<()>(&lab, replica, &format!("SET port {}", replica.port()));
    }

    // One burst has only a dozen random selections.
    wait_until("a burst in long runs and fair shares", async || {
        let reads =
            (0..READ_COUNT).map(|_| client.send::<Option<u16>>(Read::new(Cmd::get("port"))));
        let ports = Vec::from_iter(join_all(reads).await.into_iter().map(Result::unwrap));
        let get_share = |port| ports.iter().filter(|it| **it == Some(port)).count();
        ports.chunk_by(PartialEq::eq).count() < READ_COUNT / 10
            && replicas.iter().all(|replica| get_share(replica.port()) > READ_COUNT / 4)
    })
    .await;
}

#[tokio::test]
async fn with_no_replicas_the_master_serves() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    for policy in [ReadFrom::Replicas, ReadFrom::Random, ReadFrom::Nearest] {
        let served = read_with_port(&with_read_from(&client, policy), "GET key").await;
        assert_eq!(served, ("value".to_owned(), lab.master().unwrap().port()));
    }
    assert_eq!(client.health(), Health::Ready);
}

#[tokio::test]
async fn with_all_replicas_down_the_master_serves_and_replicas_only_waits() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    wait_for_read_distribution(&client, &replicas).await;
    replicas.iter().for_each(|replica| lab.kill(replica).unwrap());
    wait_for_read_distribution(&client, slice::from_ref(&master)).await;

    let strict = with_read_from(&client, ReadFrom::ReplicasOnly);
    let build_read =
        |timeout| Read::new(with_port_query("GET key")).with(Options::new().timeout(timeout));
    let error = strict.send::<()>(build_read(Duration::from_millis(200))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains("no replica was eligible"), "{error}");

    let pending_read = strict.send::<(String, PortReply)>(build_read(Duration::from_secs(60)));
    lab.restart(&replicas[0]).unwrap();
    let (value, (_, port)) = pending_read.await.unwrap();
    assert_eq!((&*value, port), ("value", replicas[0].port()));
}

#[tokio::test]
async fn read_from_routes_redis_trait_calls_by_command() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let mut plain = seed_and_connect(&lab, "").await;
    let (master, replica) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    assert_eq!(plain.get("key").await.unwrap().unwrap(), "value");
    assert_eq!([count_calls(&lab, &master, "get"), count_calls(&lab, &replica, "get")], [1, 0]);

    let mut split = seed_and_connect(&lab, "read_from=replicas_only").await;
    split.set("other", "written").await.unwrap();
    assert_eq!(split.get("other").await.unwrap().unwrap(), "written");
    assert_eq!([count_calls(&lab, &master, "get"), count_calls(&lab, &replica, "get")], [1, 1]);

    for line in ["MGET key other", "DBSIZE", "XREAD STREAMS stream 0"] {
        assert_eq!(get_port_through_traits(&split, line).await, replica.port(), "{line}");
    }
    for line in ["GETEX key", "SORT list", "PUBLISH channel text", "EVAL return 0", "PING"] {
        assert_eq!(get_port_through_traits(&split, line).await, master.port(), "{line}");
    }
}

#[tokio::test]
async fn unclassified_command_goes_to_the_master_unless_sent_as_a_read() {
    let lab = build_slow_detection_lab(1)
        .node_config("rename-command COMMAND HIDDEN")
        .node_config("rename-command STRLEN MODULE.LEN")
        .start()
        .unwrap();
    let client = seed_and_connect(&lab, "read_from=replicas_only").await;
    assert_eq!(
        get_port_through_traits(&client, "MODULE.LEN key").await,
        lab.master().unwrap().port()
    );
    assert_eq!(
        read_with_port(&client, "MODULE.LEN key").await,
        (5, lab.replicas().unwrap()[0].port())
    );
}

#[tokio::test]
async fn read_containing_a_write_is_rejected_unsent() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    for read in [Read::new(parse_command("DEL key")), Read::new(with_port_query("DEL key"))] {
        let error = client.send::<()>(read).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::Unsupported, false));
        assert!(error.to_string().contains("DEL writes"), "{error}");
    }
    assert_eq!(count_calls(&lab, &lab.master().unwrap(), "del"), 0);
}

#[tokio::test]
async fn master_serves_reads_while_the_probe_is_denied() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "").await;
    let (master, replicas) = (lab.master().unwrap(), lab.replicas().unwrap());
    for node in lab.nodes() {
        run_command::<()>(&lab, &node, "ACL SETUSER default -info");
        wait_for_replica_state(&client, &replicas[0], ReplicaState::ProbeDenied).await;
        assert_eq!(read_with_port(&client, "GET key").await, ("value".to_owned(), master.port()));
        run_command::<()>(&lab, &node, "ACL SETUSER default +info");
        wait_for_read_distribution(&client, &replicas).await;
    }
}
