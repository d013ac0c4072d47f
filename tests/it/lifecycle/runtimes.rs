//! Calls from every kind of thread.

use std::{future::pending, sync::mpsc, thread, time::Duration};

use actix_redis_sentinel::{Client, ErrorKind, Read, redis::Cmd, testing::Lab};
use actix_rt::{Arbiter, System};
use futures_lite::future::block_on;

use crate::support::{
    TEST_TIMEOUT, count_calls, run_command,
    standalone::{Standalone, build_append, build_write, start_connected_client},
    wait_until, wait_until_blocking, with_timeout_ms,
};

fn build_tokio_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

async fn assert_append_succeeds(client: &Client, entry: u32) {
    assert_eq!(client.send(build_append(entry)).await, Ok(entry + 1));
}

#[test]
fn client_outlives_the_runtime_that_created_it() {
    let server = Standalone::start();
    let client = System::new().block_on(server.connect_client());

    System::new().block_on(assert_append_succeeds(&client, 0));
    build_tokio_runtime().block_on(assert_append_succeeds(&client, 1));
    System::new().block_on(assert_append_succeeds(&client, 2));

    let client = build_tokio_runtime().block_on(server.connect_client());
    System::new().block_on(assert_append_succeeds(&client, 3));
}

#[test]
fn client_works_and_times_out_with_no_runtime() {
    let server = Standalone::start();
    let client = block_on(server.connect_client());

    block_on(assert_append_succeeds(&client, 0));
    block_on(client.addr().send(build_append(1))).unwrap().unwrap();
    server.proxy.black_hole();
    let timed_out = block_on(client.send::<()>(build_append(2).with(with_timeout_ms(50))));
    assert_eq!(timed_out.unwrap_err().kind(), ErrorKind::Timeout);
    block_on(client.shutdown());
}

#[test]
fn client_works_in_a_runtime_with_no_io_or_timers() {
    let server = Standalone::start();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { assert_append_succeeds(&server.connect_client().await, 0).await });
}

#[actix_rt::test]
async fn client_works_in_tokio_tasks_on_an_actix_worker() {
    let server = Standalone::start();
    let client = Client::connect(server.config()).await.unwrap();

    let handle = client.clone();
    tokio::spawn(async move { assert_append_succeeds(&handle, 0).await }).await.unwrap();
    let handle = client.clone();
    tokio::task::spawn_blocking(move || block_on(assert_append_succeeds(&handle, 1)))
        .await
        .unwrap();
    assert_append_succeeds(&client, 2).await;
}

#[test]
fn client_works_on_a_thread_whose_system_is_not_running() {
    let server = Standalone::start();
    let system = System::new();
    let client = system.block_on(server.connect_client());

    block_on(assert_append_succeeds(&client, 0));
    build_tokio_runtime().block_on(assert_append_succeeds(&client, 1));
    system.block_on(assert_append_succeeds(&client, 2));
}

#[test]
fn workers_can_restart_repeatedly() {
    let server = Standalone::start();
    let _system = System::new();
    let client = Client::start(server.config()).unwrap();

    for entry in 0..20 {
        let (worker, client) = (Arbiter::new(), client.clone());
        worker.spawn(async move {
            let _ = client.send::<()>(build_append(entry)).await;
            Arbiter::current().stop();
        });
        worker.join().unwrap();
    }
    server.assert_entries(0..20);
    wait_until_blocking(|| server.proxy.open() == 1);
}

#[test]
fn queued_writes_of_a_stopped_worker_are_sent_in_order() {
    let server = Standalone::start();
    let client = Client::start(server.config()).unwrap();

    for (has_connected, entries) in [(false, 0..1000), (true, 1000..2000)] {
        let queue = async {
            if has_connected {
                client.send::<()>(build_write("PING")).await.unwrap();
            }
            Vec::from_iter(entries.map(|entry| client.send::<()>(build_append(entry))))
        };
        let replies = thread::scope(|it| it.spawn(|| System::new().block_on(queue)).join());
        replies.unwrap().into_iter().for_each(|reply| block_on(reply).unwrap());
    }
    server.assert_entries(0..2000);
}

#[test]
fn in_flight_write_of_a_stopped_worker_completes_and_is_not_resent() {
    let server = Standalone::start();
    let (client, reply) = System::new().block_on(async {
        let client = server.connect_client().await;
        server.proxy.black_hole();
        let reply = client.send(build_append(0));
        tokio::time::sleep(Duration::from_millis(100)).await;
        (client, reply)
    });
    server.proxy.heal().unwrap();

    assert_eq!(block_on(reply), Ok(1));
    block_on(assert_append_succeeds(&client, 1));
}

#[actix_rt::test]
async fn two_clients_on_one_thread_use_only_their_own_nodes() {
    let labs =
        [(); 2].map(|()| Lab::builder().replicas(1).sentinels(1).down_after(TEST_TIMEOUT).start());
    let labs = labs.map(Result::unwrap);
    let [first, second] = labs
        .each_ref()
        .map(|lab| start_connected_client(lab.config().unwrap().timeout(TEST_TIMEOUT)));
    let clients = [first.await, second.await];

    for round in 0..100 {
        for (owner, client) in clients.iter().enumerate() {
            client.do_send(build_write(&format!("SET owner {owner}")));
            client
                .addr()
                .send(build_write(&format!("SADD owners {owner}")))
                .await
                .unwrap()
                .unwrap();
            assert_eq!(client.send(build_write("INCR rounds")).await, Ok(round + 1));
            assert_eq!(client.send(Read::new(Cmd::get("owner"))).await, Ok(owner));
        }
    }
    for (owner, lab) in labs.iter().enumerate() {
        let master = lab.master().unwrap();
        assert_eq!(run_command::<Vec<usize>>(lab, &master, "SMEMBERS owners"), [owner]);
        assert_eq!(lab.nodes().iter().map(|node| count_calls(lab, node, "get")).sum::<u64>(), 100);
    }
    clients[0].shutdown().await;
    assert_append_succeeds(&clients[1], 0).await;
}

#[test]
fn a_spawned_future_runs_without_a_runtime_until_shutdown() {
    let server = Standalone::start();
    let client = block_on(server.connect_client());
    let (handle, (sender, receiver)) = (client.clone(), mpsc::channel());

    client.spawn(async move {
        tokio::time::sleep(Duration::from_millis(1)).await;
        sender.send(handle.send::<u32>(build_append(0)).await).unwrap();
        pending::<()>().await;
    });

    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(Ok(1)));
    block_on(client.shutdown());
    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn a_pool_returns_to_a_worker_that_was_blocked_while_it_started() {
    let server = Standalone::start();
    let client = Client::start(server.config()).unwrap();
    System::new().block_on(async {
        let first = client.send::<u32>(build_append(0));
        wait_until_blocking(|| server.count_calls("rpush") == 1);
        assert_eq!(first.await, Ok(1));

        // A pool on this thread cannot send while the thread is blocked.
        wait_until("the pool to return", async || {
            let before = server.count_calls("ping");
            let ping = client.send::<()>(build_write("PING"));
            thread::sleep(Duration::from_millis(200));
            let is_local = server.count_calls("ping") == before;
            ping.await.unwrap();
            is_local
        })
        .await;
    });
}
