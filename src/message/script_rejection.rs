//! Whether an error reply to a script proves that the script changed nothing.
//!
//! A server checks its state before a script starts, and again before the script's first write
//! (`scriptVerifyWriteCommandAllow` in script.c), but never after a write. So these errors rule out
//! a write if the server raised them. A script can raise the same text itself, so its source must
//! be known, and neither the source nor the arguments may contain the error code.

use bytes::Bytes;
use memchr::memmem;
use redis::ServerError;

use crate::command::{Command, Handling};

/// Each error code, a part of the server's message, and whether the script may have started.
const REJECTIONS: &[(&str, &str, bool)] = &[
    ("NOREPLICAS", "Not enough good replicas to write", true),
    ("READONLY", "You can't write against a read only replica", true),
    ("READONLY", "Can not run script with write flag on readonly replica", false),
    ("LOADING", "is loading the dataset in memory", false),
    ("BUSY", "is busy running a", false),
    ("MASTERDOWN", "Link with MASTER is down", false),
];

/// `find_source` returns bytes that contain the source of the script with the given digest.
pub(super) fn is_rejected_before_writing(
    script: &Command<'_>,
    error: &ServerError,
    find_source: impl Fn(&[u8]) -> Option<Bytes>,
) -> bool {
    let details = error.details().unwrap_or_default();
    // Redis 6.2 nests the code in an `ERR`.
    let has_code = |code| error.code() == code || details.contains(&format!(": -{code} "));
    let rejection =
        REJECTIONS.iter().find(|(code, text, _)| has_code(*code) && details.contains(text));
    let Some(&(code, _, may_have_started)) = rejection else { return false };

    let cached_source;
    let source = match script.parse_handling() {
        Some(Handling::ScriptByDigest { sha }) => {
            cached_source = find_source(sha);
            cached_source.as_deref()
        }
        _ if script.name().starts_with("EVAL") => script.get_argument(1),
        _ => None,
    };
    let contains = |bytes: &[u8], text: &str| memmem::find(bytes, text.as_bytes()).is_some();
    source.is_some_and(|source| {
        // `PUBLISH` is not a write, so it can precede the rejected one.
        let may_have_published =
            may_have_started && contains(&source.to_ascii_lowercase(), "publish");
        !contains(source, code) && !contains(script.packed(), code) && !may_have_published
    })
}
