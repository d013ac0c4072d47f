//! The calls that a client made, and the results that it reported.

use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};

/// A reading of the monotonic clock, which all processes share.
pub type Time = Duration;

pub fn now() -> Time {
    ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock").into()
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Call<Outcome> {
    /// Counts the calls of one kind, in the order in which they were started.
    pub number: u64,
    pub start: Time,
    pub end: Time,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum WriteOutcome {
    Acknowledged,
    /// Failed, and the client reports that it was not executed.
    NotExecuted,
    /// It failed, and may have had an effect.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReadOutcome {
    Correct,
    Incorrect,
    Failed,
}

/// Counts of write-then-read pairs, which are too many to report individually.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Pairs {
    pub done: u64,
    pub stale: u64,
    pub failed_writes: u64,
    pub failed_reads: u64,
}

/// A summary of reads through a cache, of keys that another client writes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CachedReads {
    pub hits: u64,
    pub failed: u64,
    pub max_staleness: Duration,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Record {
    Write(Call<WriteOutcome>),
    Read(Call<ReadOutcome>),
    Pairs(Pairs),
    CachedReads(CachedReads),
}

#[derive(Debug, Default)]
pub struct History {
    pub writes: Vec<Call<WriteOutcome>>,
    pub reads: Vec<Call<ReadOutcome>>,
    pub pairs: Pairs,
    pub cached_reads: CachedReads,
}

impl History {
    pub fn add(&mut self, record: Record) {
        match record {
            Record::Write(call) => self.writes.push(call),
            Record::Read(call) => self.reads.push(call),
            Record::CachedReads(CachedReads { hits, failed, max_staleness }) => {
                let total = &mut self.cached_reads;
                total.hits += hits;
                total.failed += failed;
                total.max_staleness = total.max_staleness.max(max_staleness);
            }
            Record::Pairs(Pairs { done, stale, failed_writes, failed_reads }) => {
                self.pairs.done += done;
                self.pairs.stale += stale;
                self.pairs.failed_writes += failed_writes;
                self.pairs.failed_reads += failed_reads;
            }
        }
    }
}
