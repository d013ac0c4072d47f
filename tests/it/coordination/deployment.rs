//! What the lock and the rate limiter need from the servers: ACL grants, and no eviction.

use std::time::Duration;

use actix_redis_sentinel::{
    Client,
    coordination::{Lock, RateLimiter},
    redis::Value,
    testing::Lab,
};
use log::Level;

use super::HOUR;
use crate::support::{
    TEST_TIMEOUT, count_calls,
    nodes::build_slow_detection_lab,
    run_command,
    subprocess::{run_in_subprocess, take_log},
    wait_until,
};

const MANUAL: &str = include_str!("../../../docs/coordination.md");

async fn connect_as_documented_user(user: &str) -> (Lab, Client) {
    let acl_line = MANUAL.lines().find(|line| line.starts_with(&format!("user {user} "))).unwrap();
    let lab = build_slow_detection_lab(1).node_config(acl_line).start().unwrap();
    let config = lab.config().unwrap().username(user).password("secret").timeout(TEST_TIMEOUT);
    (lab, Client::connect(config).await.unwrap())
}

fn assert_no_denials(lab: &Lab) {
    assert_eq!(run_command::<Vec<Value>>(lab, &lab.master().unwrap(), "ACL LOG"), []);
}

#[actix_rt::test]
async fn the_documented_grants_suffice_for_the_lock() {
    let (lab, client) = connect_as_documented_user("locker").await;
    let lock = Lock::new(&client, "job", Duration::from_millis(1500));
    let guard = lock.acquire(TEST_TIMEOUT).await.unwrap();
    let (next_guard, ()) = tokio::join!(lock.acquire(TEST_TIMEOUT), async {
        let master = lab.master().unwrap();
        wait_until("a renewal", async || count_calls(&lab, &master, "pexpire") > 0).await;
        guard.release().await.unwrap();
    });
    next_guard.unwrap().release().await.unwrap();
    client.shutdown().await;
    assert_no_denials(&lab);
}

#[actix_rt::test]
async fn the_documented_grants_suffice_for_the_rate_limiter() {
    let (lab, client) = connect_as_documented_user("limiter").await;
    let limiter = RateLimiter::new(&client, "login", 1, HOUR);
    for expected in [true, false] {
        assert_eq!(limiter.check_key("key").await.unwrap().is_allowed(), expected);
    }
    assert_no_denials(&lab);
}

#[test]
fn a_master_that_can_evict_causes_one_warning() {
    run_in_subprocess(async || {
        for (policy, can_evict) in [("noeviction", false), ("volatile-lru", true)] {
            let builder = build_slow_detection_lab(1).node_config("maxmemory 1gb");
            let lab = builder.node_config(format!("maxmemory-policy {policy}")).start().unwrap();
            let client = Client::connect(lab.config().unwrap()).await.unwrap();
            wait_until("the policy", async || client.topology().master_can_evict() == can_evict)
                .await;
            for name in ["first", "second"] {
                drop(Lock::new(&client, name, HOUR).acquire(TEST_TIMEOUT).await.unwrap());
            }
            let mut warnings = take_log(Level::Warn);
            warnings.retain(|line| line.contains("maxmemory-policy"));
            assert_eq!(warnings.len(), usize::from(can_evict), "{warnings:?}");
        }
    });
}
