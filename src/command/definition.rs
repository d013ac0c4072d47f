//! Specifications from a server's reply to `COMMAND INFO`, for commands that the table lacks.

use redis::{FromRedisValue, Value, from_redis_value_ref};

use super::{
    Command, Effect, Spec,
    keys::{KeyLayout, is_keyword},
    spec::{Blocking, SpecSource, UNKNOWN},
};
use crate::resp::find_field;

/// Limits the memory of one definition. The largest built-in container has about 30.
const MAX_SUBCOMMAND_COUNT: usize = 256;

/// The index of the subcommands in a row of `COMMAND INFO`, from Redis 7.0 on.
const SUBCOMMANDS_INDEX: usize = 9;

/// What a server says about one command name.
pub(crate) struct Definition {
    spec: Spec,
    subcommands: Vec<(String, Spec)>,
}

impl Definition {
    /// `None` if the server does not know the name.
    pub(crate) fn parse(info_reply: &Value) -> Option<Self> {
        let row = info_reply.as_sequence()?.first()?.as_sequence()?;
        let parse_subcommand = |row: &Value| {
            let row = row.as_sequence()?;
            let name: String = get_field(row, 0)?;
            Some((name.split_once('|')?.1.to_owned(), parse_spec(row)?))
        };
        let rows = row.get(SUBCOMMANDS_INDEX).and_then(Value::as_sequence).unwrap_or_default();
        let subcommands = rows.iter().take(MAX_SUBCOMMAND_COUNT).filter_map(parse_subcommand);
        Some(Self { spec: parse_spec(row)?, subcommands: subcommands.collect() })
    }

    /// Whether [`Self::apply_docs`] can refine it.
    pub(crate) fn needs_docs(&self) -> bool {
        self.spec.blocking == Blocking::Possible && self.subcommands.is_empty()
    }

    /// A command with an optional `BLOCK` argument, such as `TS.READ`, blocks only when given it.
    pub(crate) fn apply_docs(&mut self, docs_reply: &Value) {
        let docs = docs_reply.as_map_iter().and_then(|mut commands| commands.next());
        let arguments = docs.and_then(|(_, docs)| find_field(docs, "arguments")?.as_sequence());
        let is_block_option = |argument: &Value| {
            let token = find_field(argument, "token").and_then(convert::<String>);
            let flags = find_field(argument, "flags").and_then(convert::<Vec<String>>);
            token.is_some_and(|token| token.eq_ignore_ascii_case("BLOCK"))
                && flags.is_some_and(|flags| flags.iter().any(|flag| flag == "optional"))
        };
        if arguments.unwrap_or_default().iter().any(is_block_option) {
            self.spec.blocking = Blocking::WithBlockOption;
        }
    }
}

impl<'a> Command<'a> {
    /// The same command, classified by `definition`.
    pub(crate) fn with_definition(self, definition: &'a Definition) -> Self {
        let spec = match self.get_argument(1) {
            Some(argument) if !definition.subcommands.is_empty() => {
                let mut subcommands = definition.subcommands.iter();
                let subcommand = subcommands.find(|(name, _)| is_keyword(argument, name));
                subcommand.map_or(&UNKNOWN, |(_, spec)| spec)
            }
            _ => &definition.spec,
        };
        Self { spec, ..self }
    }

    /// Whether it may block for a time that the client cannot read from its arguments.
    pub(crate) fn may_block_for_unknown_time(&self) -> bool {
        match self.spec.blocking {
            Blocking::ByHandlingRule => false,
            Blocking::Possible => true,
            // A key or value that equals the keyword only costs a dedicated connection.
            Blocking::WithBlockOption => {
                self.iter_arguments_from(1).any(|argument| is_keyword(argument, "BLOCK"))
            }
        }
    }
}

fn parse_spec(row: &[Value]) -> Option<Spec> {
    let flags: Vec<String> = get_field(row, 2)?;
    let categories: Vec<String> = get_field(row, 6).unwrap_or_default();
    let has_flag = |flag: &str| flags.iter().chain(&categories).any(|other| other == flag);
    let effect = if has_flag("write") {
        Effect::Write
    } else if has_flag("readonly") && !has_flag("may_replicate") {
        Effect::Read
    } else {
        Effect::Unknown
    };
    let has_fixed_keys = effect != Effect::Unknown && !has_flag("movablekeys");
    // Redis 6.2 has the ACL category, but not the flag.
    let is_blocking = has_flag("blocking") || has_flag("@blocking");
    Some(Spec {
        name: "a command that the server describes",
        source: SpecSource::Server,
        effect,
        keys: parse_key_range(row).filter(|_| has_fixed_keys).unwrap_or(UNKNOWN.keys),
        blocking: if is_blocking { Blocking::Possible } else { Blocking::ByHandlingRule },
        is_repeatable: effect == Effect::Read,
        is_fast: has_flag("fast"),
        ..UNKNOWN
    })
}

fn parse_key_range(row: &[Value]) -> Option<KeyLayout> {
    let (first, last, step) = (get_field(row, 3)?, get_field(row, 4)?, get_field(row, 5)?);
    (first > 0 && step > 0).then_some(KeyLayout::Range { first, last, step })
}

fn get_field<T: FromRedisValue>(row: &[Value], index: usize) -> Option<T> {
    convert(row.get(index)?)
}

fn convert<T: FromRedisValue>(value: &Value) -> Option<T> {
    from_redis_value_ref(value).ok()
}
