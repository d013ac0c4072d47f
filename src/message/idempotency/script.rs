//! The script, and the command that runs it.

use std::{io::Write as _, sync::LazyLock};

use super::{Envelope, ServerTime};
use crate::{
    command::Command,
    resp::{write_bulk, write_header},
};

/// How many arguments the script prepends in one call. A Lua function has 250 registers.
const CHUNK_SIZE: usize = 200;

/// The record of a generated key outlives its deadline by this much, in case a clock steps back.
const EXPIRY_MARGIN_MS: u64 = 1000;

/// A call's key, and its six parameters.
const FIXED_ARGUMENT_COUNT: usize = 7;
const FIXED_BYTE_CAPACITY: usize = 256;

pub(crate) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let chunk: Vec<_> = (0..CHUNK_SIZE).rev().map(|it| format!("ARGV[last-{it}]")).collect();
    let source = include_str!("execute.lua")
        .replace("CHUNK_SIZE", &CHUNK_SIZE.to_string())
        .replace("CHUNK_ARGUMENTS", &chunk.join(","));
    Script { digest: redis::Script::new(&source).get_hash().to_owned(), source }
});

pub(crate) struct Script {
    source: String,
    pub(crate) digest: String,
}

impl Envelope {
    /// Encodes one attempt of each of `envelopes` as one command. Its reply has an element for
    /// each. Unless `is_script_loaded`, it includes the script's source.
    pub(crate) fn encode_batch<'a>(
        envelopes: impl Iterator<Item = &'a Self> + Clone,
        is_script_loaded: bool,
    ) -> Vec<u8> {
        let (mut key_count, mut argument_count, mut byte_count) = (0, 0, 0);
        for envelope in envelopes.clone() {
            key_count += 1;
            argument_count += FIXED_ARGUMENT_COUNT + envelope.count_command_arguments();
            byte_count += FIXED_BYTE_CAPACITY + envelope.original.bytes.len();
        }
        let (name, script) =
            if is_script_loaded { ("EVALSHA", &SCRIPT.digest) } else { ("EVAL", &SCRIPT.source) };
        let mut out = Vec::with_capacity(script.len() + byte_count);
        write_header(&mut out, b'*', 3 + argument_count);
        write_bulk(&mut out, name.as_bytes());
        write_bulk(&mut out, script.as_bytes());
        write_integer(&mut out, key_count);
        for Self { key, .. } in envelopes.clone() {
            // Writing to a vector cannot fail.
            let _ = write!(out, "$47\r\nidempotency:{:032x}:v1\r\n", u128::from_be_bytes(key.0));
        }
        envelopes.for_each(|envelope| envelope.write_arguments(&mut out));
        out
    }

    fn count_command_arguments(&self) -> usize {
        self.original.list_enveloped_commands().map(|it| 2 + it.argument_count()).sum()
    }

    fn write_arguments(&self, out: &mut Vec<u8>) {
        let original = &self.original;
        write_bulk(out, &self.encode_record_header());

        let deadline = self.deadline.get().map(|&ServerTime(deadline)| deadline);
        match deadline {
            Some(deadline) => write_integer(out, deadline),
            None => write_bulk(out, b""),
        }
        let (expiry_option, expiry) = match self.ttl {
            Some(ttl) => ("PX", ttl.as_millis() as u64),
            None => ("PXAT", deadline.unwrap_or_default().saturating_add(EXPIRY_MARGIN_MS)),
        };
        write_bulk(out, expiry_option.as_bytes());
        write_integer(out, expiry);
        write_bulk(out, if original.flags.is_transaction { b"MULTI" } else { b"" });
        write_integer(out, self.count_command_arguments());

        for command in original.list_enveloped_commands() {
            write_integer(out, if runs_in_resp3(&command, self.uses_resp3) { 3 } else { 2 });
            write_integer(out, command.argument_count());
            out.extend_from_slice(command.get_packed_arguments());
        }
    }
}

/// Lua drops the RESP3 nils at the end of an array, and keeps RESP2's. So a command whose array can
/// end in nil, and is the same in both protocols, runs in RESP2.
#[rustfmt::skip]
pub(super) fn runs_in_resp3(command: &Command<'_>, uses_resp3: bool) -> bool {
    uses_resp3 && !matches!(
        command.name(),
        "MGET" | "HMGET" | "HGETDEL" | "HGETEX" | "BITFIELD" | "BITFIELD_RO" | "SORT" | "SORT_RO"
            | "GEOHASH" | "XPENDING" | "XCLAIM" | "XAUTOCLAIM"
            | "ARMGET" | "ARGETRANGE" | "ARLASTITEMS"
    )
}

fn write_integer(out: &mut Vec<u8>, integer: impl itoa::Integer) {
    write_bulk(out, itoa::Buffer::new().format(integer).as_bytes());
}
