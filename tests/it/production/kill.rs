//! `SCRIPT KILL` and `FUNCTION KILL`, and new connections, on a node that replies `BUSY`.

use actix_redis_sentinel::{Client, ErrorKind, Read, ReadFrom, Write, testing::Lab};

use super::{build_eval, load_function, start_busy_script, supports_functions, wait_until_busy};
use crate::support::{
    TEST_TIMEOUT,
    nodes::build_slow_detection_lab,
    parse_command, run_command,
    standalone::{build_append, build_write},
    topology::connect_until_ready,
    wait_until, with_test_timeout, with_timeout_ms,
};

const INFINITE_LOOP: &str = "while true do end";

fn start_lab(replica_count: usize) -> Lab {
    build_slow_detection_lab(replica_count).node_config("lua-time-limit 10").start().unwrap()
}

fn build_kill(line: &str) -> Write {
    build_write(line).with(with_timeout_ms(10_000))
}

#[actix_rt::test]
async fn kill_overtakes_the_script_and_the_writes_that_wait_for_it() {
    let lab = start_lab(0);
    let config = lab.config().unwrap().database(3).timeout(TEST_TIMEOUT);
    let client = connect_until_ready(config).await;
    let script = client.send::<()>(Write::new(build_eval(INFINITE_LOOP)));
    wait_until_busy(&lab, &lab.master().unwrap()).await;
    let writes = Vec::from_iter((0..10).map(|entry| client.send::<u32>(build_append(entry))));

    client.send::<()>(build_kill("SCRIPT KILL")).await.unwrap();
    assert_eq!(script.await.unwrap_err().kind(), ErrorKind::Server);
    for (length, write) in (1..).zip(writes) {
        assert_eq!(write.await, Ok(length));
    }
    let error = client.send::<()>(build_kill("SCRIPT KILL")).await.unwrap_err();
    assert_eq!(error.code(), Some("NOTBUSY"));
}

#[actix_rt::test]
async fn client_created_while_the_master_is_busy_kills_a_script_or_function() {
    let lab = start_lab(0);
    let mut cases = vec![(build_eval(INFINITE_LOOP), "SCRIPT KILL", "FUNCTION KILL")];
    if supports_functions(&lab) {
        load_function(&lab, INFINITE_LOOP);
        cases.push((parse_command("FCALL run 0"), "FUNCTION KILL", "SCRIPT KILL"));
    }
    for ((script, kill, other_kill), database) in cases.iter().flat_map(|it| [(it, 0), (it, 3)]) {
        start_busy_script(&lab, &lab.master().unwrap(), script).await;
        let client = Client::connect(lab.config().unwrap().database(database)).await.unwrap();
        let write = client.send::<()>(build_append(0).with(with_test_timeout()));

        let error = client.send::<()>(build_kill(other_kill)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Server, "{error}");
        client.send::<()>(build_kill(kill)).await.unwrap();
        write.await.unwrap();
    }
}

#[actix_rt::test]
async fn kill_reaches_a_script_that_a_read_runs_on_a_replica() {
    let lab = start_lab(1);
    let client = connect_until_ready(lab.config().unwrap().database(3)).await;
    let options = with_test_timeout().read_from(ReadFrom::ReplicasOnly);
    let script = client.send::<()>(Read::new(build_eval(INFINITE_LOOP)).with(options));
    wait_until_busy(&lab, &lab.replicas().unwrap()[0]).await;

    client.send::<()>(build_kill("SCRIPT KILL")).await.unwrap();
    assert_eq!(script.await.unwrap_err().kind(), ErrorKind::Server);
}

#[actix_rt::test]
async fn busy_master_never_causes_a_write_to_the_wrong_database() {
    let lab = start_lab(0);
    let node = lab.master().unwrap();
    start_busy_script(&lab, &node, &build_eval(INFINITE_LOOP)).await;
    let client = Client::connect(lab.config().unwrap().database(3)).await.unwrap();
    wait_until("a write to fail with BUSY", async || {
        let write = build_write("SET key 1").with(with_timeout_ms(200));
        // A write whose retry is in flight at its timeout has an unknown outcome.
        let error = client.send::<()>(write).await.unwrap_err();
        error.to_string().contains("BUSY") && !error.may_have_executed()
    })
    .await;

    run_command::<()>(&lab, &node, "SCRIPT KILL");
    let write = build_write("SET key 1").with(with_test_timeout());
    client.send::<()>(write).await.unwrap();
    let keyspace: String = run_command(&lab, &node, "INFO keyspace");
    assert!(keyspace.contains("db3:keys=1") && !keyspace.contains("db0"), "{keyspace}");
}
