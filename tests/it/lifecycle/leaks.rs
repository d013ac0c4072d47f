//! Thread, descriptor and memory leaks, each measured in a separate process.

use std::fs;

use actix_redis_sentinel::{Client, Options, Read, ReadFrom, Write, redis::Cmd, testing::Lab};
use log::LevelFilter;

use crate::support::{
    TEST_TIMEOUT,
    measurements::get_resident_bytes,
    nodes::build_slow_detection_lab,
    scripted_sentinel::ScriptedSentinel,
    standalone::{Standalone, build_append, build_write, start_connected_client},
    subprocess::run_in_subprocess,
    wait_until,
};

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
struct ResourceCounts {
    threads: usize,
    descriptors: usize,
}

impl ResourceCounts {
    fn measure() -> Self {
        let count = |directory| fs::read_dir(directory).unwrap().count();
        Self { threads: count("/proc/self/task"), descriptors: count("/proc/self/fd") }
    }

    async fn wait_until_restored(self) {
        wait_until(&format!("{self:?}"), async || {
            let now = Self::measure();
            now.threads <= self.threads && now.descriptors <= self.descriptors
        })
        .await;
    }
}

#[track_caller]
fn assert_grew_less_than(limit: usize, before: usize) {
    let growth = get_resident_bytes().saturating_sub(before);
    assert!(growth < limit, "memory grew by {growth} bytes");
}

fn count_sockets() -> usize {
    let links = fs::read_dir("/proc/self/fd").unwrap().flat_map(|it| fs::read_link(it?.path()));
    links.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

/// Returns a client with pools on this thread and on its control thread.
async fn start_used_client(lab: &Lab) -> Client {
    let client = start_connected_client(lab.config().unwrap().timeout(TEST_TIMEOUT)).await;
    client.addr().send(build_write("PING")).await.unwrap().unwrap();
    client
}

#[test]
fn shutdown_returns_with_no_socket_or_thread_left() {
    run_in_subprocess(async || {
        let lab = build_slow_detection_lab(1).start().unwrap();
        let (before, sockets_before) = (ResourceCounts::measure(), count_sockets());
        let client = start_used_client(&lab).await;
        let on_the_replica = Options::new().read_from(ReadFrom::ReplicasOnly);
        client.send::<()>(Read::new(Cmd::get("key")).with(on_the_replica)).await.unwrap();
        assert!(
            count_sockets() > sockets_before && ResourceCounts::measure().threads > before.threads
        );

        client.shutdown().await;
        assert_eq!(count_sockets(), sockets_before);
        // The kernel lists a thread for a moment after it was joined.
        wait_until("the thread to exit", async || {
            ResourceCounts::measure().threads == before.threads
        })
        .await;
        drop(client);
        before.wait_until_restored().await;
    });
}

#[test]
fn creating_and_dropping_clients_leaks_nothing() {
    run_in_subprocess(async || {
        log::set_max_level(LevelFilter::Off);
        let lab = build_slow_detection_lab(1).start().unwrap();
        let baseline = ResourceCounts::measure();
        let churn = async |clients| {
            for _ in 0..clients {
                start_used_client(&lab).await;
            }
            baseline.wait_until_restored().await;
        };

        churn(100).await;
        let memory = get_resident_bytes();
        churn(900).await;
        assert_grew_less_than(4 * MIB, memory);
    });
}

#[test]
fn repeated_failovers_leak_nothing() {
    run_in_subprocess(async || {
        log::set_max_level(LevelFilter::Off);
        let masters = [Standalone::start(), Standalone::start()];
        let sentinel = ScriptedSentinel::start(&masters[0].node);
        let client = start_connected_client(sentinel.config().timeout(TEST_TIMEOUT)).await;
        let fail_over = async |times| {
            for master in masters.iter().rev().cycle().take(times) {
                sentinel.begin_failover();
                sentinel.switch(&master.node);
                wait_until("the switch", async || client.topology().master() == Some(&master.node))
                    .await;
                client.send::<()>(build_append(0)).await.unwrap();
                client.addr().send(build_append(0)).await.unwrap().unwrap();
            }
        };

        fail_over(4).await;
        let (baseline, memory) = (ResourceCounts::measure(), get_resident_bytes());
        fail_over(100).await;
        baseline.wait_until_restored().await;
        assert_grew_less_than(MIB, memory);
        assert_eq!(masters.each_ref().map(|master| master.get_entries().len()), [104, 104]);
    });
}

#[test]
fn memory_stays_bounded_during_an_outage() {
    run_in_subprocess(async || {
        log::set_max_level(LevelFilter::Off);
        let server = Standalone::start();
        let client = start_connected_client(
            server.lab.config().unwrap().timeout(TEST_TIMEOUT).max_pending(8 * MIB),
        )
        .await;
        server.lab.freeze(&server.node).unwrap();

        let memory = get_resident_bytes();
        for _ in 0..500 {
            (0..100).for_each(|_| client.do_send(Write::new(Cmd::set("key", vec![1u8; 4096]))));
            tokio::task::yield_now().await;
        }
        assert_grew_less_than(16 * MIB, memory);
    });
}
