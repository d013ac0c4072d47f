//! The commands in flight on one pub/sub connection, and the matching of replies to them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
};

use redis::{Cmd, cmd};
use tokio::sync::oneshot;

use super::{protocol::Topic, registry::SubscriberId};
use crate::error::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    Subscribe,
    Unsubscribe,
}

/// A call on `Subscriptions`. A `Subscribe` with no topics completes once there is a connection.
pub(super) struct Request {
    pub(super) subscriber: SubscriberId,
    pub(super) operation: Operation,
    /// All of one kind.
    pub(super) topics: Vec<Topic>,
    pub(super) reply: oneshot::Sender<Result<(), Error>>,
}

impl Request {
    pub(super) fn complete(self, result: Result<(), Error>) {
        // This fails if the caller has timed out or was cancelled.
        let _ = self.reply.send(result);
    }
}

/// Why a command was sent.
pub(super) enum Purpose {
    /// One command for all topics, so that the server accepts or rejects them together.
    Subscribe(Request),
    /// A `PING` that orders an unsubscribe request after earlier messages and requests.
    BeginUnsubscribe(Request),
    /// A `PING` that follows the `UNSUBSCRIBE` commands of a request.
    FinishUnsubscribe(Request),
    /// One command per topic, so that a rejected topic affects no other.
    Restore(Topic),
    /// A `PING` that follows the last message to deliver from a replaced master.
    Drain,
    /// The reply is discarded.
    None,
}

struct InFlightCommand {
    purpose: Purpose,
    /// A command gets one confirmation per topic, or a single error.
    remaining_replies: usize,
}

#[derive(Default)]
pub(super) struct ConnectionState {
    in_flight: VecDeque<InFlightCommand>,
    /// How many in-flight `Purpose::Subscribe` commands name each topic.
    pending_subscribes: BTreeMap<Topic, usize>,
    /// Restored topics whose subscribers have not yet been sent a gap.
    restored: BTreeSet<Topic>,
    /// Topics that the server refused to restore.
    rejected: BTreeSet<Topic>,
    has_logged_rejection: bool,
    output: Vec<u8>,
}

impl ConnectionState {
    pub(super) fn send_subscribe(&mut self, request: Request) {
        let Some(first) = request.topics.first() else { return request.complete(Ok(())) };
        let mut command = cmd(first.kind.get_subscribe_command());
        for topic in &request.topics {
            command.arg(&topic.name);
            *self.pending_subscribes.entry(topic.clone()).or_default() += 1;
        }
        self.send_command(&command, request.topics.len(), Purpose::Subscribe(request));
    }

    /// Subscribes to a topic that is already in the registry.
    pub(super) fn send_restore(&mut self, topic: Topic) {
        let command = cmd(topic.kind.get_subscribe_command()).arg(&topic.name).take();
        self.send_command(&command, 1, Purpose::Restore(topic));
    }

    /// Unsubscribes from `topic`, unless that would undo a request in flight.
    pub(super) fn send_unsubscribe(&mut self, topic: &Topic) {
        if !self.pending_subscribes.contains_key(topic) {
            let command = cmd(topic.kind.get_unsubscribe_command()).arg(&topic.name).take();
            self.send_command(&command, 1, Purpose::None);
        }
    }

    pub(super) fn send_ping(&mut self, purpose: Purpose) {
        self.send_command(&cmd("PING"), 1, purpose);
    }

    fn send_command(&mut self, command: &Cmd, remaining_replies: usize, purpose: Purpose) {
        self.output.extend(command.get_packed_command());
        self.in_flight.push_back(InFlightCommand { purpose, remaining_replies });
    }

    /// Returns the purpose of the command that `reply` completes, if it completes one.
    pub(super) fn match_reply(&mut self, reply: &Result<(), Error>) -> Result<Purpose, Error> {
        let Some(mut command) = self.in_flight.pop_front() else {
            return Err(Error::new(ErrorKind::Protocol, "the server sent an unsolicited reply"));
        };
        if reply.is_ok() && command.remaining_replies > 1 {
            command.remaining_replies -= 1;
            self.in_flight.push_front(command);
            return Ok(Purpose::None);
        }
        match (&command.purpose, reply) {
            (Purpose::Subscribe(request), _) => self.remove_pending_subscribes(&request.topics),
            (Purpose::Restore(topic), Ok(())) => drop(self.restored.insert(topic.clone())),
            (Purpose::Restore(topic), Err(error)) => {
                if !mem::replace(&mut self.has_logged_rejection, true) {
                    log::warn!("cannot restore a subscription, retrying every second: {error}");
                }
                self.rejected.insert(topic.clone());
            }
            _ => {}
        }
        Ok(command.purpose)
    }

    fn remove_pending_subscribes(&mut self, topics: &[Topic]) {
        for topic in topics {
            match self.pending_subscribes.get_mut(topic) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.pending_subscribes.remove(topic)),
            }
        }
    }

    /// Removes the requests that must be resent, oldest first. Their replies will be discarded.
    pub(super) fn take_requests(&mut self) -> Vec<Request> {
        self.pending_subscribes.clear();
        let purposes = self.in_flight.iter_mut().map(|command| &mut command.purpose);
        purposes
            .filter_map(|purpose| match mem::replace(purpose, Purpose::None) {
                Purpose::Subscribe(request) | Purpose::BeginUnsubscribe(request) => Some(request),
                Purpose::FinishUnsubscribe(request) => {
                    request.complete(Ok(()));
                    None
                }
                Purpose::Restore(_) | Purpose::Drain | Purpose::None => None,
            })
            .collect()
    }

    /// Empty until a run of restores is complete, so that a subscriber gets one gap for all.
    pub(super) fn take_restored_topics(&mut self) -> BTreeSet<Topic> {
        if self.is_restoring() { BTreeSet::new() } else { mem::take(&mut self.restored) }
    }

    pub(super) fn is_restoring(&self) -> bool {
        matches!(self.in_flight.front(), Some(InFlightCommand { purpose: Purpose::Restore(_), .. }))
    }

    pub(super) fn take_rejected_topics(&mut self) -> BTreeSet<Topic> {
        mem::take(&mut self.rejected)
    }

    /// The encoded commands to write.
    pub(super) fn take_output(&mut self) -> Vec<u8> {
        mem::take(&mut self.output)
    }
}
