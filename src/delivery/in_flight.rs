//! The replies that a connection expects. A reply is matched to its request by position alone.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    time::{Duration, Instant},
};

use redis::Value;

use super::{
    Request,
    barrier::{BarrierCommand, MAX_WAIT_DURATION},
    tracker::Heartbeat,
};
use crate::error::{Error, ErrorKind};

/// A connection that expects replies and transfers no byte for this long, plus four round trips,
/// is stalled. Nothing more is sent on it, so what waits stays safe to send to another node.
pub(crate) const STALL_THRESHOLD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct InFlightQueue {
    entries: VecDeque<Entry>,
    /// The replies so far to the pipeline at the front.
    partial_replies: Vec<Value>,
    /// How many entries are users' requests, including those that have timed out.
    request_count: usize,
    /// The last request must be answered before another is sent.
    is_exclusive: bool,
    last_sequence: u64,
    /// How many bytes have been queued on this connection.
    total_bytes: u64,
    /// When bytes were last transferred, or the queue stopped being empty.
    last_progress_at: Option<Instant>,
    round_trip: Duration,
}

pub(super) enum Entry {
    Request(InFlightRequest),
    /// A request that has timed out. It keeps its position, so that no later one gets its replies.
    Expired {
        reply_count: usize,
    },
    /// One command whose reply has an element for each of the requests that follow.
    Batch {
        request_count: usize,
    },
    Barrier(BarrierCommand),
    /// A `SCRIPT LOAD` or a `HELLO` whose reply decides nothing.
    Ignored,
    ClockSample,
    Heartbeat(Heartbeat),
}

pub(super) struct InFlightRequest {
    pub(super) request: Request,
    /// Its reply is not enough to acknowledge it.
    pub(super) needs_confirmation: bool,
    /// Its bytes, as offsets in the connection's output.
    pub(super) bytes: Range<u64>,
}

impl InFlightQueue {
    pub(super) fn new(round_trip: Duration) -> Self {
        Self { round_trip, ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn request_count(&self) -> usize {
        self.request_count
    }

    pub(super) fn has_requests(&self) -> bool {
        self.request_count > 0
    }

    /// Unlike [`Self::has_requests`], ignores the requests that have timed out.
    #[inline]
    pub(super) fn has_unexpired_request(&self) -> bool {
        self.requests().next().is_some()
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    /// Whether `request` precedes one that is in flight, and so cannot be sent in order.
    #[inline]
    pub(super) fn has_later_than(&self, request: &Request) -> bool {
        request.sequence < self.last_sequence && self.has_requests()
    }

    pub(super) fn total_bytes(&self) -> u64 {
        self.total_bytes
    }

    /// The requests of a batch have the same range of bytes.
    #[inline]
    pub(super) fn push_request(&mut self, sent: InFlightRequest, is_exclusive: bool, now: Instant) {
        (self.last_sequence, self.is_exclusive) = (sent.request.sequence, is_exclusive);
        self.request_count += 1;
        let byte_count = sent.bytes.end - self.total_bytes;
        self.push(Entry::Request(sent), byte_count as usize, now);
    }

    /// The offsets of the next `byte_count` bytes in the connection's output.
    #[inline]
    pub(super) fn get_next_range(&self, byte_count: usize) -> Range<u64> {
        self.total_bytes..self.total_bytes + byte_count as u64
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry, byte_count: usize, now: Instant) {
        if self.entries.is_empty() {
            self.last_progress_at = Some(now);
        }
        self.total_bytes += byte_count as u64;
        self.entries.push_back(entry);
    }

    /// Takes one reply. Returns the entry that it completes, with `reply` replaced by the array of
    /// all replies if that is a pipeline.
    #[inline(always)]
    pub(super) fn match_reply(&mut self, reply: &mut Value) -> Result<Option<Entry>, Error> {
        let is_request = match self.entries.front_mut().ok_or_else(build_unsolicited_error)? {
            Entry::Request(front) => {
                let payload = front.request.payload();
                if payload.shape.is_pipeline() {
                    if self.partial_replies.is_empty() {
                        self.partial_replies.reserve_exact(payload.command_count);
                    }
                    self.partial_replies.push(mem::take(reply));
                    if self.partial_replies.len() < payload.command_count {
                        return Ok(None);
                    }
                    *reply = Value::Array(mem::take(&mut self.partial_replies));
                }
                true
            }
            Entry::Expired { reply_count: 1 } => true,
            Entry::Expired { reply_count } => {
                *reply_count -= 1;
                return Ok(None);
            }
            Entry::Batch { .. }
            | Entry::Barrier(_)
            | Entry::Ignored
            | Entry::ClockSample
            | Entry::Heartbeat(_) => false,
        };
        self.request_count -= usize::from(is_request);
        self.is_exclusive &= self.has_requests();
        Ok(self.entries.pop_front())
    }

    pub(super) fn requests(&self) -> impl Iterator<Item = &Request> {
        self.entries.iter().filter_map(|entry| {
            if let Entry::Request(it) = entry { Some(&it.request) } else { None }
        })
    }

    pub(super) fn requests_mut(&mut self) -> impl Iterator<Item = &mut Request> {
        self.entries.iter_mut().filter_map(|entry| {
            if let Entry::Request(it) = entry { Some(&mut it.request) } else { None }
        })
    }

    /// Removes the requests that satisfy `predicate`. Their replies will be discarded.
    pub(super) fn expire(&mut self, mut predicate: impl FnMut(&Request) -> bool) -> Vec<Request> {
        let mut expired = Vec::new();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            if let Entry::Request(it) = entry
                && predicate(&it.request)
            {
                let received =
                    if index == 0 { mem::take(&mut self.partial_replies).len() } else { 0 };
                let reply_count = it.request.payload().command_count - received;
                if let Entry::Request(it) = mem::replace(entry, Entry::Expired { reply_count }) {
                    expired.push(it.request);
                }
            }
        }
        expired
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.entries.into_iter()
    }

    /// Records that bytes arrived, or that a full socket accepted more.
    #[inline]
    pub(super) fn record_progress(&mut self, now: Instant) {
        self.last_progress_at = Some(now);
    }

    pub(super) fn get_idle_time(&self, now: Instant) -> Duration {
        self.last_progress_at.map_or(Duration::MAX, |since| now - since)
    }

    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        let expected_delay = match self.entries.front() {
            None => return false,
            Some(Entry::Barrier(BarrierCommand::Wait)) => MAX_WAIT_DURATION,
            Some(_) => Duration::ZERO,
        };
        self.get_idle_time(now) > self.get_stall_threshold() + expected_delay
    }

    pub(super) fn get_stall_threshold(&self) -> Duration {
        STALL_THRESHOLD + 4 * self.round_trip
    }

    /// Frees the memory of a burst that has passed.
    pub(super) fn shrink_to(&mut self, min_capacity: usize) {
        self.entries.shrink_to(min_capacity.max(2 * self.entries.len()));
    }
}

#[cold]
fn build_unsolicited_error() -> Error {
    Error::new(ErrorKind::Protocol, "the server sent a reply to no request")
}
