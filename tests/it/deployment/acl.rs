//! The ACL grants in the manual are sufficient, verbatim.

use actix_redis_sentinel::{
    Client, Config, Durability, Options, Read, ReplicaState, Role, Write,
    redis::{self, Cmd, Value, cmd},
    testing::Lab,
};
use log::Level;

use super::{
    assert_connects, build_bare_config, list_servers, run_command, set_value, wait_for_setup,
};
use crate::support::{
    nodes::build_slow_detection_lab,
    query_server,
    subprocess::{run_in_subprocess, take_log},
};

const MANUAL: &str = include_str!("../../../docs/configuration.md");

fn find_user_line(user: &str) -> &'static str {
    MANUAL.lines().find(|line| line.starts_with(&format!("user {user} on "))).unwrap()
}

/// The grants in the row of the manual's table that starts with `feature`.
fn find_grants(feature: &str) -> String {
    let (_, table) = MANUAL.split_once("| To use | Also grant |").unwrap();
    let row = table.lines().find(|row| row.starts_with(&format!("| {feature}"))).unwrap();
    row.rsplit('`').nth(1).unwrap().replace(r"\|", "|")
}

fn start_restricted_lab() -> (Lab, Config) {
    let lab = build_slow_detection_lab(1)
        .node_config("user default off")
        .node_config(find_user_line("app"))
        .sentinel_config("user default off")
        .sentinel_config(find_user_line("app-sentinel"))
        .start()
        .unwrap();
    let config = build_bare_config(&lab)
        .client_name("app")
        .username("app")
        .password("app-secret")
        .sentinel_username("app-sentinel")
        .sentinel_password("sentinel-secret");
    (lab, config)
}

fn assert_nothing_was_denied(lab: &Lab) {
    for server in list_servers(lab) {
        let mut denials: Vec<Value> = query_server(lab, &server, cmd("ACL").arg("LOG")).unwrap();
        denials.retain(|denial| format!("{denial:?}").contains("name=app"));
        assert!(denials.is_empty(), "{server}: {denials:?}");
    }
}

#[actix_rt::test]
async fn minimal_grants_work_through_a_failover() {
    let (lab, config) = start_restricted_lab();
    let client = assert_connects(config).await;
    let new_master = lab.fail_over().unwrap();
    wait_for_setup("the new master", async || client.topology().master() == Some(&new_master))
        .await;
    set_value(&client, "after").await.unwrap();
    assert_nothing_was_denied(&lab);
}

#[actix_rt::test]
async fn minimal_grants_list_the_monitored_master_names() {
    let (lab, _) = start_restricted_lab();
    let config = Config::new("misspelt", lab.sentinels()).sentinel_username("app-sentinel");
    let error = Client::connect(config.sentinel_password("sentinel-secret")).await.unwrap_err();
    assert!(error.to_string().contains(lab.master_name()), "{error}");
}

/// Returns a client whose user has the minimal grants plus the manual's grants for `feature`.
async fn connect_with_grants(feature: &str, adjust: fn(Config) -> Config) -> (Lab, Client) {
    let (lab, config) = start_restricted_lab();
    for node in lab.nodes() {
        run_command::<()>(&lab, &node, &format!("ACL SETUSER app {}", find_grants(feature)));
    }
    let client = assert_connects(adjust(config)).await;
    (lab, client)
}

#[actix_rt::test]
async fn database_grants_are_sufficient() {
    let (lab, _client) = connect_with_grants("A `database`", |config| config.database(2)).await;
    assert_nothing_was_denied(&lab);
}

#[actix_rt::test]
async fn minimal_grants_are_sufficient_for_durability_all() {
    let (lab, config) = start_restricted_lab();
    let client = assert_connects(config).await;
    let durable = Options::new().durability(Durability::All);
    client.send::<()>(Write::new(Cmd::set("app:key", 1)).with(durable)).await.unwrap();
    assert_nothing_was_denied(&lab);
}

#[actix_rt::test]
async fn minimal_grants_are_sufficient_for_blocking_commands() {
    let (lab, config) = start_restricted_lab();
    let client = assert_connects(config).await;
    let master = lab.master().unwrap();
    run_command::<()>(&lab, &master, "ACL SETUSER app +blpop");
    run_command::<()>(&lab, &master, "RPUSH app:jobs 1");
    client.send::<()>(Write::new(Cmd::blpop("app:jobs", 0.0))).await.unwrap();
    assert_nothing_was_denied(&lab);
}

#[actix_rt::test]
async fn script_grants_are_sufficient() {
    let (lab, mut client) = connect_with_grants("`redis::Script`", |config| config).await;
    let seven: i64 = redis::Script::new("return 7").invoke_async(&mut client).await.unwrap();
    assert_eq!(seven, 7);
    assert_nothing_was_denied(&lab);
}

#[actix_rt::test]
async fn transaction_grants_are_sufficient() {
    let (lab, client) = connect_with_grants("Transactions", |config| config).await;
    let lease = client.lease(Role::Master).await.unwrap();
    let body = async |mut lease, mut pipeline: redis::Pipeline| {
        pipeline.set("app:key", 1).query_async::<Option<()>>(&mut lease).await
    };
    redis::aio::transaction_async(lease, &["app:key"], body).await.unwrap();
    let mut lease = client.lease(Role::Master).await.unwrap();
    for name in ["MULTI", "DISCARD"] {
        cmd(name).exec_async(&mut lease).await.unwrap();
    }
    assert_nothing_was_denied(&lab);
}

#[actix_rt::test]
async fn subscriber_grants_are_sufficient() {
    let (lab, client) = connect_with_grants("`Client::subscriber`", |config| config).await;
    let (subscriptions, _notices) = client.subscriber().await.unwrap();
    subscriptions.subscribe("app:news").await.unwrap();
    subscriptions.psubscribe("app:*").await.unwrap();
    subscriptions.unsubscribe("app:news").await.unwrap();
    subscriptions.punsubscribe("app:*").await.unwrap();
    assert_nothing_was_denied(&lab);
}

#[test]
fn without_info_reads_go_to_the_master_and_one_warning_names_the_grant() {
    run_in_subprocess(async || {
        let (lab, config) = start_restricted_lab();
        for node in lab.nodes() {
            run_command::<()>(&lab, &node, "ACL SETUSER app -info");
        }
        let client = Client::connect(config.durability(Durability::Master)).await.unwrap();
        wait_for_setup("the ProbeDenied state", async || {
            client.topology().replicas().iter().any(|it| it.state() == ReplicaState::ProbeDenied)
        })
        .await;
        set_value(&client, "value").await.unwrap();
        assert_eq!(client.send::<String>(Read::new(Cmd::get("app:key"))).await.unwrap(), "value");
        client.shutdown().await;
        let warnings = take_log(Level::Warn);
        assert!(matches!(&warnings[..], [only] if only.contains("+info")), "{warnings:#?}");
    });
}
