//! Writes in flight during a master change. A scripted sentinel makes the timing deterministic.

use actix_redis_sentinel::{Consistency, Health, Options, Read, Reply, Write, redis};
use futures_util::FutureExt;

use super::*;
use crate::support::{
    TEST_TIMEOUT, parse_command,
    scripted_sentinel::ScriptedSentinel,
    standalone::{Standalone, start_connected_client},
    wait_until, wait_until_blocking, with_timeout_ms,
};

struct Fixture {
    client: Client,
    sentinel: ScriptedSentinel,
    old: Standalone,
    new: Standalone,
}

impl Fixture {
    async fn start() -> Self {
        let (old, new) = (Standalone::start(), Standalone::start());
        // A demoted master then keeps its data for the test to inspect.
        new.run_command::<()>("CONFIG SET repl-diskless-sync-delay 3600");
        let sentinel = ScriptedSentinel::start(&old.node);
        let config =
            sentinel.config().timeout(TEST_TIMEOUT).address_map(&old.node, old.proxy.address());
        Self { client: start_connected_client(config).await, sentinel, old, new }
    }

    fn format_demotion_command(&self) -> String {
        format!("REPLICAOF {} {}", self.new.node.host(), self.new.node.port())
    }

    async fn begin_write_pause(&self) {
        self.sentinel.begin_failover();
        wait_until("the write pause", async || self.client.topology().is_holding_writes()).await;
    }

    /// Returns a write that the old master acknowledged to the pool late in a write pause.
    async fn send_late_acknowledged_write(&self) -> Reply<u32> {
        self.old.proxy.black_hole();
        let mut reply = self.client.send(build_append(0));
        let ordered_read = self.client.send::<()>(Read::new(parse_command("PING")));
        sleep_past_stall_threshold().await;
        self.begin_write_pause().await;
        sleep_past_stall_threshold().await;
        self.old.proxy.heal().unwrap();
        ordered_read.await.unwrap();
        assert_eq!((&mut reply).now_or_never(), None);
        reply
    }
}

#[actix_rt::test]
async fn writes_rejected_by_a_demoted_master_reach_the_new_master_in_order() {
    let fixture @ Fixture { client, old, new, .. } = &Fixture::start().await;

    old.run_command::<()>(&fixture.format_demotion_command());
    let mut replies = append_all(client, 0..2000);
    wait_until("a rejection", async || old.count_rejected_calls("rpush") > 0).await;
    replies.extend(append_all(client, 2000..3000));
    fixture.sentinel.switch(&new.node);
    replies.extend(append_all(client, 3000..4000));

    assert_all_succeed(replies).await;
    new.assert_entries(0..4000);
}

#[actix_rt::test]
async fn rejection_unread_at_the_master_change_fails_no_write() {
    let fixture @ Fixture { client, old, new, .. } = &Fixture::start().await;
    old.run_command::<()>(&fixture.format_demotion_command());
    old.proxy.black_hole();
    let replies = append_all(client, 0..10);
    sleep_past_stall_threshold().await;

    // The pool runs on this thread, so it sees the replies and the master change in one poll.
    old.proxy.heal().unwrap();
    wait_until_blocking(|| old.count_rejected_calls("rpush") == 10);
    old.wait_for_forwarded_replies();
    fixture.sentinel.switch(&new.node);
    wait_until_blocking(|| client.topology().master() == Some(&new.node));

    assert_all_succeed(replies).await;
    new.assert_entries(0..10);
}

#[actix_rt::test]
async fn transaction_rejected_by_a_demoted_master_is_resent_whole() {
    let fixture @ Fixture { client, old, new, .. } = &Fixture::start().await;
    let mut transaction = redis::pipe();
    transaction.atomic().rpush("entries", 0).llen("entries").rpush("entries", 1);

    old.run_command::<()>(&fixture.format_demotion_command());
    let reply = client.send(Write::new(transaction));
    wait_until("a rejection", async || old.count_rejected_calls("rpush") > 0).await;
    fixture.sentinel.switch(&new.node);

    assert_eq!(reply.await, Ok((1, 1, 2)));
    assert_eq!(
        (old.count_calls("rpush"), new.count_calls("multi"), new.count_calls("exec")),
        (0, 1, 1)
    );
}

#[actix_rt::test]
async fn pipeline_split_by_a_demotion_is_not_resent() {
    let fixture @ Fixture { client, old, new, .. } = &Fixture::start().await;
    let mut pipeline = redis::pipe();
    pipeline
        .rpush("entries", 0)
        .add_command(parse_command(&fixture.format_demotion_command()))
        .rpush("entries", 1);

    let reply = client.send::<()>(Write::new(pipeline));
    assert_possibly_executed(reply.await, ErrorKind::Server);
    fixture.sentinel.switch(&new.node);

    assert_eq!(client.send(build_append(7)).await, Ok(1));
    old.assert_entries(0..1);
}

#[actix_rt::test]
async fn in_flight_transaction_may_have_executed_and_queued_writes_move_to_the_new_master() {
    let Fixture { client, old, new, sentinel } = &Fixture::start().await;
    old.proxy.black_hole();

    let in_flight = client.send::<()>(Write::new(redis::pipe().atomic().rpush("entries", 7)));
    sleep_past_stall_threshold().await;
    let queued = append_all(client, 0..100);
    sleep_past_stall_threshold().await;
    sentinel.switch(&new.node);

    assert_possibly_executed(in_flight.await, ErrorKind::ConnectionLost);
    assert_all_succeed(queued).await;
    new.assert_entries(0..100);
}

#[actix_rt::test]
async fn write_pause_allows_only_eventual_reads_and_sends_writes_to_the_new_master_in_order() {
    let fixture @ Fixture { client, old, new, .. } = &Fixture::start().await;
    fixture.begin_write_pause().await;

    let eventual = Options::new().consistency(Consistency::Eventual);
    assert_eq!(client.send(Read::new(parse_command("LLEN entries")).with(eventual)).await, Ok(0));
    let mut paused_read = client.send::<u32>(Read::new(parse_command("LLEN other")));
    let paused = append_all(client, 0..2000);
    sleep_past_stall_threshold().await;
    assert_eq!((&mut paused_read).now_or_never(), None);
    let own_read = client.send(Read::new(parse_command("LLEN entries")));
    fixture.sentinel.switch(&new.node);

    assert_all_succeed(paused).await;
    assert_eq!((paused_read.await, own_read.await), (Ok(0), Ok(2000)));
    new.assert_entries(0..2000);
    assert_eq!(old.count_calls("rpush"), 0);
}

#[actix_rt::test]
async fn late_acknowledgement_fails_if_the_master_changes() {
    let fixture = Fixture::start().await;
    let reply = fixture.send_late_acknowledged_write().await;
    fixture.sentinel.switch(&fixture.new.node);

    assert_possibly_executed(reply.await, ErrorKind::NotReplicated);
    assert_eq!(fixture.client.send(build_append(7)).await, Ok(1));
}

#[actix_rt::test]
async fn late_acknowledgement_succeeds_if_the_failover_is_aborted() {
    let fixture = Fixture::start().await;
    let reply = fixture.send_late_acknowledged_write().await;
    fixture.sentinel.abort_failover();

    assert_eq!(reply.await, Ok(1));
    fixture.old.assert_entries(0..1);
}

#[actix_rt::test]
async fn acknowledgement_received_before_a_write_pause_succeeds_despite_slow_callers() {
    let fixture = Fixture::start().await;
    let mut replies = append_in_one_read(&fixture.old, &fixture.client, 0..200).await;

    let fixture = run_between_batches(replies.remove(0), move || {
        fixture.sentinel.begin_failover();
        wait_until_blocking(|| fixture.client.topology().is_holding_writes());
        std::thread::sleep(std::time::Duration::from_millis(200));
        fixture
    })
    .await;
    sleep_past_stall_threshold().await;
    fixture.sentinel.switch(&fixture.new.node);

    assert_all_succeed(replies).await;
}

#[actix_rt::test]
async fn demoted_master_serves_no_read_until_it_is_promoted_again() {
    for probe_reconnects in [false, true] {
        let fixture @ Fixture { client, old, .. } = &Fixture::start().await;
        let build_length_read = || Read::new(parse_command("LLEN entries"));
        wait_until("the probe", async || client.health() == Health::Ready).await;

        // Sent on the pool's own connection, which `CLIENT KILL` skips.
        let mut demotion = redis::pipe();
        demotion.add_command(parse_command(&fixture.format_demotion_command()));
        if probe_reconnects {
            demotion.add_command(parse_command("CLIENT KILL TYPE normal"));
        }
        client.send::<()>(Write::new(demotion)).await.unwrap();
        let reports_role = |error: Error| error.to_string().contains("a master");
        wait_until("the probe to detect the demotion", async || match client.health() {
            Health::Down(error) => reports_role(error),
            Health::Ready | Health::Degraded(_) => false,
        })
        .await;
        let short_read = client.send::<u32>(build_length_read().with(with_timeout_ms(200)));
        assert_not_executed(short_read.await, ErrorKind::Timeout);
        let pending_read = client.send(build_length_read());
        old.run_command::<()>("REPLICAOF NO ONE");

        assert_eq!(pending_read.await, Ok(0));
    }
}
