//! Detects whether a port uses TLS.
//!
//! On a mismatch a TLS port disconnects, like a crashed server, and a plaintext port does not
//! reply, like a stalled one. A second connection distinguishes these cases. The result is used
//! only in error messages, and never changes how the client connects.

use std::net::SocketAddr;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::attempt::Attempt;
use crate::error::{Error, ErrorKind};

/// The header of a TLS handshake record, whose length ends in a line feed. Given an invalid
/// body, TLS replies with an alert, and Redis with an error for an unknown inline command.
const HEADER: [u8; 5] = [0x16, 0x03, 0x01, 0x01, b'\n'];
const BODY_LENGTH: usize = u16::from_be_bytes([HEADER[3], HEADER[4]]) as usize;
const TLS_ALERT: u8 = 0x15;

#[derive(PartialEq)]
pub(super) enum DetectedProtocol {
    Tls,
    Plaintext,
}

/// `None` if the response is inconclusive. The caller must apply a timeout.
pub(super) async fn detect_protocol(socket: SocketAddr) -> Option<DetectedProtocol> {
    let mut tcp = TcpStream::connect(socket).await.ok()?;
    tcp.write_all(&[&HEADER[..], &[b'?'; BODY_LENGTH]].concat()).await.ok()?;
    match tcp.read_u8().await.ok()? {
        TLS_ALERT => Some(DetectedProtocol::Tls),
        b'-' => Some(DetectedProtocol::Plaintext),
        _ => None,
    }
}

/// Replaces `error` if a handshake without TLS failed because the port requires TLS.
pub(super) async fn diagnose_plaintext_failure(
    attempt: &Attempt<'_>,
    socket: SocketAddr,
    error: Error,
) -> Error {
    if attempt.run_step("response", detect_protocol(socket)).await
        != Ok(Some(DetectedProtocol::Tls))
    {
        return error;
    }
    let (peer_name, option) = (attempt.peer_name(), attempt.select_by_peer("sentinel_tls", "tls"));
    let cause = format!(
        "the {peer_name} requires TLS, but TLS is disabled for it: use a rediss+sentinel:// or \
         rediss:// URL, or set `{option}=true`"
    );
    attempt.build_error(ErrorKind::Tls, cause).with_source_of(&error)
}
