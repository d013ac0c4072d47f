//! The latency histogram. The recorder is global, so the test runs in a subprocess.

use std::time::{Duration, Instant};

use actix_redis_sentinel::testing::Lab;
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::support::{
    count_calls, measurements::sum_series, run_command, standalone::build_write,
    subprocess::run_in_subprocess, topology::connect_until_ready, wait_until,
};

#[test]
fn latency_includes_the_time_in_a_write_pause() {
    const MIN_PAUSE: Duration = Duration::from_millis(500);
    run_in_subprocess(async || {
        let exporter = PrometheusBuilder::new().install_recorder().unwrap();
        let lab = Lab::builder().replicas(1).sentinels(1).start().unwrap();
        let client = connect_until_ready(lab.config_with("timeout=60s").unwrap()).await;
        let (master, sentinel) = (lab.master().unwrap(), &lab.sentinels()[0]);
        // The failover starts, and cannot promote the replica until the grant returns.
        let replica = &lab.replicas().unwrap()[0];
        run_command::<()>(&lab, replica, "ACL SETUSER lab-peer -slaveof -replicaof");
        lab.begin_failover(sentinel).unwrap();
        wait_until("a write pause", async || client.topology().is_holding_writes()).await;

        let started_at = Instant::now();
        let write = client.send::<()>(build_write("INCR count"));
        tokio::time::sleep(MIN_PAUSE).await;
        assert_eq!(count_calls(&lab, &master, "incr"), 0, "the write must wait in the client");
        write.await.unwrap();
        let waited = started_at.elapsed();

        let seconds = sum_series(&exporter, "latency_seconds_sum", &[]).unwrap();
        let recorded = Duration::from_secs_f64(seconds);
        assert!((MIN_PAUSE..=waited).contains(&recorded), "{recorded:?} of {waited:?}");
    });
}
