//! What the client-side cache needs of the pools.

use std::time::Instant;

use redis::cmd;

use super::{
    Dispatcher, PoolKey,
    mailbox::{Reservation, TrySendError},
};
use crate::{
    address::Address,
    config::{Options, ReadFrom},
    delivery::Request,
    driver::{DataPlane, Dispatch},
    error::Error,
    message::Payload,
    routing::ReadCriteria,
};

impl Dispatcher {
    /// Fails if there is a cache, and the master's version or grants rule it out.
    pub(crate) async fn check_cache(&self) -> Result<(), Error> {
        let Some(cached_reads) = &self.cached_reads else { return Ok(()) };
        let options = Options::new().read_from(ReadFrom::Master);
        let result = cached_reads.tracking().send_internal_read(cmd("PING").into(), options).await;
        result.err().filter(|error| error.kind().is_misconfiguration()).map_or(Ok(()), Err)
    }
}

impl Dispatch for Dispatcher {
    #[inline]
    fn data(&self) -> &DataPlane {
        &self.data
    }

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn dispatch(&self, request: Request) {
        Self::dispatch(self, request);
    }

    fn dispatch_to_node(&self, request: Request, replica: Option<Address>) {
        let mailbox = self.open_pool(replica.map_or(PoolKey::MasterReads, PoolKey::Replica), None);
        if let Err(TrySendError::Closed(request) | TrySendError::Full(request)) =
            mailbox.try_send(request, Reservation::Needed, &self.data.pending_bytes)
        {
            self.dispatch(request);
        }
    }

    fn record_access(&self, read: &Payload, criteria: &ReadCriteria) {
        Self::record_access(self, read, criteria);
    }
}
