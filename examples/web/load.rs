//! The background load, and the audit that finds acknowledged writes which the master lacks.
//!
//! Each second has one key, and each write sets one bit of it. So a minute of writes is checked
//! with one `MGET`, and takes a few kilobytes here and in Redis.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant, SystemTime},
};

use actix_redis_sentinel::{
    Client, Options, Read, ReadFrom, Write,
    redis::{self, Cmd},
};
use actix_web::rt::{self, time};
use serde::Serialize;

/// How long each write is rechecked. A failover can lose a write that an earlier check found.
const AUDIT_WINDOW: Duration = Duration::from_secs(60);
/// Much longer than `AUDIT_WINDOW`, so that expiry is never counted as loss.
const KEY_TTL_SECONDS: i64 = 300;
const READS_PER_WRITE: u64 = 5;
/// The page counts as open for this long after it last polled.
const PAGE_IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// One bit per write, the first write in the top bit, as `SETBIT` has it.
type Bits = u128;

#[derive(Clone, Copy)]
pub(crate) struct LoadProfile {
    /// At most `Bits::BITS`.
    writes_per_second: u32,
    only_while_page_is_open: bool,
    /// Whether each read is repeated through the client-side cache.
    reads_from_cache: bool,
}

impl LoadProfile {
    pub(crate) const LAB: Self =
        Self { writes_per_second: 100, only_while_page_is_open: false, reads_from_cache: true };
    /// For servers given by `REDIS_URL`.
    pub(crate) const EXTERNAL: Self =
        Self { writes_per_second: 5, only_while_page_is_open: true, reads_from_cache: false };
}

#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Counts {
    acknowledged: u64,
    failed: u64,
    /// Acknowledged writes that have been checked against the master.
    checked: u64,
    lost: u64,
    reads: u64,
    failed_reads: u64,
}

#[derive(Clone)]
pub(crate) struct Load {
    client: Client,
    prefix: Arc<str>,
    state: Arc<Mutex<AuditState>>,
}

#[derive(Default)]
struct AuditState {
    counts: Counts,
    batches: BTreeMap<u64, Batch>,
    last_poll: Option<Instant>,
    stopped: bool,
}

/// One second's writes.
struct Batch {
    /// Wall-clock time, which advances during system suspend, as key expiry does.
    started: SystemTime,
    acknowledged: Bits,
    checked: Bits,
    lost: Bits,
}

impl Load {
    pub(crate) fn start(client: Client, profile: LoadProfile) -> Self {
        let prefix = format!("actix-redis-sentinel-demo:{:016x}:", rand::random::<u64>()).into();
        // The audit must read the master, and the charts show the reads that reach a node.
        let client = client.with(Options::new().cache(false));
        let load = Self { client, prefix, state: Arc::default() };
        rt::spawn(load.clone().run(profile));
        load
    }

    /// What all its keys start with.
    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }

    /// Returns the current counts, and records that the page is open.
    pub(crate) fn poll_counts(&self) -> Counts {
        let mut state = self.lock_state();
        state.last_poll = Some(Instant::now());
        state.counts
    }

    /// Deletes the keys under audit. Other keys expire, as do these if the master is unavailable.
    pub(crate) async fn stop(&self) {
        self.lock_state().stopped = true;
        let keys: Vec<_> =
            self.lock_state().batches.keys().map(|&batch| self.format_key(batch)).collect();
        if !keys.is_empty() {
            let short_timeout = Options::new().timeout(Duration::from_secs(1));
            let _ = self.client.send::<()>(Write::new(Cmd::del(keys)).with(short_timeout)).await;
        }
    }

    /// An open-loop load: starts calls at a fixed rate, regardless of pending calls.
    async fn run(self, profile: LoadProfile) {
        let mut interval = time::interval(Duration::from_secs(1) / profile.writes_per_second);
        interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        for batch in 0.. {
            for bit in 0..profile.writes_per_second {
                interval.tick().await;
                let state = self.lock_state();
                if state.stopped {
                    return;
                }
                let is_page_open =
                    state.last_poll.is_some_and(|time| time.elapsed() < PAGE_IDLE_TIMEOUT);
                drop(state);
                if is_page_open || !profile.only_while_page_is_open {
                    self.send_write(batch, bit);
                    // Reads the key that was just written, and older ones.
                    for batch in (0..READS_PER_WRITE).map(|age| batch.wrapping_sub(2 * age)) {
                        self.send_read(batch, Options::new());
                        if profile.reads_from_cache {
                            self.send_read(batch, Options::new().cache(true));
                        }
                    }
                }
            }
            rt::spawn(self.clone().audit());
        }
    }

    fn send_write(&self, batch: u64, bit: u32) {
        let (key, mut commands) = (self.format_key(batch), redis::pipe());
        commands.atomic().setbit(&key, bit as usize, true).expire(&key, KEY_TTL_SECONDS);
        self.lock_state().batches.entry(batch).or_insert_with(Batch::new);
        let (reply, load) = (self.client.send::<()>(Write::new(commands)), self.clone());
        rt::spawn(async move {
            match reply.await {
                Ok(()) => load.lock_state().acknowledge(batch, bit),
                Err(_) => load.lock_state().counts.failed += 1,
            }
        });
    }

    fn send_read(&self, batch: u64, options: Options) {
        let reply =
            self.client.send::<()>(Read::new(Cmd::get(self.format_key(batch))).with(options));
        let load = self.clone();
        rt::spawn(async move {
            match reply.await {
                Ok(()) => load.lock_state().counts.reads += 1,
                Err(_) => load.lock_state().counts.failed_reads += 1,
            }
        });
    }

    async fn audit(self) {
        // Captured before the read, so that a write acknowledged meanwhile is not expected yet.
        let expected = self.lock_state().list_expected_bits();
        if expected.is_empty() {
            return;
        }
        let keys: Vec<_> = expected.iter().map(|&(batch, _)| self.format_key(batch)).collect();
        let from_master = Options::new().read_from(ReadFrom::Master);
        let read = Read::new(redis::cmd("MGET").arg(keys)).with(from_master);
        let Ok(values) = self.client.send::<Vec<Option<Vec<u8>>>>(read).await else { return };
        for ((batch, expected), value) in expected.into_iter().zip(values) {
            self.lock_state().compare(batch, expected, decode_bits(&value.unwrap_or_default()));
        }
    }

    fn format_key(&self, batch: u64) -> String {
        format!("{}{batch}", self.prefix)
    }

    fn lock_state(&self) -> MutexGuard<'_, AuditState> {
        self.state.lock().unwrap()
    }
}

impl AuditState {
    fn acknowledge(&mut self, batch: u64, bit: u32) {
        self.counts.acknowledged += 1;
        if let Some(batch) = self.batches.get_mut(&batch) {
            batch.acknowledged |= 1 << (Bits::BITS - 1 - bit);
        }
    }

    fn list_expected_bits(&mut self) -> Vec<(u64, Bits)> {
        self.batches.retain(|_, batch| batch.started.elapsed().is_ok_and(|age| age < AUDIT_WINDOW));
        self.batches.iter().map(|(&number, batch)| (number, batch.acknowledged)).collect()
    }

    fn compare(&mut self, batch: u64, expected: Bits, actual: Bits) {
        if let Some(batch) = self.batches.get_mut(&batch) {
            self.counts.checked += merge_bits(&mut batch.checked, expected);
            self.counts.lost += merge_bits(&mut batch.lost, expected & !actual);
        }
    }
}

impl Batch {
    fn new() -> Self {
        Self { started: SystemTime::now(), acknowledged: 0, checked: 0, lost: 0 }
    }
}

/// Sets the bits of `more` in `bits`, and returns how many were not set before.
fn merge_bits(bits: &mut Bits, more: Bits) -> u64 {
    let new = more & !*bits;
    *bits |= more;
    new.count_ones().into()
}

fn decode_bits(value: &[u8]) -> Bits {
    Bits::from_be_bytes(std::array::from_fn(|index| value.get(index).copied().unwrap_or(0)))
}
