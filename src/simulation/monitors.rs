//! A client's probes of nodes and queries of sentinels, with the timeouts of the real monitors.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{
    Simulation,
    clock::millis,
    network::{CLIENT_COUNT, Host, Stream, get_index},
};
use crate::{
    error::Error,
    sentinel::{SentinelEvent, SentinelUpdate},
    snapshot::{ProbeRound, ReplicationInfo, SyncCount},
    topology::{
        probe::{ProbeReply, ProbeRequest, ProbeResult, ProbeTarget},
        state::Input,
    },
};

const PROBE_TIMEOUT: Duration = millis(1000);
const QUERY_TIMEOUT: Duration = millis(700);

pub(super) struct NodeMonitor {
    target: ProbeTarget,
    probed_round: ProbeRound,
    in_flight: Option<Stream>,
}

#[derive(Default)]
pub(super) struct SentinelMonitor {
    stream: Option<Stream>,
    pub(super) is_subscribed: bool,
    is_query_in_flight: bool,
    needs_query: bool,
    saw_event: bool,
    /// Invalidates the timers of earlier queries.
    query_count: u64,
}

impl Simulation {
    /// Starts and stops monitors to match the state, and probes the latest round.
    pub(super) fn poll_node_monitors(&mut self, client: usize) {
        let control = &mut self.clients[client].control;
        let Some(request) = control.probe_request else { return };
        let mut previous = mem::take(&mut control.node_monitors);
        for target in Vec::from_iter(control.state.list_targets()) {
            let existing = previous.extract_if(.., |it| it.target == target).next();
            let mut monitor = existing.unwrap_or(NodeMonitor {
                target,
                probed_round: ProbeRound(0),
                in_flight: None,
            });
            if monitor.in_flight.is_none() && monitor.probed_round < request.round_start.round {
                monitor.probed_round = request.round_start.round;
                monitor.in_flight = Some(self.send_probe(client, &monitor.target, request));
            }
            self.clients[client].control.node_monitors.push(monitor);
        }
    }

    fn send_probe(&mut self, client: usize, target: &ProbeTarget, request: ProbeRequest) -> Stream {
        let (node, sent_at) = (get_index(target.address()), self.now);
        let stream = self.open_stream(Host::Client(client), Host::Node(node));
        let needs_acks = request.needs_acks && matches!(target, ProbeTarget::Master(_));
        if needs_acks {
            self.send(stream, move |sim| {
                if sim.nodes[node].is_master() && !sim.nodes[node].is_stopped {
                    sim.request_acks(node);
                }
            });
        }
        let execute_info = move |sim: &mut Self| {
            let state = &sim.nodes[node];
            let mut info = ReplicationInfo::parse(&state.format_info()).unwrap();
            if let ReplicationInfo::Master(master) = &mut info {
                master.sync_count = request.needs_sync_count.then_some(SyncCount(state.sync_count));
            }
            let reply = ProbeReply::Replication(info);
            let (is_stopped, run_id) = (state.is_stopped, Some(state.get_run_id()));
            sim.send(stream.reverse(), move |sim| {
                let (round_start, round_trip) = (request.round_start, sim.now - sent_at);
                let result = match is_stopped {
                    true => ProbeResult::Stopped(Error::connection_lost("connection refused")),
                    false => ProbeResult::Replied { round_start, run_id, round_trip, reply },
                };
                sim.finish_probe(client, stream, (round_trip < PROBE_TIMEOUT).then_some(result));
            });
        };
        self.schedule(millis(if needs_acks { 2 } else { 0 }), move |sim| {
            sim.send(stream, execute_info)
        });
        // Only the failure to reconnect is reported.
        self.schedule(PROBE_TIMEOUT + self.config.connect_timeout, move |sim| {
            let result = || ProbeResult::Unreachable(Error::connection_lost("connect timed out"));
            sim.finish_probe(client, stream, Some(result()));
        });
        stream
    }

    fn finish_probe(&mut self, client: usize, stream: Stream, result: Option<ProbeResult>) {
        let monitors = &mut self.clients[client].control.node_monitors;
        let Some(monitor) = monitors.iter_mut().find(|it| it.in_flight == Some(stream)) else {
            return;
        };
        monitor.in_flight = None;
        let input = result.map_or(Input::Deadline, |it| Input::Probed(monitor.target.clone(), it));
        self.advance_topology(client, input);
    }

    pub(super) fn connect_to_sentinel(&mut self, client: usize, sentinel: usize) {
        let stream = self.open_stream(Host::Client(client), Host::Sentinel(sentinel));
        self.get_monitor(client, sentinel).stream = Some(stream);
        self.request_report(client, sentinel);
    }

    pub(super) fn request_report(&mut self, client: usize, sentinel: usize) {
        let (sent_at, connect_timeout) = (self.now, self.config.connect_timeout);
        let monitor = self.get_monitor(client, sentinel);
        let Some(stream) = monitor.stream else { return };
        monitor.needs_query = mem::replace(&mut monitor.is_query_in_flight, true);
        if monitor.needs_query {
            return;
        }
        monitor.query_count += 1;
        let (query_count, follows_event) = (monitor.query_count, mem::take(&mut monitor.saw_event));
        let timeout = if monitor.is_subscribed { QUERY_TIMEOUT } else { connect_timeout };
        self.send(stream, move |sim| {
            let monitor = sim.get_monitor(client, sentinel);
            monitor.is_subscribed |= monitor.stream == Some(stream);
            let mut report = sim.sentinels[sentinel].build_report(sentinel, sim.now);
            sim.send_update(client, sentinel, stream, move |sim| {
                report.master_ping_age =
                    report.master_ping_age.map(|age| age + (sim.now - sent_at));
                let next_query_at = sim.get_next_query_at(client, follows_event);
                sim.get_monitor(client, sentinel).is_query_in_flight = false;
                sim.schedule_at(next_query_at, move |sim| {
                    if sim.get_monitor(client, sentinel).query_count == query_count {
                        sim.request_report(client, sentinel);
                    }
                });
                SentinelUpdate::Report(report)
            });
        });
        self.schedule(timeout, move |sim| {
            let monitor = sim.get_monitor(client, sentinel);
            if monitor.query_count == query_count && monitor.is_query_in_flight {
                *monitor = SentinelMonitor { query_count, ..SentinelMonitor::default() };
                sim.apply_update(
                    client,
                    sentinel,
                    SentinelUpdate::Lost(Error::connection_lost("timed out")),
                );
                let delay = sim.sample_millis(10..1000);
                sim.schedule(delay, move |sim| sim.connect_to_sentinel(client, sentinel));
            }
        });
    }

    fn get_next_query_at(&self, client: usize, follows_event: bool) -> Instant {
        self.now
            + millis(match follows_event {
                true => 250,
                false if self.clients[client].control.state.is_idle() => 20_000,
                false => 1000,
            })
    }

    pub(super) fn publish_event(&mut self, sentinel: usize, event: SentinelEvent) {
        for client in 0..CLIENT_COUNT {
            let monitor = self.get_monitor(client, sentinel);
            let Some(stream) = monitor.stream.filter(|_| monitor.is_subscribed) else { continue };
            let event = event.clone();
            self.send_update(client, sentinel, stream, move |sim| {
                let monitor = sim.get_monitor(client, sentinel);
                (monitor.saw_event, monitor.needs_query) = (true, true);
                SentinelUpdate::Event(event)
            });
        }
    }

    /// The update is dropped if the client has closed `stream`.
    fn send_update(
        &mut self,
        client: usize,
        sentinel: usize,
        stream: Stream,
        receive: impl FnOnce(&mut Self) -> SentinelUpdate + 'static,
    ) {
        self.send(stream.reverse(), move |sim| {
            if sim.get_monitor(client, sentinel).stream == Some(stream) {
                let update = receive(sim);
                sim.apply_update(client, sentinel, update);
                if sim.get_monitor(client, sentinel).needs_query {
                    sim.request_report(client, sentinel);
                }
            }
        });
    }

    fn apply_update(&mut self, client: usize, sentinel: usize, update: SentinelUpdate) {
        self.advance_topology(
            client,
            Input::Sentinel(Host::Sentinel(sentinel).to_address(), update),
        );
    }

    fn get_monitor(&mut self, client: usize, sentinel: usize) -> &mut SentinelMonitor {
        &mut self.clients[client].control.sentinel_monitors[sentinel]
    }
}
