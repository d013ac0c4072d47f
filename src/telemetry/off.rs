//! The metrics without the `metrics` feature: no fields, and no code.

use std::{sync::Arc, time::Instant};

use crate::{
    address::{Address, Role},
    error::ErrorKind,
    snapshot::{Event, Topology},
};

pub(crate) struct ConnectionMetrics;

impl ConnectionMetrics {
    pub(crate) fn new(_: Role) -> Self {
        Self
    }

    pub(crate) fn set_node(&mut self, _: &Address) {}

    pub(crate) fn record_calls(
        &mut self,
        _: impl Iterator<Item = (bool, Option<Instant>)>,
        _now: Instant,
    ) {
    }

    pub(crate) fn set_pending(&mut self, _count: usize) {}
}

pub(crate) struct TopologyMetrics;

impl TopologyMetrics {
    pub(crate) fn new(_master_name: Option<&Arc<str>>) -> Self {
        Self
    }

    pub(crate) fn record(&mut self, _: &Topology, _: &[Event]) {}
}

pub(crate) fn count_error(_: ErrorKind, _node: Option<&Address>) {}

pub(crate) fn count_sentinel_restart(_: &Address) {}
