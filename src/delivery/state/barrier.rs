//! Sends barriers, handles their replies and schedules their repetition.

use std::time::Duration;

use redis::Value;

use super::{DeliveryState, Environment, failure::RETRY_DELAY};
use crate::{
    config::Durability,
    delivery::{
        ConnectionMode,
        barrier::{BarrierCommand, BarrierError, BarrierWriter},
    },
    error::{Error, ErrorKind},
    snapshot::{MasterInfo, Position, ReplicationInfo, StalledWrite},
    transport::WriteBuffer,
};

/// Bounds on the delay before a barrier is repeated, which grows with the age of the oldest write.
const MIN_BARRIER_DELAY: Duration = Duration::from_millis(1);
const MAX_BARRIER_DELAY: Duration = Duration::from_millis(20);

impl DeliveryState {
    /// `batch_durability` is that of the writes that have just been sent.
    pub(super) fn send_barrier_if_due(
        &mut self,
        batch_durability: Option<Durability>,
        needs_verification: bool,
        output: &mut WriteBuffer,
        env: &Environment<'_>,
    ) {
        if self.session.is_in_multi() || self.blocking_call().is_some() {
            return;
        }
        let is_retry_due = !self.barriers.has_any_in_flight()
            && (needs_verification || self.pending_acks.has_unreplicated())
            && self.barriers.retry_at.is_none_or(|retry_at| retry_at <= env.now);
        if batch_durability.is_none() && !is_retry_due {
            return;
        }
        let durabilities =
            self.pending_acks.iter_unreplicated().map(|it| it.0).chain(batch_durability);
        let master = self.barriers.master.as_ref().filter(|_| self.barriers.is_verified);
        let counts =
            durabilities.filter_map(|it| Some(env.topology.in_sync.count_required(it, master?)));
        let replica_count = counts.max().unwrap_or(0);
        let in_flight = &mut self.in_flight;
        self.barriers.send(replica_count, BarrierWriter { output, in_flight, now: env.now });
    }

    pub(super) fn handle_barrier_reply(
        &mut self,
        command: BarrierCommand,
        reply: Value,
        env: &Environment<'_>,
    ) -> Result<(), Error> {
        match (command, reply) {
            (_, Value::ServerError(error)) => self.barriers.record_error(command, error),
            (BarrierCommand::Marker, _) => {}
            (BarrierCommand::Wait, _) => self.suspect_stranded_input(),
            (BarrierCommand::Info | BarrierCommand::FinalInfo, reply) => {
                match ReplicationInfo::from_reply(&reply) {
                    Some(ReplicationInfo::Master(master)) => self.handle_master_info(master, env),
                    // The replies behind this one are rejections, and say what is safe to resend.
                    Some(ReplicationInfo::Replica(_)) => self.start_draining(),
                    None => {
                        return Err(Error::new(
                            ErrorKind::Protocol,
                            "the reply to INFO replication is malformed",
                        ));
                    }
                }
            }
        }
        if command == BarrierCommand::FinalInfo {
            self.finish_barrier(env);
        }
        Ok(())
    }

    fn handle_master_info(&mut self, master: MasterInfo, env: &Environment<'_>) {
        let previous = self.barriers.master.as_ref();
        if previous.is_none_or(|it| it.position.replication_id != master.position.replication_id) {
            // A master that was never promoted takes a new id when it creates or frees its backlog.
            let is_same_process = previous
                .map_or(self.mode == ConnectionMode::Leased, |_| master.promoted_at.is_none());
            self.reconcile(&master, is_same_process, env);
        }
        self.pending_acks.close_spans(master.position.offset, env.now);
        self.barriers.record_master(master, env.now);
        self.resolve_pending_acks(env);
    }

    fn finish_barrier(&mut self, env: &Environment<'_>) {
        let was_verified = self.barriers.is_verified;
        match self.barriers.finish() {
            Ok(()) if was_verified => self.schedule_barrier_retry(env),
            Ok(()) => {}
            Err(BarrierError::Transient(error)) => {
                self.barriers.retry_at = Some(env.now + RETRY_DELAY);
                self.last_error = Some(Error::server(error));
            }
            // The connection is draining because the node is a replica, which rejects `WAIT`.
            Err(BarrierError::Denied(_)) if self.is_draining() => {}
            Err(BarrierError::Denied(error)) => {
                self.fail_pending_acks(error.cause());
                self.fail_queued_by_state(&error, |state, request| {
                    state.needs_verification(request, env)
                });
            }
        }
    }

    fn schedule_barrier_retry(&mut self, env: &Environment<'_>) {
        let oldest = self.pending_acks.iter_unreplicated().next();
        self.barriers.is_lagging = oldest.is_some();
        let (Some((_, span, since)), Some(master)) = (oldest, &self.barriers.master) else {
            return;
        };
        let delay = ((env.now - since) / 8).clamp(MIN_BARRIER_DELAY, MAX_BARRIER_DELAY);
        self.barriers.retry_at = Some(env.now + delay);
        if let (Some(offset), Some(term)) = (span.end, self.get_current_term(env)) {
            let position = Position { offset, ..master.position.clone() };
            self.outputs.stalled_write = Some(StalledWrite { term, position, since });
        }
    }
}
