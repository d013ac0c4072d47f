//! Connection setup: credentials, TLS, names and addresses, and misconfiguration errors.

mod acl;
mod addresses;
mod authority;
mod credentials;
mod diagnostics;
mod misconfiguration;
mod protocols;
mod redaction;
mod tls;

use std::time::Duration;

use actix_redis_sentinel::{
    Address, Client, Config, Error, Options, Read, ReadFrom, SentinelState, Write,
    redis::{Cmd, cmd},
    testing::Lab,
};

use crate::support::{query_server, run_command, wait_until_with_timeout};

const SETUP_TIMEOUT: Duration = Duration::from_secs(30);

/// The lab's addresses, with none of its passwords or TLS settings.
fn build_bare_config(lab: &Lab) -> Config {
    Config::new(lab.master_name(), lab.sentinels())
}

async fn wait_for_setup(description: &str, condition: impl AsyncFnMut() -> bool) {
    wait_until_with_timeout(description, SETUP_TIMEOUT, condition).await;
}

async fn set_value(client: &Client, value: &str) -> Result<(), Error> {
    client.send(Write::new(Cmd::set("app:key", value))).await
}

/// Asserts that the client can use the master, a replica and every sentinel.
async fn assert_serves(client: &Client) {
    let value = rand::random::<u64>().to_string();
    wait_for_setup("a write", async || set_value(client, &value).await.is_ok()).await;
    let on_a_replica = Options::new().read_from(ReadFrom::ReplicasOnly).timeout(SETUP_TIMEOUT);
    let read = client.send::<String>(Read::new(Cmd::get("app:key")).with(on_a_replica));
    assert_eq!(read.await.unwrap(), value);
    wait_for_setup("every sentinel", async || {
        let topology = client.topology();
        let mut states = topology.sentinels().iter().map(|sentinel| sentinel.state());
        states.all(|state| *state == SentinelState::Connected)
    })
    .await;
}

async fn assert_connects(config: Config) -> Client {
    let client = Client::connect(config).await.unwrap();
    assert_serves(&client).await;
    client
}

fn list_servers(lab: &Lab) -> Vec<Address> {
    [lab.nodes(), lab.sentinels()].concat()
}

/// The `CLIENT LIST` lines of the connections with this name.
fn list_connections(lab: &Lab, server: &Address, name: &str) -> Vec<String> {
    let list: String = query_server(lab, server, cmd("CLIENT").arg("LIST")).unwrap();
    list.lines().filter(|line| line.contains(&format!(" name={name} "))).map(Into::into).collect()
}

/// Kills the client's connections on every server, and waits for it to reconnect to each.
async fn assert_reconnects(lab: &Lab, client: &Client) {
    let get_newest_id = |server| query_server::<u64>(lab, server, cmd("CLIENT").arg("ID")).unwrap();
    let id = |line: &String| line[3..line.find(' ').unwrap()].parse::<u64>().unwrap();
    for server in &list_servers(lab) {
        let before = get_newest_id(server);
        run_command::<()>(lab, server, "CLIENT KILL USER default");
        wait_for_setup("a new connection", async || {
            list_connections(lab, server, "app").iter().any(|line| id(line) > before)
        })
        .await;
    }
    assert_serves(client).await;
}
