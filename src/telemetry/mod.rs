//! What the client reports through `metrics` and `tracing`. Without their features it is all
//! no-ops.

#[cfg_attr(feature = "metrics", path = "cache_on.rs")]
#[cfg_attr(not(feature = "metrics"), path = "cache_off.rs")]
mod cache;
#[cfg_attr(feature = "metrics", path = "on.rs")]
#[cfg_attr(not(feature = "metrics"), path = "off.rs")]
mod recorder;
#[cfg_attr(feature = "tracing", path = "span_on.rs")]
#[cfg_attr(not(feature = "tracing"), path = "span_off.rs")]
mod span;

pub(crate) use cache::CacheMetrics;
pub(crate) use recorder::{
    ConnectionMetrics, TopologyMetrics, count_error, count_sentinel_restart,
};
pub(crate) use span::CallSpan;
