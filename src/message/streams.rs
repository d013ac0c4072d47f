//! The ids `$` and `+` of a blocking `XREAD`, which are relative to the time of each attempt.

use std::fmt;

use redis::Cmd;

use super::Payload;
use crate::{command::Command, resp::parse};

/// Where a payload's blocking `XREAD`s start.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum StreamStart {
    #[default]
    Absolute,
    /// At `$` or `+`, which has yet to be replaced with an id.
    Relative,
    /// At `$` or `+`, which could not be replaced. A second attempt could skip entries.
    Unresolvable,
}

/// The milliseconds in the high half, and the sequence number in the low half.
#[derive(Clone, Copy, Default)]
pub(crate) struct StreamId(u128);

impl StreamId {
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let (milliseconds, sequence) = text.split_at(memchr::memchr(b'-', text)?);
        let (milliseconds, sequence): (u64, u64) = (parse(milliseconds)?, parse(&sequence[1..])?);
        Some(Self(u128::from(milliseconds) << u64::BITS | u128::from(sequence)))
    }
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0 >> u64::BITS, self.0 as u64)
    }
}

impl Payload {
    #[inline]
    pub(crate) fn get_stream_start(&self) -> StreamStart {
        self.special.as_ref().map(|special| special.stream_start).unwrap_or_default()
    }

    /// The key of each stream that is read from `$` or `+`.
    pub(crate) fn iter_relative_stream_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.commands().flat_map(|command| command.iter_relative_streams()).map(|(key, _)| key)
    }

    /// `last_ids` has the id of the last entry, or 0-0, for each of
    /// [`Self::iter_relative_stream_keys`]. It is `None` if they are unknown.
    pub(crate) fn resolve_stream_start(&mut self, last_ids: Option<Vec<StreamId>>) {
        let mut stream_start = StreamStart::Unresolvable;
        if let Some(mut last_ids) = last_ids.map(Vec::into_iter) {
            let commands = self.commands().map(|command| replace_ids(command, &mut last_ids));
            self.bytes = commands.flatten().collect::<Vec<_>>().into();
            stream_start = StreamStart::Absolute;
        }
        self.special.get_or_insert_default().stream_start = stream_start;
    }
}

fn replace_ids(command: Command<'_>, last_ids: &mut impl Iterator<Item = StreamId>) -> Vec<u8> {
    let mut replacements = command.iter_relative_streams().zip(last_ids).peekable();
    let mut resolved = Cmd::new();
    resolved.arg(command.get_raw_name());
    for (index, argument) in (1..).zip(command.iter_arguments_from(1)) {
        match replacements.next_if(|((_, id_index), _)| *id_index == index) {
            // `XREAD` returns the entries after its id, and `+` includes the last entry.
            Some((_, StreamId(last))) => {
                resolved.arg(StreamId(last.saturating_sub((argument == b"+").into())).to_string())
            }
            None => resolved.arg(argument),
        };
    }
    resolved.get_packed_command()
}
