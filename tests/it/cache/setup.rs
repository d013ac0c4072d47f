//! What the cache requires of the server, its metrics and its memory.

use actix_redis_sentinel::{Client, ErrorKind, Read, redis::Cmd};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::{connect_with_long_max_lag, send_read};
use crate::support::{
    TEST_TIMEOUT, get_server_version,
    measurements::sum_series,
    standalone::{Standalone, build_read},
    subprocess::run_in_subprocess,
    wait_until,
};

#[actix_rt::test]
async fn connect_requires_version_7() {
    let server = Standalone::start();
    let result = Client::connect(server.config().cache_ttl(TEST_TIMEOUT)).await;
    assert_eq!(result.is_err(), get_server_version(&server.lab) < (7, 0));
    if let Err(error) = result {
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains("`cache_ttl` needs Redis 7.0"), "{error}");
    }
}

#[actix_rt::test]
async fn connect_names_the_missing_grants() {
    let server = Standalone::start();
    server.run_command::<()>("ACL SETUSER app on >secret ~app:* +hello +info +get");
    let config = server.config().username("app").password("secret").cache_ttl(TEST_TIMEOUT);
    let error = Client::connect(config.clone()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Auth);
    let text = error.to_string();
    assert!(text.contains("+ping +pttl") && text.contains("+client|tracking"), "{text}");
    let read = Client::start(config.clone()).unwrap().send::<()>(build_read("GET app:key")).await;
    assert_eq!(read.unwrap_err().kind(), ErrorKind::Auth);

    let (_, grants) = text.split_once("grant the user ").unwrap();
    let grants = Vec::from_iter(grants.split(' ').take_while(|word| word.starts_with('+')));
    server.run_command::<()>(&format!("ACL SETUSER app {}", grants.join(" ")));
    let client = connect_with_long_max_lag(config).await;
    for _ in 0..3 {
        send_read::<()>(&client, "GET app:key").await;
    }
    assert_eq!(server.count_calls("get"), 1);
}

#[test]
fn hits_misses_invalidations_and_bytes_are_reported() {
    run_in_subprocess(async || {
        let exporter = PrometheusBuilder::new().install_recorder().unwrap();
        let get_metric = |name: &str| sum_series(&exporter, &format!("cache_{name}"), &[]).unwrap();
        let server = Standalone::start();
        let client = connect_with_long_max_lag(server.config()).await;
        server.run_command::<()>("SETRANGE key 1500000 x");
        send_read::<()>(&client, "GET none").await;
        wait_until("the first report", async || get_metric("bytes") > 0.0).await;
        let byte_count = get_metric("bytes");
        for line in ["GET none", "MGET none key other", "GET key"] {
            send_read::<()>(&client, line).await;
        }
        server.run_command::<()>("DEL key");
        let names = ["hits_total", "misses_total", "invalidations_total"];
        wait_until("the counters", async || names.map(get_metric) == [3.0, 3.0, 1.0]).await;
        wait_until("the bytes", async || get_metric("bytes") > byte_count + 1.5e6).await;
    });
}

#[cfg(target_os = "linux")]
#[test]
fn cache_size_bounds_resident_memory() {
    use crate::support::measurements::get_resident_bytes;

    const CACHE_SIZE: usize = 16 << 20;
    run_in_subprocess(async || {
        let server = Standalone::start();
        let initial_bytes = get_resident_bytes();
        let client = connect_with_long_max_lag(server.config().cache_size(CACHE_SIZE)).await;
        // Entries without a value are all overhead. These are twice as many as fit.
        for first in (0..100_000).step_by(200) {
            let mget = Read::new(Cmd::mget(Vec::from_iter(first..first + 200)));
            client.send::<()>(mget).await.unwrap();
        }
        let growth = get_resident_bytes() - initial_bytes;
        assert!((CACHE_SIZE / 2..CACHE_SIZE * 9 / 8).contains(&growth), "{growth} bytes");
    });
}
