//! A data node that the subscribers are connected to, and its part in a failover.

use std::{mem, time::Duration};

use super::{buffer::MAX_BUFFER_BYTES, connection::ConnectionState, protocol::Publication};
use crate::{address::Address, snapshot::Term};

/// Timeouts are counted in ticks, so that time for which this process was suspended is excluded.
pub(super) const TICK_INTERVAL: Duration = Duration::from_millis(250);

/// Identifies a [`Node`]. Never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeId(pub(super) u64);

/// Only one node delivers at a time, so that no message is repeated or reordered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum NodeRole {
    /// The master. It takes requests, and delivers unless a node is `Draining`.
    Primary(Term),
    /// A promoted replica that Sentinel has not yet announced. Its messages are deferred.
    Standby,
    /// The previous master. It delivers what was published before it was replaced.
    Draining,
    /// A replaced node that outdated clients may still publish on. Its messages become gaps: once
    /// it is demoted they are the master's, replicated.
    Retired { remaining_ticks: u32 },
}

pub(super) struct Node {
    pub(super) id: NodeId,
    pub(super) address: Address,
    pub(super) role: NodeRole,
    pub(super) connection: Option<ConnectionState>,
    /// Ticks since the last input.
    pub(super) idle_ticks: u32,
    /// Ticks since it became the primary.
    pub(super) primary_ticks: u32,
    deferred: Vec<Publication>,
    deferred_bytes: usize,
}

impl Node {
    pub(super) fn new(id: NodeId, address: Address, role: NodeRole) -> Self {
        let (deferred, deferred_bytes) = (Vec::new(), 0);
        Self {
            id,
            address,
            role,
            connection: None,
            idle_ticks: 0,
            primary_ticks: 0,
            deferred,
            deferred_bytes,
        }
    }

    pub(super) fn is_primary(&self) -> bool {
        matches!(self.role, NodeRole::Primary(_))
    }

    /// Whether it is no longer a master or about to become one, and so is never reconnected.
    pub(super) fn is_replaced(&self) -> bool {
        matches!(self.role, NodeRole::Draining | NodeRole::Retired { .. })
    }

    /// Keeps `publication` for later delivery. Returns the messages that overflow.
    pub(super) fn defer_message(&mut self, publication: Publication) -> Vec<Publication> {
        let is_full = self.deferred_bytes >= MAX_BUFFER_BYTES;
        let overflow = if is_full { self.take_deferred_messages() } else { Vec::new() };
        self.deferred_bytes += publication.count_bytes() + size_of::<redis::Msg>();
        self.deferred.push(publication);
        overflow
    }

    pub(super) fn take_deferred_messages(&mut self) -> Vec<Publication> {
        self.deferred_bytes = 0;
        mem::take(&mut self.deferred)
    }
}
