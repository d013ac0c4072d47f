//! The cache's metrics without the `metrics` feature: no fields, and no code.

use std::sync::Arc;

pub(crate) struct CacheMetrics;

impl CacheMetrics {
    pub(crate) fn new(_master_name: Option<&Arc<str>>) -> Self {
        Self
    }

    pub(crate) fn count_hits(&self, _count: usize) {}

    pub(crate) fn count_misses(&self, _count: usize) {}

    pub(crate) fn count_invalidations(&self, _count: usize) {}

    pub(crate) fn publish(&self, _byte_count: usize) {}
}
