//! What a server's error means, and how much of it is safe to show.

use redis::ServerError;

/// An error that means "not executed, and it may work in a moment", when it is the whole reply
/// to a command that is not a script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TransientError {
    /// The node is no longer a master.
    ReadOnly,
    /// The node is loading, busy with a script, or lacks a required master link or replica.
    Unavailable,
    /// The node lacks the script.
    NoScript,
}

impl TransientError {
    pub(crate) fn from_reply(error: &ServerError) -> Option<Self> {
        let details = error.details().unwrap_or_default();
        let code = match details.strip_prefix("Transaction discarded because of: ") {
            Some(reason) => reason.trim_start_matches('-').split(' ').next()?,
            None => error.code(),
        };
        match code {
            "READONLY" => Some(Self::ReadOnly),
            "UNBLOCKED" if details.contains("instance state changed") => Some(Self::ReadOnly),
            // Redis 6.2 nests the error of a script's command.
            "ERR"
                if details.starts_with("Error running script")
                    && details.contains(": -READONLY ") =>
            {
                Some(Self::ReadOnly)
            }
            "NOSCRIPT" => Some(Self::NoScript),
            "LOADING" | "MASTERDOWN" | "NOREPLICAS" | "BUSY" => Some(Self::Unavailable),
            _ => None,
        }
    }
}

/// Servers quote arguments in their errors, with or without quotation marks, and a script's error
/// can be anything. So only phrases known to be the server's own are shown.
const KNOWN_PHRASES: &[&str] = &[
    "AUTH <password> called without any password configured",
    "Authentication required",
    "Can not run script with write flag on readonly replica",
    "Can't execute",
    "command not allowed when used memory",
    "Consumer Group name already exists",
    "DB index is out of range",
    "DISCARD without MULTI",
    "Error compiling script",
    "Error running script",
    "EXEC without MULTI",
    "Function not found",
    "hash value is not a",
    "increment or decrement would overflow",
    "index out of range",
    "invalid cursor",
    "invalid expire time",
    "Invalid stream ID",
    "invalid username-password pair or user is disabled",
    "is busy running a script",
    "is configured to save RDB snapshots",
    "is loading the dataset in memory",
    "is running in protected mode",
    "Link with MASTER is down",
    "max number of clients reached",
    "MULTI calls can not be nested",
    "No matching script",
    "No such key",
    "no such key",
    "No such master with that name",
    "Not enough good replicas to write",
    "Operation against a key holding the wrong kind of value",
    "permissions to access",
    "Protocol error",
    "string exceeds maximum allowed size",
    "syntax error",
    "timeout is negative",
    "Transaction discarded",
    "unknown command",
    "unknown subcommand",
    "value is not a valid float",
    "value is not an integer or out of range",
    "value is out of range",
    "You can't write against a read only replica",
];

/// The server's own error codes. A script's error can start with a key or value instead.
const CODES: &str = "ASK BUSY BUSYGROUP BUSYKEY CLUSTERDOWN CROSSSLOT DENIED ERR EXECABORT \
                     INVALIDOBJ IOERR LOADING MASTERDOWN MISCONF MOVED NOAUTH NOGROUP NOPERM \
                     NOPROTO NOREPLICAS NOSCRIPT NOTBUSY OOM READONLY REDIRECT TRYAGAIN UNBLOCKED \
                     UNKILLABLE WRONGPASS WRONGTYPE";

/// Phrases that the server follows with `'name' command`.
const COMMAND_PHRASES: &[&str] = &["wrong number of arguments for", "no permissions to run the"];

/// Whether the text after the code of `error` contains `phrase`.
pub(crate) fn contains_phrase(error: &ServerError, phrase: &str) -> bool {
    error.details().is_some_and(|details| details.contains(phrase))
}

/// The server's own phrase that `error` contains. A script's custom error contains none.
pub(crate) fn find_known_phrase(error: &ServerError) -> Option<&'static str> {
    let details = error.details()?;
    KNOWN_PHRASES.iter().copied().find(|phrase| details.contains(phrase))
}

/// The code of `error`, if it is one of the server's own.
pub(crate) fn find_known_code(error: &ServerError) -> Option<&'static str> {
    CODES.split(' ').find(|code| *code == error.code())
}

/// Whether the command is denied by an ACL whatever its keys, or renamed.
pub(crate) fn is_command_unavailable(error: &ServerError) -> bool {
    let details = error.details().unwrap_or_default();
    details.contains("no permissions to run the") || details.starts_with("unknown command")
}

/// The server's error, less anything that could be a password, key or value.
pub(crate) fn redact_server_error(error: &ServerError) -> String {
    let code = find_known_code(error).unwrap_or("with an error");
    let details = error.details().unwrap_or_default();
    let about_command = COMMAND_PHRASES.iter().find_map(|phrase| {
        let (name, _) =
            details.split_once(phrase)?.1.strip_prefix(" '")?.split_once("' command")?;
        Some(format!("{code}: {phrase} {name:?} command"))
    });
    about_command.unwrap_or_else(|| match find_known_phrase(error) {
        Some(phrase) => format!("{code}: {phrase}"),
        None => format!("{code} (`Error::server_message` has its text, which may quote data)"),
    })
}
