//! The client's metrics in a Prometheus exporter. The recorder is global, so each test runs in a
//! subprocess.

use std::{collections::BTreeSet, sync::Arc};

use actix_redis_sentinel::{Client, Health, Read, Write, testing::Lab};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::support::{
    TEST_TIMEOUT, measurements::sum_series, parse_command, run_command, run_off_runtime,
    subprocess::run_in_subprocess, topology::connect_with_options, wait_until,
};

struct Fixture {
    exporter: PrometheusHandle,
    lab: Arc<Lab>,
    client: Client,
}

impl Fixture {
    async fn start() -> Self {
        let exporter = PrometheusBuilder::new().install_recorder().unwrap();
        let lab = Arc::new(Lab::builder().down_after(TEST_TIMEOUT).start().unwrap());
        let client = connect_with_options(&lab, "timeout=30s").await;
        wait_until("every node", async || client.health() == Health::Ready).await;
        Self { exporter, lab, client }
    }
}

#[test]
fn calls_errors_and_pending_requests_are_counted_with_no_key_as_a_label() {
    run_in_subprocess(async || {
        let Fixture { lab, client, exporter } = &Fixture::start().await;
        let master = lab.master().unwrap();
        let at_master = &format!("node=\"{master}\"");

        for _ in 0..30 {
            client.send::<()>(Read::new(parse_command("GET secret-key"))).await.unwrap();
        }
        // A read delayed by machine load is hedged to a second node.
        assert!(sum_series(exporter, "calls_total", &["read"]) >= Some(30.0));
        assert!(sum_series(exporter, "calls_total", &["read", "replica"]) > Some(0.0));

        let write = |line| client.send::<()>(Write::new(parse_command(line)));
        write("DEL secret-key").await.unwrap();
        run_command::<()>(lab, &master, "CLIENT PAUSE 60000 WRITE");
        let writes = ["SET secret-key secret", "INCR secret-key", "WATCH secret-key"].map(write);
        let pending = || sum_series(exporter, "pending_requests", &["master"]);
        let is_sent =
            async || run_command::<String>(lab, &master, "CLIENT LIST").contains("cmd=set ");
        wait_until("the writes and their barrier to be sent", is_sent).await;
        wait_until("two pending", async || pending() == Some(2.0)).await;
        run_command::<()>(lab, &master, "CLIENT UNPAUSE");
        futures_util::future::join_all(writes).await;

        wait_until("none pending", async || pending() == Some(0.0)).await;
        assert_eq!(
            sum_series(exporter, "calls_total", &["write", "\"master\"", at_master]),
            Some(3.0)
        );
        assert_eq!(
            sum_series(exporter, "errors_total", &["kind=\"Server\"", at_master]),
            Some(1.0)
        );
        assert_eq!(sum_series(exporter, "errors_total", &["kind=\"Unsupported\""]), Some(1.0));
        assert!(sum_series(exporter, "latency_seconds_sum", &[at_master]) > Some(0.0));
        assert!(!exporter.render().contains("secret"));
    });
}

#[test]
fn topology_changes_are_counted_and_every_metric_is_documented() {
    run_in_subprocess(async || {
        let Fixture { lab, client, exporter } = &Fixture::start().await;
        for counter in ["holds_total", "failovers_total"] {
            assert_eq!(sum_series(exporter, counter, &[lab.master_name()]), Some(0.0));
        }
        wait_until("both replicas", async || {
            sum_series(exporter, "replica_in_use", &[]) == Some(2.0)
        })
        .await;
        assert!(sum_series(exporter, "replica_lag_seconds", &[]) >= Some(0.0));

        let promoted = run_off_runtime(lab, |lab| lab.fail_over().unwrap()).await;
        let promoted = &format!("\"{promoted}\"");
        let lag = || sum_series(exporter, "replica_lag_seconds", &[promoted]).unwrap();
        wait_until("the promoted replica's lag to be cleared", async || lag().is_nan()).await;
        assert_eq!(sum_series(exporter, "replica_in_use", &[promoted]), Some(0.0));
        wait_until("a failover", async || {
            sum_series(exporter, "failovers_total", &[]) == Some(1.0)
        })
        .await;
        assert!(sum_series(exporter, "holds_total", &[]) >= Some(1.0));

        let sentinel = &lab.sentinels()[2];
        lab.kill(sentinel).unwrap();
        let restarts =
            || sum_series(exporter, "sentinel_restarts_total", &[&format!("\"{sentinel}\"")]);
        wait_until("two restarts", async || restarts() >= Some(2.0)).await;

        client.send::<u8>(Read::new(parse_command("GET missing"))).await.unwrap_err();
        let text = exporter.render();
        let described = text.lines().filter_map(|it| it.strip_prefix("# HELP ")?.split(' ').next());
        let manual = include_str!("../../docs/actix-web.md").split('`');
        let documented = manual.filter(|code| code.starts_with("redis_sentinel_"));
        assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(documented));
    });
}
