//! The client's side of a data connection: dialing, with backoff, and a bounded send buffer.

use std::{
    io::Cursor,
    task::{Context, Waker},
    time::Instant,
};

use rand::RngExt;
use redis::Value;

use super::{
    Simulation,
    coverage::Counter,
    network::{Host, Stream, get_index},
};
use crate::{
    address::Role,
    delivery::{ConnectionInfo, Endpoint, STALL_THRESHOLD},
    error::Error,
    message::CursorNodeId,
    transport::WriteBuffer,
};

pub(super) struct Socket {
    /// From the client to the server.
    pub(super) stream: Stream,
    pub(super) output: WriteBuffer,
    /// How many more bytes the send buffer accepts.
    capacity: usize,
    pub(super) input: Option<Segment>,
    pub(super) is_write_half_closed: bool,
}

/// What a server sends.
pub(super) enum Segment {
    Data { replies: Vec<Value>, received_len: usize },
    EndOfStream,
    Reset,
}

#[derive(Default)]
pub(super) struct Dialer {
    attempt: Option<(Stream, Instant)>,
    failure_count: u32,
    pub(super) retry_at: Option<Instant>,
}

impl Dialer {
    pub(super) fn is_stalled(&self, now: Instant) -> bool {
        self.retry_at > Some(now)
            || self.attempt.is_some_and(|(_, since)| now - since > STALL_THRESHOLD)
    }
}

impl Simulation {
    /// Starts an attempt, unless one is in progress or the backoff has not elapsed.
    pub(super) fn dial(&mut self, pool: usize, endpoint: Endpoint) {
        let dialer = &self.pools[pool].dialer;
        if dialer.attempt.is_some() || dialer.retry_at > Some(self.now) {
            return;
        }
        let (node, started_at) = (get_index(&endpoint.address), self.now);
        let stream = self.open_stream(Host::Client(self.pools[pool].client), Host::Node(node));
        self.pools[pool].dialer.attempt = Some((stream, started_at));
        self.send(stream, move |sim| {
            let state = &sim.nodes[node];
            let result = if state.is_stopped {
                Err(Error::connection_lost("connection refused"))
            } else if endpoint.role() == Role::Master && !state.is_master() {
                Err(Error::not_a_master())
            } else if !endpoint.accepts_run_id(Some(&state.get_run_id())) {
                Err(Error::connection_lost("the replica has restarted"))
            } else {
                Ok(endpoint)
            };
            let is_accepted = result.is_ok();
            sim.send(stream.reverse(), move |sim| sim.finish_dial(pool, stream, result));
            if is_accepted {
                sim.open_session(node, pool, stream.reverse());
            }
        });
        self.schedule(self.config.connect_timeout, move |sim| {
            sim.finish_dial(pool, stream, Err(Error::connection_lost("connect timed out")));
        });
    }

    fn finish_dial(&mut self, index: usize, stream: Stream, result: Result<Endpoint, Error>) {
        let pool = &mut self.pools[index];
        let Some((_, started_at)) = pool.dialer.attempt.take_if(|it| it.0 == stream) else {
            return;
        };
        match result {
            Ok(endpoint) => {
                let cursor_node = CursorNodeId::from_address(&endpoint.address);
                let round_trip = self.now - started_at;
                pool.state
                    .tracker
                    .iter_mut()
                    .for_each(|it| it.handle_connected(endpoint.clone(), false));
                let info =
                    ConnectionInfo { endpoint, cursor_node, round_trip, can_strand_input: false };
                pool.state.handle_connected(info);
                let capacity = if self.rng.random_ratio(1, 4) {
                    self.rng.random_range(60..300)
                } else {
                    1 << 16
                };
                let output = WriteBuffer::default();
                pool.socket = Some(Socket {
                    stream,
                    output,
                    capacity,
                    input: None,
                    is_write_half_closed: false,
                });
            }
            Err(error) => {
                pool.state.handle_connect_failure(error);
                self.record_dial_failure(index);
            }
        }
        self.poll_pool(index);
    }

    /// The first failure in a row is retried without delay.
    pub(super) fn record_dial_failure(&mut self, pool: usize) {
        let failure_count = self.pools[pool].dialer.failure_count;
        let max_millis = (5 << failure_count.min(6)).min(250);
        let retry_at = self.now + self.sample_millis(max_millis / 2..max_millis);
        let dialer = &mut self.pools[pool].dialer;
        (dialer.failure_count, dialer.retry_at) =
            (failure_count + 1, (failure_count > 0).then_some(retry_at));
    }

    /// Writes what the send buffer accepts, and returns the byte count.
    pub(super) fn flush_socket(&mut self, pool: usize) -> usize {
        let socket = self.pools[pool].socket.as_mut().unwrap();
        let mut bytes = vec![0; socket.output.len().min(socket.capacity)];
        let (len, stream) = (bytes.len(), socket.stream);
        if len > 0 {
            // The write fails with `WriteZero` when `bytes` is full, and leaves the rest queued.
            let cx = &mut Context::from_waker(Waker::noop());
            let _ = socket.output.poll_write_to(&mut Cursor::new(&mut bytes[..]), cx);
            socket.capacity -= len;
            self.coverage.add(Counter::PartialWrites, usize::from(!socket.output.is_empty()));
            self.send(stream, move |sim| sim.receive_bytes(stream.id, &bytes));
        }
        len
    }

    /// Closes the write half, at which the server closes the connection.
    pub(super) fn send_end_of_stream(&mut self, stream: Stream) {
        self.send(stream, move |sim| sim.close_session(stream.id));
    }

    pub(super) fn send_segment(&mut self, pool: usize, stream: Stream, segment: Segment) {
        self.send(stream, move |sim| {
            let socket = sim.pools[pool].socket.as_mut();
            let Some(socket) = socket.filter(|it| it.stream.id == stream.id) else { return };
            let mut is_ready = true;
            if let Segment::Data { replies, received_len } = &segment {
                socket.capacity += received_len;
                is_ready = !replies.is_empty() || !socket.output.is_empty();
            }
            if is_ready {
                socket.input = Some(segment);
                sim.poll_pool(pool);
            }
        });
    }
}
