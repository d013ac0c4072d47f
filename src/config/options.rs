//! The settings that can differ from call to call.

use std::time::Duration;

use super::idempotency::{CompactDuration, Digest};

/// Settings for one message or one handle.
///
/// What a message leaves unset comes from the handle, then from the [`Config`](crate::Config).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Option<Duration>,
    pub(crate) read_from: Option<ReadFrom>,
    pub(crate) consistency: Option<Consistency>,
    pub(crate) durability: Option<Durability>,
    pub(crate) idempotent: Option<bool>,
    pub(crate) cache: Option<bool>,
    pub(crate) declares_all_keys: bool,
    pub(crate) exactly_once: Option<bool>,
    pub(crate) idempotency_key: Option<Digest>,
    pub(crate) idempotency_ttl: Option<CompactDuration>,
}

impl Options {
    /// Options that change nothing.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Bounds the whole call, including any wait for a master. A blocking command adds its own
    /// block time.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Chooses where reads go. On a handle, it also splits calls made through the redis crate's
    /// traits into reads and writes.
    pub fn read_from(mut self, read_from: ReadFrom) -> Self {
        self.read_from = Some(read_from);
        self
    }

    /// Chooses whether reads must see acknowledged writes.
    pub fn consistency(mut self, consistency: Consistency) -> Self {
        self.consistency = Some(consistency);
        self
    }

    /// Chooses which nodes must have a write before it is acknowledged.
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = Some(durability.normalize());
        self
    }

    /// Declares that executing a write twice does no harm, so that it is resent when a disconnect
    /// or a failover leaves its outcome unknown. Off by default.
    pub fn idempotent(mut self, idempotent: bool) -> Self {
        self.idempotent = Some(idempotent);
        self
    }

    /// Executes a write at most once per `key`, across processes, retries and failovers. A repeat
    /// returns the first reply, and the client resends after an unknown outcome until the timeout.
    /// A command of 1 MiB or more is an exception: it fails at its second disconnect.
    ///
    /// The same key with a different command fails as
    /// [`IdempotencyConflict`](crate::ErrorKind::IdempotencyConflict), so a key on a handle covers
    /// one command or pipeline. Reads ignore it. Scripts and blocking commands are refused as
    /// [`Unsupported`](crate::ErrorKind::Unsupported), and an empty key is a `Config` error.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.idempotency_key = Some(Digest::compute(key.into().as_bytes()));
        self
    }

    /// How long an [`idempotency_key`](Self::idempotency_key) is remembered, from the execution of
    /// its write. Defaults to 24 hours. Zero is a `Config` error.
    pub fn idempotency_ttl(mut self, ttl: Duration) -> Self {
        self.idempotency_ttl = Some(ttl.into());
        self
    }

    /// Gives each write that has no [`idempotency_key`](Self::idempotency_key) a generated one,
    /// which is kept until the call's timeout. The server refuses an attempt that arrives later.
    ///
    /// Off by default. `false` also overrides the handle's `idempotency_key`.
    pub fn exactly_once(mut self, exactly_once: bool) -> Self {
        self.exactly_once = Some(exactly_once);
        self
    }

    /// With `false`, reads neither use nor fill the client-side cache. Writes still invalidate it.
    /// Without [`cache_ttl`](crate::Config::cache_ttl) there is no cache, and this has no effect.
    pub fn cache(mut self, cache: bool) -> Self {
        self.cache = Some(cache);
        self
    }

    /// Declares that a script writes only its `KEYS`, so that the client-side cache keeps serving
    /// other keys after it. It has no effect on a pipeline.
    pub fn declare_all_keys(mut self) -> Self {
        self.declares_all_keys = true;
        self
    }

    /// Whether writes have an idempotency key, given or generated.
    #[inline]
    pub(crate) fn deduplicates_writes(&self) -> bool {
        self.idempotency_key.is_some() | (self.exactly_once == Some(true))
    }

    /// Fills what is unset here from `fallback`.
    #[inline]
    pub(crate) fn or(self, fallback: &Self) -> Self {
        let fallback_key = fallback.idempotency_key.filter(|_| self.exactly_once != Some(false));
        Self {
            timeout: self.timeout.or(fallback.timeout),
            read_from: self.read_from.or(fallback.read_from),
            consistency: self.consistency.or(fallback.consistency),
            durability: self.durability.or(fallback.durability),
            idempotent: self.idempotent.or(fallback.idempotent),
            cache: self.cache.or(fallback.cache),
            declares_all_keys: self.declares_all_keys | fallback.declares_all_keys,
            exactly_once: self.exactly_once.or(fallback.exactly_once),
            idempotency_key: self.idempotency_key.or(fallback_key),
            idempotency_ttl: self.idempotency_ttl.or(fallback.idempotency_ttl),
        }
    }
}

/// Where reads go. Every policy picks only among replicas that are fresh enough for the read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReadFrom {
    /// The less busy of two random replicas, else the master.
    #[default]
    Replicas,
    /// Any replica with equal chance, else the master.
    Random,
    /// The replica with the shortest round trip, else the master.
    Nearest,
    /// As [`Replicas`](Self::Replicas), but a read waits for a replica rather than use the master.
    ReplicasOnly,
    /// Always the master.
    Master,
}

/// Whether reads must see acknowledged writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consistency {
    /// A read sees every write acknowledged to this client, and every write acknowledged under
    /// [`Durability::InSync`] to any process with the same `max_lag`. It also follows the
    /// non-blocking writes that its own task has sent without awaiting them.
    #[default]
    ReadYourWrites,
    /// A read takes any replica within `max_lag`, including one with `replica-priority 0`, and is
    /// not held by a failover's write pause. A write moves no later read to the master.
    Eventual,
}

/// Which nodes must have a write before it is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Durability {
    /// The master and every replica that is within `max_lag` of it, except those with
    /// `replica-priority 0`. With no such replica, the master alone.
    ///
    /// The write survives the promotion of any of them. It costs one replication round trip per
    /// batch of writes, and needs the grants `+info +wait +publish &__durability__`.
    #[default]
    InSync,
    /// The master alone. A failover loses what it had not replicated.
    Master,
    /// The master and this many replicas. Sentinel may promote another, which lacks the write.
    Replicas(u16),
    /// The master and every linked replica, of which there must be at least one.
    All,
}

impl Durability {
    /// Maps `Replicas(0)` to the equivalent `Master`.
    pub(super) fn normalize(self) -> Self {
        if self == Self::Replicas(0) { Self::Master } else { self }
    }
}
