//! Writes the parts of a command that the client assembles itself.

/// `marker` is `*` for an array, or `$` for a bulk string.
pub(crate) fn write_header(out: &mut impl Extend<u8>, marker: u8, length: usize) {
    out.extend([marker]);
    out.extend(itoa::Buffer::new().format(length).bytes());
    out.extend(*b"\r\n");
}

pub(crate) fn write_bulk(out: &mut impl Extend<u8>, bytes: &[u8]) {
    write_header(out, b'$', bytes.len());
    out.extend(bytes.iter().copied());
    out.extend(*b"\r\n");
}
