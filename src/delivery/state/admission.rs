//! Whether the request at the front of the send queue may be sent now.

use std::time::Instant;

use super::{DeliveryState, Environment};
use crate::{
    config::Consistency::Eventual,
    delivery::{Access, ConnectionMode, Request, retry::DISCONNECTS_BEFORE_ISOLATION},
    routing::ReadCriteria,
    snapshot::Replica,
};

/// What to do with the request at the front of the send queue.
pub(super) enum Admission {
    Send,
    Wait,
    /// It needs a verified connection first.
    Verify,
    /// It needs a sample of the server's clock first.
    SampleClock,
    /// Its replica is on probation, and no round that started after the read has verified it.
    AwaitProbe,
    /// It has waited too long for that, and must not delay the reads behind it.
    AvoidProbation,
    Reroute,
    Expire,
    RejectCursor,
}

impl DeliveryState {
    #[inline(always)]
    pub(super) fn admit(
        &self,
        request: &Request,
        replica: Option<&Replica>,
        env: &Environment<'_>,
    ) -> Admission {
        let is_expired =
            request.started_at != Some(env.now) && request.get_deadline(env.now) <= env.now;
        if is_expired || request.call().is_abandoned() {
            return Admission::Expire;
        }
        if self.in_flight.has_later_than(request)
            || self.in_flight.has_requests() && self.must_send_alone(request)
            || self.throttled_until.is_some_and(|until| env.now < until) && is_throttled(request)
        {
            return Admission::Wait;
        }
        if !request.payload().is_ordinary()
            && let Some(admission) = self.admit_special(request, env)
        {
            return admission;
        }
        match &request.access {
            Access::Read(criteria) if self.is_on_replica() => match replica {
                Some(replica) if criteria.is_met_by(replica) => match replica.probation_cutoff {
                    None => Admission::Send,
                    Some(cutoff) => self.admit_on_probation(request, criteria, cutoff, env.now),
                },
                _ if self.mode == ConnectionMode::Leased => Admission::Wait,
                _ => Admission::Reroute,
            },
            // Such a node rejects writes, but would answer reads with another master's data.
            Access::Read(_) | Access::OrderedRead(..) if env.topology.master_is_demoted => {
                Admission::Wait
            }
            // Another process may have seen the switch first, and written to the new master.
            Access::Read(criteria) | Access::OrderedRead(criteria, _)
                if env.topology.may_have_new_master() && criteria.consistency != Eventual =>
            {
                Admission::Wait
            }
            Access::OrderedRead(criteria, _) if !criteria.accepts_master() => {
                self.reroute_after_writes()
            }
            Access::Read(_) | Access::OrderedRead(..) => Admission::Send,
            Access::Write(_) if self.is_on_replica() => Admission::Send,
            Access::Write(_)
                if env.topology.is_holding_writes() || self.send_queue.is_front_fenced() =>
            {
                Admission::Wait
            }
            Access::Write(_) if would_precede_resubscription(request, env) => Admission::Wait,
            Access::Write(_)
                if !self.barriers.is_verified && self.needs_verification(request, env) =>
            {
                Admission::Verify
            }
            Access::Write(_) => Admission::Send,
        }
    }

    #[cold]
    fn admit_on_probation(
        &self,
        request: &Request,
        criteria: &ReadCriteria,
        cutoff: Instant,
        now: Instant,
    ) -> Admission {
        let can_move = self.mode == ConnectionMode::Shared;
        if criteria.consistency == Eventual || request.started_at <= Some(cutoff) {
            Admission::Send
        } else if can_move && request.get_elapsed(now) > self.in_flight.get_stall_threshold() {
            Admission::AvoidProbation
        } else {
            Admission::AwaitProbe
        }
    }

    /// For a read that a replica must answer, and that must see the writes before it.
    fn reroute_after_writes(&self) -> Admission {
        let has_unacked_write = self.in_flight.has_requests() || !self.pending_acks.is_empty();
        if has_unacked_write { Admission::Wait } else { Admission::Reroute }
    }

    fn admit_special(&self, request: &Request, env: &Environment<'_>) -> Option<Admission> {
        if !self.try_set_server_deadline(request, env.now) {
            return Some(Admission::SampleClock);
        }
        let payload = request.payload();
        if payload.is_provisional() {
            if payload.iter_pending_lookups().next().is_some() {
                return Some(Admission::Wait);
            }
            let is_read = request.access.read_criteria().is_some();
            if payload.may_block_for_unknown_time() || is_read && payload.has_write_command() {
                return Some(Admission::Reroute);
            }
            if payload.get_replica_read_options().is_some() {
                return Some(self.reroute_after_writes());
            }
        }
        let cursor_node = self.connection.as_ref().map(|connection| connection.cursor_node);
        if payload.cursor_node().is_some_and(|node| Some(node) != cursor_node) {
            return Some(Admission::RejectCursor);
        }
        // No barrier can be sent inside `MULTI`, or behind a blocked command.
        let excludes_barriers = payload.block_time().is_some() || request.payload().starts_multi();
        // A blocking command that took nothing stays uncovered, and needs no barrier.
        let has_unconfirmed_write = self.pending_acks.has_unreplicated()
            || self.barriers.has_uncovered_write && self.in_flight.has_requests();
        (excludes_barriers && has_unconfirmed_write && !self.session.is_in_multi())
            .then_some(Admission::Wait)
    }

    /// Whether `request` may be sent only on a connection on which a barrier has succeeded.
    pub(super) fn needs_verification(&self, request: &Request, env: &Environment<'_>) -> bool {
        let durability = match request.access.write_policy() {
            Some(policy) if request.payload().starts_multi() => policy.durability,
            _ => request.get_durability(),
        };
        !self.is_on_replica()
            && !self.session.is_in_multi()
            && (env.topology.in_sync.needs_confirmation(durability)
                || request.history().is_some_and(|history| !history.rolled_back.is_empty()))
    }

    /// Whether `request` may block or close the connection, which must then affect no other.
    #[inline(always)]
    pub(super) fn must_send_alone(&self, request: &Request) -> bool {
        request.payload().block_time().is_some()
            || request.may_exceed_server_limit()
            || request
                .history()
                .is_some_and(|it| it.disconnect_count >= DISCONNECTS_BEFORE_ISOLATION)
            || self.throttled_until.is_some() && is_throttled(request)
    }

    /// The replica of this connection, if the probes' measurement of it is still valid. That lapses
    /// when no snapshot comes, as after the process was suspended.
    pub(super) fn get_readable_replica<'a>(&self, env: &Environment<'a>) -> Option<&'a Replica> {
        let endpoint = self.endpoint.as_ref().filter(|_| self.is_on_replica())?;
        let replica = env.topology.replica(&endpoint.address)?;
        let is_measured = replica.readable_until.is_none_or(|until| env.now <= until);
        (replica.is_in_use() && is_measured).then_some(replica)
    }
}

/// Whether `request` may publish on a new master before this client's subscribers are there.
#[inline]
fn would_precede_resubscription(request: &Request, env: &Environment<'_>) -> bool {
    let (flags, master) = (request.payload().flags, env.topology.master.as_ref());
    (flags.has_side_effect || flags.is_opaque)
        && env.subscribed_term.zip(master).is_some_and(|(term, master)| term.0 < master.term.0)
}

fn is_throttled(request: &Request) -> bool {
    request.call().has_effect || request.history().is_some_and(|it| it.rejection.is_some())
}
