//! What a packed command does: its effect, its keys, and whether it needs special handling.

mod catalog;
mod definition;
mod handling;
mod keys;
mod spec;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    catalog::{CommandCatalog, Lookup},
    definition::Definition,
    handling::{Handling, SessionCommand, TimeUnit},
    keys::KeyCoverage,
    spec::{Effect, Spec, SpecSource},
};
use crate::resp::{Arguments, split_bulk, split_header, write_bulk};

/// The bytes are not an array of one or more bulk strings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MalformedCommand;

/// Iterates over packed commands. Ends after the first [`MalformedCommand`].
pub(crate) struct Commands<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Commands<'a> {
    type Item = Result<Command<'a>, MalformedCommand>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.0.is_empty() {
            return None;
        }
        let command = Command::parse_first(self.0);
        self.0 = command.map_or(&[], |command| &self.0[command.packed.len()..]);
        Some(command.ok_or(MalformedCommand))
    }
}

/// One well-formed command. It has no `Debug`, because it holds keys and values.
#[derive(Clone, Copy)]
pub(crate) struct Command<'a> {
    spec: &'a Spec,
    packed: &'a [u8],
    /// The end of `packed`, from argument 1 on. Argument 0 is the name.
    after_name: &'a [u8],
    /// The number of arguments, with the name.
    argument_count: usize,
}

impl<'a> Command<'a> {
    #[inline(always)]
    fn parse_first(input: &'a [u8]) -> Option<Self> {
        let (argument_count, body) = split_header(b'*', input)?;
        let (name, after_name) = split_bulk(body)?;
        let mut rest = after_name;
        for _ in 0..argument_count.checked_sub(1)? {
            rest = split_bulk(rest)?.1;
        }
        let after_name = &after_name[..after_name.len() - rest.len()];
        let spec = Spec::find(name, || Arguments(after_name).next());
        Some(Self { spec, packed: &input[..input.len() - rest.len()], after_name, argument_count })
    }

    /// The name in upper case, with its subcommand. It never quotes the caller's bytes.
    pub(crate) fn name(&self) -> &'static str {
        self.spec.name
    }

    /// Argument 0, as the caller wrote it. It must not reach an error or a log.
    pub(crate) fn get_raw_name(&self) -> &'a [u8] {
        Arguments(self.get_packed_arguments()).next().unwrap_or_default()
    }

    #[inline]
    pub(crate) fn effect(&self) -> Effect {
        self.spec.effect
    }

    #[inline]
    pub(crate) fn spec(&self) -> &'a Spec {
        self.spec
    }

    /// Whether it runs a script or function, which may write before it fails.
    #[inline]
    pub(crate) fn is_script(&self) -> bool {
        self.spec.is_script
    }

    /// Whether an error reply can follow a write. Nearly all built-in commands validate first.
    pub(crate) fn can_fail_after_writing(&self) -> bool {
        match self.spec.effect {
            Effect::Unknown => true,
            Effect::Write => self.spec.source == SpecSource::Server || self.spec.name == "MIGRATE",
            Effect::Read | Effect::NodeLocal => false,
        }
    }

    #[inline]
    pub(crate) fn packed(&self) -> &'a [u8] {
        self.packed
    }

    /// The number of arguments, with the name.
    pub(crate) fn argument_count(&self) -> usize {
        self.argument_count
    }

    /// The name and the arguments as bulk strings, without the array's header.
    pub(crate) fn get_packed_arguments(&self) -> &'a [u8] {
        split_header(b'*', self.packed).unwrap_or_default().1
    }

    /// Appends the command to `out`, with the argument at `index` replaced. Argument 0 is the name.
    pub(crate) fn write_with_argument(&self, index: usize, replacement: &[u8], out: &mut Vec<u8>) {
        let mut arguments = Arguments(self.get_packed_arguments());
        arguments.by_ref().take(index).for_each(drop);
        out.extend_from_slice(&self.packed[..self.packed.len() - arguments.0.len()]);
        if arguments.next().is_some() {
            write_bulk(out, replacement);
            out.extend_from_slice(arguments.0);
        }
    }

    /// The arguments from index `first` on, which is at least 1.
    #[inline]
    pub(crate) fn iter_arguments_from(&self, first: usize) -> Arguments<'a> {
        let mut arguments = Arguments(self.after_name);
        for _ in 1..first {
            arguments.next();
        }
        arguments
    }

    #[inline]
    pub(crate) fn get_argument(&self, index: usize) -> Option<&'a [u8]> {
        self.iter_arguments_from(index).next()
    }
}
