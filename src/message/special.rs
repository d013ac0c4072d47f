//! The commands of a payload that need more than a reply from a shared connection.

use std::{sync::Arc, time::Duration};

use super::{CursorNodeId, Envelope, Payload, StreamStart};
use crate::{
    command::{Commands, Effect, Handling, Lookup, SessionCommand},
    config::{Consistency, ReadFrom},
    error::{Error, ErrorKind},
};

#[derive(Clone, Default)]
pub(super) struct SpecialCommands {
    pub(super) session: Vec<SessionCommand>,
    pub(super) block_time: Option<BlockTime>,
    /// The indexes of the commands that reply with a cursor.
    pub(super) scan_indexes: Vec<usize>,
    pub(super) cursor_node: Option<CursorNodeId>,
    pub(super) loads_script: bool,
    pub(super) envelope: Option<Box<Envelope>>,
    pub(super) has_kill: bool,
    pub(super) stream_start: StreamStart,
    /// The index and the lookup of each command that the table lacks, in ascending order.
    pub(super) lookups: Vec<(usize, Arc<Lookup>)>,
    pub(super) is_provisional: bool,
    /// The options of a provisional write, in case it turns out to be a read for a replica.
    pub(super) replica_read_options: Option<(ReadFrom, Consistency)>,
}

/// How long the server may block before it replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockTime {
    Limited(Duration),
    Unlimited,
}

impl SpecialCommands {
    pub(super) fn add(&mut self, index: usize, handling: Handling<'_>) -> Result<(), Error> {
        match handling {
            Handling::Session(session) => self.session.push(session),
            Handling::Blocking { limit, .. } | Handling::ReplicationWait { limit } => {
                let earlier = self.block_time.unwrap_or(BlockTime::Limited(Duration::ZERO));
                self.block_time = Some(match (earlier, limit) {
                    (BlockTime::Limited(sum), Some(limit)) => {
                        BlockTime::Limited(sum.saturating_add(limit))
                    }
                    _ => BlockTime::Unlimited,
                });
            }
            Handling::InvalidTimeout => {
                let cause = "a blocking command's timeout is missing, negative or not a number";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            Handling::Scan { cursor, .. } => {
                self.scan_indexes.push(index);
                let (node, _) = CursorNodeId::split_cursor(cursor);
                if cursor != 0 && self.cursor_node.replace(node).is_some_and(|it| it != node) {
                    let cause = "the pipeline continues cursors of different servers: \
                                 start them in one pipeline, or send them separately";
                    return Err(Error::new(ErrorKind::Unsupported, cause));
                }
            }
            Handling::ScriptLoad(_) => self.loads_script = true,
            Handling::Kill => self.has_kill = true,
            Handling::ScriptByDigest { .. } => {}
        }
        Ok(())
    }
}

impl Payload {
    /// The commands that change the state of their connection, in order.
    pub(crate) fn session_commands(&self) -> &[SessionCommand] {
        match &self.special {
            Some(special) => &special.session,
            None if self.flags.is_transaction => &Self::TRANSACTION_COMMANDS,
            None => &[],
        }
    }

    /// Whether it leaves its connection inside `MULTI`.
    #[inline]
    pub(crate) fn starts_multi(&self) -> bool {
        self.special.as_ref().is_some_and(|it| it.session.last() == Some(&SessionCommand::Multi))
    }

    /// Whether a command that may write precedes its last `MULTI`.
    pub(crate) fn writes_before_last_multi(&self) -> bool {
        let mut has_written = false;
        self.commands().any(|command| match command.parse_handling() {
            Some(Handling::Session(SessionCommand::Multi)) => has_written,
            Some(Handling::Session(session)) => {
                has_written |= session == SessionCommand::Exec;
                false
            }
            _ => {
                has_written |= matches!(command.effect(), Effect::Write | Effect::Unknown);
                false
            }
        })
    }

    #[inline]
    pub(crate) fn block_time(&self) -> Option<BlockTime> {
        self.special.as_ref()?.block_time
    }

    /// Whether it is one `SCRIPT KILL` or `FUNCTION KILL`, outside a pipeline.
    pub(crate) fn is_kill(&self) -> bool {
        !self.shape.is_pipeline() && self.special.as_ref().is_some_and(|it| it.has_kill)
    }

    /// The only server that can continue its cursors.
    #[inline]
    pub(crate) fn cursor_node(&self) -> Option<CursorNodeId> {
        self.special.as_ref()?.cursor_node
    }

    /// Whether it only continues cursors, which promise only the keys present at their start.
    pub(crate) fn only_continues_cursors(&self) -> bool {
        self.special.as_ref().is_some_and(|special| {
            special.cursor_node.is_some() && special.scan_indexes.len() == self.command_count
        })
    }

    /// The source of each `SCRIPT LOAD`.
    pub(crate) fn loaded_scripts(&self) -> impl Iterator<Item = &[u8]> {
        let has_any = self.special.as_ref().is_some_and(|special| special.loads_script);
        self.iter_handlings(has_any).filter_map(|handling| match handling {
            Handling::ScriptLoad(source) => Some(source),
            _ => None,
        })
    }

    /// The SHA-1 digest of each `EVALSHA`.
    pub(crate) fn script_digests(&self) -> impl Iterator<Item = &[u8]> {
        self.iter_handlings(self.flags.has_script).filter_map(|handling| match handling {
            Handling::ScriptByDigest { sha } => Some(sha),
            _ => None,
        })
    }

    fn iter_handlings(&self, has_any: bool) -> impl Iterator<Item = Handling<'_>> {
        let bytes = if has_any { &*self.bytes } else { &[] };
        Commands(bytes).flatten().filter_map(|command| command.parse_handling())
    }
}
