//! The private parsers, for the targets in `fuzz/`. It exists only under `cargo fuzz`.

use redis::Value;

use crate::sentinel::SentinelEvent;

/// The complete replies in `chunks`, read one after another, or `None` if they are invalid.
pub fn decode<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Option<Vec<Value>> {
    crate::resp::decode(chunks).ok()
}

/// Whether this is an event about `master_name`.
pub fn is_sentinel_event(channel: &str, payload: &str, master_name: &str) -> bool {
    SentinelEvent::parse(channel, payload, master_name).is_some()
}
