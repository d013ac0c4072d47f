//! [`SubscriberState`] against a model of three servers, and the memory limit of the buffers.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter,
    task::{Context, Poll, Waker},
    time::Duration,
};

use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use redis::Value;
use tokio::sync::oneshot;

use super::{
    Notice,
    buffer::{BufferReceiver, create_buffer},
    connection::{Operation, Request},
    node::NodeId,
    protocol::{Frame, Topic, TopicKind},
    registry::{MAX_TOTAL_BYTES, Registry, SubscriberId},
    state::{Command, SubscriberState},
};
use crate::{
    address::Address,
    error::Error,
    snapshot::{Master, Term, Topology},
};

const CHANNELS: [&str; 3] = ["a", "b", "denied"];

fn build_topic(name: &str) -> Topic {
    Topic { kind: TopicKind::Channel, name: name.into() }
}

fn build_message(channel: &str, payload: &str) -> Value {
    Value::Array(["message", channel, payload].map(|it| Value::BulkString(it.into())).into())
}

fn take_notices(buffer: &mut BufferReceiver) -> impl Iterator<Item = Notice> {
    iter::from_fn(|| match buffer.poll_next(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(notice) => notice,
        Poll::Pending => None,
    })
}

/// An index selects a subscriber or a connection, modulo their number.
#[derive(Clone, Debug)]
enum Action {
    Request(usize, Operation, Vec<&'static str>),
    ReplaceSubscriber(usize),
    Connect,
    ExecuteCommand(usize),
    ReceiveFrame(usize),
    PublishOwn(&'static str),
    /// Another process publishes on the promoted replica, or else on the replaced master.
    PublishForeign(&'static str),
    Promote,
    Switch,
    Abort,
    Disconnect(usize),
    Tick,
}

fn arbitrary_action() -> impl Strategy<Value = Action> {
    let channel = || prop::sample::select(&CHANNELS[..]);
    let request = |operation| {
        (0..3usize, vec(channel(), 1..3))
            .prop_map(move |(index, channels)| Action::Request(index, operation, channels))
    };
    prop_oneof![
        5 => request(Operation::Subscribe),
        2 => request(Operation::Unsubscribe),
        1 => (0..3usize).prop_map(Action::ReplaceSubscriber),
        3 => Just(Action::Connect),
        12 => (0..6usize).prop_map(Action::ExecuteCommand),
        12 => (0..6usize).prop_map(Action::ReceiveFrame),
        8 => channel().prop_map(Action::PublishOwn),
        3 => channel().prop_map(Action::PublishForeign),
        2 => Just(Action::Promote),
        2 => Just(Action::Switch),
        1 => Just(Action::Abort),
        1 => (0..6usize).prop_map(Action::Disconnect),
        2 => Just(Action::Tick),
    ]
}

/// The server's side of a connection. Servers are identified by port, from 0 to 2.
#[derive(Default)]
struct ModelConnection {
    port: u16,
    channels: BTreeSet<String>,
    commands: VecDeque<Vec<String>>,
    frames: VecDeque<Value>,
}

impl ModelConnection {
    fn execute_command(&mut self) {
        let Some(command) = self.commands.pop_front() else { return };
        let (name, channels) = (command[0].as_str(), &command[1..]);
        if name == "SUBSCRIBE" && channels.iter().any(|channel| channel == "denied") {
            return self.frames.push_back(redis::parse_redis_value(b"-NOPERM\r\n").unwrap());
        }
        self.channels.retain(|channel| !channels.contains(channel));
        self.channels.extend(channels.iter().filter(|_| name == "SUBSCRIBE").cloned());
        self.frames.extend(iter::repeat_n(Value::Okay, channels.len().max(1)));
    }
}

struct ExpectedMessage {
    channel: &'static str,
    sequence: usize,
    /// How many notices the subscriber had received when the message was published.
    notice_count: usize,
}

type ReplyReceiver = oneshot::Receiver<Result<(), Error>>;

struct ModelSubscriber {
    id: SubscriberId,
    buffer: BufferReceiver,
    channels: BTreeSet<&'static str>,
    /// The reply to the request in flight, and the channels that it adds.
    request: Option<(ReplyReceiver, Vec<&'static str>)>,
    expected: Vec<ExpectedMessage>,
    /// Sequence numbers, and `None` for a gap.
    received: Vec<Option<usize>>,
}

struct Model {
    state: SubscriberState,
    connections: BTreeMap<NodeId, ModelConnection>,
    subscribers: Vec<ModelSubscriber>,
    master: u16,
    promoted: Option<u16>,
    replaced: Option<u16>,
    term: Term,
    next_subscriber_id: u64,
    /// For each sequence number, whether this client published it.
    is_own: Vec<bool>,
    /// Without faults, nothing disconnects or times out, and the write pause is long enough.
    has_faults: bool,
}

impl Model {
    fn new(has_faults: bool) -> Self {
        let mut model = Self {
            state: SubscriberState::new(Duration::from_secs(3600)),
            connections: BTreeMap::new(),
            subscribers: Vec::new(),
            master: 0,
            promoted: None,
            replaced: None,
            term: Term(0),
            next_subscriber_id: 0,
            is_own: Vec::new(),
            has_faults,
        };
        model.subscribers = (0..3).map(|_| model.create_subscriber()).collect();
        model.publish_topology();
        model.run_until_idle(|_| true);
        model
    }

    fn create_subscriber(&mut self) -> ModelSubscriber {
        self.next_subscriber_id += 1;
        let (id, (sender, buffer)) = (SubscriberId(self.next_subscriber_id), create_buffer());
        self.state.apply_command(Command::AddSubscriber(id, sender));
        let (channels, expected, received) = Default::default();
        ModelSubscriber { id, buffer, channels, request: None, expected, received }
    }

    fn publish_topology(&mut self) {
        let address = |port| Address::new("node", port);
        self.state.apply_topology(&Topology {
            master: Some(Master { address: address(self.master), term: self.term }),
            promoted_replica: self.promoted.map(address),
            ..Topology::unknown()
        });
    }

    /// Does what the driver and the subscribers' tasks do after each event.
    fn collect_outputs(&mut self) {
        self.state.flush_notices();
        self.connections.retain(|id, _| self.state.list_nodes().iter().any(|it| it.id == *id));
        for (id, connection) in &mut self.connections {
            let (output, mut parser) = (self.state.take_output(*id), redis::Parser::new());
            let mut input = &output[..];
            while let Ok(command) = parser.parse_value(&mut input) {
                connection.commands.push_back(redis::from_redis_value(command).unwrap());
            }
        }
        for subscriber in &mut self.subscribers {
            let notices = take_notices(&mut subscriber.buffer);
            subscriber.received.extend(notices.map(|notice| match notice {
                Notice::Message(message) => Some(message.get_payload::<usize>().unwrap()),
                Notice::Gap => None,
            }));
            if let Some((mut reply, channels)) = subscriber.request.take_if(|it| !it.0.is_empty()) {
                let is_accepted = reply.try_recv().unwrap().is_ok();
                assert_eq!(is_accepted, !channels.contains(&"denied"));
                subscriber.channels.extend(channels.iter().filter(|_| is_accepted));
            }
        }
    }

    fn connect_nodes(&mut self) {
        let nodes = self.state.list_nodes().iter().filter(|node| node.connection.is_none());
        for (id, port) in Vec::from_iter(nodes.map(|node| (node.id, node.address.port()))) {
            self.connections.insert(id, ModelConnection { port, ..ModelConnection::default() });
            self.state.handle_connect(id);
        }
    }

    fn receive_frame(&mut self, id: NodeId) {
        if let Some(value) = self.connections.get_mut(&id).and_then(|it| it.frames.pop_front()) {
            self.state.record_input(id);
            self.state.handle_frame(id, Frame::parse(value).unwrap()).unwrap();
        }
    }

    /// Runs the connections whose port is selected until they have nothing in flight.
    fn run_until_idle(&mut self, is_selected: impl Fn(u16) -> bool) {
        self.connect_nodes();
        loop {
            self.collect_outputs();
            let mut selected = self.connections.iter_mut().filter(|(_, it)| is_selected(it.port));
            let busy = selected.find(|(_, it)| it.commands.len() + it.frames.len() > 0);
            let Some((&id, connection)) = busy else { return };
            connection.execute_command();
            self.receive_frame(id);
        }
    }

    fn publish_message(&mut self, port: u16, channel: &'static str, is_expected: bool) {
        let sequence = self.is_own.len();
        self.is_own.push(port == self.master);
        let is_replica =
            |it| ![Some(self.master), self.promoted, self.replaced].contains(&Some(it));
        for connection in self.connections.values_mut().filter(|it| it.channels.contains(channel)) {
            if connection.port == port || (port == self.master && is_replica(connection.port)) {
                connection.frames.push_back(build_message(channel, &sequence.to_string()));
            }
        }
        for subscriber in &mut self.subscribers {
            if is_expected && subscriber.channels.contains(channel) {
                let notice_count = subscriber.received.len();
                subscriber.expected.push(ExpectedMessage { channel, sequence, notice_count });
            }
        }
    }

    fn send_request(
        &mut self,
        index: usize,
        operation: Operation,
        mut channels: Vec<&'static str>,
    ) {
        let subscriber = &mut self.subscribers[index];
        let (reply, reply_receiver) = oneshot::channel();
        let topics = channels.iter().copied().map(build_topic).collect();
        if operation == Operation::Unsubscribe {
            subscriber.channels.retain(|channel| !channels.contains(channel));
            subscriber.expected.retain(|message| !channels.contains(&message.channel));
            channels.clear();
        }
        subscriber.request = Some((reply_receiver, channels));
        let request = Request { subscriber: subscriber.id, operation, topics, reply };
        self.state.apply_command(Command::Request(request));
    }

    fn apply_action(&mut self, action: Action) {
        let ids = Vec::from_iter(self.connections.keys().copied());
        let select_id = |index: usize| ids.get(index % ids.len().max(1)).copied();
        match (action, self.promoted) {
            (Action::Request(index, operation, channels), _) => {
                if self.subscribers[index].request.is_none() {
                    self.send_request(index, operation, channels);
                }
            }
            (Action::ReplaceSubscriber(index), _) => {
                self.state.apply_command(Command::RemoveSubscriber(self.subscribers[index].id));
                self.subscribers[index] = self.create_subscriber();
            }
            (Action::Connect, _) => self.connect_nodes(),
            (Action::ExecuteCommand(index), _) => {
                if let Some(id) = select_id(index) {
                    self.connections.entry(id).and_modify(ModelConnection::execute_command);
                }
            }
            (Action::ReceiveFrame(index), _) => {
                select_id(index).into_iter().for_each(|id| self.receive_frame(id));
            }
            (Action::PublishOwn(channel), _) => self.publish_message(self.master, channel, true),
            (Action::PublishForeign(channel), Some(port)) => {
                self.publish_message(port, channel, true);
            }
            (Action::PublishForeign(channel), None) => {
                if let Some(port) = self.replaced {
                    // A replaced master is observed only for as long as its connection lasts.
                    self.run_until_idle(|it| it == port);
                    let is_connected = self.connections.values().any(|it| it.port == port);
                    self.publish_message(port, channel, is_connected);
                    self.run_until_idle(|it| it == port);
                }
            }
            (Action::Promote, None) => {
                if !self.has_faults {
                    self.run_until_idle(|_| true);
                }
                self.promoted = Some((self.master + 1 + self.is_own.len() as u16 % 2) % 3);
                self.publish_topology();
            }
            (Action::Switch, Some(port)) => {
                if !self.has_faults {
                    self.run_until_idle(|it| it == port);
                }
                (self.replaced, self.master, self.promoted) = (Some(self.master), port, None);
                self.term.0 += 1;
                self.publish_topology();
            }
            (Action::Abort, Some(_)) => {
                self.promoted = None;
                self.publish_topology();
            }
            (Action::Disconnect(index), _) if self.has_faults => {
                if let Some(id) = select_id(index) {
                    self.connections.remove(&id);
                    self.state.handle_disconnect(id);
                }
            }
            (Action::Tick, _) if self.has_faults => drop(self.state.handle_tick()),
            _ => {}
        }
        self.collect_outputs();
    }

    fn check_history(mut self) {
        self.apply_action(Action::Switch);
        self.run_until_idle(|_| true);
        (0..4).for_each(|_| drop(self.state.handle_tick()));
        self.run_until_idle(|_| true);
        for ModelSubscriber { request, expected, received, .. } in &self.subscribers {
            assert!(request.is_none(), "a request was never completed");
            let sequences = || received.iter().flatten();
            assert_eq!(BTreeSet::from_iter(sequences()).len(), sequences().count(), "{received:?}");
            assert!(sequences().filter(|&&it| self.is_own[it]).is_sorted(), "{received:?}");
            for &ExpectedMessage { sequence, notice_count, .. } in expected {
                let may_be_missed = self.has_faults || !self.is_own[sequence];
                let is_reported = may_be_missed && received[notice_count..].contains(&None);
                assert!(
                    received.contains(&Some(sequence)) || is_reported,
                    "{sequence}: {received:?}"
                );
            }
        }
        let expected = self.subscribers.iter().flat_map(|it| &it.channels).map(|it| it.to_string());
        let connection = self.connections.values().find(|it| it.port == self.master).unwrap();
        assert_eq!(connection.channels, expected.collect());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        cases: 500,
        ..ProptestConfig::default()
    })]

    #[test]
    fn messages_arrive_once_and_in_order_or_are_reported_by_a_gap(
        actions in vec(arbitrary_action(), 0..200),
        has_faults: bool,
    ) {
        let mut model = Model::new(has_faults);
        actions.into_iter().for_each(|action| model.apply_action(action));
        model.check_history();
    }
}

#[test]
fn total_memory_is_bounded_at_the_expense_of_the_largest_buffers() {
    const PAYLOAD_BYTES: usize = 1 << 20;
    let mut registry = Registry::default();
    let mut add_subscriber = |id, channel: &str| {
        let (sender, receiver) = create_buffer();
        registry.add_subscriber(SubscriberId(id), sender);
        registry.add_subscription(SubscriberId(id), &build_topic(channel));
        receiver
    };
    let mut large = Vec::from_iter((0..12).map(|id| add_subscriber(id, &id.to_string())));
    // A shared message counts once, so these 300 buffers use 4 MiB.
    let mut small = Vec::from_iter((100..400).map(|id| add_subscriber(id, "shared")));
    let large_channels = (0..12 * 24).map(|index| (index % 12).to_string());
    let payload = "x".repeat(PAYLOAD_BYTES);
    for channel in iter::repeat_n("shared".to_owned(), 4).chain(large_channels) {
        if let Ok(Frame::Message(message)) = Frame::parse(build_message(&channel, &payload)) {
            registry.stage_message(message);
            registry.flush();
        }
    }

    assert!(large.iter_mut().all(|it| matches!(take_notices(it).next(), Some(Notice::Gap))));
    let kept_count: usize = large.iter_mut().map(|buffer| take_notices(buffer).count()).sum();
    assert!((MAX_TOTAL_BYTES / 2..MAX_TOTAL_BYTES).contains(&(kept_count * PAYLOAD_BYTES)));
    let is_gap = take_notices(&mut small[0]).map(|notice| matches!(notice, Notice::Gap));
    assert_eq!(Vec::from_iter(is_gap), [false; 4]);
}
