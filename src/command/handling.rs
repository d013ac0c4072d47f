//! The commands that need more than one reply from any shared connection.

use std::time::Duration;

use super::{Command, keys::is_keyword};
use crate::resp::parse;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handling<'a> {
    /// It blocks its connection until there is data, or for `limit`. `None` is unlimited.
    Blocking {
        limit: Option<Duration>,
        argument: usize,
        unit: TimeUnit,
    },
    /// A blocking command whose timeout is not a number of zero or more. The server rejects most
    /// such values, but rounds `-0.0004` to 0, which is unlimited.
    InvalidTimeout,
    /// It blocks its connection until that connection's earlier writes are replicated or persisted.
    ReplicationWait {
        limit: Option<Duration>,
    },
    /// Its cursor is valid only on the server that issued it.
    Scan {
        argument: usize,
        cursor: u64,
    },
    /// `SCRIPT LOAD`, with the script.
    ScriptLoad(&'a [u8]),
    /// `EVALSHA` or `EVALSHA_RO`.
    ScriptByDigest {
        sha: &'a [u8],
    },
    /// `SCRIPT KILL` or `FUNCTION KILL`, which must reach a busy server.
    Kill,
    Session(SessionCommand),
}

/// How a blocking command's timeout is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TimeUnit {
    Seconds,
    Milliseconds,
}

/// A command that changes the state of its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SessionCommand {
    Watch,
    Unwatch,
    Multi,
    Exec,
    Discard,
    /// Allowed on a leased connection, which is then not reused.
    Configure,
    Subscribe,
    /// After it, there is no longer one reply for each command.
    ChangeReplyMode,
}

/// How to derive a [`Handling`] from a command's arguments.
#[derive(Clone, Copy)]
pub(super) enum HandlingRule {
    TimeoutFirst,
    TimeoutLast,
    BlockOption,
    ReplicationWait,
    CursorAt(u8),
    ScriptLoad,
    ScriptByDigest,
    Kill,
    Hello,
    Session(SessionCommand),
}

impl HandlingRule {
    #[rustfmt::skip]
    pub(super) const fn select(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"BLMPOP" | b"BZMPOP" => Self::TimeoutFirst,
            b"BLPOP" | b"BRPOP" | b"BLMOVE" | b"BRPOPLPUSH" | b"BZPOPMIN" | b"BZPOPMAX" => {
                Self::TimeoutLast
            }
            b"XREAD" | b"XREADGROUP" => Self::BlockOption,
            b"WAIT" | b"WAITAOF" => Self::ReplicationWait,
            b"SCAN" => Self::CursorAt(1),
            b"HSCAN" | b"SSCAN" | b"ZSCAN" => Self::CursorAt(2),
            b"SCRIPT LOAD" => Self::ScriptLoad,
            b"EVALSHA" | b"EVALSHA_RO" => Self::ScriptByDigest,
            b"SCRIPT KILL" | b"FUNCTION KILL" => Self::Kill,
            b"HELLO" => Self::Hello,
            b"WATCH" => Self::Session(SessionCommand::Watch),
            b"UNWATCH" => Self::Session(SessionCommand::Unwatch),
            b"MULTI" => Self::Session(SessionCommand::Multi),
            b"EXEC" => Self::Session(SessionCommand::Exec),
            b"DISCARD" => Self::Session(SessionCommand::Discard),
            b"SELECT" | b"AUTH" | b"RESET" | b"QUIT" | b"READONLY" | b"READWRITE" | b"ASKING"
            | b"CLIENT SETNAME" | b"CLIENT SETINFO" | b"CLIENT TRACKING" | b"CLIENT CACHING"
            | b"CLIENT NO-EVICT" | b"CLIENT NO-TOUCH" | b"CLIENT CAPA"
            | b"CLIENT IMPORT-SOURCE" => Self::Session(SessionCommand::Configure),
            b"SUBSCRIBE" | b"PSUBSCRIBE" | b"SSUBSCRIBE" | b"UNSUBSCRIBE" | b"PUNSUBSCRIBE"
            | b"SUNSUBSCRIBE" => Self::Session(SessionCommand::Subscribe),
            b"MONITOR" | b"CLIENT REPLY" | b"SYNC" | b"PSYNC" | b"REPLCONF" | b"SCRIPT DEBUG"
            | b"CLUSTER SYNCSLOTS" => Self::Session(SessionCommand::ChangeReplyMode),
            _ => return None,
        })
    }
}

impl<'a> Command<'a> {
    /// `None` also for arguments that the server will refuse at once.
    #[inline]
    pub(crate) fn parse_handling(&self) -> Option<Handling<'a>> {
        self.apply_rule(self.spec.handling?)
    }

    fn apply_rule(&self, rule: HandlingRule) -> Option<Handling<'a>> {
        let last = (self.argument_count - 1).max(1);
        match rule {
            HandlingRule::TimeoutFirst => self.parse_blocking(1, TimeUnit::Seconds),
            HandlingRule::TimeoutLast => self.parse_blocking(last, TimeUnit::Seconds),
            HandlingRule::BlockOption => {
                let options = self
                    .iter_stream_options()
                    .take_while(|(_, argument)| !is_keyword(argument, "STREAMS"));
                let (keyword, _) =
                    options.filter(|(_, argument)| is_keyword(argument, "BLOCK")).last()?;
                self.parse_blocking(keyword + 1, TimeUnit::Milliseconds)
            }
            HandlingRule::ReplicationWait => Some(Handling::ReplicationWait {
                limit: self.parse_timeout(last, TimeUnit::Milliseconds)?,
            }),
            HandlingRule::CursorAt(at) => {
                let argument = at.into();
                Some(Handling::Scan { argument, cursor: parse(self.get_argument(argument)?)? })
            }
            HandlingRule::ScriptLoad => self.get_argument(2).map(Handling::ScriptLoad),
            HandlingRule::ScriptByDigest => {
                self.get_argument(1).map(|sha| Handling::ScriptByDigest { sha })
            }
            HandlingRule::Kill => Some(Handling::Kill),
            // With no arguments it only describes the connection.
            HandlingRule::Hello => {
                (self.argument_count > 1).then_some(Handling::Session(SessionCommand::Configure))
            }
            HandlingRule::Session(session) => Some(Handling::Session(session)),
        }
    }

    fn parse_blocking(&self, argument: usize, unit: TimeUnit) -> Option<Handling<'a>> {
        let limit = self.parse_timeout(argument, unit);
        Some(limit.map_or(Handling::InvalidTimeout, |limit| Handling::Blocking {
            limit,
            argument,
            unit,
        }))
    }

    /// The outer `None` is for a malformed timeout, the inner for zero, which means unlimited.
    fn parse_timeout(&self, argument: usize, unit: TimeUnit) -> Option<Option<Duration>> {
        let text = self.get_argument(argument)?;
        let limit = match unit {
            TimeUnit::Milliseconds => Duration::from_millis(parse(text)?),
            TimeUnit::Seconds => match parse(text)? {
                0.0 => Duration::ZERO,
                // A positive value must not become zero.
                seconds => Duration::try_from_secs_f64(seconds).ok()?.max(Duration::from_millis(1)),
            },
        };
        Some((!limit.is_zero()).then_some(limit))
    }
}
