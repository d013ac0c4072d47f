//! One client reads keys through its cache while another writes them.

use std::{
    cell::RefCell,
    collections::VecDeque,
    pin::pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{sync::mpsc::UnboundedSender, time::sleep};

use super::history::{CachedReads, Record, Time, now};
use crate::clients::Failover;

/// The pause between the writes of each key. A lost invalidation shows at any rate.
const WRITE_INTERVALS_MS: [u64; 6] = [2, 10, 50, 200, 500, 1500];
const READ_INTERVAL: Duration = Duration::from_millis(4);
const READS_PER_REPORT: u64 = 100;

/// Far more than a key gets in `max_lag`.
const MAX_ACK_COUNT: usize = 10_000;

/// The latest acknowledged writes of one key: the number written, and the time of the ack.
#[derive(Default)]
struct Acks(VecDeque<(u64, Time)>);

impl Acks {
    /// For how long `value` had been overwritten when a read started at `start`.
    fn get_staleness(&self, value: Option<u64>, start: Time) -> Duration {
        let index = self.0.partition_point(|&(number, _)| Some(number) <= value);
        self.0.get(index).map_or(Duration::ZERO, |&(_, acked_at)| start.saturating_sub(acked_at))
    }
}

/// Starts a writer and a reader for each key, which run until `stop` is set.
pub fn start<C: Failover>(
    reader: &C,
    writer: &C,
    records: &UnboundedSender<Record>,
    stop: &Arc<AtomicBool>,
) {
    for interval_ms in WRITE_INTERVALS_MS {
        let key = Rc::new(SharedKey {
            name: format!("cached:{interval_ms}"),
            acks: RefCell::default(),
            stop: Arc::clone(stop),
        });
        actix::spawn(Rc::clone(&key).write(writer.clone(), Duration::from_millis(interval_ms)));
        actix::spawn(key.read(reader.clone(), records.clone()));
    }
}

struct SharedKey {
    name: String,
    acks: RefCell<Acks>,
    stop: Arc<AtomicBool>,
}

impl SharedKey {
    async fn write(self: Rc<Self>, writer: impl Failover, interval: Duration) {
        for number in (0..).take_while(|_| !self.stop.load(Relaxed)) {
            if writer.store(&self.name, number).await.is_ok() {
                let Acks(acks) = &mut *self.acks.borrow_mut();
                acks.drain(..acks.len().saturating_sub(MAX_ACK_COUNT));
                acks.push_back((number, now()));
            }
            sleep(interval).await;
        }
    }

    async fn read(self: Rc<Self>, reader: impl Failover, records: UnboundedSender<Record>) {
        while !self.stop.load(Relaxed) {
            let mut reads = CachedReads::default();
            for _ in 0..READS_PER_REPORT {
                let (start, mut fetch) = (now(), pin!(reader.fetch(&self.name)));
                let hit = fetch.as_mut().now_or_never();
                reads.hits += u64::from(matches!(hit, Some(Ok(_))));
                let result = match hit {
                    Some(result) => result,
                    None => fetch.await,
                };
                match result {
                    Ok(value) => {
                        let staleness = self.acks.borrow().get_staleness(value, start);
                        reads.max_staleness = reads.max_staleness.max(staleness);
                    }
                    Err(_) => reads.failed += 1,
                }
                sleep(READ_INTERVAL).await;
            }
            // It fails only when the process is already ending with an error.
            let _ = records.send(Record::CachedReads(reads));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn staleness_counts_from_the_first_write_that_the_read_missed() {
        let ms = Time::from_millis;
        let acks = Acks([(0, ms(10)), (2, ms(30)), (3, ms(70))].into());
        let staleness =
            [None, Some(0), Some(1), Some(2), Some(3)].map(|it| acks.get_staleness(it, ms(50)));
        assert_eq!(staleness, [40, 20, 20, 0, 0].map(ms));
    }
}
