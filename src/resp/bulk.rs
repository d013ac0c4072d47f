//! Reading RESP's bulk strings in place.

use std::str::{self, FromStr};

/// Low enough that a length cannot overflow.
const MAX_DIGITS: usize = 18;

/// The length in a header such as `*2\r\n`, and what follows it.
#[inline(always)]
pub(crate) fn split_header(marker: u8, input: &[u8]) -> Option<(usize, &[u8])> {
    let digit = |byte: &u8| usize::from(byte - b'0');
    match input.strip_prefix(&[marker])? {
        [ones @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => Some((digit(ones), rest)),
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => {
            Some((digit(tens) * 10 + digit(ones), rest))
        }
        longer => split_length(longer),
    }
}

fn split_length(input: &[u8]) -> Option<(usize, &[u8])> {
    let digits = input.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()).count();
    let (digits, rest) = input.split_at(digits);
    Some((parse(digits)?, rest.strip_prefix(b"\r\n")?))
}

/// The bulk string that `input` begins with, if complete, and what follows it.
#[inline(always)]
pub(crate) fn split_bulk(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = split_header(b'$', input)?;
    let (bytes, rest) = rest.split_at_checked(len)?;
    Some((bytes, rest.strip_prefix(b"\r\n")?))
}

pub(crate) fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// An iterator over the remaining bulk strings of an encoded command.
#[derive(Clone)]
pub(crate) struct Arguments<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Arguments<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let argument;
        (argument, self.0) = split_bulk(self.0)?;
        Some(argument)
    }
}
