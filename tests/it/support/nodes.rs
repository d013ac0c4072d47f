//! Helpers that identify the node that served a call, and that control node state.

use std::collections::BTreeMap;

use actix_redis_sentinel::{
    Address, Client, Read, ReadFrom, ReplicaState,
    redis::{Cmd, FromRedisValue, InfoDict, Pipeline, pipe},
    testing::{Lab, LabBuilder},
};

use super::{TEST_TIMEOUT, count_calls, parse_command, run_command, wait_until, with_test_timeout};

/// The reply to [`build_port_query`].
pub(crate) type PortReply = (String, u16);

/// A lab with one sentinel and `down-after-milliseconds` of `TEST_TIMEOUT`, so that the client must
/// detect node failures itself.
pub(crate) fn build_slow_detection_lab(replicas: usize) -> LabBuilder {
    Lab::builder().replicas(replicas).sentinels(1).down_after(TEST_TIMEOUT)
}

/// A lab with one master and no sentinel, and the master's address.
pub(crate) fn start_standalone_server() -> (Lab, Address) {
    start_with_master(build_slow_detection_lab(0).sentinels(0))
}

/// A lab with one master and one sentinel, and the master's address.
pub(crate) fn start_single_master() -> (Lab, Address) {
    start_with_master(build_slow_detection_lab(0))
}

fn start_with_master(builder: LabBuilder) -> (Lab, Address) {
    let lab = builder.start().unwrap();
    let master = lab.master().unwrap();
    (lab, master)
}

/// Sets `down-after-milliseconds` to 1000 in a [`build_slow_detection_lab`].
pub(crate) fn enable_fast_detection(lab: &Lab) {
    let line = format!("SENTINEL SET {} down-after-milliseconds 1000", lab.master_name());
    run_command::<()>(lab, &lab.sentinels()[0], &line);
}

/// Kills the master of a [`build_slow_detection_lab`], and returns the new master.
pub(crate) fn kill_master(lab: &Lab) -> Address {
    lab.settle_now().unwrap();
    let old = lab.master().unwrap();
    enable_fast_detection(lab);
    lab.kill(&old).unwrap();
    lab.wait_for_new_master(&old).unwrap()
}

/// Pauses replication on replicas until dropped. They still serve reads.
pub(crate) struct ReplicationPause<'a>(&'a Lab, Vec<Address>);

impl<'a> ReplicationPause<'a> {
    pub(crate) fn start(lab: &'a Lab, replicas: &[Address]) -> Self {
        replicas.iter().for_each(|replica| run_command(lab, replica, "CLIENT PAUSE 60000 WRITE"));
        Self(lab, replicas.to_vec())
    }
}

impl Drop for ReplicationPause<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|replica| run_command(self.0, replica, "CLIENT UNPAUSE"));
    }
}

/// A keyless read-only command, so it does not affect the routing of a pipeline.
pub(crate) fn build_port_query() -> Cmd {
    parse_command("CONFIG GET port")
}

/// A pipeline of the command in `line`, followed by [`build_port_query`].
pub(crate) fn with_port_query(line: &str) -> Pipeline {
    pipe().add_command(parse_command(line)).add_command(build_port_query()).clone()
}

/// Sends a `Read`, and returns its reply and the port of the node that served it.
pub(crate) async fn read_with_port<T: FromRedisValue>(client: &Client, line: &str) -> (T, u16) {
    let (reply, (_, port)): (T, PortReply) =
        client.send(Read::new(with_port_query(line))).await.unwrap();
    (reply, port)
}

/// Waits until exactly `nodes` serve the reads of `key`, in about equal shares, for several
/// consecutive samples. Every read in the meantime must return the master's value.
pub(crate) async fn wait_for_read_distribution(client: &Client, nodes: &[Address]) {
    const READ_COUNT: usize = 200;
    const SAMPLE_COUNT: usize = 3;
    let on_master = client.with(with_test_timeout().read_from(ReadFrom::Master));
    let (expected, _): (Option<String>, _) = read_with_port(&on_master, "GET key").await;
    let mut consecutive_matches = 0;
    wait_until(&format!("reads to be shared by {nodes:?}"), async || {
        let mut shares = BTreeMap::<u16, usize>::new();
        for _ in 0..READ_COUNT {
            let (actual, port): (Option<String>, _) = read_with_port(client, "GET key").await;
            assert_eq!(actual, expected, "stale read from port {port}");
            *shares.entry(port).or_default() += 1;
        }
        let is_fair = |share: &usize| share * nodes.len() > READ_COUNT * 9 / 10;
        let is_match = shares.len() == nodes.len()
            && nodes.iter().all(|node| shares.get(&node.port()).is_some_and(is_fair));
        consecutive_matches = if is_match { consecutive_matches + 1 } else { 0 };
        consecutive_matches == SAMPLE_COUNT
    })
    .await;
}

pub(crate) async fn wait_for_replica_state(
    client: &Client,
    replica: &Address,
    state: ReplicaState,
) {
    wait_until(&format!("{replica} to be {state}"), async || {
        client.topology().replicas().iter().any(|it| it.address() == replica && it.state() == state)
    })
    .await;
}

/// Waits until exactly this many connections are blocked on a node.
pub(crate) async fn wait_for_blocked_clients(lab: &Lab, node: &Address, count: usize) {
    wait_until(&format!("{count} blocked connections"), async || {
        run_command::<InfoDict>(lab, node, "INFO clients").get("blocked_clients") == Some(count)
    })
    .await;
}

pub(crate) fn has_connection(lab: &Lab, node: &Address, id: u64) -> bool {
    !run_command::<String>(lab, node, &format!("CLIENT LIST ID {id}")).is_empty()
}

/// The client's probes send `WAIT` too, so earlier calls do not count.
pub(crate) async fn wait_for_repeated_barrier(lab: &Lab, master: &Address) {
    let min_count = count_calls(lab, master, "wait") + 4;
    wait_until("a repeated WAIT", async || count_calls(lab, master, "wait") >= min_count).await;
}
