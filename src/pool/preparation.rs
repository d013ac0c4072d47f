//! Requests that need a server's answer before they can be routed.
//!
//! A task on the data thread gets the answer, submits the final payload as a second request, and
//! forwards its result. A write whose lookup is pending waits in its pool instead, which keeps its
//! position, and comes here only if it turns out to need another connection.

use std::{
    future::poll_fn,
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use tokio::time::timeout_at;

use super::Dispatcher;
use crate::{
    config::{
        Consistency::{Eventual, ReadYourWrites},
        Options,
    },
    delivery::{Access, CallResult, Request},
    driver::build_overloaded_error,
    error::Error,
    message::{Intent, Message, Payload, Query, StreamStart},
};

impl Dispatcher {
    /// Submits a request that no shared pool can take as it is. Returns any other request.
    pub(super) fn divert_special(&self, request: Request) -> Option<Request> {
        let payload = request.payload();
        for lookup in
            payload.get_original().iter_pending_lookups().filter(|lookup| lookup.try_start())
        {
            let lookup = Arc::clone(lookup);
            self.spawn_task(move |this| this.run_lookup(lookup));
        }
        let is_unordered =
            matches!(request.access, Access::Read(_)) || payload.block_time().is_some();
        if payload.is_provisional() && is_unordered
            || payload.get_stream_start() == StreamStart::Relative
        {
            if self.data.pending_bytes.try_reserve(request.pending_bytes()) {
                self.start_preparation(request);
            } else {
                self.data.reject(request, build_overloaded_error());
            }
        } else if payload.block_time().is_some() {
            self.dedicated.submit_blocking_command(request);
        } else if payload.is_kill() {
            self.dedicated.submit_kill(request);
        } else {
            return Some(request);
        }
        None
    }

    /// Takes a request whose pending bytes are reserved.
    pub(super) fn start_preparation(&self, request: Request) {
        let started_at = request.started_at().unwrap_or_else(Instant::now);
        self.spawn_task(move |this| async move {
            let limit = request.call().timeout;
            let preparation = this.prepare_payload(request.payload(), limit);
            let prepared = tokio::select! {
                () = poll_fn(|cx| request.call().poll_abandoned(cx)) => Ok(Err(Error::closed())),
                prepared = timeout_at((started_at + limit).into(), preparation) => prepared,
            };
            this.data.pending_bytes.release(request.pending_bytes());
            match prepared {
                Ok(Ok(payload)) => {
                    let result = this.forward_request(&request, payload, started_at).await;
                    this.data.complete_forwarded(request, result);
                }
                Ok(Err(error)) => this.data.complete_forwarded(request, Err(error)),
                Err(_) => {
                    let error = build_timeout_error(request.payload(), limit);
                    this.data.reject(request, error);
                }
            }
        });
    }

    async fn prepare_payload(&self, payload: &Payload, limit: Duration) -> Result<Payload, Error> {
        for lookup in Vec::from_iter(payload.iter_pending_lookups()) {
            lookup.result.wait().await;
        }
        let mut payload = payload.clone();
        if payload.get_stream_start() == StreamStart::Relative {
            let last_ids = self.query_last_stream_ids(&payload, limit).await?;
            payload.resolve_stream_start(last_ids);
        }
        Ok(payload)
    }

    /// Sends `payload` with the options of `original`, and cancels it if that is cancelled.
    async fn forward_request(
        &self,
        original: &Request,
        payload: Payload,
        started_at: Instant,
    ) -> CallResult {
        let options = Options::new().timeout(original.call().timeout);
        let (intent, options) = match original.access {
            Access::Read(criteria) | Access::OrderedRead(criteria, _) => (
                Intent::Read,
                options.read_from(criteria.read_from).consistency(criteria.consistency),
            ),
            Access::Write(_)
                if let Some((read_from, consistency)) = payload.get_replica_read_options() =>
            {
                (Intent::Read, options.read_from(read_from).consistency(consistency))
            }
            Access::Write(policy) => {
                let consistency = if policy.tracks_keys { ReadYourWrites } else { Eventual };
                let options = options.idempotent(policy.is_idempotent).consistency(consistency);
                (Intent::Write, options.durability(policy.durability))
            }
        };
        let message = Message::new(Query(Ok(payload)), intent);
        let mut request = self.data.create_internal_request(message, &options)?;
        request.set_started_at(started_at);
        let call = Arc::clone(request.responder.call());
        self.dispatch(request);
        // `original` must outlive a cancellation, because later writes wait for its end.
        poll_fn(|cx| {
            if original.call().poll_abandoned(cx) == Poll::Ready(()) {
                call.abandon();
            }
            call.poll_result(cx)
        })
        .await
    }
}

fn build_timeout_error(payload: &Payload, limit: Duration) -> Error {
    let reason = match payload.iter_pending_lookups().next() {
        Some(_) => "no node answered COMMAND INFO for a command that the client does not know",
        None => "the master did not report the last id of a stream",
    };
    Error::not_sent(limit, reason)
}
