//! Requests that wait to be sent, in order.

use std::{collections::VecDeque, time::Instant};

use super::{CancellationCounts, Request};

#[derive(Default)]
pub(super) struct SendQueue {
    /// Ascending by sequence number.
    requests: VecDeque<Request>,
    next_sequence: u64,
    fences: VecDeque<CancellationFence>,
}

/// Writes from `sequence` on wait until `cancellation_count` cancellations have ended.
struct CancellationFence {
    sequence: u64,
    cancellation_count: u64,
}

impl SendQueue {
    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub(super) fn extend(
        &mut self,
        requests: impl Iterator<Item = Request>,
        cancellations: CancellationCounts,
        now: Instant,
    ) {
        let CancellationCounts { begun, ended } = cancellations;
        if ended < begun && self.fences.back().is_none_or(|it| it.cancellation_count < begun) {
            let sequence = self.next_sequence;
            self.fences.push_back(CancellationFence { sequence, cancellation_count: begun });
        }
        self.requests.extend(requests.map(|mut request| {
            request.sequence = self.next_sequence;
            request.started_at.get_or_insert(now);
            self.next_sequence += 1;
            request
        }));
    }

    /// Returns a request that was sent before to its original position in the order.
    pub(super) fn reinsert(&mut self, request: Request) {
        let index = self.requests.partition_point(|it| it.sequence < request.sequence);
        self.requests.insert(index, request);
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&Request> {
        self.requests.front()
    }

    #[inline]
    pub(super) fn pop_front(&mut self) -> Option<Request> {
        self.requests.pop_front()
    }

    /// Whether a request that precedes `request` waits to be resent.
    #[inline]
    pub(super) fn has_earlier_than(&self, request: &Request) -> bool {
        self.front().is_some_and(|front| front.sequence < request.sequence)
    }

    pub(super) fn release_fences(&mut self, ended_count: u64) {
        while self.fences.pop_front_if(|fence| fence.cancellation_count <= ended_count).is_some() {}
    }

    /// Whether the front request was queued after a cancellation that has not ended.
    #[inline]
    pub(super) fn is_front_fenced(&self) -> bool {
        self.fences
            .front()
            .zip(self.front())
            .is_some_and(|(fence, it)| fence.sequence <= it.sequence)
    }

    /// Removes the requests that satisfy `predicate`, and keeps the order of both parts.
    pub(super) fn extract(
        &mut self,
        mut predicate: impl FnMut(&mut Request) -> bool,
    ) -> Vec<Request> {
        let Some(first) = self.requests.iter_mut().position(&mut predicate) else {
            return Vec::new();
        };
        let mut rest = self.requests.split_off(first).into_iter();
        let mut extracted = Vec::from_iter(rest.next());
        for mut request in rest {
            if predicate(&mut request) {
                extracted.push(request)
            } else {
                self.requests.push_back(request)
            }
        }
        extracted
    }

    /// Frees the memory of a burst that has passed.
    pub(super) fn shrink_to(&mut self, min_capacity: usize) {
        self.requests.shrink_to(min_capacity.max(2 * self.requests.len()));
    }
}
