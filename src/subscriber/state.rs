//! Every decision about a client's subscriptions: no I/O and no clock.
//!
//! In a failover the promoted replica is subscribed to before publishers move to it. Its messages
//! are deferred until the old master is drained, and then follow a gap, because other processes
//! may have published there first.

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    time::Duration,
};

use super::{
    buffer::BufferSender,
    connection::{ConnectionState, Operation, Purpose, Request},
    node::{Node, NodeId, NodeRole, TICK_INTERVAL},
    protocol::{Frame, Publication, Topic},
    registry::{Registry, SubscriberId},
};
use crate::{
    address::Address,
    error::Error,
    snapshot::{Term, Topology},
};

const TICKS_PER_SECOND: u32 = 4;
/// An old master that sends nothing for this long is not drained any further.
const DRAIN_TIMEOUT_TICKS: u32 = 3;
/// Publishers wait this long for the subscriptions on a new master.
const RESTORE_TIMEOUT_TICKS: u32 = 4;
/// Sentinel normally demotes an old master, which closes its connections, after about 11 s.
const RETIRED: NodeRole = NodeRole::Retired { remaining_ticks: 60 * TICKS_PER_SECOND };

pub(super) enum Command {
    AddSubscriber(SubscriberId, BufferSender),
    RemoveSubscriber(SubscriberId),
    Request(Request),
}

pub(super) struct SubscriberState {
    registry: Registry,
    /// At most one per address, and one each that is primary, standby or draining.
    nodes: Vec<Node>,
    last_node_id: NodeId,
    /// Requests that wait for a connection to the master.
    queued_requests: VecDeque<Request>,
    /// Topics with undelivered messages, reported at most once a second.
    missed_topics: BTreeSet<Topic>,
    tick_count: u32,
    /// After this many idle ticks a connection is sent a `PING`.
    ping_ticks: u32,
    /// After this many it is stalled.
    stall_ticks: u32,
}

impl SubscriberState {
    pub(super) fn new(timeout: Duration) -> Self {
        let timeout_ticks = timeout.div_duration_f64(TICK_INTERVAL).ceil() as u32;
        let ping_ticks = 1 + timeout_ticks.div_ceil(4).min(TICKS_PER_SECOND);
        Self {
            registry: Registry::default(),
            nodes: Vec::new(),
            last_node_id: NodeId::default(),
            queued_requests: VecDeque::new(),
            missed_topics: BTreeSet::new(),
            tick_count: 0,
            ping_ticks,
            stall_ticks: ping_ticks.saturating_add(timeout_ticks),
        }
    }

    /// The nodes to be connected to.
    pub(super) fn list_nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The master's term, once its subscriptions are restored or that has timed out.
    pub(super) fn get_subscribed_term(&self) -> Option<Term> {
        self.nodes.iter().find_map(|node| {
            let NodeRole::Primary(term) = node.role else { return None };
            let is_restored = node.connection.as_ref().is_some_and(|it| !it.is_restoring());
            (is_restored || node.primary_ticks >= RESTORE_TIMEOUT_TICKS).then_some(term)
        })
    }

    pub(super) fn take_output(&mut self, id: NodeId) -> Vec<u8> {
        self.find_connection(|node| node.id == id).map(|it| it.take_output()).unwrap_or_default()
    }

    /// Wakes the subscribers that have new notices.
    pub(super) fn flush_notices(&mut self) {
        self.registry.flush();
    }

    pub(super) fn apply_command(&mut self, command: Command) {
        match command {
            Command::AddSubscriber(id, buffer) => self.registry.add_subscriber(id, buffer),
            Command::RemoveSubscriber(id) => {
                let topics = self.registry.remove_subscriber(id);
                self.release_unused_topics(&topics);
            }
            Command::Request(request) => self.submit_request(request),
        }
    }

    pub(super) fn fail_queued_requests(&mut self, error: &Error) {
        self.queued_requests.drain(..).for_each(|request| request.complete(Err(error.clone())));
    }

    pub(super) fn apply_topology(&mut self, topology: &Topology) {
        let promoted =
            topology.promoted_replica.as_ref().filter(|&it| topology.master() != Some(it));
        // A demoted master would repeat the promoted replica's messages.
        let is_superseded = topology.master_is_demoted && promoted.is_some();
        let master = topology.master.as_ref().filter(|_| !is_superseded);
        let primary = master.map(|master| (&master.address, NodeRole::Primary(master.term)));
        let standby = promoted.map(|address| (address, NodeRole::Standby));

        let requests = self.begin_drain(primary);
        for node in &mut self.nodes {
            if node.role == NodeRole::Standby && promoted != Some(&node.address) {
                let role = primary.filter(|(address, _)| **address == node.address);
                node.role = role.map_or(RETIRED, |(_, role)| role);
                if role.is_none() {
                    // The promotion was undone, but other processes may have published there.
                    self.missed_topics.extend(self.registry.list_topics());
                }
            }
        }
        let targets = [primary, standby].into_iter().flatten();
        self.remove_nodes(|node| {
            let is_target = targets.clone().any(|(address, _)| *address == node.address);
            let is_replicating = node.role != NodeRole::Draining
                && topology.replica(&node.address).is_some_and(|replica| replica.is_in_use());
            node.is_replaced() && (node.connection.is_none() || is_target || is_replicating)
        });
        for (address, role) in targets {
            if self.nodes.iter().all(|node| node.role != role) {
                self.last_node_id.0 += 1;
                self.nodes.push(Node::new(self.last_node_id, address.clone(), role));
            }
        }
        self.resume_delivery();
        self.resubmit_requests(requests);
    }

    /// Starts to drain the primary unless it matches `primary`. Returns its requests in flight.
    fn begin_drain(&mut self, primary: Option<(&Address, NodeRole)>) -> Vec<Request> {
        let is_outdated = |it: &Node| it.is_primary() && Some((&it.address, it.role)) != primary;
        let Some(index) = self.nodes.iter().position(is_outdated) else { return Vec::new() };
        self.finish_drain();
        let node = &mut self.nodes[index];
        (node.role, node.idle_ticks) = (NodeRole::Draining, 0);
        let Some(connection) = &mut node.connection else { return Vec::new() };
        let requests = connection.take_requests();
        connection.send_ping(Purpose::Drain);
        requests
    }

    fn finish_drain(&mut self) {
        for node in self.nodes.iter_mut().filter(|node| node.role == NodeRole::Draining) {
            node.role = RETIRED;
        }
        self.resume_delivery();
    }

    fn is_draining(&self) -> bool {
        self.nodes.iter().any(|node| node.role == NodeRole::Draining)
    }

    /// Delivers the primary's pending gap and deferred messages, unless a drain is in progress.
    fn resume_delivery(&mut self) {
        if !self.is_draining()
            && let Some(node) = self.nodes.iter_mut().find(|node| node.is_primary())
            && let Some(connection) = &mut node.connection
        {
            self.registry.stage_gap(connection.take_restored_topics());
            node.take_deferred_messages()
                .into_iter()
                .for_each(|it| self.registry.stage_message(it));
        }
    }

    fn remove_nodes(&mut self, should_remove: impl Fn(&Node) -> bool) {
        for mut node in self.nodes.extract_if(.., |node| should_remove(node)) {
            record_missed(&mut self.missed_topics, node.take_deferred_messages());
        }
    }

    pub(super) fn handle_connect(&mut self, id: NodeId) {
        let Some(node) = self.nodes.iter_mut().find(|node| node.id == id) else { return };
        node.idle_ticks = 0;
        let connection = node.connection.insert(ConnectionState::default());
        self.registry.list_topics().into_iter().for_each(|topic| connection.send_restore(topic));
        self.resubmit_requests(Vec::new());
    }

    pub(super) fn handle_disconnect(&mut self, id: NodeId) {
        let Some(node) = self.nodes.iter_mut().find(|node| node.id == id) else { return };
        let requests = node.connection.take().map(|mut it| it.take_requests());
        record_missed(&mut self.missed_topics, node.take_deferred_messages());
        self.remove_nodes(|node| node.id == id && node.is_replaced());
        self.resume_delivery();
        self.resubmit_requests(requests.unwrap_or_default());
    }

    /// Records that bytes were read, even if they complete no frame.
    pub(super) fn record_input(&mut self, id: NodeId) {
        self.nodes.iter_mut().filter(|node| node.id == id).for_each(|node| node.idle_ticks = 0);
    }

    #[inline]
    pub(super) fn handle_frame(&mut self, id: NodeId, frame: Frame) -> Result<(), Error> {
        match frame {
            Frame::Message(publication) => self.route_message(id, publication),
            Frame::Reply(reply) => self.handle_reply(id, reply)?,
            Frame::Ignored => {}
        }
        Ok(())
    }

    #[inline]
    fn route_message(&mut self, id: NodeId, publication: Publication) {
        let is_draining = self.is_draining();
        let Some(node) = self.nodes.iter_mut().find(|node| node.id == id) else { return };
        match node.role {
            NodeRole::Primary(_) if !is_draining => self.registry.stage_message(publication),
            NodeRole::Draining => self.registry.stage_message(publication),
            NodeRole::Primary(_) | NodeRole::Standby => {
                record_missed(&mut self.missed_topics, node.defer_message(publication));
            }
            NodeRole::Retired { .. } => record_missed(&mut self.missed_topics, [publication]),
        }
    }

    fn handle_reply(&mut self, id: NodeId, reply: Result<(), Error>) -> Result<(), Error> {
        let Some(connection) = self.find_connection(|node| node.id == id) else { return Ok(()) };
        let purpose = connection.match_reply(&reply)?;
        // Before a request is applied, so that a new subscription gets no gap.
        self.resume_delivery();
        match purpose {
            Purpose::Subscribe(request) => self.finish_subscribe(request, reply),
            Purpose::BeginUnsubscribe(request) => self.apply_unsubscribe(request),
            Purpose::FinishUnsubscribe(request) => request.complete(Ok(())),
            // The drain of this node may have timed out, and that of another begun.
            Purpose::Drain => {
                if self.nodes.iter().any(|it| it.id == id && it.role == NodeRole::Draining) {
                    self.finish_drain();
                }
            }
            Purpose::Restore(_) | Purpose::None => {}
        }
        Ok(())
    }

    /// Call every [`TICK_INTERVAL`]. Returns the nodes whose connections have stalled.
    pub(super) fn handle_tick(&mut self) -> Vec<NodeId> {
        self.tick_count = (self.tick_count + 1) % TICKS_PER_SECOND;
        let (mut stalled, mut is_drain_stalled) = (Vec::new(), false);
        for node in &mut self.nodes {
            node.primary_ticks = node.primary_ticks.saturating_add(node.is_primary().into());
            let Some(connection) = &mut node.connection else { continue };
            node.idle_ticks += 1;
            if node.idle_ticks == self.ping_ticks {
                connection.send_ping(Purpose::None);
            } else if node.idle_ticks >= self.stall_ticks {
                stalled.push(node.id);
            }
            match &mut node.role {
                NodeRole::Draining => is_drain_stalled = node.idle_ticks >= DRAIN_TIMEOUT_TICKS,
                NodeRole::Retired { remaining_ticks } => {
                    *remaining_ticks -= 1;
                    record_missed(&mut self.missed_topics, node.take_deferred_messages());
                }
                NodeRole::Primary(_) | NodeRole::Standby if self.tick_count == 0 => {
                    let rejected = connection.take_rejected_topics().into_iter();
                    let in_use = rejected.filter(|topic| self.registry.contains_topic(topic));
                    in_use.for_each(|topic| connection.send_restore(topic));
                }
                NodeRole::Primary(_) | NodeRole::Standby => {}
            }
        }
        self.remove_nodes(|node| node.role == NodeRole::Retired { remaining_ticks: 0 });
        if is_drain_stalled {
            self.finish_drain();
        }
        if self.tick_count == 0 {
            self.registry.stage_gap(mem::take(&mut self.missed_topics));
        }
        stalled
    }

    fn submit_request(&mut self, request: Request) {
        match (self.find_connection(Node::is_primary), request.operation) {
            (Some(connection), Operation::Subscribe) => connection.send_subscribe(request),
            (Some(connection), Operation::Unsubscribe) => {
                connection.send_ping(Purpose::BeginUnsubscribe(request));
            }
            (None, Operation::Subscribe) => {
                while self.queued_requests.pop_front_if(|it| it.reply.is_closed()).is_some() {}
                self.queued_requests.push_back(request);
            }
            (None, Operation::Unsubscribe) => self.apply_unsubscribe(request),
        }
    }

    /// Submits `requests`, then the queued ones. A subscribe whose caller has gone is dropped.
    fn resubmit_requests(&mut self, requests: Vec<Request>) {
        for request in requests.into_iter().chain(mem::take(&mut self.queued_requests)) {
            if request.operation == Operation::Unsubscribe || !request.reply.is_closed() {
                self.submit_request(request);
            }
        }
    }

    fn finish_subscribe(&mut self, request: Request, result: Result<(), Error>) {
        for topic in &request.topics {
            if result.is_ok() && self.registry.add_subscription(request.subscriber, topic) {
                let others = self.nodes.iter_mut().filter(|node| !node.is_primary());
                for connection in others.filter_map(|node| node.connection.as_mut()) {
                    connection.send_restore(topic.clone());
                }
            }
        }
        self.release_unused_topics(&request.topics);
        request.complete(result);
    }

    fn apply_unsubscribe(&mut self, request: Request) {
        for topic in &request.topics {
            self.registry.remove_subscription(request.subscriber, topic);
        }
        self.release_unused_topics(&request.topics);
        match self.find_connection(Node::is_primary) {
            Some(connection) => connection.send_ping(Purpose::FinishUnsubscribe(request)),
            None => request.complete(Ok(())),
        }
    }

    /// Unsubscribes every connection from those of `topics` that have no subscriber.
    fn release_unused_topics<'a>(&mut self, topics: impl IntoIterator<Item = &'a Topic>) {
        for topic in topics.into_iter().filter(|topic| !self.registry.contains_topic(topic)) {
            for connection in self.nodes.iter_mut().filter_map(|node| node.connection.as_mut()) {
                connection.send_unsubscribe(topic);
            }
        }
    }

    fn find_connection(&mut self, matches: impl Fn(&Node) -> bool) -> Option<&mut ConnectionState> {
        self.nodes.iter_mut().find(|node| matches(node))?.connection.as_mut()
    }
}

fn record_missed(topics: &mut BTreeSet<Topic>, messages: impl IntoIterator<Item = Publication>) {
    for publication in messages.into_iter().filter(|it| !it.is_sentinel_hello()) {
        let (kind, name) = publication.get_topic();
        topics.insert(Topic { kind, name: name.to_vec() });
    }
}
