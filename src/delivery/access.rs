//! Whether a request is a read or a write, and which connections may carry it.

use crate::{
    command::{Effect, Handling, SessionCommand},
    config::{Config, Consistency::Eventual, Deployment, Durability, Options, ReadFrom},
    error::{Error, ErrorKind},
    message::{Intent, Payload},
    routing::{ReadCriteria, UnackedWrite},
};

#[derive(Clone, Copy)]
pub(crate) enum Access {
    /// Any node that meets the criteria may answer it, more than once.
    Read(ReadCriteria),
    /// A read that follows its own task's unacknowledged writes, on their connection.
    OrderedRead(ReadCriteria, Durability),
    /// It executes on the master, in order.
    Write(WritePolicy),
}

#[derive(Clone, Copy)]
pub(crate) struct WritePolicy {
    pub(crate) durability: Durability,
    /// It may be resent after an unknown outcome.
    pub(crate) is_idempotent: bool,
    /// Later reads of this client must see it.
    pub(crate) tracks_keys: bool,
    /// Its scripts write only their `KEYS`.
    pub(crate) declares_all_keys: bool,
    pub(crate) unacked: Option<UnackedWrite>,
}

/// Who uses a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConnectionMode {
    /// Many callers, pipelined.
    Shared,
    /// One blocking command at a time.
    Blocking,
    /// One borrower, who may change its state. It never reconnects.
    Leased,
}

impl Access {
    /// Decides by the command table and the options alone.
    #[inline(always)]
    pub(crate) fn classify(
        payload: &Payload,
        intent: Intent,
        options: &Options,
        config: &Config,
    ) -> Result<Self, Error> {
        let flags = payload.flags;
        let configured = match config.deployment {
            Deployment::Sentinel { .. } => config.resolve_read_from(options),
            // So that production settings work on a single development server.
            Deployment::Standalone(_) => Some(ReadFrom::Master),
        };
        let read_from = match intent {
            Intent::Read if flags.writes => return Err(build_write_in_read_error(payload)),
            Intent::Read if !flags.has_side_effect => Some(configured.unwrap_or_default()),
            Intent::Undeclared if flags.is_read_only() && !payload.starts_multi() => {
                Some(configured.filter(|_| flags.reads).unwrap_or(ReadFrom::Master))
            }
            Intent::Read | Intent::Write | Intent::Undeclared => None,
        };
        let consistency = config.resolve_consistency(options);
        Ok(match read_from {
            Some(read_from) => {
                let consistency =
                    if payload.only_continues_cursors() { Eventual } else { consistency };
                let mut criteria = ReadCriteria::new(read_from, consistency);
                criteria.cursor_node = payload.cursor_node();
                Self::Read(criteria)
            }
            None => Self::Write(WritePolicy {
                durability: config.resolve_durability(options),
                is_idempotent: flags.is_read_only() || options.idempotent == Some(true),
                tracks_keys: consistency != Eventual && flags.may_write(),
                declares_all_keys: options.declares_all_keys,
                unacked: None,
            }),
        })
    }

    #[inline]
    pub(crate) fn write_policy(&self) -> Option<&WritePolicy> {
        match self {
            Self::Write(policy) => Some(policy),
            Self::Read(_) | Self::OrderedRead(..) => None,
        }
    }

    #[inline]
    pub(crate) fn read_criteria(&self) -> Option<&ReadCriteria> {
        match self {
            Self::Read(criteria) | Self::OrderedRead(criteria, _) => Some(criteria),
            Self::Write(_) => None,
        }
    }
}

impl ConnectionMode {
    /// Refuses what would change, or depend on, the state of a connection that others use.
    #[inline]
    pub(crate) fn check_payload(self, payload: &Payload) -> Result<(), Error> {
        if payload.is_ordinary() { Ok(()) } else { self.check_special_commands(payload) }
    }

    fn check_special_commands(self, payload: &Payload) -> Result<(), Error> {
        if self != Self::Leased && payload.block_time().is_some() && payload.command_count == 1 {
            let name = payload.find_name(|_| true);
            if name.starts_with("WAIT") {
                return Err(build_unsupported_error(format!(
                    "{name} covers only its own connection's writes: set `durability`, \
                     or send it in a pipeline with them"
                )));
            }
        }
        if payload.flags.is_transaction {
            return Ok(());
        }
        if self == Self::Leased && payload.starts_multi() && payload.writes_before_last_multi() {
            return Err(build_unsupported_error(
                "replicas cannot confirm a write while MULTI is open: send the writes and the \
                 MULTI after them in separate calls"
                    .to_owned(),
            ));
        }
        // An atomic pipeline's own `MULTI` and `EXEC` are not the cause of the error.
        let commands = match payload.session_commands() {
            [SessionCommand::Multi, queued @ .., SessionCommand::Exec] if !queued.is_empty() => {
                queued
            }
            commands => commands,
        };
        for &session in commands {
            let advice = match session {
                SessionCommand::Subscribe => "use `Client::subscriber`",
                SessionCommand::ChangeReplyMode => {
                    "it breaks the rule of one reply per command, so use redis-cli"
                }
                _ if self == Self::Leased => continue,
                SessionCommand::Multi | SessionCommand::Exec | SessionCommand::Discard => {
                    "use an atomic pipeline, or `Client::lease`"
                }
                SessionCommand::Watch | SessionCommand::Unwatch => "use `Client::lease`",
                SessionCommand::Configure => "set it in the `Config`, or use `Client::lease`",
            };
            let name =
                payload.find_name(|it| it.parse_handling() == Some(Handling::Session(session)));
            return Err(build_unsupported_error(format!(
                "{name} cannot be sent on this connection: {advice}"
            )));
        }
        Ok(())
    }
}

#[cold]
fn build_write_in_read_error(payload: &Payload) -> Error {
    let name = payload.find_name(|command| command.effect() == Effect::Write);
    build_unsupported_error(format!("{name} writes: send it as a `Write`"))
}

fn build_unsupported_error(cause: String) -> Error {
    Error::new(ErrorKind::Unsupported, cause)
}
