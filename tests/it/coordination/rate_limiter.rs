//! The rate limiter on one server: bursts, refill, precision, keys and expiry.

use std::time::Duration;

use actix_redis_sentinel::{ErrorKind, coordination::RateLimiter};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::HOUR;
use crate::support::{standalone::Standalone, wait_until};

const CENTURY: Duration = Duration::from_hours(36_525 * 24);

/// The only key's value: whole microseconds, and a fraction in units of `1 / limit`.
fn get_arrival_time(server: &Standalone) -> (u128, u128) {
    let (key,): (String,) = server.run_command("KEYS *");
    let value: Vec<u8> = server.run_command(&format!("GET {key}"));
    let ([micros, fraction], []) = value.as_chunks() else { panic!("invalid state {value:?}") };
    (f64::from_be_bytes(*micros) as u128, f64::from_be_bytes(*fraction) as u128)
}

#[actix_rt::test]
async fn a_burst_admits_exactly_the_limit_with_one_command_per_check() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    for limit in [1, 3, 7, 97] {
        let limiter = RateLimiter::new(&client, "burst", limit, HOUR * 24);
        assert_eq!(limiter.check_key("key").await.unwrap().remaining(), limit - 1);
        server.run_command::<()>("CONFIG RESETSTAT");
        let decisions = join_all((0..limit + 5).map(|_| limiter.check_key("key"))).await;
        assert_eq!(["evalsha", "eval"].map(|name| server.count_calls(name)), [limit + 5, 0]);

        let interval = HOUR * 24 / limit as u32;
        for (index, decision) in (2..).zip(decisions) {
            let decision = decision.unwrap();
            assert_eq!(decision.is_allowed(), index <= limit, "request {index} of {limit}");
            assert_eq!(decision.remaining(), limit.saturating_sub(index));
            let expected_delay = if index <= limit { Duration::ZERO } else { interval };
            assert!(decision.retry_after().abs_diff(expected_delay) < HOUR / 60, "{decision:?}");
        }
    }
}

#[actix_rt::test]
async fn a_request_is_allowed_after_retry_after_and_the_key_expires() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let limiter = RateLimiter::new(&client, "refill", 3, Duration::from_secs(1));
    for _ in 0..3 {
        let decisions = join_all((0..10).map(|_| limiter.check_key("key"))).await;
        let denied = decisions.into_iter().flatten().rfind(|it| !it.is_allowed()).unwrap();
        sleep(denied.retry_after()).await;
        assert!(limiter.check_key("key").await.unwrap().is_allowed());
    }
    wait_until("the key to expire", async || server.run_command::<u64>("DBSIZE") == 0).await;

    let limiter = RateLimiter::new(&client, "refill", 3, HOUR);
    assert!(limiter.check_key("key").await.unwrap().is_allowed());
    assert_eq!(server.run_command::<Vec<String>>("KEYS *"), ["refill:key:6:3:3600000000:gcra:v1"]);
}

#[actix_rt::test]
async fn the_stored_time_advances_without_rounding() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    for (limit, period) in [(7, HOUR), (11, CENTURY), (9_999_991, CENTURY)] {
        server.run_command::<()>("FLUSHALL");
        let limiter = RateLimiter::new(&client, "exact", limit, period);
        let mut times = Vec::new();
        for _ in 0..7 {
            assert!(limiter.check_key("key").await.unwrap().is_allowed());
            let (micros, fraction) = get_arrival_time(&server);
            assert!(fraction < limit.into());
            times.push(micros * u128::from(limit) + fraction);
        }
        assert!(times.is_sorted_by(|a, b| b - a == period.as_micros()), "{times:?}");
    }
}

#[actix_rt::test]
async fn extreme_quotas_work_and_invalid_ones_are_config_errors() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    for limit in [1, 1 << 52, (1 << 53) + 1, u64::MAX] {
        for period in [Duration::from_nanos(1), Duration::from_secs(1), CENTURY] {
            let decision =
                RateLimiter::new(&client, "extreme", limit, period).check_key("key").await;
            let decision = decision.unwrap();
            assert_eq!((decision.is_allowed(), decision.remaining()), (true, limit - 1));
        }
    }
    for (limit, period, parameter) in
        [(0, HOUR, "limit"), (1, Duration::ZERO, "period"), (1, Duration::MAX, "period")]
    {
        let error = RateLimiter::new(&client, "", limit, period).check_key("").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(&format!("{parameter} must")), "{error}");
    }
}

#[actix_rt::test]
async fn different_prefixes_and_keys_never_share_a_count() {
    let server = Standalone::start();
    let client = server.connect_client().await;
    let parts = ["", ":", "a", "a:", ":a", "a:a", "a:1", "1", "lock", "\0", "') --"];
    for is_first_pass in [true, false] {
        for prefix in parts {
            let limiter = RateLimiter::new(&client, prefix, 1, HOUR);
            for key in parts {
                let decision = limiter.check_key(key).await.unwrap();
                assert_eq!(decision.is_allowed(), is_first_pass, "{prefix:?} {key:?}");
            }
        }
    }
}
