//! The RESP bytes of a request, stored inline when they are short.

use std::ops::Deref;

use bytes::Bytes;
use redis::{Arg, Cmd};

/// Fits most single-key commands, which then need no allocation of their own.
const INLINE_CAPACITY: usize = 62;

#[derive(Clone)]
pub(crate) enum Encoded {
    Inline(InlineBytes),
    Shared(Bytes),
}

#[derive(Clone)]
pub(crate) struct InlineBytes {
    len: u8,
    bytes: [u8; INLINE_CAPACITY],
}

impl Encoded {
    #[inline]
    pub(super) fn from_cmd(cmd: &Cmd) -> Self {
        let mut inline = InlineBytes { len: 0, bytes: [0; INLINE_CAPACITY] };
        match inline.write_command(cmd) {
            Some(()) => Self::Inline(inline),
            None => cmd.get_packed_command().into(),
        }
    }
}

impl From<Vec<u8>> for Encoded {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Shared(bytes.into())
    }
}

impl Deref for Encoded {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(inline) => &inline.bytes[..inline.len.into()],
            Self::Shared(bytes) => bytes,
        }
    }
}

impl InlineBytes {
    /// `None` if `cmd` does not fit, or has a cursor, whose value is private to the redis crate.
    #[inline]
    fn write_command(&mut self, cmd: &Cmd) -> Option<()> {
        let arguments = cmd.args_iter();
        let mut free = write_header(&mut self.bytes, b'*', arguments.len())?;
        for argument in arguments {
            let Arg::Simple(argument) = argument else { return None };
            free = write_header(free, b'$', argument.len())?;
            free = write_bytes(write_bytes(free, argument)?, b"\r\n")?;
        }
        self.len = u8::try_from(INLINE_CAPACITY - free.len()).ok()?;
        Some(())
    }
}

/// Nothing that fits inline has a length of three digits.
#[inline(always)]
fn write_header(free: &mut [u8], marker: u8, length: usize) -> Option<&mut [u8]> {
    match u8::try_from(length).ok()? {
        ones @ ..10 => write_bytes(free, &[marker, b'0' + ones, b'\r', b'\n']),
        both @ ..100 => {
            write_bytes(free, &[marker, b'0' + both / 10, b'0' + both % 10, b'\r', b'\n'])
        }
        _ => None,
    }
}

/// Returns the space that remains.
#[inline(always)]
fn write_bytes<'a>(free: &'a mut [u8], bytes: &[u8]) -> Option<&'a mut [u8]> {
    let (target, rest) = free.split_at_mut_checked(bytes.len())?;
    target.copy_from_slice(bytes);
    Some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_encodes_as_the_redis_crate_does() {
        let mut inline_count = 0;
        for (argument_count, length) in (1..16).flat_map(|n| (0..110).map(move |it| (n, it))) {
            let cmd = Cmd::new().arg(vec![vec![b'x'; length]; argument_count]).take();
            let encoded = Encoded::from_cmd(&cmd);
            assert_eq!(*encoded, cmd.get_packed_command());
            assert_eq!(matches!(encoded, Encoded::Inline(_)), encoded.len() <= INLINE_CAPACITY);
            inline_count += usize::from(encoded.len() <= INLINE_CAPACITY);
        }
        assert!(inline_count > 100);
    }
}
