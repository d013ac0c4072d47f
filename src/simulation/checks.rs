//! The guarantees, as checks of a finished history.

use std::time::{Duration, Instant};

use redis::Value;

use super::{
    Simulation,
    clock::millis,
    coverage::{Counter, Coverage},
    history::{CallRecord, Key, Operation, WriteId},
};

/// Timeouts are checked periodically.
const TIMEOUT_TOLERANCE: Duration = millis(15);

/// The violated guarantee, and the calls that show it.
pub(super) type Violation = String;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

struct AcknowledgedWrite<'a> {
    id: WriteId,
    call: &'a CallRecord,
    at: Instant,
}

impl Simulation {
    /// The calls in `recovery_calls` were made after the deployment had recovered.
    pub(super) fn check_history(&self, first_recovery_call: usize) -> Result<Coverage, Violation> {
        let mut coverage = Coverage::default();
        let writes = self.check_executions(&mut coverage)?;
        self.check_durability_and_order(&writes, &mut coverage)?;
        self.check_reads(&writes, &mut coverage)?;
        self.check_termination(first_recovery_call)?;
        Ok(coverage)
    }

    /// No write executes twice, and each result describes what the servers did.
    fn check_executions(
        &self,
        coverage: &mut Coverage,
    ) -> Result<Vec<AcknowledgedWrite<'_>>, Violation> {
        let mut acknowledged = Vec::new();
        for call in &self.history.calls {
            let ids = call.operation.list_writes();
            let is_idempotent = ids.iter().all(|id| self.history[*id].key == Key::Set);
            for (index, &id) in ids.iter().enumerate() {
                let write = &self.history[id];
                ensure!(
                    is_idempotent || !write.is_repeated,
                    "duplicate: {id:?} was executed twice"
                );
                coverage.add(Counter::RepeatedIdempotentWrites, write.is_repeated.into());
                let reply = match call.get_result() {
                    Some(Ok(Value::Array(replies))) if ids.len() > 1 => replies.get(index),
                    Some(Ok(reply)) => Some(reply),
                    Some(Err(error)) if !error.may_have_executed() => None,
                    result => {
                        coverage.add(
                            if result.is_some() {
                                Counter::UnknownOutcomes
                            } else {
                                Counter::DroppedCalls
                            },
                            1,
                        );
                        continue;
                    }
                };
                let Some(reply) = reply.filter(|it| write.key != Key::Queue || **it != Value::Nil)
                else {
                    ensure!(
                        write.replies.is_empty(),
                        "wrong status: {id:?} was executed, but its result is {:?}",
                        call.get_result()
                    );
                    coverage.add(Counter::UnexecutedWrites, 1);
                    continue;
                };
                let is_own_reply = write.replies.last() == Some(reply)
                    || is_idempotent && write.replies.contains(reply);
                ensure!(
                    is_own_reply,
                    "wrong reply: {id:?} got {reply:?}, expected the last of {:?}",
                    write.replies
                );
                coverage.add(Counter::AcknowledgedWrites, 1);
                coverage.add(Counter::AcknowledgedLeaseWrites, call.is_leased.into());
                coverage.add(Counter::AcknowledgedPops, (write.key == Key::Queue).into());
                coverage
                    .add(Counter::ResentWrites, (!is_idempotent && write.replies.len() > 1).into());
                acknowledged.push(AcknowledgedWrite {
                    id,
                    call,
                    at: call.outcome.as_ref().unwrap().ended_at,
                });
            }
        }
        Ok(acknowledged)
    }

    /// The final master has every acknowledged write, and each client's in the order of its calls.
    fn check_durability_and_order(
        &self,
        writes: &[AcknowledgedWrite<'_>],
        coverage: &mut Coverage,
    ) -> Result<(), Violation> {
        let log = self.nodes[self.get_current_master()].log.iter();
        let final_order = Vec::from_iter(log.filter_map(|entry| Some(entry.write?.1)));
        let mut latest = vec![None; self.clients.len()];
        for &AcknowledgedWrite { id, call, .. } in writes {
            let Some(index) = final_order.iter().position(|it| *it == id) else {
                ensure!(self.is_loss_permitted(id), "lost write: the final master lacks {id:?}");
                coverage.add(Counter::PermittedLosses, 1);
                continue;
            };
            // Only the last execution of a repeated idempotent write is ordered.
            if call.is_ordered
                && !self.history[id].is_repeated
                && let Some((previous_index, previous)) = latest[call.client].replace((index, id))
            {
                ensure!(
                    previous_index < index,
                    "reordered: {id:?} was executed before {previous:?}"
                );
            }
        }
        Ok(())
    }

    /// A read sees every write acknowledged before it, and its own client's earlier writes. A
    /// cache hit sees another client's write after `max_lag`.
    fn check_reads(
        &self,
        writes: &[AcknowledgedWrite<'_>],
        coverage: &mut Coverage,
    ) -> Result<(), Violation> {
        for (index, read) in self.history.calls.iter().enumerate() {
            let (&Operation::Read(key), Some(Ok(value))) = (&read.operation, read.get_result())
            else {
                continue;
            };
            let ids = key
                .decode_values(value)
                .filter(|ids| ids.iter().all(|id| self.history[*id].key == key));
            let ids = ids
                .ok_or_else(|| format!("wrong reply: call {index} read {value:?} from {key:?}"))?;
            let mut is_stale = false;
            for write in writes.iter().filter(|it| self.history[it.id].key == key) {
                let is_own = write.call.is_ordered && write.call.client == read.client;
                let may_lag = read.is_cache_hit && write.call.client != read.client;
                let visible_at = if may_lag { write.at + self.config.max_lag } else { write.at };
                let is_expected = visible_at <= read.started_at
                    || is_own && std::ptr::from_ref(write.call) < read;
                if is_expected && !ids.contains(&write.id) && !self.is_loss_permitted(write.id) {
                    ensure!(
                        self.is_stale_read_permitted(read, write.at),
                        "stale read: call {index} lacks {:?}",
                        write.id
                    );
                    is_stale = true;
                }
            }
            coverage.add(Counter::CheckedReads, 1);
            coverage.add(Counter::CacheHits, read.is_cache_hit.into());
            coverage.add(Counter::PermittedStaleReads, is_stale.into());
        }
        Ok(())
    }

    /// Every call ends within its timeout, no request is retained, and the clients recover.
    fn check_termination(&self, first_recovery_call: usize) -> Result<(), Violation> {
        for (index, call) in self.history.calls.iter().enumerate() {
            let delay = call.outcome.as_ref().map(|outcome| outcome.ended_at - call.deadline);
            ensure!(delay.is_some(), "timeout exceeded: call {index} never ended");
            ensure!(
                delay <= Some(TIMEOUT_TOLERANCE),
                "timeout exceeded: call {index} ended {delay:?} late"
            );
            let error = call.get_result().and_then(|result| result.as_ref().err());
            ensure!(
                index < first_recovery_call || error.is_none(),
                "no recovery: call {index} failed with {error:?}"
            );
        }
        let busy = self.pools.iter().position(|pool| !pool.state.is_idle());
        ensure!(busy.is_none(), "leak: pool {busy:?} retains a request");
        Ok(())
    }
}
