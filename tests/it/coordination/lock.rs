//! The lock on one server: waiting, renewal, loss, release and cancellation.

use std::{
    thread,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    Client, ErrorKind,
    coordination::{Lock, LockGuard, RateLimiter},
};
use actix_rt::{System, task::JoinHandle};
use futures_lite::future::block_on;
use tokio::time::timeout;

use super::{HOUR, JOB_KEY, is_job_locked, wait_for_job_subscribers};
use crate::support::{
    TEST_TIMEOUT, standalone::Standalone, wait_until, wait_until_blocking, with_timeout_ms,
};

const SHORT_TTL: Duration = Duration::from_secs(5);

async fn start_job_lock(ttl: Duration) -> (Standalone, Client, Lock) {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let lock = Lock::new(&client, "job", ttl);
    // Loads the scripts, so that each later operation is one `EVALSHA`.
    acquire_lock(&lock).await.release().await.unwrap();
    server.run_command::<()>("CONFIG RESETSTAT");
    (server, client, lock)
}

async fn acquire_lock(lock: &Lock) -> LockGuard {
    lock.acquire(TEST_TIMEOUT).await.unwrap()
}

/// Returns once the waiter has subscribed and made its second attempt.
async fn spawn_waiter(server: &Standalone, lock: &Lock) -> JoinHandle<LockGuard> {
    let (lock, call_count) = (lock.clone(), server.count_calls("evalsha"));
    let waiter = actix_rt::spawn(async move { acquire_lock(&lock).await });
    wait_until("two attempts", async || server.count_calls("evalsha") >= call_count + 2).await;
    waiter
}

#[test]
fn handles_and_futures_are_send() {
    fn assert_shareable<T: Send + Sync + 'static>() {}
    fn assert_send<A, F: Send>(_: impl FnOnce(A) -> F) {}
    assert_shareable::<(Lock, LockGuard, RateLimiter)>();
    assert_send(|lock: &'static Lock| (lock.acquire(HOUR), lock.try_acquire()));
    assert_send(|guard: &'static LockGuard| guard.wait_until_lost());
    assert_send(LockGuard::release);
    assert_send(|limiter: &'static RateLimiter| limiter.check_key("key"));
}

#[actix_rt::test]
async fn an_uncontended_acquire_is_one_command_and_excludes_others() {
    let (server, client, lock) = start_job_lock(HOUR).await;
    let guard = acquire_lock(&lock).await;
    let call_counts = ["evalsha", "eval", "subscribe"].map(|name| server.count_calls(name));
    assert_eq!(call_counts, [1, 0, 0]);

    assert!(lock.try_acquire().await.unwrap().is_none());
    for timeout in [Duration::ZERO, Duration::from_millis(50)] {
        assert_eq!(lock.acquire(timeout).await.unwrap_err().kind(), ErrorKind::Timeout);
    }
    for name in [&b""[..], b"token", b"job:holder:v1", b"'); redis.call('FLUSHALL') --\xff\0"] {
        let other = Lock::new(&client, name, HOUR).acquire(Duration::ZERO).await.unwrap();
        other.release().await.unwrap();
    }
    guard.release().await.unwrap();
    assert_eq!(server.run_command::<Vec<String>>("KEYS *"), ["lock:token:v1"]);
    assert!(server.run_command::<i64>("TTL lock:token:v1") > 29 * 86_400);
    assert!(lock.acquire(Duration::MAX).await.is_ok());
}

#[actix_rt::test]
async fn tokens_increase_after_data_loss_and_when_the_clock_is_behind() {
    let (server, _, lock) = start_job_lock(HOUR).await;
    let first_token = acquire_lock(&lock).await.fencing_token();
    server.run_command::<()>("FLUSHALL");
    server.run_command::<()>("SCRIPT FLUSH");
    assert!(acquire_lock(&lock).await.fencing_token() > first_token);

    let future_token = 8_999_999_999_999_999;
    server.run_command::<()>(&format!("SET lock:token:v1 {future_token}"));
    for increment in 1..=3 {
        assert_eq!(acquire_lock(&lock).await.fencing_token(), future_token + increment);
    }
}

#[actix_rt::test]
async fn a_waiter_wakes_on_release_without_polling() {
    let (server, _, lock) = start_job_lock(HOUR).await;
    let guard = acquire_lock(&lock).await;
    let mut waiter = spawn_waiter(&server, &lock).await;
    assert!(timeout(Duration::from_millis(500), &mut waiter).await.is_err());
    assert_eq!(server.count_calls("evalsha"), 3);

    guard.release().await.unwrap();
    let _guard = waiter.await.unwrap();
    wait_for_job_subscribers(&server, 0).await;
}

#[actix_rt::test]
async fn a_waiter_acquires_after_close_subscribers() {
    let (server, client, lock) = start_job_lock(HOUR).await;
    let guard = acquire_lock(&lock).await;
    let waiter = spawn_waiter(&server, &lock).await;
    client.close_subscribers();
    wait_for_job_subscribers(&server, 0).await;
    guard.release().await.unwrap();
    assert!(!waiter.await.unwrap().is_lost());
}

#[actix_rt::test]
async fn a_waiter_wakes_when_the_holder_expires() {
    let (server, _, lock) = start_job_lock(HOUR).await;
    server.run_command::<()>(&format!("SET {JOB_KEY} crashed PX 500"));
    let _guard = acquire_lock(&lock).await;
    assert!(server.count_calls("evalsha") <= 4);
}

#[actix_rt::test]
async fn a_waiter_wakes_when_it_may_have_missed_the_release() {
    let (server, _, lock) = start_job_lock(HOUR).await;
    let _guard = acquire_lock(&lock).await;
    let waiter = spawn_waiter(&server, &lock).await;
    server.run_command::<()>(&format!("DEL {JOB_KEY}"));
    server.proxy.cut_all();
    assert!(!waiter.await.unwrap().is_lost());
}

#[actix_rt::test]
async fn a_lost_reply_fails_neither_acquire_nor_release() {
    let (server, _, lock) = start_job_lock(HOUR).await;
    server.proxy.cut_after_request(JOB_KEY);
    let guard = lock.try_acquire().await.unwrap().expect("the first attempt acquired the lock");
    server.proxy.cut_after_request(JOB_KEY);
    guard.release().await.unwrap();
    assert_eq!(server.count_calls("evalsha"), 4);
    assert!(!is_job_locked(&server));
}

#[actix_rt::test]
async fn a_late_reply_is_not_trusted() {
    let (server, client, lock) = start_job_lock(SHORT_TTL).await;
    server.run_command::<()>(&format!("CLIENT PAUSE {} WRITE", SHORT_TTL.as_millis()));
    let guard = lock.try_acquire().await.unwrap().unwrap();
    assert!(!guard.is_lost());
    guard.release().await.unwrap();

    server.proxy.delay_replies(Duration::from_millis(50));
    let error = Lock::new(&client, "job", Duration::from_nanos(1)).try_acquire().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(error.to_string().contains("ttl=1ns"), "{error}");
}

#[actix_rt::test]
async fn acquire_outlasts_the_clients_timeout_and_takes_over_its_unconfirmed_lock() {
    let (server, client, _) = start_job_lock(HOUR).await;
    let lock = Lock::new(&client.with(with_timeout_ms(200)), "job", HOUR);
    server.proxy.delay_replies(Duration::from_millis(600));
    let waiter = actix_rt::spawn(async move { acquire_lock(&lock).await });
    wait_until("a second attempt", async || server.count_calls("evalsha") >= 2).await;
    server.proxy.heal().unwrap();
    assert!(!waiter.await.unwrap().is_lost());
}

#[actix_rt::test]
async fn cancelling_an_acquire_releases_the_lock() {
    let (server, _, lock) = start_job_lock(HOUR).await;
    server.proxy.delay_replies(Duration::from_secs(2));
    tokio::select! {
        _ = lock.acquire(TEST_TIMEOUT) => panic!("the reply was not delayed"),
        () = wait_until("the acquire", async || is_job_locked(&server)) => {}
    }
    wait_until("the release", async || !is_job_locked(&server)).await;
}

#[test]
fn a_guard_dropped_as_its_runtime_stops_is_released() {
    let (server, _client, lock) = block_on(start_job_lock(HOUR));
    System::new().block_on(async { drop(acquire_lock(&lock).await) });
    wait_until_blocking(|| !is_job_locked(&server));
}

#[test]
fn renewal_waiting_and_loss_need_no_runtime() {
    let (server, _, lock) = block_on(start_job_lock(SHORT_TTL));
    let guard = System::new().block_on(acquire_lock(&lock));
    assert_eq!(block_on(lock.acquire(SHORT_TTL * 2)).unwrap_err().kind(), ErrorKind::Timeout);
    assert!(!guard.is_lost());
    server.proxy.black_hole();
    block_on(guard.wait_until_lost());
}

#[actix_rt::test]
async fn renewal_survives_a_blocked_runtime_and_a_lost_reply() {
    let (server, _, lock) = start_job_lock(SHORT_TTL).await;
    let guard = acquire_lock(&lock).await;
    server.proxy.cut_after_request(JOB_KEY);
    thread::sleep(SHORT_TTL * 2);
    assert!(!guard.is_lost() && is_job_locked(&server));
}

#[actix_rt::test]
async fn an_unreachable_holder_knows_of_the_loss_before_the_next_holder_starts() {
    let (server, _, lock) = start_job_lock(SHORT_TTL).await;
    let guard = acquire_lock(&lock).await;
    server.proxy.black_hole();
    let direct_client = Client::connect(server.lab.config().unwrap()).await.unwrap();
    let direct_lock = Lock::new(&direct_client, "job", HOUR);
    tokio::select! {
        biased;
        () = guard.wait_until_lost() => {}
        _ = acquire_lock(&direct_lock) => panic!("the lock has two holders"),
    }
    let next_guard = acquire_lock(&direct_lock).await;
    assert!(next_guard.fencing_token() > guard.fencing_token());

    server.proxy.heal().unwrap();
    guard.release().await.unwrap();
    assert!(server.run_command::<u64>(&format!("TTL {JOB_KEY}")) > HOUR.as_secs() / 2);
}

#[actix_rt::test]
async fn a_renewal_detects_another_holder_and_leaves_its_key_unchanged() {
    let ttl = Duration::from_secs(6);
    let (server, _, lock) = start_job_lock(ttl).await;
    let started = Instant::now();
    let guard = acquire_lock(&lock).await;
    server.run_command::<()>(&format!("SET {JOB_KEY} other"));
    timeout(TEST_TIMEOUT, guard.wait_until_lost()).await.unwrap();
    assert!(started.elapsed() < ttl * 9 / 10, "the guard expired instead");
    guard.release().await.unwrap();
    assert_eq!(server.run_command::<i64>(&format!("PTTL {JOB_KEY}")), -1);
}

#[actix_rt::test]
async fn shutdown_ends_guards_and_waiters() {
    let (server, client, lock) = start_job_lock(HOUR).await;
    let guard = acquire_lock(&lock).await;
    let (result, ()) = tokio::join!(lock.acquire(TEST_TIMEOUT), async {
        wait_for_job_subscribers(&server, 1).await;
        client.shutdown().await;
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Closed);
    timeout(TEST_TIMEOUT, guard.wait_until_lost()).await.unwrap();
}

#[actix_rt::test]
async fn an_invalid_ttl_is_a_config_error() {
    let (_server, client, _) = start_job_lock(HOUR).await;
    for ttl in [Duration::ZERO, Duration::MAX] {
        let lock = Lock::new(&client, "job", ttl);
        for error in [lock.acquire(HOUR).await.unwrap_err(), lock.try_acquire().await.unwrap_err()]
        {
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains("ttl"), "{error}");
        }
    }
}
