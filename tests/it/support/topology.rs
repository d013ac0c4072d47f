//! Helpers that connect a client to a lab, and wait for changes in its topology.

use std::{
    fmt,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Address, Client, Config, Event, Health, Replica, SentinelState, Write,
    redis::Cmd,
    testing::{Lab, Proxy},
};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::timeout_at;

use super::{run_command, wait_until_with_timeout};

pub(crate) const TOPOLOGY_TIMEOUT: Duration = Duration::from_secs(40);

/// Connects with `options`, a URL query string. Replicas may not be in use yet.
pub(crate) async fn connect_with_options(lab: &Lab, options: &str) -> Client {
    Client::connect(lab.config_with(options).unwrap()).await.unwrap()
}

/// Connects, and waits until every node and sentinel is in use, and no replica is on probation.
pub(crate) async fn connect_until_ready(config: Config) -> Client {
    let client = Client::connect(config).await.unwrap();
    wait_for_client(&client, || {
        client.health() == Health::Ready
            && !has_replica_on_probation(&client)
            && client
                .topology()
                .sentinels()
                .iter()
                .all(|it| *it.state() == SentinelState::Connected)
    })
    .await;
    client
}

pub(crate) fn has_replica_on_probation(client: &Client) -> bool {
    client.topology().replicas().iter().any(Replica::is_on_probation)
}

/// Returns a configuration that lists only `sentinels`.
pub(crate) fn build_config(lab: &Lab, sentinels: &[Address]) -> Config {
    Config::new(lab.master_name(), sentinels)
}

/// Routes the connections to each of `servers` through a proxy.
pub(crate) fn route_through_proxies(config: Config, servers: &[Address]) -> (Config, Vec<Proxy>) {
    let proxies: Vec<_> = servers.iter().map(|server| Proxy::start(server).unwrap()).collect();
    let map = |config: Config, proxy: &Proxy| config.address_map(proxy.target(), proxy.address());
    (proxies.iter().fold(config, map), proxies)
}

/// Polls `condition` until it is true, and returns the elapsed time.
pub(crate) async fn wait_for_client(
    client: &Client,
    mut condition: impl FnMut() -> bool,
) -> Duration {
    let started = Instant::now();
    let description = fmt::from_fn(|f| write!(f, "a condition on {:#?}", client.topology()));
    wait_until_with_timeout(description, TOPOLOGY_TIMEOUT, async || condition()).await;
    started.elapsed()
}

pub(crate) async fn wait_for_master(client: &Client, master: &Address) {
    wait_for_client(client, || client.topology().master() == Some(master)).await;
}

pub(crate) fn list_connected_sentinels(client: &Client) -> Vec<Address> {
    let topology = client.topology();
    let connected =
        topology.sentinels().iter().filter(|it| *it.state() == SentinelState::Connected);
    connected.map(|sentinel| sentinel.address().clone()).collect()
}

/// Skips events up to and including this one.
pub(crate) async fn wait_for_event(
    events: &mut (impl Stream<Item = Event> + Unpin),
    expected: Event,
) {
    let (mut seen, deadline) = (Vec::new(), Instant::now() + TOPOLOGY_TIMEOUT);
    while seen.last() != Some(&expected) {
        match timeout_at(deadline.into(), events.next()).await {
            Ok(Some(event)) => seen.push(event),
            _ => panic!("no {expected:?} among {seen:?}"),
        }
    }
}

/// Drains pending events, and returns those about the master or the write pause.
pub(crate) fn drain_master_events(events: &mut (impl Stream<Item = Event> + Unpin)) -> Vec<Event> {
    use Event::{HoldBegan, HoldEnded, MasterChanged, MasterRestarted};
    std::iter::from_fn(|| tokio::task::unconstrained(events.next()).now_or_never()?)
        .filter(|it| {
            matches!(it, MasterChanged { .. } | MasterRestarted(_) | HoldBegan | HoldEnded)
        })
        .collect()
}

/// Asserts that the client's writes arrive at `master`.
pub(crate) async fn assert_writes_reach(client: &Client, lab: &Lab, master: &Address) {
    wait_for_master(client, master).await;
    let token = rand::random::<u64>();
    client.send::<()>(Write::new(Cmd::set("token", token))).await.unwrap();
    assert_eq!(run_command::<u64>(lab, master, "GET token"), token);
}

/// Waits until `old` is no longer the client's master, and asserts that health is never `Down`.
pub(crate) async fn wait_for_switch_without_outage(client: &Client, old: &Address) {
    wait_for_client(client, || {
        assert!(!matches!(client.health(), Health::Down(_)), "{:?}", client.health());
        client.topology().master() != Some(old)
    })
    .await;
}
