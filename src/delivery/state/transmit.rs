//! From the send queue to bytes.

use std::time::{Duration, Instant};

use super::{DeliveryState, Environment, admission::Admission};
use crate::{
    config::Durability,
    delivery::{
        Access, ConnectionMode, Request,
        barrier::BarrierWriter,
        in_flight::{Entry, InFlightRequest},
        scripts::{MAX_SCRIPT_COUNT, ScriptDigest},
        tracker::PING_COMMAND,
    },
    error::Error,
    message::Encoded,
    transport::WriteBuffer,
};

/// A long queue is flushed in parts, so that the server works while the client does.
pub(crate) const MAX_BATCH_REQUESTS: usize = 256;
const MAX_BATCH_BYTES: usize = 64 << 10;

/// A barrier costs a round of replication, so its batch is larger.
const MAX_CONFIRMED_BATCH_BYTES: usize = 4 << 20;

/// How many batches of writes are in flight at once. The master flushes a barrier's reply only
/// after the next batch, so it takes a third to keep it busy. Only scripts repay that barrier.
const WRITE_PIPELINE_DEPTH: usize = 2;
const SCRIPT_PIPELINE_DEPTH: usize = 3;

/// Fewer writes than this wait for the barrier in flight, and share the next one with later writes.
const MIN_PIPELINED_BATCH_REQUESTS: usize = 32;

/// A payload of this size is written without being copied.
const MIN_ZERO_COPY_BYTES: usize = 32 << 10;

/// After this long unused, a socket may have a close that the runtime has not reported yet.
pub(crate) const MIN_IDLE_TIME_FOR_CHECK: Duration = Duration::from_micros(500);

impl DeliveryState {
    /// Appends one batch to `output`. Call it again after each flush, until it appends nothing.
    pub(crate) fn poll_transmit(&mut self, output: &mut WriteBuffer, env: &Environment<'_>) {
        self.outputs.waiting_read_at = None;
        self.resume_input_if_due(output, env.now);
        if self.tracker.is_some() {
            self.send_heartbeat_if_due(output, env);
        }
        if self.send_queue.is_empty() && self.pending_acks.is_empty() {
            return;
        }
        let replica = self.get_readable_replica(env);
        if self.is_replica_pool() && replica.is_none() {
            return self.reroute_from_unreadable_replica();
        }
        if !self.is_open() || self.in_flight.is_stalled(env.now) {
            return;
        }
        let mut needs_verification =
            !self.barriers.is_verified && self.pending_acks.has_unreplicated();
        let Some(max_confirmed_count) = self.get_max_confirmed_count(env.now) else { return };
        self.send_queue.release_fences(env.cancellations.ended);

        let (mut durability, queued_count) = (None, self.send_queue.len());
        let mut is_front_waiting = false;
        while !is_front_waiting {
            let count = queued_count - self.send_queue.len();
            let is_full = match durability {
                None => count >= MAX_BATCH_REQUESTS || output.len() >= MAX_BATCH_BYTES,
                Some(_) => {
                    count >= max_confirmed_count || output.len() >= MAX_CONFIRMED_BATCH_BYTES
                }
            };
            if is_full && !output.is_empty() || needs_verification || self.in_flight.is_exclusive()
            {
                break;
            }
            let Some(front) = self.send_queue.front() else { break };
            match self.admit(front, replica, env) {
                Admission::Send => {
                    let Some(request) = self.send_queue.pop_front() else { break };
                    durability = self.send(request, output, env).or(durability);
                }
                Admission::Reroute => self.outputs.reroutes.extend(self.send_queue.pop_front()),
                Admission::AwaitProbe => {
                    self.outputs.waiting_read_at = front.started_at;
                    (self.outputs.needs_probe, is_front_waiting) = (true, true);
                }
                Admission::AvoidProbation => self.reroute_from_probation(),
                Admission::Expire => {
                    let Some(request) = self.send_queue.pop_front() else { break };
                    self.expire_unsent(request, env);
                }
                Admission::RejectCursor => {
                    let Some(request) = self.send_queue.pop_front() else { break };
                    let cause = "the server that issued this cursor is gone: scan again from 0";
                    self.fail(request, Error::connection_lost(cause));
                }
                Admission::Wait => is_front_waiting = true,
                Admission::Verify => (is_front_waiting, needs_verification) = (true, true),
                Admission::SampleClock => {
                    self.request_clock_sample(output, env.now);
                    is_front_waiting = true;
                }
            }
        }
        if is_front_waiting && self.is_on_replica() && self.mode == ConnectionMode::Leased {
            self.outputs.needs_probe = true;
        }
        self.send_barrier_if_due(durability, needs_verification, output, env);
    }

    /// How many writes may share the next barrier. `None` while they must wait for one in flight.
    #[inline]
    fn get_max_confirmed_count(&self, now: Instant) -> Option<usize> {
        let front = self.send_queue.front().map(|request| request.payload());
        let runs_script = front.is_some_and(|it| it.flags.has_script || it.envelope().is_some());
        let depth = if runs_script { SCRIPT_PIPELINE_DEPTH } else { WRITE_PIPELINE_DEPTH };
        let (queued_count, barrier_count) =
            (self.send_queue.len(), self.barriers.in_flight_count());
        let can_send = barrier_count == 0
            || barrier_count < depth
                && queued_count >= MIN_PIPELINED_BATCH_REQUESTS
                && self.barriers.allows_pipelining(now);
        // A long queue is divided among the batches that can still be sent.
        can_send.then(|| {
            MAX_BATCH_REQUESTS.div_ceil(depth).max(queued_count.div_ceil(depth - barrier_count))
        })
    }

    /// Returns the request's durability if it needs confirmation.
    #[inline(always)]
    fn send(
        &mut self,
        mut request: Request,
        output: &mut WriteBuffer,
        env: &Environment<'_>,
    ) -> Option<Durability> {
        let is_exclusive = self.must_send_alone(&request);
        if request.payload().flags.has_script && !self.session.is_in_multi() {
            self.load_scripts(&request, output, env);
        }
        if self.mode == ConnectionMode::Leased {
            request.payload().session_commands().iter().for_each(|it| self.session.apply(*it));
        }
        let durability = request.get_durability();
        // A command that `MULTI` has queued has yet to execute.
        let needs_confirmation = env.topology.in_sync.needs_confirmation(durability)
            && !self.session.is_in_multi()
            && !self.is_on_replica();
        if needs_confirmation && !self.barriers.has_uncovered_write {
            self.barriers.has_uncovered_write = true;
            if self.mode == ConnectionMode::Shared {
                let in_flight = &mut self.in_flight;
                self.barriers.send_batch_start(BarrierWriter { output, in_flight, now: env.now });
            }
        }

        if request.payload().envelope().is_some() {
            self.send_envelopes(request, needs_confirmation, output, env);
            return needs_confirmation.then_some(durability);
        }
        let len_before = output.len();
        if request.payload().block_time().is_some() {
            request.history_mut().blocked_since = Some(env.now);
        }
        let blocked_for = request.history().map(|it| it.blocked_for).filter(|it| !it.is_zero());
        match (&request.payload().bytes, blocked_for) {
            (_, Some(elapsed)) => output.push(&request.payload().shorten_block_time(elapsed)),
            (Encoded::Shared(bytes), None) if bytes.len() >= MIN_ZERO_COPY_BYTES => {
                output.push_shared(bytes.clone());
            }
            (bytes, None) => output.push(bytes),
        }
        let bytes = self.in_flight.get_next_range(output.len() - len_before);
        let sent = InFlightRequest { request, needs_confirmation, bytes };
        self.in_flight.push_request(sent, is_exclusive, env.now);
        needs_confirmation.then_some(durability)
    }

    /// Loads the scripts that `request` runs, if the cache has them and this server may not.
    fn load_scripts(&mut self, request: &Request, output: &mut WriteBuffer, env: &Environment<'_>) {
        let Some(connection) = &mut self.connection else { return };
        for digest in request.payload().script_digests().filter_map(ScriptDigest::parse) {
            if !connection.loaded_scripts.contains(&digest)
                && let Some(load) = env.scripts.get_load_command(digest)
            {
                if connection.loaded_scripts.len() >= MAX_SCRIPT_COUNT {
                    connection.loaded_scripts.clear();
                }
                connection.loaded_scripts.insert(digest);
                output.push(&load);
                self.in_flight.push(Entry::Ignored, load.len(), env.now);
            }
        }
    }

    fn send_heartbeat_if_due(&mut self, output: &mut WriteBuffer, env: &Environment<'_>) {
        if let Some(tracker) = self.tracker.as_mut().filter(|_| !self.in_flight.is_stalled(env.now))
            && let Some(heartbeat) = tracker.poll_heartbeat(!self.send_queue.is_empty(), env)
        {
            output.push(PING_COMMAND);
            self.in_flight.push(Entry::Heartbeat(heartbeat), PING_COMMAND.len(), env.now);
        }
    }

    pub(super) fn reroute_from_unreadable_replica(&mut self) {
        if !self.send_queue.is_empty() {
            (self.outputs.has_node_failed, self.outputs.needs_probe) = (true, true);
            self.reroute_queued(|_| true);
        }
    }

    #[cold]
    fn reroute_from_probation(&mut self) {
        let Some(mut request) = self.send_queue.pop_front() else { return };
        if let Access::Read(criteria) = &mut request.access {
            criteria.min_probation_cutoff = request.started_at;
        }
        self.outputs.has_node_failed = true;
        self.outputs.reroutes.push(request);
    }

    /// Whether the driver should check for a closed socket first. Without that, the next request
    /// could get an unknown outcome, or fail without a retry.
    pub(crate) fn needs_liveness_check(&self, env: &Environment<'_>) -> bool {
        let is_plain_read = |request: &Request| matches!(request.access, Access::Read(_));
        self.in_flight.is_empty()
            && self
                .send_queue
                .front()
                .is_some_and(|it| !is_plain_read(it) || self.mode == ConnectionMode::Leased)
            && self.in_flight.get_idle_time(env.now) > MIN_IDLE_TIME_FOR_CHECK
    }
}
