//! The scripts that this client has loaded, so that it can load them wherever they next run.
//!
//! `redis::Script` answers `NOSCRIPT` with a load and a retry, which a failover or a replica
//! would send to different nodes. From Redis 7 on, a load is not replicated.

use std::collections::HashMap;

use arc_swap::ArcSwap;
use bytes::Bytes;

/// Past either limit the cache is cleared: such an app generates its scripts.
pub(super) const MAX_SCRIPT_COUNT: usize = 1024;
const MAX_BYTES: usize = 16 << 20;

/// A SHA-1 digest in lower-case hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ScriptDigest([u8; 40]);

impl ScriptDigest {
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let mut digest: [u8; 40] = text.try_into().ok()?;
        digest.make_ascii_lowercase();
        Some(Self(digest))
    }
}

/// The encoded `SCRIPT LOAD` of each script.
#[derive(Default)]
pub(crate) struct ScriptCache(ArcSwap<HashMap<ScriptDigest, Bytes>>);

impl ScriptCache {
    pub(crate) fn insert(&self, source: &[u8]) {
        let Ok(source) = str::from_utf8(source) else { return };
        let digest = ScriptDigest::parse(redis::Script::new(source).get_hash().as_bytes());
        let Some(digest) = digest.filter(|it| !self.0.load().contains_key(it)) else { return };
        let load = Bytes::from(redis::cmd("SCRIPT").arg("LOAD").arg(source).get_packed_command());
        self.0.rcu(|loads| {
            let total_bytes = loads.values().map(Bytes::len).sum::<usize>() + load.len();
            let has_capacity = loads.len() < MAX_SCRIPT_COUNT && total_bytes <= MAX_BYTES;
            let mut loads = if has_capacity { HashMap::clone(loads) } else { HashMap::new() };
            loads.insert(digest, load.clone());
            loads
        });
    }

    pub(super) fn get_load_command(&self, digest: ScriptDigest) -> Option<Bytes> {
        self.0.load().get(&digest).cloned()
    }
}
