//! Keeps a Valkey 9 server processing a connection's input.
//!
//! If part of a command arrives before a command that blocks, and the rest arrives while it is
//! blocked, Valkey 9.0 and 9.1 process nothing further until more bytes arrive. A `HELLO` provides
//! those. See <https://github.com/valkey-io/valkey/pull/4531>.

use std::time::Instant;

use super::DeliveryState;
use crate::{delivery::in_flight::Entry, transport::WriteBuffer};

/// Without arguments it changes nothing, and unlike `PING` it needs no ACL grant.
const HELLO_COMMAND: &[u8] = b"*1\r\n$5\r\nHELLO\r\n";

impl DeliveryState {
    /// Call on the reply to a command that may have blocked.
    pub(super) fn suspect_stranded_input(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.is_resume_due = connection.can_strand_input;
        }
    }

    /// `CLIENT PAUSE` and modules block commands that the client does not expect to block.
    pub(super) fn check_for_stranded_input(&mut self, now: Instant) {
        if self.in_flight.is_stalled(now) && self.blocking_call().is_none() {
            self.suspect_stranded_input();
        }
    }

    #[inline]
    pub(super) fn resume_input_if_due(&mut self, output: &mut WriteBuffer, now: Instant) {
        if self.connection.as_mut().is_some_and(|it| std::mem::take(&mut it.is_resume_due))
            && !self.in_flight.is_empty()
            && !self.session.is_in_multi()
            && !self.is_cancelling()
        {
            output.push(HELLO_COMMAND);
            self.in_flight.push(Entry::Ignored, HELLO_COMMAND.len(), now);
        }
    }
}
