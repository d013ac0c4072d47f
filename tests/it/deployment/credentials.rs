//! Data nodes and sentinels get separate credentials, and new connections use rotated ones.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use actix_redis_sentinel::{Client, Credentials, ErrorKind, Health, redis::cmd, testing::Lab};

use super::{
    assert_connects, assert_reconnects, assert_serves, build_bare_config, list_connections,
    list_servers, run_command, wait_for_setup,
};
use crate::support::{
    nodes::build_slow_detection_lab,
    query_server,
    standalone::build_write,
    subprocess::{run_in_subprocess, take_log},
};

#[actix_rt::test]
async fn nodes_and_sentinels_get_only_their_own_credentials() {
    for (node_secret, sentinel_secret) in [("d@ta/+=", "w&tch#"), ("data", ""), ("", "watch")] {
        let mut lab = build_slow_detection_lab(1);
        // A server without a password accepts any password, unless the named user does not exist.
        let mut options = Vec::new();
        if !node_secret.is_empty() {
            lab = lab
                .password(node_secret)
                .node_config(format!("user data on >{node_secret} ~* &* +@all"));
            options.push("username=data");
        }
        if !sentinel_secret.is_empty() {
            lab = lab
                .sentinel_password(sentinel_secret)
                .sentinel_config(format!("user w on >{sentinel_secret} &* +@all"));
            options.push("sentinel_username=w");
        }
        let lab = lab.start().unwrap();
        assert_connects(lab.config().unwrap()).await;
        assert_connects(lab.config_with(&options.join("&")).unwrap()).await;
    }
}

#[actix_rt::test]
async fn the_database_is_selected_on_data_nodes_only_and_the_name_is_set_everywhere() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let _client = assert_connects(build_bare_config(&lab).database(5).client_name("app")).await;
    for node in lab.nodes() {
        let lines = list_connections(&lab, &node, "app");
        assert!(!lines.is_empty() && lines.iter().all(|line| line.contains(" db=5 ")), "{lines:?}");
    }
    let sentinel = &lab.sentinels()[0];
    assert!(!list_connections(&lab, sentinel, "app").is_empty());
    let stats: String = query_server(&lab, sentinel, cmd("INFO").arg("stats")).unwrap();
    assert!(stats.contains("total_error_replies:0\r\n"), "{stats}");
}

fn change_passwords(lab: &Lab, node_secret: &str, sentinel_secret: &str) {
    for server in list_servers(lab) {
        let password = if lab.nodes().contains(&server) { node_secret } else { sentinel_secret };
        run_command::<()>(lab, &server, &format!("ACL SETUSER default resetpass >{password}"));
    }
}

#[actix_rt::test]
async fn password_files_rotate() {
    let lab = build_slow_detection_lab(1)
        .password("data-1")
        .sentinel_password("watch-1")
        .start()
        .unwrap();
    let directory = tempfile::tempdir().unwrap();
    let [node_secret, sentinel_secret] = ["data", "watch"].map(|name| directory.path().join(name));
    fs::write(&node_secret, "data-1\n").unwrap();
    fs::write(&sentinel_secret, "watch-1\r\n").unwrap();
    let config = build_bare_config(&lab)
        .password_file(&node_secret)
        .sentinel_password_file(&sentinel_secret);
    let client = assert_connects(config.client_name("app")).await;

    fs::write(&node_secret, "data-2").unwrap();
    fs::write(&sentinel_secret, "watch-2").unwrap();
    change_passwords(&lab, "data-2", "watch-2");
    assert_reconnects(&lab, &client).await;
}

#[actix_rt::test]
async fn credential_callbacks_rotate_and_are_retried_after_an_error() {
    let lab = build_slow_detection_lab(1)
        .password("data-1")
        .sentinel_password("watch-1")
        .start()
        .unwrap();
    let version = Arc::new(Mutex::new(Err("the vault is sealed")));
    let fetch = |side: &'static str| {
        let version = Arc::clone(&version);
        move || {
            let version = *version.lock().unwrap();
            async move {
                tokio::task::yield_now().await;
                version.map(|version: u8| Credentials::new("default", format!("{side}-{version}")))
            }
        }
    };
    let config =
        build_bare_config(&lab).credentials(fetch("data")).sentinel_credentials(fetch("watch"));
    let client = Client::start(config.client_name("app")).unwrap();
    wait_for_setup("the cause in health()", async || match client.health() {
        Health::Down(error) => error.to_string().contains("the vault is sealed"),
        _ => false,
    })
    .await;

    *version.lock().unwrap() = Ok(1);
    assert_serves(&client).await;

    *version.lock().unwrap() = Ok(2);
    change_passwords(&lab, "data-2", "watch-2");
    assert_reconnects(&lab, &client).await;
}

#[actix_rt::test]
async fn panicking_callback_returns_an_error() {
    async fn panic_in_callback() -> Result<Credentials, String> {
        panic!("a bug in the app")
    }
    let lab = build_slow_detection_lab(1).start().unwrap();
    for config in [
        build_bare_config(&lab).sentinel_credentials(panic_in_callback),
        build_bare_config(&lab).address_mapper(|_| panic!("a bug in the app")),
    ] {
        let error = Client::connect(config).await.unwrap_err();
        assert!(error.to_string().contains("panicked"), "{error}");
    }
}

#[test]
fn password_invalidated_after_startup_is_logged_once() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1).password("data-1").start().unwrap();
        let client = Client::connect(build_bare_config(&lab).password("data-1")).await.unwrap();
        take_log(log::Level::Warn);
        run_command::<()>(&lab, &lab.master().unwrap(), "ACL SETUSER default resetpass >data-2");
        for _ in 0..3 {
            let error = client.send::<()>(build_write("SET key 1")).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Auth);
        }
        let warnings = take_log(log::Level::Warn);
        assert!(matches!(&warnings[..], [only] if only.contains("WRONGPASS")), "{warnings:?}");
    });
}
