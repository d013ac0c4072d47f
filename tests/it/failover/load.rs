//! An open-loop load of numbered writes and plain reads.

use std::{
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use actix_redis_sentinel::{Address, Client, Error, Read, Reply, Write, redis::Cmd, testing::Lab};
use tokio::time::timeout;

use crate::support::{
    run_command,
    topology::{TOPOLOGY_TIMEOUT, wait_for_client},
};

pub(super) struct Load {
    client: Client,
    sent: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Vec<[Reply<()>; 2]>>,
}

#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub(super) acknowledged: Vec<u64>,
    pub(super) failed_writes: Vec<Error>,
    pub(super) failed_reads: Vec<Error>,
}

impl Load {
    /// Returns after the first 50 writes have been sent.
    pub(super) async fn start(client: &Client) -> Self {
        let (sent, stop) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
        let (sender, counter, stopped) = (client.clone(), Arc::clone(&sent), Arc::clone(&stop));
        let thread = thread::spawn(move || {
            let mut calls = Vec::new();
            while !stopped.load(SeqCst) {
                let write = Write::new(Cmd::rpush("list", counter.fetch_add(1, SeqCst)));
                calls.push([sender.send(write), sender.send(Read::new(Cmd::get("other")))]);
                thread::sleep(Duration::from_millis(4));
            }
            calls
        });
        let load = Self { client: client.clone(), sent, stop, thread };
        load.wait_for_more_writes().await;
        load
    }

    /// The number of the next write.
    pub(super) fn next_number(&self) -> u64 {
        self.sent.load(SeqCst)
    }

    /// Waits for another fifty writes to be sent.
    pub(super) async fn wait_for_more_writes(&self) {
        let target_count = self.next_number() + 50;
        wait_for_client(&self.client, || self.next_number() >= target_count).await;
    }

    pub(super) async fn finish(self) -> Outcome {
        self.wait_for_more_writes().await;
        self.stop.store(true, SeqCst);
        let mut outcome = Outcome::default();
        for (number, [write, read]) in (0..).zip(self.thread.join().unwrap()) {
            match wait_for_reply(&self.client, write, format_args!("write {number}")).await {
                Ok(()) => outcome.acknowledged.push(number),
                Err(error) => outcome.failed_writes.push(error),
            }
            let read = wait_for_reply(&self.client, read, format_args!("read {number}")).await;
            outcome.failed_reads.extend(read.err());
        }
        outcome
    }
}

async fn wait_for_reply(
    client: &Client,
    reply: Reply<()>,
    call: impl Display,
) -> Result<(), Error> {
    let result = timeout(TOPOLOGY_TIMEOUT, reply).await;
    result.unwrap_or_else(|_| panic!("{call} did not complete: {:#?}", client.topology()))
}

/// Returns the numbers stored on `node`, and asserts that they are ordered and unique.
pub(super) fn read_numbers(lab: &Lab, node: &Address) -> Vec<u64> {
    let numbers: Vec<u64> = run_command(lab, node, "LRANGE list 0 -1");
    assert!(numbers.is_sorted_by(|a, b| a < b), "out of order or repeated: {numbers:?}");
    numbers
}

impl Outcome {
    /// Returns the acknowledged writes that are missing on `node`.
    pub(super) fn find_lost_writes(&self, lab: &Lab, node: &Address) -> Vec<u64> {
        let stored = read_numbers(lab, node);
        self.acknowledged.iter().copied().filter(|it| stored.binary_search(it).is_err()).collect()
    }

    /// Asserts that no call failed and that `master` has every write.
    pub(super) fn assert_no_failure_or_loss(&self, lab: &Lab, master: &Address) {
        assert_eq!((self.failed_writes.first(), self.failed_reads.first()), (None, None));
        assert_eq!(self.find_lost_writes(lab, master), [0; 0]);
    }
}
