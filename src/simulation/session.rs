//! The server's side of a data connection: it parses commands, executes them and blocks.

use std::time::{Duration, Instant};

use rand::RngExt;
use redis::Value;

use super::{
    Simulation,
    clock::millis,
    coverage::Counter,
    faults::Fault,
    history::{Key, WriteId},
    network::Stream,
    node::list_values,
    socket::Segment,
};

type Command = Vec<String>;

pub(super) struct Session {
    node: usize,
    pool: usize,
    /// From the server to the client.
    stream: Stream,
    input: String,
    transaction: Option<Transaction>,
    blocked: Option<(BlockedCommand, Instant)>,
    /// The offset after the last command that this connection propagated.
    propagated_offset: usize,
    /// `None` without `CLIENT TRACKING`.
    pub(super) tracked_keys: Option<Vec<Key>>,
}

#[derive(Default)]
struct Transaction {
    commands: Vec<Command>,
    is_aborted: bool,
}

#[derive(Clone, Copy)]
enum BlockedCommand {
    Wait {
        replica_count: usize,
    },
    /// With a write, an element arrives before the timeout.
    Pop(Option<WriteId>),
}

impl Simulation {
    pub(super) fn open_session(&mut self, node: usize, pool: usize, stream: Stream) {
        let (input, transaction, blocked) = Default::default();
        let tracked_keys = self.pools[pool].is_tracking().then(Vec::new);
        let session = Session {
            node,
            pool,
            stream,
            input,
            transaction,
            blocked,
            propagated_offset: 0,
            tracked_keys,
        };
        self.sessions.insert(stream.id, session);
    }

    pub(super) fn close_session(&mut self, id: u64) {
        if let Some(session) = self.sessions.remove(&id) {
            self.send_segment(session.pool, session.stream, Segment::EndOfStream);
        }
    }

    /// `CLIENT KILL`. Replies that are still in the output buffers are lost.
    pub(super) fn close_sessions(&mut self, node: usize) {
        for id in self.list_sessions(node) {
            let Session { pool, stream, .. } = self.sessions[&id];
            if self.rng.random() {
                self.sessions.remove(&id);
                self.discard_messages(stream);
                self.send_segment(pool, stream, Segment::Reset);
            }
            self.close_session(id);
        }
    }

    pub(super) fn receive_bytes(&mut self, id: u64, bytes: &[u8]) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        session.input.push_str(str::from_utf8(bytes).unwrap());
        self.poll_session(id, bytes.len());
    }

    /// Resumes the connections whose blocking commands have ended.
    pub(super) fn poll_sessions(&mut self, node: usize) {
        for id in self.list_sessions(node) {
            if self.sessions[&id].blocked.is_some() {
                self.poll_session(id, 0);
            }
        }
    }

    pub(super) fn send_push(&mut self, id: u64, push: Value) {
        let Session { pool, stream, .. } = self.sessions[&id];
        self.send_segment(pool, stream, Segment::Data { replies: vec![push], received_len: 0 });
    }

    pub(super) fn list_sessions(&self, node: usize) -> Vec<u64> {
        self.sessions.iter().filter(|(_, it)| it.node == node).map(|(id, _)| *id).collect()
    }

    fn poll_session(&mut self, id: u64, received_len: usize) {
        let mut session = self.sessions.remove(&id).unwrap();
        let mut replies = Vec::new();
        loop {
            if session.blocked.is_some() {
                let Some(reply) = self.poll_blocked(&mut session) else { break };
                session.blocked = None;
                replies.push(reply);
            }
            let Some(command) = take_command(&mut session.input) else { break };
            replies.extend(self.handle_command(&mut session, command));
        }
        // A reply and the next one can arrive separately.
        let later = replies.split_off(self.rng.random_range(0..=replies.len()));
        for (replies, received_len) in [(replies, 0), (later, received_len)] {
            if !replies.is_empty() || received_len > 0 {
                self.send_segment(
                    session.pool,
                    session.stream,
                    Segment::Data { replies, received_len },
                );
            }
        }
        self.sessions.insert(id, session);
    }

    fn poll_blocked(&mut self, session: &mut Session) -> Option<Value> {
        let (command, deadline) = session.blocked?;
        let node = &self.nodes[session.node];
        if !node.is_master() {
            return Some(build_error("UNBLOCKED force unblock, instance state changed"));
        }
        match command {
            BlockedCommand::Wait { replica_count } => {
                let replicas = node.list_connected_replicas().map(|(_, link)| link);
                let acked = replicas
                    .filter(|it| it.is_online && it.acked_offset >= session.propagated_offset);
                let count = acked.count();
                (count >= replica_count || deadline <= self.now).then_some(Value::Int(count as i64))
            }
            BlockedCommand::Pop(_) if self.now < deadline => None,
            BlockedCommand::Pop(None) => Some(Value::Nil),
            BlockedCommand::Pop(Some(id)) => Some(self.execute_write(session, Key::Queue, id)),
        }
    }

    /// `None` if the command blocks.
    fn handle_command(&mut self, session: &mut Session, command: Command) -> Option<Value> {
        if let Some(error) = self.find_rejection(session.node, &command[0]) {
            self.coverage.add(Counter::Rejections, 1);
            session.transaction.iter_mut().for_each(|it| it.is_aborted = true);
            return Some(build_error(error));
        }
        match (command[0].as_str(), &mut session.transaction) {
            ("MULTI", transaction) => *transaction = Some(Transaction::default()),
            ("EXEC", transaction) => {
                let Transaction { commands, is_aborted } = transaction.take().unwrap();
                let rejection =
                    commands.iter().find_map(|it| self.find_rejection(session.node, &it[0]));
                let reason = match rejection {
                    _ if is_aborted => " previous errors.".into(),
                    Some(error) => format!(": {error}"),
                    None => {
                        let replies =
                            commands.iter().filter_map(|it| self.execute_command(session, it));
                        return Some(Value::Array(replies.collect()));
                    }
                };
                return Some(build_error(&format!(
                    "EXECABORT Transaction discarded because of{reason}"
                )));
            }
            (_, Some(transaction)) => {
                transaction.commands.push(command);
                return Some(Value::SimpleString("QUEUED".into()));
            }
            (_, None) => return self.execute_command(session, &command),
        }
        Some(Value::Okay)
    }

    fn find_rejection(&mut self, node: usize, name: &str) -> Option<&'static str> {
        let (is_write, is_master) =
            (matches!(name, "APPEND" | "SADD" | "BLPOP"), self.nodes[node].is_master());
        Some(match name {
            "INFO" | "PUBLISH" | "MULTI" | "EXEC" => return None,
            _ if is_write && !is_master => "READONLY You can't write against a read only replica.",
            _ if is_write
                && self.faults.contains(&Fault::RejectWrites(node))
                && self.rng.random_bool(0.7) =>
            {
                "NOREPLICAS Not enough good replicas to write."
            }
            _ if self.is_loading(node) => "LOADING Redis is loading the dataset in memory",
            "WAIT" if !is_master => "ERR WAIT cannot be used with replica instances.",
            _ => return None,
        })
    }

    fn execute_command(&mut self, session: &mut Session, command: &Command) -> Option<Value> {
        let node = &self.nodes[session.node];
        match Vec::from_iter(command.iter().map(String::as_str))[..] {
            ["INFO", _] => return Some(Value::BulkString(node.format_info().into())),
            ["PING"] => return Some(Value::SimpleString("PONG".into())),
            ["PTTL", _] => return Some(Value::Int(-1)),
            ["PUBLISH", ..] => {
                if node.is_master() {
                    self.propagate_from(session, None);
                }
                return Some(Value::Int(0));
            }
            ["GET" | "SMEMBERS", key] => {
                let counter =
                    if node.is_master() { Counter::MasterReads } else { Counter::ReplicaReads };
                self.coverage.add(counter, 1);
                let key = Key::parse(key);
                session.tracked_keys.iter_mut().for_each(|keys| keys.push(key));
                return Some(key.encode_values(list_values(&node.log, key)));
            }
            ["APPEND" | "SADD", key, id] => {
                return Some(self.execute_write(session, Key::parse(key), WriteId::parse(id)));
            }
            ["WAIT", count, timeout] => {
                let command = BlockedCommand::Wait { replica_count: count.parse().unwrap() };
                session.blocked = Some((command, self.now + millis(timeout.parse().unwrap())));
                if self.poll_blocked(session).is_none() {
                    self.request_acks(session.node);
                }
            }
            ["BLPOP", id, timeout] => {
                let timeout = Duration::from_secs_f64(timeout.parse().unwrap());
                let write = self.rng.random_bool(0.7).then(|| WriteId::parse(id));
                let duration =
                    if write.is_some() { timeout.mul_f64(self.rng.random()) } else { timeout };
                session.blocked = Some((BlockedCommand::Pop(write), self.now + duration));
            }
            _ => panic!("the model lacks the command {command:?}"),
        }
        None
    }

    fn execute_write(&mut self, session: &mut Session, key: Key, id: WriteId) -> Value {
        let values = Vec::from_iter(list_values(&self.nodes[session.node].log, key));
        let is_present = values.contains(&id);
        let reply = match key {
            Key::String(_) => Value::Int(((values.len() + 1) * WriteId::WIDTH) as i64),
            Key::Set => Value::Int((!is_present).into()),
            Key::Queue => Value::Array(vec![Value::BulkString(id.to_string().into()); 2]),
        };
        self.record_execution(session.node, id, &reply, is_present);
        if !is_present {
            self.propagate_from(session, Some((key, id)));
        }
        reply
    }

    fn propagate_from(&mut self, session: &mut Session, write: Option<(Key, WriteId)>) {
        self.propagate(session.node, write);
        session.propagated_offset = self.nodes[session.node].log.len();
    }
}

/// Removes the first command, if it is complete. No argument of the workload has a line break.
fn take_command(input: &mut String) -> Option<Command> {
    let mut rest = input.as_str();
    let mut take_line = || {
        let line;
        (line, rest) = rest.split_once('\n')?;
        Some(line.trim_end())
    };
    let count = take_line()?.strip_prefix('*').unwrap().parse().unwrap();
    let arguments =
        (0..count).map(|_: usize| take_line().and_then(|_| take_line()).map(String::from));
    let command = arguments.collect::<Option<_>>()?;
    *input = rest.into();
    Some(command)
}

fn build_error(message: &str) -> Value {
    redis::parse_redis_value(format!("-{message}\r\n").as_bytes()).unwrap()
}
