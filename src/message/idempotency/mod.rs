//! Exactly-once writes: a script executes the commands and stores their replies in a record, and
//! returns that record to every later attempt. `docs/idempotency.md` has the stored format.

mod record;
mod script;

use std::{sync::OnceLock, time::Duration};

use redis::{ServerError, Value};

pub(crate) use self::script::SCRIPT;
use super::{CursorNodeId, Intent, Payload, Shape, special::SpecialCommands};
use crate::{
    command::{Command, Effect},
    config::{Digest, Options},
    error::{Error, ErrorKind, contains_phrase},
};

const DEFAULT_TTL: Duration = Duration::from_hours(24);

/// The script's time to pass arguments to one command is quadratic in their count.
const MAX_ARGUMENT_COUNT: usize = 200_000;

/// Milliseconds since the Unix epoch, on a server's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ServerTime(pub(crate) u64);

/// What makes a payload execute at most once, however often it is sent.
#[derive(Clone)]
pub(crate) struct Envelope {
    original: Payload,
    key: Digest,
    /// Identifies the commands. Zero under a generated key, which no other call can have.
    fingerprint: Digest,
    /// How long the record of an idempotency key is kept. `None` for a generated key.
    pub(crate) ttl: Option<Duration>,
    /// The server refuses a later attempt, because the record may have expired. It is set once, so
    /// an inaccurate estimate of the server's clock can refuse an attempt but never repeat one.
    pub(crate) deadline: OnceLock<ServerTime>,
    uses_resp3: bool,
}

impl Payload {
    /// Applies `idempotency_key` or `exactly_once`, unless this is a read.
    ///
    /// The result keeps the original bytes, which name the real keys, but has one reply.
    pub(crate) fn wrap_in_envelope(
        self,
        intent: Intent,
        options: &Options,
        uses_resp3: bool,
    ) -> Result<Self, Error> {
        let is_read = match intent {
            Intent::Read => !self.flags.has_side_effect,
            Intent::Write if options.idempotency_key.is_some() && self.flags.reads => false,
            Intent::Write | Intent::Undeclared => self.flags.is_read_only(),
        };
        // The script's write would ignore a lease's `WATCH` or `MULTI`.
        if is_read && (self.flags.is_transaction || self.session_commands().is_empty()) {
            return Ok(self);
        }
        self.list_enveloped_commands().try_for_each(|it| check_command(&it, uses_resp3))?;
        let ttl = options.idempotency_ttl.map_or(DEFAULT_TTL, Duration::from);
        if ttl.is_zero() {
            return Err(Error::new(ErrorKind::Config, "idempotency_ttl must be above zero"));
        }
        let (key, fingerprint, ttl) = match options.idempotency_key {
            Some(Digest::OF_EMPTY_INPUT) => {
                return Err(Error::new(ErrorKind::Config, "idempotency_key must not be empty"));
            }
            Some(key) => (key, Digest::compute(&self.bytes), Some(ttl)),
            None => (Digest(rand::random()), Digest::default(), None),
        };
        let (bytes, mut flags) = (self.bytes.clone(), self.flags);
        flags.writes = true;
        let deadline = OnceLock::new();
        let envelope = Envelope { original: self, key, fingerprint, ttl, deadline, uses_resp3 };
        let special = SpecialCommands { envelope: Some(Box::new(envelope)), ..Default::default() };
        let (shape, special) = (Shape::RawCommand, Some(Box::new(special)));
        Ok(Self { bytes, command_count: 1, flags, shape, special })
    }

    #[inline]
    pub(crate) fn envelope(&self) -> Option<&Envelope> {
        self.special.as_ref()?.envelope.as_deref()
    }

    /// The payload as its caller built it.
    pub(crate) fn get_original(&self) -> &Self {
        self.envelope().map_or(self, |envelope| &envelope.original)
    }

    /// The commands without a transaction's `MULTI` and `EXEC`: the script is atomic by itself.
    fn list_enveloped_commands(&self) -> impl Iterator<Item = Command<'_>> {
        let skipped_count = usize::from(self.flags.is_transaction);
        self.commands().take(self.command_count - skipped_count).skip(skipped_count)
    }
}

impl Envelope {
    /// Whether `error`, as the script's whole reply, proves that this attempt had no effect.
    pub(super) fn is_rejection(error: &ServerError) -> bool {
        // The server names the source of a script that fails. The script's own errors do not.
        !contains_phrase(error, "user_script")
    }

    /// Whether the script refused the attempt because of its deadline.
    pub(crate) fn is_late(reply: &Value) -> bool {
        matches!(reply, Value::Int(0))
    }

    /// Turns the script's reply into the result that the original payload would have had.
    pub(crate) fn convert_reply(&self, reply: Value, node: CursorNodeId) -> Result<Value, Error> {
        let mut replies = match reply {
            Value::BulkString(record) => self.decode_record(&record)?,
            Value::ServerError(error) => {
                let may_have_executed = !Self::is_rejection(&error);
                return Err(Error::server(error).with_may_have_executed(may_have_executed));
            }
            reply if Self::is_late(&reply) => {
                let parameter = if self.ttl.is_some() { "idempotency_ttl" } else { "timeout" };
                let cause = format!(
                    "the server refused an attempt that arrived after {parameter}, by its clock"
                );
                return Err(Error::new(ErrorKind::Timeout, cause));
            }
            Value::Int(1) => {
                let cause = "with `idempotency_key` or `exactly_once`, a command of over 7000 \
                             arguments needs Redis 7.0 or later";
                return Err(Error::new(ErrorKind::Unsupported, cause));
            }
            _ => return Err(record::build_malformed_error()),
        };
        let original = &self.original;
        let mut reply = if original.flags.is_transaction {
            let mut transaction = vec![Value::Okay];
            transaction.resize(replies.len() + 1, Value::SimpleString("QUEUED".into()));
            transaction.push(Value::Array(replies));
            Value::Array(transaction)
        } else if original.shape.is_pipeline() {
            Value::Array(replies)
        } else {
            replies.pop().unwrap_or_default()
        };
        let is_rejected = original.has_error(&reply) && original.was_rejected(&reply, |_| None);
        match original.convert_reply(&mut reply, node) {
            Ok(()) => Ok(reply),
            Err(error) => Err(Error::server(error).with_may_have_executed(!is_rejected)),
        }
    }
}

/// Refuses a command that a script cannot run, or whose reply it cannot record.
fn check_command(command: &Command<'_>, uses_resp3: bool) -> Result<(), Error> {
    let name = command.name();
    let reason = match command.effect() {
        _ if command.is_script() => "a script cannot run another script",
        _ if command.parse_handling().is_some() || command.may_block_for_unknown_time() => {
            "it blocks, or depends on its connection or server"
        }
        _ if command.argument_count() > MAX_ARGUMENT_COUNT => {
            &format!("it has {} arguments, above {MAX_ARGUMENT_COUNT}", command.argument_count())
        }
        _ if uses_resp3 && name.starts_with("XINFO") => {
            "Lua omits the nil values of its RESP3 maps"
        }
        _ if matches!(name, "DEBUG" | "MIGRATE") || name.starts_with("FUNCTION") => {
            "it is not a data command"
        }
        _ if matches!(name, "PUBLISH" | "SPUBLISH" | "TOUCH" | "PING" | "ECHO" | "TIME") => {
            return Ok(());
        }
        Effect::NodeLocal => "it is not a data command",
        Effect::Read | Effect::Write | Effect::Unknown => return Ok(()),
    };
    let cause = format!("{name} cannot be sent with `idempotency_key` or `exactly_once`: {reason}");
    Err(Error::new(ErrorKind::Unsupported, cause))
}
