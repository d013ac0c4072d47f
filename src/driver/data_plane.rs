//! The start and the end of every call.

use std::{sync::Arc, time::Instant};

use actix_rt::ArbiterHandle;

use super::{PendingBytes, thread::DataThread};
use crate::{
    address::Address,
    cache::Cache,
    command::CommandCatalog,
    config::{Consistency, Durability, Options, ReadFrom},
    delivery::{
        Access, Call, CallResult, Cancellations, ConnectionMode, Environment, ReplyTarget, Request,
        ScriptCache,
    },
    error::Error,
    message::{Intent, Message, Payload, TaskHash},
    routing::{ReadCriteria, SharedState, UnackedWrites},
    snapshot::{ProbeRound, Topology},
    telemetry::{self, CallSpan},
};

/// What all data connections of one client share.
pub(crate) struct DataPlane {
    pub(crate) shared: Arc<SharedState>,
    pub(crate) pending_bytes: PendingBytes,
    pub(crate) data_thread: DataThread,
    pub(crate) catalog: CommandCatalog,
    pub(crate) cache: Option<Arc<Cache>>,
    pub(super) scripts: ScriptCache,
    pub(super) cancellations: Arc<Cancellations>,
    unacked_writes: UnackedWrites,
}

impl DataPlane {
    pub(crate) fn new(shared: Arc<SharedState>, control: ArbiterHandle) -> Self {
        Self {
            pending_bytes: PendingBytes::new(shared.config.max_pending),
            data_thread: DataThread::new(control),
            catalog: CommandCatalog::default(),
            cache: Cache::from_config(&shared.config, Instant::now()),
            scripts: ScriptCache::default(),
            cancellations: Arc::default(),
            unacked_writes: UnackedWrites::new(),
            shared,
        }
    }

    #[inline]
    pub(crate) fn build_environment<'a>(
        &'a self,
        topology: &'a Topology,
        now: Instant,
    ) -> Environment<'a> {
        Environment {
            now,
            topology,
            config: &self.shared.config,
            scripts: &self.scripts,
            cancellations: self.cancellations.get_counts(),
            subscribed_term: self.shared.get_subscribed_term(),
        }
    }

    /// Makes a request of `message`, whose own options come before `options`. The request must end
    /// in [`Self::complete`]. An error that is returned has also been sent to `target`.
    #[inline]
    pub(crate) fn create_request(
        &self,
        message: Message,
        options: &Options,
        mode: ConnectionMode,
        target: ReplyTarget,
    ) -> Result<Request, Error> {
        let span = CallSpan::start(&message.query, &self.shared.config);
        self.build_request(message, options, mode, target, span)
    }

    /// As [`Self::create_request`], for a request of the client's own, which has no span.
    pub(crate) fn create_internal_request(
        &self,
        message: Message,
        options: &Options,
    ) -> Result<Request, Error> {
        let target = ReplyTarget::Future(None);
        self.build_request(message, options, ConnectionMode::Shared, target, CallSpan::default())
    }

    #[inline(always)]
    fn build_request(
        &self,
        message: Message,
        options: &Options,
        mode: ConnectionMode,
        target: ReplyTarget,
        span: CallSpan,
    ) -> Result<Request, Error> {
        let config = &self.shared.config;
        let options = message.merge_options(options);
        let mut payload = match message.query.0 {
            Ok(payload) => payload,
            Err(error) => return Err(self.reject_message(target, error, &span)),
        };
        if payload.flags.has_unlisted && mode == ConnectionMode::Shared {
            self.classify_unlisted(&mut payload, message.intent, &options);
        }
        let classify = |()| Access::classify(&payload, message.intent, &options, config);
        let mut access = match mode.check_payload(&payload).and_then(classify) {
            Ok(access) => access,
            Err(error) => return Err(self.reject_message(target, error, &span)),
        };
        if options.deduplicates_writes() {
            let uses_resp3 = config.protocol.supports_resp3();
            payload = match payload.wrap_in_envelope(message.intent, &options, uses_resp3) {
                Ok(payload) => payload,
                Err(error) => return Err(self.reject_message(target, error, &span)),
            };
            if payload.envelope().is_some() {
                self.shared.warn_if_master_can_evict();
            }
        }
        let has_effect = access.write_policy().is_some() && !payload.flags.is_read_only();
        let mut cancellation = None;
        if !payload.is_ordinary() {
            payload.loaded_scripts().for_each(|source| self.scripts.insert(source));
            let may_block = payload.block_time().is_some() || payload.is_provisional();
            cancellation = may_block.then(|| self.cancellations.create_guard(has_effect));
        }
        if mode == ConnectionMode::Shared && payload.block_time().is_none() {
            self.order_within_task(&mut access, &payload, message.creator);
        }
        let timeout = config.resolve_timeout(&options);
        Ok(Call::start(payload, timeout, has_effect, target, cancellation, span)
            .into_request(access))
    }

    #[inline(never)]
    fn classify_unlisted(&self, payload: &mut Payload, intent: Intent, options: &Options) {
        payload.apply_catalog(&self.catalog);
        let config = &self.shared.config;
        if intent == Intent::Undeclared
            && payload.is_provisional()
            && let Some(read_from) = config.resolve_read_from(options)
            && read_from != ReadFrom::Master
        {
            let consistency = config.resolve_consistency(options);
            payload.set_replica_read_options(read_from, consistency);
        }
    }

    /// Makes a task's reads follow the writes that it has sent without awaiting them.
    #[inline]
    fn order_within_task(&self, access: &mut Access, payload: &Payload, creator: Option<TaskHash>) {
        match access {
            Access::Write(policy) if policy.tracks_keys => {
                policy.unacked =
                    Some(self.unacked_writes.insert(payload, policy.durability, creator));
            }
            Access::Read(criteria)
                if let Some(durability) = self.find_unacked_write(payload, criteria, creator) =>
            {
                *access = Access::OrderedRead(*criteria, durability);
            }
            Access::Write(_) | Access::Read(_) | Access::OrderedRead(..) => {}
        }
    }

    /// The durability of a write that `read` could observe, and that its task has not awaited.
    #[inline]
    pub(crate) fn find_unacked_write(
        &self,
        read: &Payload,
        criteria: &ReadCriteria,
        creator: Option<TaskHash>,
    ) -> Option<Durability> {
        let is_ordered =
            criteria.consistency != Consistency::Eventual || criteria.read_from == ReadFrom::Master;
        (is_ordered && criteria.cursor_node.is_none())
            .then(|| self.unacked_writes.find_conflict(read, creator))?
    }

    #[cold]
    fn reject_message(&self, target: ReplyTarget, error: Error, span: &CallSpan) -> Error {
        let error = self.report_error(error, None);
        span.end(Err(&error));
        target.send(Err(error.clone()));
        error
    }

    /// Gives the caller its result. The request's pending bytes must be released first, since the
    /// caller may send its next request at once.
    #[inline]
    #[expect(clippy::boxed_local, reason = "unboxing would copy the request")]
    pub(crate) fn complete(&self, request: Request, result: CallResult, node: Option<&Address>) {
        if let Some(policy) = request.access.write_policy() {
            let is_on_replicas = match &result {
                Ok(_) => policy.durability == Durability::InSync,
                Err(error) => !error.may_have_executed(),
            };
            let written_keys = &self.shared.written_keys;
            if policy.tracks_keys && !is_on_replicas && self.shared.config.master_name().is_some() {
                written_keys.mark_written(request.payload());
            }
            // After the mark, so that a fill that starts after the invalidation is routed by it.
            if let Some(cache) = self.cache.as_ref().filter(|_| request.payload().flags.may_write())
            {
                let round = if is_on_replicas { ProbeRound(0) } else { written_keys.next_round() };
                cache.invalidate_write(request.payload(), round, policy.declares_all_keys);
            }
            if let Some(write) = policy.unacked {
                self.unacked_writes.remove(write);
            }
        }
        let result = match result {
            Err(error) if !request.call().is_abandoned() => Err(self.report_error(error, node)),
            result => result,
        };
        request.call().span.record_node(node);
        request.responder.complete(result);
    }

    /// Gives the caller the result of a request that replaced `request`, and has been completed.
    #[expect(clippy::boxed_local, reason = "unboxing would copy the request")]
    pub(crate) fn complete_forwarded(&self, request: Request, result: CallResult) {
        if let Some(write) = request.access.write_policy().and_then(|policy| policy.unacked) {
            self.unacked_writes.remove(write);
        }
        request.responder.complete(result);
    }

    /// Fails a request that no connection holds.
    #[cold]
    pub(crate) fn reject(&self, request: Request, error: Error) {
        self.complete(request, Err(error), None);
    }

    /// Counts an error that a caller is about to get, and adds the master name.
    #[cold]
    pub(crate) fn report_error(&self, error: Error, node: Option<&Address>) -> Error {
        telemetry::count_error(error.kind(), node);
        error.with_master_name(self.shared.config.master_name())
    }
}
