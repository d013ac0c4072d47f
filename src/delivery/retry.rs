//! The one decision on what follows an unsuccessful attempt.

use super::ConnectionMode;
use crate::address::Role;

/// A request is sent alone after this many disconnects, so that it cannot fail other requests.
pub(super) const DISCONNECTS_BEFORE_ISOLATION: u8 = 2;

/// One network fault can close the connections to several nodes, which a read tries in turn.
const MAX_DISCONNECTS: u8 = 6;

/// The limit for a request that may itself close its connection, or crash its server.
const MAX_SUSPECT_DISCONNECTS: u8 = 2;

/// What is known about the effect of an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExecutionStatus {
    NotExecuted,
    /// A former master executed it, and the present one has not inherited it.
    RolledBack,
    /// It may have executed, in whole or in part.
    Unknown,
}

/// What a second execution would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Idempotency {
    Read,
    /// A write that its caller has declared safe to repeat.
    Idempotent,
    /// A write with an idempotency key: the server returns the first reply instead.
    Deduplicated,
    AtMostOnce,
    /// Others observe it even if a failover rolls it back: a `PUBLISH`, or a blocking pop.
    Observable,
    /// An `XREAD` from `$` or `+` that has blocked. Another attempt would start at a later entry.
    RelativeRead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    /// The connection closed, for the `count`th time with this request on it. `may_be_cause` if the
    /// request is very large, or is a read of unbounded cost.
    Disconnected { count: u8, may_be_cause: bool },
    /// The server's reply to this request was malformed.
    ProtocolViolation,
    /// The node is no longer the master.
    MasterReplaced,
    /// The node is loading, busy, or short of replicas or of its master link.
    Unavailable,
    /// The node lacks a script. `can_reload` if this client has its source.
    MissingScript { can_reload: bool },
    /// A replica refused to start a script that is not flagged `no-writes`.
    ScriptRequiresMaster,
    /// Any other error, which a retry would only repeat.
    Permanent,
}

/// Where an attempt was made.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    pub(super) mode: ConnectionMode,
    pub(super) role: Role,
    /// It is a read that need not stay on this connection.
    pub(super) is_movable: bool,
    /// It is a read that the master may answer.
    pub(super) accepts_master: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RetryDecision {
    /// Send it again from this queue, in its original order.
    Resend,
    /// Route it again, to any node.
    Reroute,
    RerouteToMaster,
    Fail,
}

pub(super) fn decide_retry(
    status: ExecutionStatus,
    idempotency: Idempotency,
    failure: Failure,
    placement: Placement,
) -> RetryDecision {
    use {ExecutionStatus::*, Idempotency::*, RetryDecision::*};

    let is_safe = match (status, idempotency) {
        (NotExecuted | RolledBack | Unknown, Deduplicated)
        | (NotExecuted, Read | Idempotent | AtMostOnce | Observable)
        | (RolledBack, Read | Idempotent | AtMostOnce)
        | (Unknown, Read | Idempotent) => true,
        (RolledBack, Observable)
        | (Unknown, AtMostOnce | Observable)
        | (NotExecuted | RolledBack | Unknown, RelativeRead) => false,
    };
    // A lease's `WATCH` and other state would not follow a retry.
    if !is_safe || placement.mode == ConnectionMode::Leased {
        return Fail;
    }
    let is_on_replica = placement.role == Role::Replica;
    let can_use_master = is_on_replica && placement.accepts_master;
    match failure {
        Failure::Disconnected { count, may_be_cause } => {
            let max_count = match idempotency {
                _ if may_be_cause => MAX_SUSPECT_DISCONNECTS,
                Deduplicated => return Resend,
                Read | RelativeRead | Idempotent | AtMostOnce | Observable => MAX_DISCONNECTS,
            };
            if count >= max_count {
                Fail
            } else if placement.is_movable {
                Reroute
            } else {
                Resend
            }
        }
        Failure::MasterReplaced => Resend,
        Failure::Unavailable if is_on_replica => Reroute,
        Failure::Unavailable | Failure::MissingScript { can_reload: true } => Resend,
        // Another process may have loaded the script, which reaches only the master.
        Failure::MissingScript { can_reload: false } | Failure::ScriptRequiresMaster => {
            if can_use_master {
                RerouteToMaster
            } else {
                Fail
            }
        }
        Failure::ProtocolViolation | Failure::Permanent => Fail,
    }
}

#[cfg(test)]
mod tests {
    use super::{ExecutionStatus::*, Idempotency::*, RetryDecision::*, *};

    const FIRST_DISCONNECT: Failure = Failure::Disconnected { count: 1, may_be_cause: false };
    const RETRYABLE: [Failure; 4] = [
        FIRST_DISCONNECT,
        Failure::MasterReplaced,
        Failure::Unavailable,
        Failure::MissingScript { can_reload: true },
    ];
    const MASTER: Placement = Placement {
        mode: ConnectionMode::Shared,
        role: Role::Master,
        is_movable: false,
        accepts_master: true,
    };
    const REPLICA: Placement = Placement { role: Role::Replica, is_movable: true, ..MASTER };

    #[test]
    fn a_write_is_resent_only_if_it_cannot_take_effect_twice() {
        for failure in RETRYABLE {
            let decide = |idempotency| {
                [NotExecuted, RolledBack, Unknown]
                    .map(|it| decide_retry(it, idempotency, failure, MASTER))
            };
            assert_eq!(decide(Idempotent), [Resend, Resend, Resend]);
            assert_eq!(decide(AtMostOnce), [Resend, Resend, Fail]);
            assert_eq!(decide(Observable), [Resend, Fail, Fail]);
            assert_eq!(decide(RelativeRead), [Fail, Fail, Fail]);
        }
    }

    #[test]
    fn a_deduplicated_write_is_resent_after_any_number_of_disconnects() {
        let failure = Failure::Disconnected { count: u8::MAX, may_be_cause: false };
        assert_eq!(decide_retry(Unknown, Deduplicated, failure, MASTER), Resend);
    }

    #[test]
    fn a_request_that_may_close_its_connection_is_sent_twice() {
        for idempotency in [Read, Idempotent, Deduplicated] {
            let decide = |count| {
                let failure = Failure::Disconnected { count, may_be_cause: true };
                decide_retry(Unknown, idempotency, failure, MASTER)
            };
            assert_eq!([1, 2].map(decide), [Resend, Fail]);
        }
    }

    #[test]
    fn a_lease_retries_nothing() {
        let lease = Placement { mode: ConnectionMode::Leased, ..MASTER };
        for failure in RETRYABLE {
            assert_eq!(decide_retry(NotExecuted, Read, failure, lease), Fail);
        }
    }

    #[test]
    fn a_read_fails_at_its_sixth_disconnect() {
        let decide = |count| {
            let failure = Failure::Disconnected { count, may_be_cause: false };
            decide_retry(Unknown, Read, failure, REPLICA)
        };
        assert_eq!([1, 5, 6].map(decide), [Reroute, Reroute, Fail]);
    }

    #[test]
    fn a_script_moves_to_the_master_only_if_the_read_accepts_the_master() {
        let replicas_only = Placement { accepts_master: false, ..REPLICA };
        for failure in [Failure::MissingScript { can_reload: false }, Failure::ScriptRequiresMaster]
        {
            let decisions = [REPLICA, replicas_only, MASTER]
                .map(|it| decide_retry(NotExecuted, Read, failure, it));
            assert_eq!(decisions, [RerouteToMaster, Fail, Fail]);
        }
    }
}
