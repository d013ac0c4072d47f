//! Several clients contend for one lock and one rate limit while the deployment fails.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Client, Durability, ErrorKind, Health,
    coordination::{Lock, RateLimiter},
    testing::{Lab, Proxy},
};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::support::{
    TEST_TIMEOUT,
    nodes::{ReplicationPause, build_slow_detection_lab, enable_fast_detection, kill_master},
    run_off_runtime, wait_until, with_timeout_ms,
};

const CLIENT_COUNT: usize = 3;
const TTL: Duration = Duration::from_secs(5);
const LIMIT: u32 = 20;
const PERIOD: Duration = Duration::from_secs(3);

struct Contention {
    lab: Arc<Lab>,
    proxies: Vec<Proxy>,
    is_held: Cell<bool>,
    tokens: RefCell<Vec<u64>>,
    allowed_count: Cell<u32>,
    is_stopping: Cell<bool>,
}

impl Contention {
    /// Runs the clients before, during and after `inject_faults`, and checks both guarantees.
    async fn run_with_faults(inject_faults: impl AsyncFnOnce(&Self)) {
        let lab = Arc::new(build_slow_detection_lab(2).start().unwrap());
        let proxies = lab.nodes().iter().map(|node| Proxy::start(node).unwrap()).collect();
        let contention = Self {
            lab,
            proxies,
            is_held: Cell::default(),
            tokens: RefCell::default(),
            allowed_count: Cell::default(),
            is_stopping: Cell::default(),
        };
        let started = Instant::now();
        tokio::join!(join_all((0..CLIENT_COUNT).map(|_| contention.run_client())), async {
            contention.wait_for_progress().await;
            inject_faults(&contention).await;
            contention.wait_for_progress().await;
            contention.is_stopping.set(true);
        });

        let tokens = contention.tokens.take();
        assert!(tokens.is_sorted_by(|a, b| a < b), "{tokens:?}");
        let max_count = f64::from(LIMIT) * (1.0 + started.elapsed().div_duration_f64(PERIOD));
        let allowed_count = contention.allowed_count.get();
        assert!(f64::from(allowed_count) <= max_count, "{allowed_count} exceeds {max_count}");
    }

    async fn run_client(&self) {
        // The guarantees must not depend on the handle's durability.
        let mut config = self.lab.config().unwrap().durability(Durability::Master);
        for proxy in &self.proxies {
            config = config.address_map(proxy.target(), proxy.address());
        }
        let client = Client::connect(config).await.unwrap();
        let lock = Lock::new(&client, "job", TTL);
        let limiter = RateLimiter::new(&client, "api", LIMIT.into(), PERIOD);
        tokio::join!(self.contend_for_lock(&lock), self.contend_for_quota(&limiter));
    }

    async fn contend_for_lock(&self, lock: &Lock) {
        while !self.is_stopping.get() {
            let guard = lock.acquire(TEST_TIMEOUT).await.unwrap();
            assert!(!self.is_held.replace(true), "the lock has two holders");
            self.tokens.borrow_mut().push(guard.fencing_token());
            sleep(Duration::from_millis(10)).await;
            self.is_held.set(false);
            if guard.fencing_token().is_multiple_of(2) {
                // An outage can fail a release. The lock then expires.
                let _ = guard.release().await;
            }
        }
    }

    async fn contend_for_quota(&self, limiter: &RateLimiter) {
        while !self.is_stopping.get() {
            if limiter.check_key("key").await.is_ok_and(|decision| decision.is_allowed()) {
                self.allowed_count.update(|count| count + 1);
            }
            sleep(Duration::from_millis(10)).await;
        }
    }

    async fn wait_for_progress(&self) {
        let (token_count, allowed_count) = (self.tokens.borrow().len(), self.allowed_count.get());
        wait_until("acquisitions and allowed requests", async || {
            self.tokens.borrow().len() > token_count + 10
                && self.allowed_count.get() > allowed_count
        })
        .await;
    }
}

#[actix_rt::test]
async fn guarantees_hold_through_planned_failovers() {
    Contention::run_with_faults(async |contention| {
        for _ in 0..2 {
            run_off_runtime(&contention.lab, |lab| {
                lab.fail_over().unwrap();
                lab.settle_now().unwrap();
            })
            .await;
            contention.wait_for_progress().await;
        }
    })
    .await;
}

#[actix_rt::test]
async fn guarantees_hold_when_the_master_is_killed() {
    Contention::run_with_faults(async |contention| {
        run_off_runtime(&contention.lab, kill_master).await;
    })
    .await;
}

#[actix_rt::test]
async fn guarantees_hold_when_the_master_is_partitioned() {
    Contention::run_with_faults(async |contention| {
        run_off_runtime(&contention.lab, |lab| {
            let old_master = lab.master().unwrap();
            lab.isolate(&old_master).unwrap();
            enable_fast_detection(lab);
            lab.wait_for_new_master(&old_master).unwrap();
        })
        .await;
    })
    .await;
}

#[actix_rt::test]
async fn guarantees_hold_when_connections_are_cut() {
    Contention::run_with_faults(async |contention| {
        for _ in 0..5 {
            contention.proxies.iter().for_each(|proxy| proxy.cut_after_request("lock:token:v1"));
            contention.wait_for_progress().await;
            contention.proxies.iter().for_each(Proxy::cut_all);
        }
    })
    .await;
}

#[actix_rt::test]
async fn a_held_lock_and_an_exhausted_limit_survive_a_killed_master() {
    let lab = Arc::new(build_slow_detection_lab(2).start().unwrap());
    let config = lab.config().unwrap().timeout(TEST_TIMEOUT);
    let client = Client::connect(config).await.unwrap();
    let lock = Lock::new(&client, "job", TEST_TIMEOUT);
    let limiter = RateLimiter::new(&client, "api", 1, super::HOUR);
    let guard = lock.acquire(TEST_TIMEOUT).await.unwrap();
    assert!(limiter.check_key("key").await.unwrap().is_allowed());

    run_off_runtime(&lab, kill_master).await;
    assert!(lock.try_acquire().await.unwrap().is_none());
    assert!(!limiter.check_key("key").await.unwrap().is_allowed());
    guard.release().await.unwrap();
    assert!(lock.try_acquire().await.unwrap().is_some());
}

#[actix_rt::test]
async fn a_weaker_durability_on_the_handle_still_waits_for_every_in_sync_replica() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let config = lab.config().unwrap().timeout(TEST_TIMEOUT).max_lag(TEST_TIMEOUT);
    let client = Client::connect(config).await.unwrap();
    wait_until("both replicas", async || client.health() == Health::Ready).await;
    let _pause = ReplicationPause::start(&lab, &lab.replicas().unwrap()[..1]);

    for durability in [Durability::Master, Durability::Replicas(1)] {
        let client = client.with(with_timeout_ms(300).durability(durability));
        let lock_error = Lock::new(&client, "job", TTL).try_acquire().await.unwrap_err();
        let limiter = RateLimiter::new(&client, "api", LIMIT.into(), PERIOD);
        for error in [lock_error, limiter.check_key("key").await.unwrap_err()] {
            assert!(
                matches!(error.kind(), ErrorKind::NotReplicated | ErrorKind::Timeout),
                "{error}"
            );
        }
    }
}
