//! Drives one `DeliveryState`, as `driver` and `pool::actor` do.
//!
//! A pool is polled only for a request, a socket event, a changed snapshot or its own deadline, so
//! a deadline that `poll_timeout` omits leaves a call pending.

use std::{mem, sync::Arc, time::Instant};

use rand::RngExt;

use super::{
    Simulation,
    control::Signal,
    socket::{Dialer, Segment, Socket},
};
use crate::{
    address::Role,
    delivery::{
        Call, Completion, ConnectionMode, DeliveryState, Disconnect, Environment, Request, Target,
        Tracker,
    },
    driver::DataPlane,
    error::Error,
    snapshot::{ProbeRound, Topology},
    topology::state::Input,
};

pub(super) struct Pool {
    pub(super) client: usize,
    pub(super) state: DeliveryState,
    pub(super) socket: Option<Socket>,
    pub(super) dialer: Dialer,
    /// A replica's pool gets no reads until the replica has answered this probe round.
    pub(super) excluded_until: ProbeRound,
    data: Arc<DataPlane>,
    topology: Arc<Topology>,
    timer_deadline: Option<Instant>,
}

impl Pool {
    /// Whether it sends the fills of a cache.
    pub(super) fn is_tracking(&self) -> bool {
        self.state.tracker.is_some()
    }

    /// Calls `input` with the state, the socket and the present environment.
    fn apply<T>(
        &mut self,
        now: Instant,
        input: impl FnOnce(&mut DeliveryState, Option<&mut Socket>, &Environment<'_>) -> T,
    ) -> T {
        let env = self.data.build_environment(&self.topology, now);
        input(&mut self.state, self.socket.as_mut(), &env)
    }
}

impl Simulation {
    pub(super) fn open_pool(
        &mut self,
        client: usize,
        target: Target,
        mode: ConnectionMode,
    ) -> usize {
        self.open_tracked_pool(client, target, mode, None)
    }

    pub(super) fn open_tracked_pool(
        &mut self,
        client: usize,
        target: Target,
        mode: ConnectionMode,
        tracker: Option<Box<Tracker>>,
    ) -> usize {
        let mut state = DeliveryState::new(target, mode);
        state.tracker = tracker;
        self.pools.push(Pool {
            client,
            state,
            socket: None,
            dialer: Dialer::default(),
            excluded_until: ProbeRound(0),
            data: Arc::clone(&self.clients[client].data),
            topology: Arc::new(Topology::unknown()),
            timer_deadline: None,
        });
        self.refresh_topology(self.pools.len() - 1);
        self.pools.len() - 1
    }

    /// Requests that are queued at the same time form one batch.
    pub(super) fn enqueue(&mut self, pool: usize, request: Request) {
        self.refresh_topology(pool);
        self.raise_signal(self.pools[pool].client, Signal::Activity);
        self.pools[pool].apply(self.now, |state, _, env| state.enqueue([request].into_iter(), env));
        self.schedule_at(self.now, move |sim| sim.poll_pool(pool));
    }

    pub(super) fn poll_pools(&mut self, client: usize) {
        for pool in 0..self.pools.len() {
            if self.pools[pool].client == client {
                self.poll_pool(pool);
            }
        }
    }

    pub(super) fn poll_pool(&mut self, pool: usize) {
        self.refresh_topology(pool);
        let has_timer_fired =
            self.pools[pool].timer_deadline.take_if(|it| *it <= self.now).is_some();
        if has_timer_fired {
            let result =
                self.pools[pool].apply(self.now, |state, _, env| state.handle_timeout(env));
            self.disconnect_on_error(pool, result);
        }
        while self.pools[pool].socket.is_some() {
            self.transmit(pool);
            if !self.receive(pool) {
                break;
            }
        }
        if self.pools[pool].socket.is_none()
            && let Some(endpoint) =
                self.pools[pool].apply(self.now, |state, _, env| state.poll_connect(env).cloned())
        {
            self.dial(pool, endpoint);
        }
        let Pool { state, dialer, topology, .. } = &self.pools[pool];
        let is_stalled = state.endpoint().is_none()
            || dialer.is_stalled(self.now)
            || state.is_waiting_for_failover(topology)
            || state.is_stalled(self.now);
        if has_timer_fired && is_stalled && state.mode() == ConnectionMode::Shared {
            self.avoid_stalled_node(pool);
        }
        self.set_timer(pool);
        self.flush_outputs(pool);
    }

    fn refresh_topology(&mut self, index: usize) {
        let pool = &mut self.pools[index];
        pool.state.tracker.iter_mut().for_each(|it| it.refresh(pool.data.shared.is_idle()));
        let latest = pool.data.shared.topology();
        if !Arc::ptr_eq(&latest, &pool.topology) {
            pool.topology = latest;
            let endpoint = pool.state.endpoint().cloned();
            let result = pool.apply(self.now, |state, _, env| state.handle_topology(env));
            self.disconnect_on_error(index, result);
            if self.pools[index].state.endpoint() != endpoint.as_ref() {
                self.pools[index].dialer = Dialer::default();
            }
        }
    }

    fn transmit(&mut self, index: usize) {
        let now = self.now;
        if self.flush_socket(index) > 0 {
            self.pools[index].state.record_progress(now);
        }
        let fill_empty_buffer =
            |state: &mut DeliveryState, socket: Option<&mut Socket>, env: &Environment<'_>| {
                let output = &mut socket.unwrap().output;
                if output.is_empty() {
                    state.poll_transmit(output, env);
                }
            };
        loop {
            self.pools[index].apply(now, fill_empty_buffer);
            if self.flush_socket(index) == 0 {
                break;
            }
        }
        let Pool { state, socket: Some(socket), .. } = &mut self.pools[index] else { return };
        if state.blocking_call().is_some_and(Call::is_abandoned) {
            state.cancel_blocking_call(now);
        }
        if state.is_cancelling()
            && socket.output.is_empty()
            && !mem::replace(&mut socket.is_write_half_closed, true)
        {
            let stream = socket.stream;
            self.send_end_of_stream(stream);
        }
    }

    /// Returns whether there was input.
    fn receive(&mut self, index: usize) -> bool {
        let pool = &mut self.pools[index];
        match pool.socket.as_mut().and_then(|socket| socket.input.take()) {
            None => return false,
            Some(Segment::EndOfStream) => {
                self.disconnect(index, Error::connection_lost("closed"), true)
            }
            Some(Segment::Reset) => self.disconnect(index, Error::connection_lost("reset"), false),
            Some(Segment::Data { replies, .. }) if replies.is_empty() => {}
            Some(Segment::Data { replies, .. }) => {
                pool.state.record_progress(self.now);
                let result = pool.apply(self.now, |state, _, env| {
                    replies
                        .into_iter()
                        .try_fold(false, |any, it| Ok(any | state.handle_reply(it, env)?))
                });
                if result == Ok(true) && pool.state.last_error().is_none() {
                    pool.dialer = Dialer::default();
                }
                self.disconnect_on_error(index, result.map(drop));
            }
        }
        true
    }

    fn disconnect_on_error(&mut self, pool: usize, result: Result<(), Error>) {
        if let Err(error) = result {
            self.disconnect(pool, error, false);
        }
    }

    fn disconnect(&mut self, pool: usize, error: Error, is_end_of_stream: bool) {
        let Some(Socket { stream, output, .. }) = self.pools[pool].socket.take() else { return };
        self.trace(format_args!(
            "pool {pool} of {:?} closes its connection to {:?}: {}",
            stream.from,
            stream.to,
            error.cause()
        ));
        // What the kernel has accepted may still reach the server.
        if self.rng.random() {
            self.discard_messages(stream);
        }
        self.send_end_of_stream(stream);
        if !self.pools[pool].state.is_cancelling() {
            self.record_dial_failure(pool);
        }
        let disconnect = Disconnect { error, unwritten_len: output.len(), is_end_of_stream };
        self.pools[pool].apply(self.now, |state, _, env| state.handle_disconnect(disconnect, env));
    }

    fn set_timer(&mut self, index: usize) {
        let Pool { state, dialer, timer_deadline, .. } = &mut self.pools[index];
        let retry_at = dialer.retry_at.filter(|it| self.now < *it && !state.is_idle());
        let Some(deadline) = state.poll_timeout(self.now).into_iter().chain(retry_at).min() else {
            return;
        };
        if timer_deadline.is_none_or(|scheduled| deadline < scheduled) {
            *timer_deadline = Some(deadline);
            self.schedule_at(deadline, move |sim| {
                if sim.pools[index].timer_deadline == Some(deadline) {
                    sim.poll_pool(index);
                }
            });
        }
    }

    fn flush_outputs(&mut self, index: usize) {
        let Pool { client, state, data, excluded_until, .. } = &mut self.pools[index];
        let (client, outputs) = (*client, mem::take(&mut state.outputs));
        if outputs.has_node_failed {
            *excluded_until = data.shared.written_keys.next_round();
        }
        let signals = [
            outputs.needs_probe.then_some(Signal::Probe),
            (outputs.has_node_failed && state.target().role() == Role::Master)
                .then_some(Signal::SentinelQuery),
            outputs.stalled_write.map(|write| {
                data.shared.stalled_write.send_replace(Some(write));
                Signal::StalledWrite
            }),
        ];
        self.clients[client].cache.iter().for_each(|cache| cache.set_time(self.now));
        let is_fill = state.tracker.is_some();
        let has_completions = !outputs.completions.is_empty();
        for Completion { request, result } in outputs.completions {
            data.complete(request, result, state.node());
        }
        signals.into_iter().flatten().for_each(|signal| self.raise_signal(client, signal));
        if let Some(started_at) = outputs.waiting_read_at {
            let input = Input::ReadWaiting(started_at);
            self.schedule_at(self.now, move |sim| sim.advance_topology(client, input));
        }
        outputs.reroutes.into_iter().for_each(|request| self.reroute(client, request, is_fill));
        self.route_cache_requests(client);
        if has_completions {
            self.collect_results(client);
        }
    }
}
