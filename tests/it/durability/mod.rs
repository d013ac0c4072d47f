//! Writes that are acknowledged only once replicas have them.

mod explicit;
mod in_sync;
mod reconciliation;
mod stranded_input;

use std::time::Duration;

use actix_redis_sentinel::{
    Client, Durability, Error, ErrorKind, Options, Reply, Write,
    redis::{AsyncTypedCommands, Cmd},
    testing::Lab,
};
use futures_util::future::join_all;

use crate::support::{run_command, topology::wait_for_master};

const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

/// For a handle whose calls must get the master's reply before they time out.
const REPLICATION_TIMEOUT: Duration = Duration::from_secs(3);

fn with_durability(client: &Client, durability: Durability, timeout: Duration) -> Client {
    client.with(Options::new().durability(durability).timeout(timeout))
}

fn push_number(client: &Client, number: u32) -> Reply<()> {
    client.send(Write::new(Cmd::rpush("list", number)))
}

fn assert_not_replicated(outcome: Result<(), impl Into<Error>>) {
    let error = outcome.map_err(Into::into).unwrap_err();
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::NotReplicated, true));
}

/// Sends numbered writes at a fixed rate, from before `fault` until the master is replaced. Asserts
/// that the new master has each acknowledged write once, and returns the errors.
async fn write_during_fault(lab: &Lab, client: &Client, fault: impl FnOnce() + Send) -> Vec<Error> {
    let old = lab.master().unwrap();
    client.clone().del("list").await.unwrap();
    let mut writes = Vec::new();
    let mut write = || {
        writes.push(push_number(client, writes.len() as u32));
        std::thread::sleep(Duration::from_millis(5));
    };
    (0..20).for_each(|_| write());
    std::thread::scope(|scope| {
        let fault = scope.spawn(fault);
        while !fault.is_finished() {
            write();
        }
    });
    (0..20).for_each(|_| write());

    let outcomes = join_all(writes).await;
    let new = lab.wait_for_new_master(&old).unwrap();
    wait_for_master(client, &new).await;
    let stored: Vec<u32> = run_command(lab, &new, "LRANGE list 0 -1");
    assert!(stored.is_sorted_by(|a, b| a < b), "out of order or repeated: {stored:?}");
    for (number, outcome) in (0..).zip(&outcomes) {
        assert!(outcome.is_err() || stored.contains(&number), "write {number} was lost");
    }
    assert_eq!(outcomes.last(), Some(&Ok(())));
    outcomes.into_iter().filter_map(Result::err).collect()
}
