//! Ordered, reliable streams between hosts. As with TCP, a partition delays messages until it ends.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use rand::RngExt;

use super::{Simulation, clock::Action, faults::Fault};
use crate::address::Address;

pub(super) const NODE_COUNT: usize = 3;
pub(super) const SENTINEL_COUNT: usize = 3;
pub(super) const CLIENT_COUNT: usize = 2;
pub(super) const HOST_COUNT: usize = NODE_COUNT + SENTINEL_COUNT + CLIENT_COUNT;

const FIRST_PORT: u16 = 7000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Host {
    Node(usize),
    Sentinel(usize),
    Client(usize),
}

/// One direction of a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stream {
    pub(super) id: u64,
    pub(super) from: Host,
    pub(super) to: Host,
}

/// The undelivered messages of each stream, with their earliest arrival times.
#[derive(Default)]
pub(super) struct Network(BTreeMap<Stream, VecDeque<(Instant, Action)>>);

impl Host {
    pub(super) fn list_all() -> impl Iterator<Item = Self> {
        let (nodes, sentinels) = ((0..NODE_COUNT).map(Self::Node), 0..SENTINEL_COUNT);
        nodes.chain(sentinels.map(Self::Sentinel)).chain((0..CLIENT_COUNT).map(Self::Client))
    }

    pub(super) fn to_address(self) -> Address {
        let (Self::Node(index) | Self::Sentinel(index) | Self::Client(index)) = self;
        let name = if let Self::Node(_) = self { "node" } else { "sentinel" };
        Address::new(name, FIRST_PORT + index as u16)
    }
}

/// The index of the node or sentinel at `address`.
pub(super) fn get_index(address: &Address) -> usize {
    (address.port() - FIRST_PORT).into()
}

impl Stream {
    pub(super) fn reverse(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

impl Simulation {
    pub(super) fn open_stream(&mut self, from: Host, to: Host) -> Stream {
        Stream { id: self.generate_id(), from, to }
    }

    pub(super) fn is_frozen(&self, host: Host) -> bool {
        self.faults.contains(&Fault::Freeze(host))
    }

    /// Whether `to` would now handle a message from `from`, or refuse it.
    pub(super) fn can_deliver(&self, from: Host, to: Host) -> bool {
        !self.is_frozen(to) && !self.faults.iter().any(|fault| fault.separates(from, to))
    }

    /// Whether `to` would now reply to `from`.
    pub(super) fn can_reach(&self, from: Host, to: Host) -> bool {
        self.can_deliver(from, to) && !matches!(to, Host::Node(it) if self.nodes[it].is_stopped)
    }

    /// Runs `receive` when the message arrives.
    pub(super) fn send(&mut self, stream: Stream, receive: impl FnOnce(&mut Self) + 'static) {
        let max_micros = if self.rng.random_ratio(1, 50) { 20_000 } else { 500 };
        let latency = Duration::from_micros(self.rng.random_range(50..max_micros));
        let delays = self.faults.iter().map(|fault| fault.get_delay(stream.from, stream.to));
        let arrival = self.now + latency + delays.sum::<Duration>();
        self.network.0.entry(stream).or_default().push_back((arrival, Box::new(receive)));
        self.schedule_at(arrival, move |sim| sim.deliver_messages(stream));
    }

    pub(super) fn discard_messages(&mut self, stream: Stream) {
        self.network.0.remove(&stream);
    }

    /// Call when a fault ends. Each stream resumes at its own time.
    pub(super) fn retransmit_messages(&mut self) {
        for stream in Vec::from_iter(self.network.0.keys().copied()) {
            let delay = self.sample_millis(0..200);
            self.schedule(delay, move |sim| sim.deliver_messages(stream));
        }
    }

    fn deliver_messages(&mut self, stream: Stream) {
        while self.can_deliver(stream.from, stream.to)
            && let Some(queue) = self.network.0.get_mut(&stream)
            && let Some((_, receive)) = queue.pop_front_if(|(arrival, _)| *arrival <= self.now)
        {
            if queue.is_empty() {
                self.discard_messages(stream);
            }
            receive(self);
        }
    }
}
