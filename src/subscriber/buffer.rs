//! The bounded buffer between the shared connection and one subscriber's stream.

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    vec,
};

use futures_util::task::AtomicWaker;
use redis::Msg;
use tokio::task::coop;

use super::Notice;
use crate::mutex::lock;

const MAX_BUFFER_ENTRIES: usize = 1 << 16;
/// The server's default output buffer limit for a subscriber.
pub(super) const MAX_BUFFER_BYTES: usize = 32 << 20;

pub(super) fn create_buffer() -> (BufferSender, BufferReceiver) {
    let buffer = Arc::default();
    let sender = BufferSender {
        buffer: Arc::downgrade(&buffer),
        staged: Vec::new(),
        owned_bytes: 0,
        shared_bytes: 0,
    };
    (sender, BufferReceiver { buffer, batch: vec::IntoIter::default() })
}

/// The memory that all of a client's buffers use. A shared message counts once.
#[derive(Default)]
pub(super) struct MemoryUsage(Arc<AtomicUsize>);

impl MemoryUsage {
    pub(super) fn get_bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    fn reserve(&self, bytes: usize) -> Reservation {
        self.0.fetch_add(bytes, Relaxed);
        Reservation { usage: Arc::clone(&self.0), bytes }
    }
}

struct Reservation {
    usage: Arc<AtomicUsize>,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.usage.fetch_sub(self.bytes, Relaxed);
    }
}

/// A message for several subscribers. Each copies it when reading, on its own thread.
pub(super) struct SharedMessage {
    message: Msg,
    _reservation: Reservation,
}

impl SharedMessage {
    pub(super) fn new(message: Msg, bytes: usize, usage: &MemoryUsage) -> Arc<Self> {
        Arc::new(Self { message, _reservation: usage.reserve(bytes + size_of::<Self>()) })
    }
}

pub(super) enum Entry {
    Owned(Notice),
    Shared(Arc<SharedMessage>),
}

impl Entry {
    fn into_notice(self) -> Notice {
        match self {
            Self::Owned(notice) => notice,
            Self::Shared(shared) => Notice::Message(shared.message.clone()),
        }
    }
}

#[derive(Default)]
struct Buffer {
    queue: Mutex<Queue>,
    reader: AtomicWaker,
}

/// The entries from one socket read. They cost one lock and one wake-up.
struct Batch {
    entries: Vec<Entry>,
    /// The size of the messages, shared or not.
    bytes: usize,
    _reservation: Reservation,
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<Batch>,
    entry_count: usize,
    bytes: usize,
    /// Entries older than the first batch were dropped.
    has_overflowed: bool,
    is_closed: bool,
}

impl Queue {
    /// Neither the oldest batch nor `batch` counts against the limits, so that a reader that keeps
    /// up does not lose a message that is larger than `MAX_BUFFER_BYTES`.
    fn push(&mut self, batch: Batch) {
        while self.batches.front().is_some_and(|oldest| {
            self.entry_count - oldest.entries.len() >= MAX_BUFFER_ENTRIES
                || self.bytes - oldest.bytes >= MAX_BUFFER_BYTES
        }) {
            self.drop_oldest();
        }
        self.entry_count += batch.entries.len();
        self.bytes += batch.bytes;
        self.batches.push_back(batch);
    }

    fn pop(&mut self) -> Option<Vec<Entry>> {
        let batch = self.batches.pop_front()?;
        self.entry_count -= batch.entries.len();
        self.bytes -= batch.bytes;
        Some(batch.entries)
    }

    fn drop_oldest(&mut self) {
        self.pop();
        self.has_overflowed = true;
    }
}

/// Never waits for the reader. Dropping it ends the stream.
pub(super) struct BufferSender {
    buffer: Weak<Buffer>,
    staged: Vec<Entry>,
    owned_bytes: usize,
    shared_bytes: usize,
}

impl BufferSender {
    pub(super) fn has_staged_entries(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Adds `entry`, whose message has the size `bytes`, to the next [`Self::flush`].
    #[inline]
    pub(super) fn stage(&mut self, entry: Entry, bytes: usize) {
        match entry {
            Entry::Owned(_) => self.owned_bytes += bytes,
            Entry::Shared(_) => self.shared_bytes += bytes,
        }
        self.staged.push(entry);
    }

    pub(super) fn flush(&mut self, usage: &MemoryUsage) {
        // Taken, so that an idle subscriber retains no allocation from a burst.
        let mut entries = mem::take(&mut self.staged);
        entries.shrink_to_fit();
        let owned_bytes = mem::take(&mut self.owned_bytes);
        let batch = Batch {
            bytes: owned_bytes + mem::take(&mut self.shared_bytes),
            _reservation: usage.reserve(owned_bytes + size_of_val(&entries[..])),
            entries,
        };
        self.update_queue(|queue| queue.push(batch));
    }

    /// Drops the oldest batches until the buffer uses at most `max_bytes`, or has one batch left.
    pub(super) fn truncate(&self, max_bytes: usize) {
        let Some(buffer) = self.buffer.upgrade() else { return };
        let mut queue = lock(&buffer.queue);
        while queue.batches.len() > 1
            && queue.bytes + queue.entry_count * size_of::<Entry>() > max_bytes
        {
            queue.drop_oldest();
        }
    }

    fn update_queue(&self, update: impl FnOnce(&mut Queue)) {
        if let Some(buffer) = self.buffer.upgrade() {
            update(&mut lock(&buffer.queue));
            buffer.reader.wake();
        }
    }
}

impl Drop for BufferSender {
    fn drop(&mut self) {
        self.update_queue(|queue| queue.is_closed = true);
    }
}

pub(super) struct BufferReceiver {
    buffer: Arc<Buffer>,
    batch: vec::IntoIter<Entry>,
}

impl BufferReceiver {
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Notice>> {
        if let Some(entry) = self.batch.next() {
            return Poll::Ready(Some(entry.into_notice()));
        }
        self.batch = vec::IntoIter::default();
        // A high message rate must not starve the reader's other tasks.
        let budget = ready!(coop::poll_proceed(cx));
        self.buffer.reader.register(cx.waker());
        let mut queue = lock(&self.buffer.queue);
        if mem::take(&mut queue.has_overflowed) {
            return Poll::Ready(Some(Notice::Gap));
        }
        self.batch = match queue.pop() {
            Some(entries) => entries.into_iter(),
            None if queue.is_closed => return Poll::Ready(None),
            None => return Poll::Pending,
        };
        drop(queue);
        budget.made_progress();
        Poll::Ready(self.batch.next().map(Entry::into_notice))
    }
}
