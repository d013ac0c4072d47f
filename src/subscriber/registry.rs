//! Which subscribers have which topics, and the fan-out of messages to their buffers.

use std::{collections::BTreeSet, sync::Arc};

use foldhash::HashMap;

use super::{
    Notice,
    buffer::{BufferSender, Entry, MAX_BUFFER_BYTES, MemoryUsage, SharedMessage},
    protocol::{Publication, Topic, TopicKind},
};

/// The limit for all buffers of one client together.
pub(super) const MAX_TOTAL_BYTES: usize = 256 << 20;
/// A buffer below this size loses nothing to `MAX_TOTAL_BYTES`.
const MIN_BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SubscriberId(pub(super) u64);

struct Subscriber {
    buffer: BufferSender,
    topics: BTreeSet<Topic>,
}

/// The confirmed subscriptions. A topic is listed while it has at least one subscriber.
#[derive(Default)]
pub(super) struct Registry {
    subscribers: HashMap<SubscriberId, Subscriber>,
    /// The subscribers of each topic name, indexed by `TopicKind`.
    members: [HashMap<Vec<u8>, BTreeSet<SubscriberId>>; 2],
    /// The subscribers that have staged entries.
    unflushed: Vec<SubscriberId>,
    usage: MemoryUsage,
}

impl Registry {
    pub(super) fn add_subscriber(&mut self, id: SubscriberId, buffer: BufferSender) {
        self.subscribers.insert(id, Subscriber { buffer, topics: BTreeSet::new() });
    }

    /// Returns the topics that the subscriber had.
    pub(super) fn remove_subscriber(&mut self, id: SubscriberId) -> BTreeSet<Topic> {
        let topics = self.subscribers.remove(&id).map(|it| it.topics).unwrap_or_default();
        topics.iter().for_each(|topic| self.remove_subscription(id, topic));
        topics
    }

    /// Returns whether `topic` had no subscriber before, and has one now.
    pub(super) fn add_subscription(&mut self, id: SubscriberId, topic: &Topic) -> bool {
        let Some(subscriber) = self.subscribers.get_mut(&id) else { return false };
        subscriber.topics.insert(topic.clone());
        let members = self.members[topic.kind as usize].entry(topic.name.clone()).or_default();
        members.insert(id) && members.len() == 1
    }

    pub(super) fn remove_subscription(&mut self, id: SubscriberId, topic: &Topic) {
        if let Some(subscriber) = self.subscribers.get_mut(&id) {
            subscriber.topics.remove(topic);
        }
        let topics = &mut self.members[topic.kind as usize];
        if topics.get_mut(&topic.name).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            topics.remove(&topic.name);
        }
    }

    pub(super) fn contains_topic(&self, topic: &Topic) -> bool {
        self.members[topic.kind as usize].contains_key(&topic.name)
    }

    pub(super) fn list_topics(&self) -> BTreeSet<Topic> {
        let list_kind = |kind: TopicKind| {
            self.members[kind as usize].keys().map(move |name| Topic { kind, name: name.clone() })
        };
        [TopicKind::Channel, TopicKind::Pattern].into_iter().flat_map(list_kind).collect()
    }

    #[inline]
    pub(super) fn stage_message(&mut self, publication: Publication) {
        let Self { subscribers, members, unflushed, usage } = self;
        let (kind, name) = publication.get_topic();
        let Some(ids) = members[kind as usize].get(name) else { return };
        let bytes = publication.count_bytes();
        let Some(message) = publication.into_message() else { return };
        let mut stage = |id, entry| stage_entry(subscribers, unflushed, id, entry, bytes);
        if let (1, Some(&id)) = (ids.len(), ids.first()) {
            stage(id, Entry::Owned(Notice::Message(message)));
        } else {
            let shared = SharedMessage::new(message, bytes, usage);
            ids.iter().for_each(|&id| stage(id, Entry::Shared(Arc::clone(&shared))));
        }
    }

    /// Stages one [`Notice::Gap`] for each subscriber that has any of `topics`.
    pub(super) fn stage_gap(&mut self, topics: BTreeSet<Topic>) {
        let members = topics.iter().filter_map(|it| self.members[it.kind as usize].get(&it.name));
        for &id in members.flatten().collect::<BTreeSet<_>>() {
            let gap = Entry::Owned(Notice::Gap);
            stage_entry(&mut self.subscribers, &mut self.unflushed, id, gap, 0);
        }
    }

    /// Makes the staged entries visible to their readers.
    pub(super) fn flush(&mut self) {
        if self.unflushed.is_empty() {
            return;
        }
        for id in self.unflushed.drain(..) {
            if let Some(subscriber) = self.subscribers.get_mut(&id) {
                subscriber.buffer.flush(&self.usage);
            }
        }
        if self.usage.get_bytes() > MAX_TOTAL_BYTES {
            self.truncate_largest_buffers();
        }
    }

    /// Frees a quarter of `MAX_TOTAL_BYTES`, so that this scan of every buffer is infrequent.
    #[cold]
    fn truncate_largest_buffers(&self) {
        let mut max_bytes = MAX_BUFFER_BYTES;
        while max_bytes >= MIN_BUFFER_BYTES && self.usage.get_bytes() > MAX_TOTAL_BYTES / 4 * 3 {
            self.subscribers.values().for_each(|subscriber| subscriber.buffer.truncate(max_bytes));
            max_bytes /= 2;
        }
    }
}

#[inline]
fn stage_entry(
    subscribers: &mut HashMap<SubscriberId, Subscriber>,
    unflushed: &mut Vec<SubscriberId>,
    id: SubscriberId,
    entry: Entry,
    bytes: usize,
) {
    let Some(Subscriber { buffer, .. }) = subscribers.get_mut(&id) else { return };
    if !buffer.has_staged_entries() {
        unflushed.push(id);
    }
    buffer.stage(entry, bytes);
}
