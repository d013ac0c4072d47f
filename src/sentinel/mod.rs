//! The connection to one sentinel. It only reports; `topology` decides.

mod actor;
mod event;
mod monitor;
mod report;

pub(crate) use actor::SentinelHandle;
pub(crate) use event::SentinelEvent;
pub(crate) use report::{Epoch, Failover, FailoverStage, ListedNode, Liveness, Report};

use crate::{address::Address, error::Error};

/// The output of a sentinel's actor, in the order in which the sentinel sent it.
#[derive(Clone, Debug)]
pub(crate) enum SentinelUpdate {
    Report(Report),
    Event(SentinelEvent),
    /// Its DNS name has several addresses, each of which may be another sentinel.
    Resolved(Vec<Address>),
    /// An ACL denies `SUBSCRIBE`, so no events will arrive.
    SubscribeDenied,
    Lost(Error),
}
