//! The client's process: makes calls until its input closes, and reports each on its output.
//!
//! It keeps nothing once a call has ended, so its resource usage is the client's.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use actix::{Arbiter, System};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time};

use super::{
    history::{Call, Pairs, ReadOutcome, Record, WriteOutcome, now},
    staleness,
};
use crate::{
    clients::{ClientKind, Failover, for_failover},
    target::Target,
};

pub const LIST: &str = "writes";
/// A call that has not completed after this long counts as failed.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The delay between the write-then-read pairs of [`Load::Numbered`].
const PAIR_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Load {
    /// An open loop of 500 numbered `RPUSH`es and 500 `GET`s per second. In addition, a
    /// second client reads each value that the first has just written to another set of keys.
    /// With a cache, the first also reads back its own writes, and reads the second's.
    Numbered,
    /// 1,000 `SET`s and 9,000 `GET`s a second, on random keys.
    RandomKeys,
    /// Callers on four threads that each write a key and read it back, as fast as they can.
    ReadBack,
}

impl Load {
    /// How many keys must hold their own number before the load starts.
    pub fn key_count(self) -> u64 {
        if self == Self::RandomKeys { 100_000 } else { 1000 }
    }
}

pub fn format_key(number: u64) -> String {
    format!("key:{number}")
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Parameters {
    pub client_kind: ClientKind,
    pub load: Load,
    pub target: Target,
}

pub fn run(parameters: &Parameters) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    let stopper = Arc::clone(&stop);
    thread::spawn(move || {
        let _ = io::read_to_string(io::stdin());
        stopper.store(true, Relaxed);
    });
    let mut output = io::stdout().lock();
    let print = |record| Ok(writeln!(output, "{}", serde_json::to_string(&record)?)?);
    for_failover!(parameters.client_kind, apply(parameters, stop, print))
}

/// Makes calls until `stop` is set, and returns once all have ended.
pub fn apply<C: Failover>(
    &Parameters { client_kind, load, ref target }: &Parameters,
    stop: Arc<AtomicBool>,
    mut report: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    System::new().block_on(async {
        let (records, mut reports) = mpsc::unbounded_channel();
        let has_cache = client_kind == ClientKind::Cached;
        let client =
            C::discover(&if has_cache { target.with_cache() } else { target.clone() }).await?;
        let caller = Caller { client: client.clone(), load, records, stop };
        if load == Load::ReadBack {
            for thread in 0..4 {
                let arbiter = Arbiter::new();
                for task in 0..64 {
                    let prefix = format!("pair:{thread}:{task}");
                    arbiter.spawn(caller.clone().read_back(client.clone(), prefix));
                }
            }
            drop(caller);
        } else {
            if load == Load::Numbered {
                let second_client = C::discover(target).await?;
                if has_cache {
                    staleness::start(&client, &second_client, &caller.records, &caller.stop);
                    actix::spawn(caller.clone().read_back(client, "own".to_owned()));
                }
                actix::spawn(caller.clone().read_back(second_client, "pair".to_owned()));
            }
            actix::spawn(caller.run_open_loop());
        }
        while let Some(record) = reports.recv().await {
            report(record)?;
        }
        Ok(())
    })
}

#[derive(Clone)]
struct Caller<C> {
    client: C,
    load: Load,
    records: mpsc::UnboundedSender<Record>,
    stop: Arc<AtomicBool>,
}

impl<C: Failover> Caller<C> {
    async fn run_open_loop(self) {
        let (period, reads) = if self.load == Load::RandomKeys { (1, 9) } else { (2, 1) };
        let mut schedule = time::interval(Duration::from_millis(period));
        for number in (0..).take_while(|_| !self.stop.load(Relaxed)) {
            schedule.tick().await;
            // Tasks first run in the order in which they were spawned.
            actix::spawn(self.clone().write(number));
            for read in 0..reads {
                actix::spawn(self.clone().read(number * reads + read));
            }
        }
    }

    async fn write(self, number: u64) {
        let start = now();
        let result = if self.load == Load::RandomKeys {
            let index = rand::random_range(0..self.load.key_count());
            call_with_timeout(self.client.store(&format_key(index), index)).await
        } else {
            call_with_timeout(self.client.push(LIST, number)).await
        };
        let outcome = match result {
            Ok(()) => WriteOutcome::Acknowledged,
            Err(error) if C::may_have_executed(&error) => WriteOutcome::Unknown,
            Err(_) => WriteOutcome::NotExecuted,
        };
        self.report(Record::Write(Call { number, start, end: now(), outcome }));
    }

    async fn read(self, number: u64) {
        let (start, index) = (now(), rand::random_range(0..self.load.key_count()));
        let outcome = match call_with_timeout(self.client.fetch(&format_key(index))).await {
            Ok(actual) if actual == Some(index) => ReadOutcome::Correct,
            Ok(_) => ReadOutcome::Incorrect,
            Err(_) => ReadOutcome::Failed,
        };
        self.report(Record::Read(Call { number, start, end: now(), outcome }));
    }

    /// Writes increasing numbers to a ring of keys. After each write, `reader` reads that key and a
    /// random older one.
    async fn read_back(self, reader: C, prefix: String) {
        const RING_SIZE: usize = 256;
        let format_key = |slot| format!("{prefix}:{slot}");
        let mut acknowledged = [None; RING_SIZE];
        let mut counts = Pairs::default();
        for (number, slot) in (0..).zip((0..RING_SIZE).cycle()) {
            if call_with_timeout(self.client.store(&format_key(slot), number)).await.is_ok() {
                acknowledged[slot] = Some(number);
                let reads = async {
                    let mut is_stale = false;
                    for slot in [slot, rand::random_range(0..RING_SIZE)] {
                        is_stale |= reader.fetch(&format_key(slot)).await? < acknowledged[slot];
                    }
                    Ok(is_stale)
                };
                match call_with_timeout(reads).await {
                    Ok(is_stale) => {
                        counts.done += 1;
                        counts.stale += u64::from(is_stale);
                    }
                    Err(_) => counts.failed_reads += 1,
                }
            } else {
                counts.failed_writes += 1;
            }
            if self.load == Load::Numbered {
                time::sleep(PAIR_INTERVAL).await;
            }
            let stopped = self.stop.load(Relaxed);
            if stopped || slot % 32 == 0 {
                self.report(Record::Pairs(std::mem::take(&mut counts)));
            }
            if stopped {
                break;
            }
        }
    }

    fn report(&self, record: Record) {
        // It fails only when the process is already ending with an error.
        let _ = self.records.send(record);
    }
}

async fn call_with_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let result = time::timeout(CALL_TIMEOUT, call).await?;
    result.inspect_err(|error| log::info!("a call failed: {error:#}"))
}
