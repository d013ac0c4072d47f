//! One command or pipeline, encoded and classified.

use std::{hash::BuildHasher, time::Duration};

use redis::{Arg, Cmd, Pipeline};

use super::{
    Cost, CursorNodeId, Encoded, PayloadFlags, Shape, StreamStart, special::SpecialCommands,
};
use crate::{
    command::{Command, Commands, Handling, KeyCoverage, SessionCommand, Spec, TimeUnit},
    error::{Error, ErrorKind},
};

/// A block time of zero is unlimited, and Redis 6.2 truncates 0.001 seconds or less to zero.
const MIN_BLOCK_TIME: Duration = Duration::from_millis(10);

/// A longer pipeline is not known to be cheap, whatever its commands.
const MAX_CHEAP_COMMAND_COUNT: usize = 1000;

/// One command or one pipeline, ready for a socket.
#[derive(Clone)]
pub(crate) struct Payload {
    pub(crate) bytes: Encoded,
    /// Also the number of replies.
    pub(crate) command_count: usize,
    pub(crate) flags: PayloadFlags,
    pub(crate) shape: Shape,
    /// Absent from ordinary commands, which keeps a payload cheap to move.
    pub(super) special: Option<Box<SpecialCommands>>,
}

#[derive(Clone, Copy)]
pub(crate) struct KeyHash(pub(crate) u64);

impl KeyHash {
    #[inline]
    pub(crate) fn from_key(key: &[u8]) -> Self {
        Self(foldhash::quality::FixedState::default().hash_one(key))
    }
}

impl Payload {
    pub(super) const TRANSACTION_COMMANDS: [SessionCommand; 2] =
        [SessionCommand::Multi, SessionCommand::Exec];

    #[inline]
    pub(super) fn from_cmd(cmd: &Cmd, shape: Shape) -> Result<Self, Error> {
        let bytes = Encoded::from_cmd(cmd);
        match classify_ordinary([cmd]) {
            Some(flags) => Ok(Self { bytes, command_count: 1, flags, shape, special: None }),
            None => Self::parse(bytes, shape),
        }
    }

    pub(super) fn from_pipeline(pipeline: &Pipeline, shape: Shape) -> Result<Self, Error> {
        let bytes = pipeline.get_packed_pipeline().into();
        let Some(mut flags) =
            classify_ordinary(pipeline.cmd_iter()).filter(|_| !pipeline.is_empty())
        else {
            return Self::parse(bytes, shape);
        };
        flags.is_transaction = pipeline.is_transaction();
        let command_count = pipeline.len() + if flags.is_transaction { 2 } else { 0 };
        Ok(Self { bytes, command_count, flags, shape, special: None })
    }

    /// Classifies commands that are already encoded.
    pub(super) fn parse(bytes: Encoded, shape: Shape) -> Result<Self, Error> {
        let mut flags = PayloadFlags::default();
        let mut special = None::<Box<SpecialCommands>>;
        let (mut command_count, mut boundaries) = (0, [None; 2]);
        let mut has_short_block_time = false;
        for command in Commands(&bytes) {
            let command = command.map_err(|_| build_malformed_command_error())?;
            let mut session = None;
            if command.spec().needs_parsing()
                && let Some(found) = command.parse_handling()
            {
                let special = special.get_or_insert_default();
                special.add(command_count, found)?;
                if let Handling::Blocking { limit, unit, .. } = found {
                    has_short_block_time |=
                        unit == TimeUnit::Seconds && limit.is_some_and(|it| it < MIN_BLOCK_TIME);
                    if command.iter_relative_streams().next().is_some() {
                        special.stream_start = StreamStart::Relative;
                    }
                }
                session = if let Handling::Session(it) = found { Some(it) } else { None };
            }
            if session.is_none() {
                flags.add(command.spec());
            }
            boundaries = [if command_count == 0 { session } else { boundaries[0] }, session];
            command_count += 1;
        }
        if command_count != 1 && !shape.is_pipeline() {
            return Err(build_malformed_command_error());
        }
        if let Some(special) = &mut special {
            flags.is_transaction = special.session.len() == 2
                && boundaries == [Some(SessionCommand::Multi), Some(SessionCommand::Exec)];
            if flags.is_transaction {
                // Inside a transaction, blocking commands return at once.
                (special.block_time, special.stream_start) = (None, StreamStart::Absolute);
            } else if special.session.contains(&SessionCommand::Exec) {
                // It runs whatever earlier calls have queued.
                flags.is_opaque = true;
            }
        }
        let mut payload = Self { bytes, command_count, flags, shape, special };
        if payload.cursor_node().is_some() {
            payload.bytes = payload.remove_cursor_node_ids().into();
        }
        if has_short_block_time {
            payload.bytes = payload.shorten_block_time(Duration::ZERO).into();
        }
        Ok(payload)
    }

    fn remove_cursor_node_ids(&self) -> Vec<u8> {
        self.replace_arguments(|handling| {
            let Handling::Scan { argument, cursor } = handling else { return None };
            Some((argument, CursorNodeId::split_cursor(cursor).1.to_string()))
        })
    }

    /// The encoded commands, with `elapsed` taken off their block times.
    pub(crate) fn shorten_block_time(&self, mut elapsed: Duration) -> Vec<u8> {
        self.replace_arguments(|handling| {
            let Handling::Blocking { limit: Some(limit), argument, unit } = handling else {
                return None;
            };
            let remaining = limit.saturating_sub(elapsed).max(MIN_BLOCK_TIME);
            elapsed = elapsed.saturating_sub(limit);
            Some(match unit {
                TimeUnit::Seconds => (argument, format!("{:.3}", remaining.as_secs_f64())),
                TimeUnit::Milliseconds => (argument, remaining.as_millis().to_string()),
            })
        })
    }

    /// Replaces one argument in each command for which `replace` gives an index and a value.
    fn replace_arguments(
        &self,
        mut replace: impl FnMut(Handling<'_>) -> Option<(usize, String)>,
    ) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes.len());
        for command in self.commands() {
            match command.parse_handling().and_then(&mut replace) {
                Some((index, value)) => {
                    command.write_with_argument(index, value.as_bytes(), &mut bytes)
                }
                None => bytes.extend_from_slice(command.packed()),
            }
        }
        bytes
    }

    pub(crate) fn commands(&self) -> impl Iterator<Item = Command<'_>> {
        let mut lookups = self.special.as_ref().map_or(&[][..], |special| &special.lookups);
        Commands(&self.bytes).flatten().enumerate().map(move |(index, command)| match lookups {
            [(lookup_index, lookup), rest @ ..] if *lookup_index == index => {
                lookups = rest;
                lookup.get_definition().map_or(command, |it| command.with_definition(it))
            }
            _ => command,
        })
    }

    /// Calls `visit` for each key that the commands name. Keys are hashed only on demand, because
    /// most reads are routed without them.
    pub(crate) fn hash_keys(&self, mut visit: impl FnMut(KeyHash)) -> KeyCoverage {
        let mut coverage = KeyCoverage::Complete;
        for command in self.commands() {
            let keys = match command.parse_handling() {
                Some(Handling::Session(SessionCommand::Exec)) if !self.flags.is_transaction => {
                    KeyCoverage::Partial
                }
                Some(Handling::Session(_)) => KeyCoverage::Complete,
                _ => command.visit_keys(|key| visit(KeyHash::from_key(key))),
            };
            if keys == KeyCoverage::Partial {
                coverage = keys;
            }
        }
        coverage
    }

    pub(crate) fn get_cost(&self) -> Cost {
        let is_long = self.command_count > MAX_CHEAP_COMMAND_COUNT;
        self.flags.cost.max(if is_long { Cost::PerKey } else { Cost::Constant })
    }

    /// Whether it needs nothing of its connection but a reply to each command.
    #[inline]
    pub(crate) fn is_ordinary(&self) -> bool {
        self.special.is_none()
    }

    /// The name of the first command that satisfies `predicate`, for an error message.
    pub(crate) fn find_name(&self, predicate: impl Fn(&Command<'_>) -> bool) -> &'static str {
        self.commands().find(predicate).map_or("the command", |command| command.name())
    }
}

/// Classifies commands by name alone. `None` if one of them needs its arguments parsed.
#[inline]
fn classify_ordinary<'a>(commands: impl IntoIterator<Item = &'a Cmd>) -> Option<PayloadFlags> {
    let mut flags = PayloadFlags::default();
    for cmd in commands {
        let mut arguments = cmd.args_iter().map(|argument| match argument {
            Arg::Simple(bytes) => bytes,
            _ => &[],
        });
        let spec = Spec::find(arguments.next()?, || arguments.next());
        if spec.needs_parsing() {
            return None;
        }
        flags.add(spec);
    }
    Some(flags)
}

fn build_malformed_command_error() -> Error {
    Error::new(ErrorKind::Unsupported, "a command is empty, or is not a RESP array of strings")
}
