//! The model of replication: synchronization, the stream, and acknowledgements.

use std::time::Instant;

use rand::RngExt;

use super::{
    Simulation,
    coverage::Counter,
    history::{Key, WriteId},
    network::{Host, NODE_COUNT, Stream},
    node::Entry,
};

/// A replica's side of its master link.
pub(super) struct Upstream {
    pub(super) master: usize,
    pub(super) state: LinkState,
    stream: Option<Stream>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LinkState {
    Down,
    Syncing,
    Up,
}

/// A master's side of the link to one replica.
pub(super) struct Downstream {
    stream: Stream,
    pub(super) is_online: bool,
    pub(super) acked_offset: usize,
    pub(super) disconnected_at: Option<Instant>,
}

impl Upstream {
    pub(super) fn new(master: usize) -> Self {
        Self { master, state: LinkState::Down, stream: None }
    }
}

impl Downstream {
    pub(super) fn is_connected(&self) -> bool {
        self.disconnected_at.is_none()
    }
}

impl Simulation {
    /// Appends to a master's replication stream.
    pub(super) fn propagate(&mut self, node: usize, write: Option<(Key, WriteId)>) {
        self.append_entry(node, Entry { write, created_at: self.now }, false);
    }

    /// `REPLCONF GETACK`.
    pub(super) fn request_acks(&mut self, node: usize) {
        self.append_entry(node, Entry { write: None, created_at: self.now }, true);
    }

    fn append_entry(&mut self, node: usize, entry: Entry, requests_ack: bool) {
        self.nodes[node].log.push(entry);
        entry.write.into_iter().for_each(|(key, _)| self.send_invalidations(node, Some(key)));
        let replicas =
            self.nodes[node].list_connected_replicas().map(|(it, link)| (it, link.stream));
        for (replica, stream) in Vec::from_iter(replicas) {
            self.send_to_replica(replica, stream, move |sim| {
                // The acknowledged offset excludes the request itself.
                if requests_ack {
                    sim.send_ack(replica);
                }
                sim.append_entry(replica, entry, false);
            });
        }
    }

    /// Runs once per second: a replica acknowledges its offset, or reconnects.
    pub(super) fn maintain_upstream(&mut self, replica: usize) {
        let Some(Upstream { master, stream: None, .. }) = self.nodes[replica].upstream else {
            return self.send_ack(replica);
        };
        let stream = self.open_stream(Host::Node(replica), Host::Node(master));
        let node = &mut self.nodes[replica];
        node.upstream = Some(Upstream { stream: Some(stream), ..Upstream::new(master) });
        let position = (node.replication_id, node.log.len());
        self.send(stream, move |sim| sim.handle_psync(master, replica, stream.reverse(), position));
    }

    fn handle_psync(
        &mut self,
        master: usize,
        replica: usize,
        stream: Stream,
        (id, offset): (u64, usize),
    ) {
        let node = &self.nodes[master];
        let has_no_link = node.upstream.as_ref().is_some_and(|it| it.state != LinkState::Up);
        if node.is_stopped || has_no_link || self.is_loading(master) {
            return self.send_to_replica(replica, stream, move |sim| sim.close_upstream(replica));
        }
        let shares_history = id == node.replication_id && offset <= node.log.len()
            || node.fork.is_some_and(|fork| id == fork.0 && offset <= fork.1);
        let (id, log) = (node.replication_id, node.log.clone());
        // The backlog may not reach back to `offset`.
        let is_partial = shares_history && self.rng.random_bool(0.7);
        self.close_downstream(master, replica);
        self.nodes[master].sync_count += 1;
        self.nodes[master].downstreams[replica] = Some(Downstream {
            stream,
            is_online: is_partial,
            acked_offset: 0,
            disconnected_at: None,
        });
        self.send_to_replica(replica, stream, move |sim| {
            (0..NODE_COUNT).for_each(|it| sim.close_downstream(replica, it));
            let is_empty = log.len() <= 1;
            let loading_time =
                sim.sample_millis(if is_partial || is_empty { 0..1 } else { 20..1500 });
            let node = &mut sim.nodes[replica];
            if !is_partial {
                (node.fork, node.loading_until) = (None, Some(sim.now + loading_time));
                sim.coverage.add(Counter::FullResyncs, usize::from(!is_empty));
            } else if id != node.replication_id {
                node.fork = Some((node.replication_id, offset));
            }
            // A partial resync applies the missing writes, and a full one flushes the data.
            let missing = log.iter().skip(node.log.len()).filter_map(|entry| entry.write);
            let keys =
                if is_partial { missing.map(|(key, _)| Some(key)).collect() } else { vec![None] };
            (node.replication_id, node.log, node.has_lost_data) = (id, log, false);
            keys.into_iter().for_each(|key| sim.send_invalidations(replica, key));
            sim.set_link_state(replica, stream, LinkState::Syncing);
            sim.schedule(loading_time, move |sim| {
                sim.set_link_state(replica, stream, LinkState::Up)
            });
        });
    }

    fn set_link_state(&mut self, replica: usize, stream: Stream, state: LinkState) {
        if let Some(upstream) = self.find_upstream(replica, stream) {
            upstream.state = state;
            self.send_ack(replica);
        }
    }

    fn send_ack(&mut self, replica: usize) {
        let node = &self.nodes[replica];
        let Some(Upstream { master, state: LinkState::Up, stream: Some(stream) }) = node.upstream
        else {
            return;
        };
        let offset = node.log.len();
        self.send(stream, move |sim| {
            if let Some(link) = sim.find_downstream(master, replica, stream) {
                (link.is_online, link.acked_offset) = (true, offset);
                sim.poll_sessions(master);
            }
        });
    }

    pub(super) fn close_replication_links(&mut self, node: usize) {
        self.close_upstream(node);
        (0..NODE_COUNT).for_each(|replica| self.close_downstream(node, replica));
    }

    fn close_upstream(&mut self, replica: usize) {
        let Some(upstream) = &mut self.nodes[replica].upstream else { return };
        let Upstream { master, stream, .. } =
            std::mem::replace(upstream, Upstream::new(upstream.master));
        let Some(stream) = stream else { return };
        self.send(stream, move |sim| {
            if sim.find_downstream(master, replica, stream).is_some() {
                sim.close_downstream(master, replica);
            }
        });
    }

    fn close_downstream(&mut self, master: usize, replica: usize) {
        let link = self.nodes[master].downstreams[replica].as_mut();
        let Some(link) = link.filter(|it| it.is_connected()) else { return };
        link.disconnected_at = Some(self.now);
        let stream = link.stream;
        self.send_to_replica(replica, stream, move |sim| sim.close_upstream(replica));
    }

    /// The message is dropped if the replica has closed `stream`.
    fn send_to_replica(
        &mut self,
        replica: usize,
        stream: Stream,
        receive: impl FnOnce(&mut Self) + 'static,
    ) {
        self.send(stream, move |sim| {
            if sim.find_upstream(replica, stream).is_some() {
                receive(sim);
            }
        });
    }

    fn find_upstream(&mut self, replica: usize, stream: Stream) -> Option<&mut Upstream> {
        self.nodes[replica].upstream.as_mut().filter(|it| it.stream == Some(stream.reverse()))
    }

    fn find_downstream(
        &mut self,
        master: usize,
        replica: usize,
        stream: Stream,
    ) -> Option<&mut Downstream> {
        let link = self.nodes[master].downstreams[replica].as_mut();
        link.filter(|it| it.is_connected() && it.stream == stream.reverse())
    }
}
