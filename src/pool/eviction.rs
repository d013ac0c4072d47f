//! Keeps the master's LRU and LFU data current for keys that are read on replicas or from the
//! cache.
//!
//! The master alone decides what to evict, and does not see those reads. So each thread collects
//! the distinct keys that it reads, and one task sends them in a `TOUCH`. No read waits for that.

use std::{
    mem,
    sync::{
        Arc, Mutex, Once,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use foldhash::HashSet;
use futures_util::future::join_all;
use redis::cmd;
use thread_local::ThreadLocal;
use tokio::{sync::Notify, time::sleep};

use super::Dispatcher;
use crate::{
    config::{Options, ReadFrom},
    delivery::Request,
    error::is_command_unavailable,
    message::{Cost, Payload, Query},
    mutex::lock,
    routing::ReadCriteria,
};

/// A fraction of the resolution of the server's LRU clock, which is one second.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);

/// The master gets one command per this many reads, or else one per `MAX_FLUSH_INTERVAL`.
const READS_PER_COMMAND: usize = 25;
const MAX_FLUSH_INTERVAL: Duration = Duration::from_secs(1);

/// A thread's batch has this many keys, plus one per `READS_PER_COMMAND` reads. The more often a
/// key is read, the likelier it is to be among them.
const BASE_KEY_COUNT: usize = 1024;

/// Limits a thread's batch, as does a sixteenth of `max_pending` for all threads together.
const MAX_BATCH_BYTES: usize = 256 << 10;
const KEY_OVERHEAD_BYTES: usize = 16;

#[derive(Default)]
pub(super) struct AccessReporter {
    batches: ThreadLocal<Mutex<AccessBatch>>,
    thread_count: AtomicUsize,
    /// Without the grant for `TOUCH`, a sample of the reads is repeated on the master instead.
    is_touch_denied: AtomicBool,
    first_read_signal: Notify,
    task_start: Once,
}

#[derive(Default)]
struct AccessBatch {
    read_count: usize,
    byte_count: usize,
    keys: HashSet<Box<[u8]>>,
    samples: Vec<Payload>,
}

impl AccessBatch {
    fn add_key(&mut self, key: &[u8], max_bytes: usize) {
        if self.keys.len() < BASE_KEY_COUNT + self.read_count / READS_PER_COMMAND
            && !self.keys.contains(key)
            && self.try_reserve(key.len() + KEY_OVERHEAD_BYTES, max_bytes)
        {
            self.keys.insert(key.into());
        }
    }

    fn try_reserve(&mut self, bytes: usize, max_bytes: usize) -> bool {
        let has_capacity = self.byte_count + bytes <= max_bytes;
        self.byte_count += if has_capacity { bytes } else { 0 };
        has_capacity
    }
}

impl Dispatcher {
    /// Records a read that goes to a replica, of a master that can evict.
    #[inline(never)]
    pub(super) fn record_replica_read(&self, request: &Request) {
        // The read behind a fill has been recorded by the cache.
        if let Some(criteria) =
            request.access.read_criteria().filter(|_| self.tracked_cache.is_none())
        {
            self.record_access(request.payload(), criteria);
        }
    }

    /// Records a read that the master may not see.
    #[inline(never)]
    pub(super) fn record_access(&self, payload: &Payload, criteria: &ReadCriteria) {
        if criteria.read_from == ReadFrom::ReplicasOnly {
            return;
        }
        let reporter = &self.access_reporter;
        let thread_count = reporter.thread_count.load(Relaxed).max(1);
        let max_bytes = MAX_BATCH_BYTES.min(self.shared().config.max_pending / 16 / thread_count);
        let mut batch = lock(reporter.batches.get_or(|| {
            reporter.thread_count.fetch_add(1, Relaxed);
            Mutex::default()
        }));
        batch.read_count += 1;
        if !reporter.is_touch_denied.load(Relaxed) {
            for command in payload.commands().filter(|it| it.spec().updates_access_time()) {
                command.visit_keys(|key| batch.add_key(key, max_bytes));
            }
        } else if rand::random_range(0..READS_PER_COMMAND) == 0
            && payload.flags.cost != Cost::Unbounded
            && payload.is_ordinary()
            && batch.try_reserve(size_of::<Payload>() + payload.bytes.len(), max_bytes)
        {
            batch.samples.push(payload.clone());
        }
        if batch.read_count == 1 {
            drop(batch);
            reporter.task_start.call_once(|| self.spawn_task(Self::report_accesses));
            reporter.first_read_signal.notify_one();
        }
    }

    async fn report_accesses(self: Arc<Self>) {
        let batches = &self.access_reporter.batches;
        let count_reads = || batches.iter().map(|batch| lock(batch).read_count).sum::<usize>();
        while !self.shared().topology().closing {
            self.access_reporter.first_read_signal.notified().await;
            let started_at = Instant::now();
            sleep(FLUSH_INTERVAL).await;
            while (1..READS_PER_COMMAND).contains(&count_reads())
                && started_at.elapsed() < MAX_FLUSH_INTERVAL
            {
                sleep(FLUSH_INTERVAL).await;
            }
            self.flush_accesses().await;
        }
    }

    /// A batch that the master does not take is dropped: later reads report the same keys.
    async fn flush_accesses(&self) {
        let reporter = &self.access_reporter;
        let (mut keys, mut samples) = (HashSet::default(), Vec::new());
        for batch in &reporter.batches {
            let batch = mem::take(&mut *lock(batch));
            keys.extend(batch.keys);
            samples.extend(batch.samples);
        }
        if self.shared().topology().master.is_none() {
            return;
        }
        let options = Options::new().read_from(ReadFrom::Master).timeout(MAX_FLUSH_INTERVAL);
        let send = |query| self.send_internal_read(query, options);
        join_all(samples.into_iter().map(|payload| send(Query(Ok(payload))))).await;
        if keys.is_empty() {
            return;
        }
        let touch = Query::from(keys.iter().fold(&mut cmd("TOUCH"), |it, key| it.arg(&**key)));
        if send(touch).await.is_err_and(|it| it.server_reply().is_some_and(is_command_unavailable))
            && !reporter.is_touch_denied.swap(true, Relaxed)
        {
            log::warn!(
                "the master denies TOUCH, so only 1 in {READS_PER_COMMAND} replica reads protects \
                 its key from eviction: grant the user +touch"
            );
        }
    }
}
