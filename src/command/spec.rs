//! Command specifications derived from the servers' flags, and their index. Both are constants.

use super::{
    handling::HandlingRule,
    keys::{KeyLayout, KeySpec},
    table::TABLE,
};

pub(super) const READONLY: u8 = 1;
pub(super) const WRITE: u8 = 2;
pub(super) const FAST: u8 = 4;
/// The first argument is a subcommand, which has a row of its own.
pub(super) const CONTAINER: u8 = 8;

/// What a command does to the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// It only reads keys, and a replica gives the same answer.
    Read,
    Write,
    /// It writes no key, and concerns only the node that runs it. It goes to a
    /// replica only when the caller says so.
    NodeLocal,
    /// It may write: a script, `EXEC`, `DEBUG`, or a command that the table lacks.
    Unknown,
}

/// Where a specification comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SpecSource {
    Table,
    /// A reply to `COMMAND INFO`.
    Server,
    /// Neither describes the command.
    None,
}

/// When a command blocks its connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blocking {
    /// Only if it has a [`HandlingRule`] that finds a block time.
    ByHandlingRule,
    /// If it has the argument `BLOCK`.
    WithBlockOption,
    /// With any arguments, as far as the client can tell.
    Possible,
}

pub(crate) struct Spec {
    pub(crate) name: &'static str,
    pub(crate) source: SpecSource,
    pub(super) blocking: Blocking,
    pub(crate) effect: Effect,
    pub(super) keys: KeyLayout,
    pub(super) handling: Option<HandlingRule>,
    pub(crate) is_repeatable: bool,
    pub(crate) is_fast: bool,
    pub(crate) is_script: bool,
    pub(super) is_container: bool,
}

pub(super) static UNKNOWN: Spec = Spec {
    name: "an unknown command",
    source: SpecSource::None,
    blocking: Blocking::ByHandlingRule,
    effect: Effect::Unknown,
    keys: KeyLayout::Partial(&[]),
    handling: None,
    is_repeatable: false,
    is_fast: false,
    is_script: false,
    is_container: false,
};

pub(super) const fn row(name: &'static str, flags: u8, keys: &'static [KeySpec]) -> Spec {
    let bytes = name.as_bytes();
    let is_script =
        matches!(bytes, b"EVAL" | b"EVALSHA" | b"FCALL" | b"EVAL_RO" | b"EVALSHA_RO" | b"FCALL_RO");
    let effect = match bytes {
        b"EVAL" | b"EVALSHA" | b"FCALL" | b"EXEC" | b"DEBUG" => Effect::Unknown,
        // Flagged read-only, but each node keeps its own access times, and the master's decide
        // what is evicted.
        b"TOUCH" | b"OBJECT IDLETIME" | b"OBJECT FREQ" | b"LOLWUT" => Effect::NodeLocal,
        // A replica refuses these even when they would write nothing, as `SORT` without `STORE`.
        _ if flags & WRITE != 0 => Effect::Write,
        // `PFCOUNT` is among these: it updates only a cache, on a replica too.
        _ if flags & READONLY != 0 => Effect::Read,
        _ => Effect::NodeLocal,
    };
    Spec {
        name,
        source: SpecSource::Table,
        blocking: Blocking::ByHandlingRule,
        effect,
        keys: KeyLayout::select(bytes, effect, is_script, keys),
        handling: HandlingRule::select(bytes),
        is_repeatable: matches!(effect, Effect::Read) || is_idempotent(bytes),
        is_fast: flags & FAST != 0,
        is_script,
        is_container: flags & CONTAINER != 0,
    }
}

#[rustfmt::skip]
const fn is_idempotent(name: &[u8]) -> bool {
    matches!(
        name,
        b"PING" | b"ECHO" | b"TIME" | b"INFO" | b"ROLE" | b"LASTSAVE" | b"LOLWUT"
            | b"WATCH" | b"UNWATCH" | b"MULTI" | b"DISCARD" | b"WAIT" | b"WAITAOF"
            | b"TOUCH" | b"OBJECT IDLETIME" | b"OBJECT FREQ" | b"MEMORY STATS"
            | b"SCRIPT LOAD" | b"SCRIPT EXISTS" | b"FUNCTION LIST" | b"FUNCTION DUMP"
            | b"CONFIG GET" | b"ACL WHOAMI" | b"SLOWLOG GET" | b"SLOWLOG LEN"
            | b"CLIENT ID" | b"CLIENT INFO" | b"CLIENT LIST" | b"CLIENT GETNAME"
            | [b'P', b'U', b'B', b'S', b'U', b'B', ..]
            | b"COMMAND" | b"COMMAND INFO" | b"COMMAND DOCS" | b"COMMAND GETKEYS"
    )
}

const SLOT_COUNT: usize = 2048;
const EMPTY_SLOT: u16 = u16::MAX;

/// An open-addressed index into the table, under a quarter full.
static INDEX: [u16; SLOT_COUNT] = {
    assert!(TABLE.len() < SLOT_COUNT / 2);
    let mut index = [EMPTY_SLOT; SLOT_COUNT];
    let mut row = 0;
    while row < TABLE.len() {
        let mut slot = compute_first_slot(extend_hash(0, TABLE[row].name.as_bytes()));
        while index[slot] != EMPTY_SLOT {
            slot = (slot + 1) % SLOT_COUNT;
        }
        index[slot] = row as u16;
        row += 1;
    }
    index
};

/// Continues a case-insensitive hash.
#[inline]
const fn extend_hash(mut state: u32, mut bytes: &[u8]) -> u32 {
    while let [byte, rest @ ..] = bytes {
        (state, bytes) = (state.rotate_left(5) ^ (*byte | 0x20) as u32, rest);
    }
    state
}

#[inline]
const fn compute_first_slot(hash: u32) -> usize {
    (hash.wrapping_mul(0x9E37_79B9) >> (u32::BITS - SLOT_COUNT.ilog2())) as usize
}

impl Spec {
    /// Whether the table lacks the command.
    #[inline]
    pub(crate) fn is_unlisted(&self) -> bool {
        self.source != SpecSource::Table
    }

    /// Whether the server updates the LRU or LFU data of the keys that the command reads.
    pub(crate) fn updates_access_time(&self) -> bool {
        let only_inspects = self.name.starts_with("OBJECT ")
            || matches!(
                self.name,
                "EXISTS" | "TYPE" | "TTL" | "PTTL" | "EXPIRETIME" | "PEXPIRETIME" | "MEMORY USAGE"
            );
        !only_inspects
    }

    /// Whether its handling depends on its arguments, other than a script's digest.
    #[inline]
    pub(crate) fn needs_parsing(&self) -> bool {
        !matches!(self.handling, None | Some(HandlingRule::ScriptByDigest))
    }

    #[inline]
    pub(crate) fn find<'a>(
        name: &[u8],
        subcommand: impl FnOnce() -> Option<&'a [u8]>,
    ) -> &'static Self {
        let state = extend_hash(0, name);
        let spec =
            Self::probe(state, |known| known.iter().eq(name) || known.eq_ignore_ascii_case(name));
        if spec.is_container
            && let Some(subcommand) = subcommand()
        {
            return Self::probe(extend_hash(extend_hash(state, b" "), subcommand), |known| {
                let rest = known.strip_prefix(spec.name.as_bytes());
                matches!(rest, Some([b' ', rest @ ..]) if rest.eq_ignore_ascii_case(subcommand))
            });
        }
        spec
    }

    #[inline]
    fn probe(hash: u32, is_match: impl Fn(&[u8]) -> bool) -> &'static Self {
        let mut slot = compute_first_slot(hash);
        while let Some(spec) = TABLE.get(usize::from(INDEX[slot])) {
            if is_match(spec.name.as_bytes()) {
                return spec;
            }
            slot = (slot + 1) % SLOT_COUNT;
        }
        &UNKNOWN
    }
}
