//! Each misconfiguration fails promptly, with the address, the cause and the option to change.

use std::time::Duration;

use actix_redis_sentinel::{
    Address, Client, Config, Error, ErrorKind, Health, Read,
    redis::Cmd,
    testing::{Lab, Tls},
};
use log::Level;

use super::{
    SETUP_TIMEOUT, assert_serves, authority::CertificateAuthority, build_bare_config, run_command,
    set_value, wait_for_setup,
};
use crate::support::{
    nodes::build_slow_detection_lab,
    subprocess::{run_in_subprocess, take_log},
};

/// The expected contents of an error. The first phrase is the cause.
struct ExpectedError<'a> {
    kind: ErrorKind,
    node: &'a Address,
    phrases: [&'a str; 2],
}

impl ExpectedError<'_> {
    fn matches_message(&self, error: &Error) -> bool {
        let text = error.to_string();
        text.contains(&self.node.to_string()) && self.phrases.iter().all(|p| text.contains(p))
    }

    /// An error at the deadline has the kind `Timeout`, so checking the kind also checks
    /// promptness.
    #[track_caller]
    fn assert_matches(&self, error: &Error) {
        assert!(
            self.matches_message(error),
            "expected {} and {:?} in: {error}",
            self.node,
            self.phrases
        );
        assert_eq!(error.kind(), self.kind, "{error}");
        assert!(!error.may_have_executed(), "{error}");
    }
}

async fn assert_diagnosed(config: Config, kind: ErrorKind, node: &Address, phrases: [&str; 2]) {
    let expected = ExpectedError { kind, node, phrases };
    let config = config.timeout(SETUP_TIMEOUT).sentinel_retry(Duration::from_millis(20));
    let connect = tokio::time::timeout(SETUP_TIMEOUT / 2, Client::connect(config.clone()));
    expected.assert_matches(&connect.await.expect("connect waited for its timeout").unwrap_err());

    take_log(Level::Trace);
    let client = Client::start(config).unwrap();
    expected.assert_matches(&set_value(&client, "early").await.unwrap_err());
    assert_reported_once(&client, &expected).await;
    expected.assert_matches(&set_value(&client, "late").await.unwrap_err());
    expected.assert_matches(&client.send::<()>(Read::new(Cmd::get("app:key"))).await.unwrap_err());
    client.shutdown().await;
}

async fn assert_reported_once(client: &Client, expected: &ExpectedError<'_>) {
    wait_for_setup(
        "the cause in health()",
        async || matches!(client.health(), Health::Down(error) if expected.matches_message(&error)),
    )
    .await;
    // Long enough for several retries. A slow machine retries less, which cannot fail the test.
    tokio::time::sleep(Duration::from_millis(600)).await;
    let node = expected.node.to_string();
    let mut lines = take_log(Level::Info);
    lines.retain(|line| line.contains(&node) && line.contains(expected.phrases[0]));
    assert_eq!(lines.len(), 1, "{:?}: {lines:#?}", expected.phrases);
}

fn get_master_and_sentinel(lab: &Lab) -> (Address, Address) {
    (lab.master().unwrap(), lab.sentinels().remove(0))
}

#[test]
fn missing_or_wrong_password_names_the_server_kind() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1)
            .password("data")
            .sentinel_password("watch")
            .start()
            .unwrap();
        let (master, sentinel) = &get_master_and_sentinel(&lab);
        let valid_config = || lab.config().unwrap();
        for (config, node, phrases) in [
            (
                valid_config().password(""),
                master,
                ["the data node requires a password", "`password`"],
            ),
            (
                valid_config().password("watch"),
                master,
                ["the data node refused the login", "`password`"],
            ),
            (
                valid_config().username("nobody"),
                master,
                ["the data node refused the login", "`username`"],
            ),
            (
                valid_config().sentinel_password(""),
                sentinel,
                ["sentinel requires", "`sentinel_password`"],
            ),
            (
                valid_config().sentinel_password("x"),
                sentinel,
                ["sentinel refused", "`sentinel_password`"],
            ),
        ] {
            assert_diagnosed(config, ErrorKind::Auth, node, phrases).await;
        }
    });
}

#[test]
fn setting_incompatible_with_the_servers_is_a_config_error() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1).start().unwrap();
        let (master, sentinel) = &get_master_and_sentinel(&lab);
        let empty = tempfile::tempdir().unwrap();
        let no_file = build_bare_config(&lab).password_file(empty.path().join("absent"));
        let plain_url = format!("redis://{sentinel}").parse().unwrap();
        for (config, node, phrases) in [
            (
                build_bare_config(&lab).database(99),
                master,
                ["DB index is out of range", "`databases`"],
            ),
            (no_file, master, ["cannot read the password file", "absent"]),
            (Config::new("mymaster", [master]), master, ["a data node, not a sentinel", "26379"]),
            (plain_url, sentinel, ["a sentinel, not a data node", "redis+sentinel://"]),
        ] {
            assert_diagnosed(config, ErrorKind::Config, node, phrases).await;
        }
    });
}

#[test]
fn misspelt_master_name_lists_the_monitored_names() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1).master_name("orders").start().unwrap();
        let config = Config::new("odrers", lab.sentinels());
        let phrases = ["orders", "odrers"];
        assert_diagnosed(config, ErrorKind::UnknownMaster, &lab.sentinels()[0], phrases).await;
    });
}

#[test]
fn missing_acl_grant_is_named() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1)
            .node_config("user app on >pw ~* &* +@all -select")
            .sentinel_config("user no-sentinel on >pw &* +@all -@dangerous")
            .start()
            .unwrap();
        let (master, sentinel) = &get_master_and_sentinel(&lab);
        let as_user =
            |name| build_bare_config(&lab).sentinel_username(name).sentinel_password("pw");
        let no_select = build_bare_config(&lab).username("app").password("pw").database(1);
        for (config, node, phrases) in [
            (no_select, master, ["NOPERM", "+select"]),
            (as_user("no-sentinel"), sentinel, ["NOPERM", "+sentinel"]),
        ] {
            assert_diagnosed(config, ErrorKind::Auth, node, phrases).await;
        }
    });
}

#[test]
fn tls_to_a_plaintext_port_is_diagnosed() {
    run_in_subprocess(async || {
        let (lab, authority) =
            (build_slow_detection_lab(1).start().unwrap(), CertificateAuthority::new());
        let (master, sentinel) = &get_master_and_sentinel(&lab);
        let both = || build_bare_config(&lab).tls(true).tls_ca(authority.ca_path());
        for (config, node, phrases) in [
            (both(), sentinel, ["the sentinel does not use TLS", "`sentinel_tls=false`"]),
            (both().sentinel_tls(false), master, ["data node does not use TLS", "`tls=false`"]),
        ] {
            assert_diagnosed(config, ErrorKind::Tls, node, phrases).await;
        }
    });
}

fn start_tls_lab(tls: Tls) -> Lab {
    build_slow_detection_lab(1).node_tls(tls.clone()).sentinel_tls(tls).start().unwrap()
}

#[test]
fn plaintext_to_a_tls_port_is_diagnosed() {
    run_in_subprocess(async || {
        let authority = CertificateAuthority::new();
        let lab = start_tls_lab(authority.issue_server_tls("127.0.0.1"));
        let (master, sentinel) = &get_master_and_sentinel(&lab);
        let sentinels_only = build_bare_config(&lab).sentinel_tls(true).tls_ca(authority.ca_path());
        for (config, node, phrases) in [
            (
                build_bare_config(&lab),
                sentinel,
                ["the sentinel requires TLS", "rediss+sentinel://"],
            ),
            (sentinels_only, master, ["the data node requires TLS", "`tls=true`"]),
        ] {
            assert_diagnosed(config, ErrorKind::Tls, node, phrases).await;
        }
    });
}

#[test]
fn rejected_certificate_names_the_option() {
    run_in_subprocess(async || {
        let (authority, other_authority) =
            (CertificateAuthority::new(), CertificateAuthority::new());
        let lab = start_tls_lab(authority.issue_server_tls("redis.test").mutual());
        let (master, sentinel) = &get_master_and_sentinel(&lab);
        let valid_config = || lab.config().unwrap().tls_server_name("redis.test");
        let anonymous = build_bare_config(&lab)
            .tls(true)
            .tls_ca(authority.ca_path())
            .tls_server_name("redis.test");
        let foreign = other_authority.issue("app");
        let by_ip = lab.config().unwrap().sentinel_tls_server_name("redis.test");
        for (config, node, phrases) in [
            (
                valid_config().tls_ca(other_authority.ca_path()),
                sentinel,
                ["UnknownIssuer", "`tls_ca`"],
            ),
            (by_ip, master, ["certificate not valid for name", "`tls_server_name`"]),
            (anonymous, sentinel, ["received fatal alert", "`tls_cert`"]),
            (
                valid_config().tls_cert(foreign.cert).tls_key(foreign.key),
                sentinel,
                ["alert", "`tls_cert`"],
            ),
        ] {
            assert_diagnosed(config, ErrorKind::Tls, node, phrases).await;
        }
    });
}

#[test]
fn expired_certificate_is_diagnosed() {
    run_in_subprocess(async || {
        let authority = CertificateAuthority::new();
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        let expired = authority.sign(params);
        let tls = Tls::new(authority.ca_path(), expired.cert, expired.key);
        let lab = build_slow_detection_lab(1).sentinel_tls(tls).start().unwrap();
        let (config, phrases) = (lab.config().unwrap(), ["has expired", "renew"]);
        assert_diagnosed(config, ErrorKind::Tls, &lab.sentinels()[0], phrases).await;
    });
}

/// Indistinguishable from a crashed master, so calls wait for a failover before they fail.
#[test]
fn unreachable_announced_address_names_the_address_map() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1).start().unwrap();
        let node = &lab.master().unwrap();
        lab.kill(node).unwrap();
        let config = build_bare_config(&lab).timeout(Duration::from_secs(2));
        let phrases = ["cannot connect", "`address_map`"];
        let expected = ExpectedError { kind: ErrorKind::Timeout, node, phrases };
        let error = Client::connect(config.clone()).await.unwrap_err();
        assert!(expected.matches_message(&error), "{error}");

        take_log(Level::Trace);
        let client = Client::start(config).unwrap();
        expected.assert_matches(&set_value(&client, "value").await.unwrap_err());
        assert_reported_once(&client, &expected).await;
    });
}

#[actix_rt::test]
async fn client_recovers_after_the_server_acl_is_fixed() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = Client::start(build_bare_config(&lab).username("app").password("pw")).unwrap();
    assert_eq!(set_value(&client, "value").await.unwrap_err().kind(), ErrorKind::Auth);
    for node in lab.nodes() {
        run_command::<()>(&lab, &node, "ACL SETUSER app on >pw ~* &* +@all");
    }
    assert_serves(&client).await;
}

#[actix_rt::test]
async fn client_retries_a_server_at_maxclients() {
    let lab = build_slow_detection_lab(0).sentinels(0).node_config("maxclients 1").start().unwrap();
    let node = lab.nodes().remove(0);
    let mut connection = None;
    wait_for_setup("the only connection", async || {
        connection = lab.connection(&node).ok();
        connection.is_some()
    })
    .await;
    let client = Client::start(lab.config().unwrap().timeout(SETUP_TIMEOUT)).unwrap();
    let write = actix_rt::spawn({
        let client = client.clone();
        async move { set_value(&client, "value").await }
    });
    wait_for_setup("the cause in health()", async || {
        format!("{:?}", client.health()).contains("max number of clients")
    })
    .await;
    let mut raise = actix_redis_sentinel::redis::cmd("CONFIG");
    raise.arg(&["SET", "maxclients", "100"]).exec(&mut connection.unwrap()).unwrap();
    write.await.unwrap().unwrap();
}
