//! Which of a command's arguments are keys.

use super::{Command, Effect};
use crate::resp::parse;

/// Whether the keys that a command names are all the keys that it accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyCoverage {
    Complete,
    /// It can access other keys too.
    Partial,
}

/// The argument indexes of some keys, from the server's key specification.
#[derive(Clone, Copy)]
pub(super) enum KeySpec {
    At(u8),
    /// Every `step`th argument to the end, except the last `trailing`.
    Rest {
        from: u8,
        step: u8,
        trailing: u8,
    },
    /// A number of keys, then the keys.
    Counted {
        at: u8,
        step: u8,
    },
    /// After a keyword. The server's specification would match a value equal to the keyword.
    Searched,
}

/// How to find all of a command's keys.
#[derive(Clone, Copy)]
pub(super) enum KeyLayout {
    /// Argument 1 alone, as in most commands.
    First,
    Complete(&'static [KeySpec]),
    /// These keys, and others that the command does not name.
    Partial(&'static [KeySpec]),
    /// From `COMMAND INFO`. A negative `last` counts from the end.
    Range {
        first: u8,
        last: i8,
        step: u8,
    },
    Streams,
    Sort,
    GeoRadius {
        options_from: u8,
    },
    Migrate,
}

impl KeyLayout {
    pub(super) const fn select(
        name: &[u8],
        effect: Effect,
        is_script: bool,
        specs: &'static [KeySpec],
    ) -> Self {
        match (name, effect, specs) {
            (b"XREAD" | b"XREADGROUP", ..) => Self::Streams,
            (b"SORT" | b"SORT_RO", ..) => Self::Sort,
            (b"GEORADIUS", ..) => Self::GeoRadius { options_from: 6 },
            (b"GEORADIUSBYMEMBER", ..) => Self::GeoRadius { options_from: 5 },
            (b"MIGRATE", ..) => Self::Migrate,
            // It neither reads nor writes what it names.
            (b"WATCH", ..) | (_, Effect::NodeLocal, []) => Self::Complete(&[]),
            (.., [] | [KeySpec::Searched]) => Self::Partial(&[]),
            _ if is_script => Self::Partial(specs),
            (.., [KeySpec::At(1)]) => Self::First,
            _ => Self::Complete(specs),
        }
    }
}

impl<'a> Command<'a> {
    /// Calls `visit` with every key that the command reads or writes, as far as it names them.
    ///
    /// Of the node-local commands, only `TOUCH`, `OBJECT IDLETIME` and `OBJECT FREQ` have keys.
    #[inline]
    pub(crate) fn visit_keys(&self, mut visit: impl FnMut(&'a [u8])) -> KeyCoverage {
        // `None` when there may be more keys, or the arguments are not as expected.
        let complete = match self.spec.keys {
            KeyLayout::First => self.get_argument(1).map(visit),
            KeyLayout::Complete(specs) => self.visit_spec_keys(specs, &mut visit),
            KeyLayout::Partial(specs) => self.visit_spec_keys(specs, &mut visit).and(None),
            KeyLayout::Range { first, last, step } => {
                self.visit_range_keys(first, last, step, &mut visit)
            }
            KeyLayout::Streams => self.visit_stream_keys(&mut visit),
            KeyLayout::Sort => self.visit_sort_keys(&mut visit),
            KeyLayout::GeoRadius { options_from } => {
                self.visit_geo_radius_keys(options_from, &mut visit)
            }
            KeyLayout::Migrate => self.visit_migrate_keys(&mut visit),
        };
        complete.map_or(KeyCoverage::Partial, |()| KeyCoverage::Complete)
    }

    fn visit_range_keys(
        &self,
        first: u8,
        last: i8,
        step: u8,
        visit: &mut impl FnMut(&'a [u8]),
    ) -> Option<()> {
        let end = match usize::try_from(last) {
            Ok(last) => last + 1,
            Err(_) => (self.argument_count + 1).checked_add_signed(last.into())?,
        };
        let count = end.checked_sub(first.into())?;
        self.iter_arguments_from(first.into()).take(count).step_by(step.into()).for_each(visit);
        Some(())
    }

    fn visit_stream_keys(&self, visit: &mut impl FnMut(&'a [u8])) -> Option<()> {
        let first = self.find_first_stream_key()?;
        self.iter_arguments_from(first).take((self.argument_count - first) / 2).for_each(visit);
        Some(())
    }

    fn visit_geo_radius_keys(
        &self,
        options_from: u8,
        visit: &mut impl FnMut(&'a [u8]),
    ) -> Option<()> {
        visit(self.get_argument(1)?);
        let mut options = self.iter_arguments_from(options_from.into());
        while options.any(|it| is_keyword(it, "STORE") || is_keyword(it, "STOREDIST")) {
            visit(options.next()?);
        }
        Some(())
    }

    fn visit_spec_keys(&self, specs: &[KeySpec], visit: &mut impl FnMut(&'a [u8])) -> Option<()> {
        for spec in specs {
            match *spec {
                KeySpec::At(at) => visit(self.get_argument(at.into())?),
                KeySpec::Rest { from, step, trailing } => {
                    let count = self.argument_count.checked_sub(usize::from(from + trailing))?;
                    let rest = self.iter_arguments_from(from.into()).take(count);
                    rest.step_by(step.into()).for_each(&mut *visit);
                }
                KeySpec::Counted { at, step } => {
                    let mut rest = self.iter_arguments_from(at.into());
                    let count = parse(rest.next()?)?;
                    rest.step_by(step.into()).take(count).for_each(&mut *visit);
                }
                KeySpec::Searched => return None,
            }
        }
        Some(())
    }

    fn visit_sort_keys(&self, visit: &mut impl FnMut(&'a [u8])) -> Option<()> {
        let mut arguments = self.iter_arguments_from(1);
        visit(arguments.next()?);
        let mut complete = Some(());
        while let Some(argument) = arguments.next() {
            if is_keyword(argument, "STORE") {
                visit(arguments.next()?);
            } else if is_keyword(argument, "BY") || is_keyword(argument, "GET") {
                arguments.next();
                complete = None;
            }
        }
        complete
    }

    fn visit_migrate_keys(&self, visit: &mut impl FnMut(&'a [u8])) -> Option<()> {
        let mut options = self.iter_arguments_from(6);
        while let Some(argument) = options.next() {
            if is_keyword(argument, "KEYS") {
                options.for_each(visit);
                return Some(());
            } else if is_keyword(argument, "AUTH") {
                options.next();
            } else if is_keyword(argument, "AUTH2") {
                options.nth(1);
            }
        }
        self.get_argument(3).map(visit)
    }

    /// The key, and the index of the id, of each stream that an `XREAD` reads from `$` or `+`.
    pub(crate) fn iter_relative_streams(
        &self,
    ) -> impl Iterator<Item = (&'a [u8], usize)> + use<'a> {
        let first_key = self.find_first_stream_key().filter(|_| self.name() == "XREAD");
        let first_key = first_key.unwrap_or(self.argument_count);
        let first_id = first_key + (self.argument_count - first_key).div_ceil(2);
        let ids = (first_id..).zip(self.iter_arguments_from(first_id));
        let streams = self.iter_arguments_from(first_key).zip(ids);
        streams
            .filter(|(_, (_, id))| matches!(*id, b"$" | b"+"))
            .map(|(key, (index, _))| (key, index))
    }

    fn find_first_stream_key(&self) -> Option<usize> {
        Some(self.iter_stream_options().find(|(_, it)| is_keyword(it, "STREAMS"))?.0 + 1)
    }

    /// The indexed arguments of `XREAD` or `XREADGROUP`, without the names after `GROUP`, which can
    /// look like keywords. Every other option's value is a number.
    pub(super) fn iter_stream_options(&self) -> impl Iterator<Item = (usize, &'a [u8])> + use<'a> {
        let mut arguments = (1..).zip(self.iter_arguments_from(1));
        std::iter::from_fn(move || {
            let (index, argument) = arguments.next()?;
            if is_keyword(argument, "GROUP") {
                arguments.nth(1);
            }
            Some((index, argument))
        })
    }
}

pub(super) fn is_keyword(argument: &[u8], keyword: &str) -> bool {
    argument.eq_ignore_ascii_case(keyword.as_bytes())
}
