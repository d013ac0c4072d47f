//! Host names, IPv6 and the address map.

use std::{fs, net::SocketAddr, time::Duration};

use actix_redis_sentinel::{
    Address, Client, Config,
    testing::{Lab, Proxy},
};
use tokio::net::{TcpListener, TcpStream};

use super::{
    assert_connects, assert_serves, authority::CertificateAuthority, build_bare_config,
    run_command, set_value, wait_for_setup,
};
use crate::support::{nodes::build_slow_detection_lab, subprocess::run_with_launcher};

async fn assert_follows_a_failover(lab: &Lab) {
    let client = assert_connects(lab.config().unwrap()).await;
    assert_eq!(client.topology().master(), Some(&lab.master().unwrap()));
    let new_master = lab.fail_over().unwrap();
    wait_for_setup("the new master", async || client.topology().master() == Some(&new_master))
        .await;
    set_value(&client, "after").await.unwrap();
}

#[actix_rt::test]
async fn announced_host_names_work() {
    let lab = build_slow_detection_lab(1).announce_hostnames().start().unwrap();
    assert_eq!(lab.master().unwrap().host(), "localhost");
    assert_follows_a_failover(&lab).await;
}

#[actix_rt::test]
async fn ipv6_works() {
    let lab = build_slow_detection_lab(1).ipv6().start().unwrap();
    assert!(lab.url().contains("//[::1]:"));
    assert_follows_a_failover(&lab).await;
}

/// Forwards connections from `listen_address` to `target`.
async fn forward_port(listen_address: &str, target: &Address) -> SocketAddr {
    let (listener, target) = (TcpListener::bind(listen_address).await.unwrap(), target.to_string());
    let address = listener.local_addr().unwrap();
    actix_rt::spawn(async move {
        while let Ok((mut inbound, _)) = listener.accept().await {
            let Ok(mut outbound) = TcpStream::connect(&target).await else { continue };
            actix_rt::spawn(async move {
                tokio::io::copy_bidirectional(&mut inbound, &mut outbound).await
            });
        }
    });
    address
}

#[actix_rt::test]
async fn address_map_reaches_a_master_announced_at_another_address() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let (master, sentinel) = (lab.master().unwrap(), &lab.sentinels()[0]);
    // A killed server's port stays reserved, so connections to it are refused.
    let announced = lab.add_replica().unwrap();
    lab.kill(&announced).unwrap();
    run_command::<()>(
        &lab,
        sentinel,
        &format!("SENTINEL MONITOR nat 127.0.0.1 {} 1", announced.port()),
    );
    let url = format!("redis+sentinel://{sentinel}/nat");

    let unmapped = url.parse::<Config>().unwrap().timeout(Duration::from_secs(2));
    let error = Client::connect(unmapped).await.unwrap_err().to_string();
    assert!(error.contains(&announced.to_string()) && error.contains("`address_map`"), "{error}");

    let mapped = format!("{url}?address_map={announced}={master}").parse().unwrap();
    let client = Client::connect(mapped).await.unwrap();
    set_value(&client, "value").await.unwrap();
    assert_eq!(client.topology().master(), Some(&announced));
}

#[actix_rt::test]
async fn address_map_applies_to_replicas_and_discovered_sentinels() {
    let lab = build_slow_detection_lab(1).sentinels(2).start().unwrap();
    let [replica, discovered] = [lab.replicas().unwrap().remove(0), lab.sentinels().remove(1)];
    let [to_replica, to_discovered] =
        [&replica, &discovered].map(|server| Proxy::start(server).unwrap());
    let via_callback = to_discovered.address().clone();
    let config = Config::new(lab.master_name(), &lab.sentinels()[..1])
        .address_map(&replica, to_replica.address())
        .address_mapper(move |announced| (*announced == discovered).then(|| via_callback.clone()));
    let _client = assert_connects(config).await;
    wait_for_setup("both proxies to be used", async || {
        to_replica.open() > 0 && to_discovered.open() > 0
    })
    .await;
}

#[actix_rt::test]
async fn replica_is_not_accepted_as_the_master() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let config =
        build_bare_config(&lab).address_map(lab.master().unwrap(), &lab.replicas().unwrap()[0]);
    let error = Client::connect(config.timeout(Duration::from_secs(2))).await.unwrap_err();
    assert!(error.to_string().contains("not a master"), "{error}");
}

/// Runs `body` in a mount namespace with a private `/etc/hosts`.
fn run_with_private_hosts_file(body: impl AsyncFnOnce()) {
    let hosts = tempfile::NamedTempFile::new().unwrap();
    let script = r#"mount --bind "$0" /etc/hosts && HOSTS_FILE="$0" exec "$@""#;
    let path = hosts.path().to_str().unwrap();
    run_with_launcher(&["unshare", "--map-root-user", "--mount", "sh", "-c", script, path], body);
}

fn set_host_addresses(ips: &[&str]) {
    let lines: Vec<_> = ips.iter().map(|ip| format!("{ip} redis.test\n")).collect();
    fs::write(std::env::var("HOSTS_FILE").unwrap(), lines.concat()).unwrap();
}

#[test]
#[ignore = "needs Linux user namespaces"]
fn one_host_name_resolves_to_several_tls_sentinels() {
    run_with_private_hosts_file(async || {
        // The first sentinel monitors another master, and the second is reachable only by DNS name.
        let authority = CertificateAuthority::new();
        let secured =
            || build_slow_detection_lab(1).sentinel_tls(authority.issue_server_tls("redis.test"));
        let (unrelated_lab, lab) =
            (secured().master_name("other").start(), secured().start().unwrap());
        let unrelated_lab = unrelated_lab.unwrap();
        let port = forward_port("127.0.0.2:0", &unrelated_lab.sentinels()[0]).await.port();
        forward_port(&format!("127.0.0.3:{port}"), &lab.sentinels()[0]).await;
        set_host_addresses(&["127.0.0.2", "127.0.0.3"]);

        let config = Config::new(lab.master_name(), [format!("redis.test:{port}")]);
        let client = Client::connect(config.sentinel_tls(true).tls_ca(authority.ca_path())).await;
        set_value(&client.unwrap(), "value").await.unwrap();
    });
}

#[test]
#[ignore = "needs Linux user namespaces"]
fn host_name_is_resolved_again_and_each_address_is_tried() {
    run_with_private_hosts_file(async || {
        let lab = build_slow_detection_lab(1).start().unwrap();
        let master = lab.master().unwrap();
        let unresponsive = TcpListener::bind("127.0.0.2:0").await.unwrap();
        let port = unresponsive.local_addr().unwrap().port();
        forward_port(&format!("127.0.0.4:{port}"), &master).await;
        set_host_addresses(&["127.0.0.3"]);
        let config = build_bare_config(&lab).address_map(&master, format!("redis.test:{port}"));
        let client = Client::start(config.connect_timeout(super::SETUP_TIMEOUT * 2)).unwrap();
        wait_for_setup("a refused connection", async || {
            format!("{:?}", client.health()).contains("cannot connect")
        })
        .await;

        set_host_addresses(&["127.0.0.2", "127.0.0.3", "127.0.0.4"]);
        assert_serves(&client).await;
    });
}
