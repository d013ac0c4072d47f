//! The reply to `INFO replication`.

use std::sync::Arc;

use redis::Value;

use crate::{
    address::Address,
    resp::{as_info_text, find_info_field},
};

/// Identifies one replication history. A promotion or a restart changes it.
pub(crate) type ReplicationId = Arc<str>;

/// A byte count in one replication stream.
pub(crate) type Offset = u64;

/// The default of `replica-priority`.
pub(crate) const DEFAULT_PRIORITY: u32 = 100;

/// A point in one replication history. Offsets compare only under the same id.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Position {
    pub(crate) replication_id: ReplicationId,
    pub(crate) offset: Offset,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ReplicationInfo {
    Master(MasterInfo),
    Replica(ReplicaInfo),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct MasterInfo {
    pub(crate) position: Position,
    /// The last byte inherited from the former master.
    pub(crate) promoted_at: Option<Position>,
    pub(crate) replicas: Vec<ConnectedReplica>,
    /// Only if `INFO stats` was requested too.
    pub(crate) sync_count: Option<SyncCount>,
}

/// How many full and partial synchronizations a master has accepted. Every replica that connects
/// changes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SyncCount(pub(crate) u64);

/// A replica as its master lists it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ConnectedReplica {
    pub(crate) address: Address,
    /// False during a full synchronization.
    pub(crate) is_online: bool,
    pub(crate) acked_offset: Offset,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReplicaInfo {
    /// Counts only what has been applied, unlike `slave_read_repl_offset`.
    pub(crate) position: Position,
    pub(crate) master_link: MasterLink,
    /// `replica-priority`. Sentinel never promotes a replica with priority 0.
    pub(crate) priority: u32,
}

/// The state of a replica's connection to its master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MasterLink {
    Up,
    Down,
    Syncing,
}

impl ReplicationInfo {
    pub(crate) fn from_reply(reply: &Value) -> Option<Self> {
        Self::parse(as_info_text(reply)?)
    }

    pub(crate) fn get_position(&self) -> &Position {
        match self {
            Self::Master(MasterInfo { position, .. })
            | Self::Replica(ReplicaInfo { position, .. }) => position,
        }
    }

    /// One pass, because every batch of replicated writes parses this reply.
    pub(crate) fn parse(info: &str) -> Option<Self> {
        let (mut role, mut id, mut former_id, mut link_status, mut syncing) = Default::default();
        let (mut master_offset, mut replica_offset, mut first_own_offset) = (None, None, None);
        let (mut replicas, mut priority) = (Vec::new(), DEFAULT_PRIORITY);
        for (name, value) in info.lines().filter_map(|line| line.split_once(':')) {
            match name {
                "role" => role = Some(value),
                "master_replid" => id = Some(value),
                "master_replid2" => former_id = Some(value),
                "master_link_status" => link_status = Some(value),
                "master_sync_in_progress" => syncing = Some(value),
                "master_repl_offset" => master_offset = value.parse::<Offset>().ok(),
                "slave_repl_offset" => replica_offset = value.parse::<Offset>().ok(),
                // It is -1 on a master that was never promoted.
                "second_repl_offset" => first_own_offset = value.parse::<Offset>().ok(),
                "slave_priority" => priority = value.parse().ok()?,
                _ if name.starts_with("slave") => replicas.extend(ConnectedReplica::parse(value)),
                _ => {}
            }
        }
        let replication_id = ReplicationId::from(id?);
        if role? == "master" {
            let last_inherited = first_own_offset.and_then(|offset| offset.checked_sub(1));
            let promoted_at = last_inherited
                .zip(former_id)
                .map(|(offset, id)| Position { replication_id: id.into(), offset });
            let position = Position { replication_id, offset: master_offset? };
            let info = MasterInfo { position, promoted_at, replicas, sync_count: None };
            return Some(Self::Master(info));
        }
        let master_link = match (link_status?, syncing?) {
            ("up", "0") => MasterLink::Up,
            (_, "0") => MasterLink::Down,
            _ => MasterLink::Syncing,
        };
        let position = Position { replication_id, offset: replica_offset.unwrap_or_default() };
        Some(Self::Replica(ReplicaInfo { position, master_link, priority }))
    }
}

impl MasterInfo {
    pub(crate) fn online_replicas(&self) -> impl Iterator<Item = &ConnectedReplica> {
        self.replicas.iter().filter(|replica| replica.is_online)
    }

    pub(crate) fn lists_replica(&self, address: &Address) -> bool {
        self.replicas.iter().any(|replica| replica.address == *address)
    }

    /// `None` unless the replica is online. A half-open connection leaves a second, older entry.
    pub(crate) fn get_acked_offset(&self, address: &Address) -> Option<Offset> {
        self.online_replicas().filter(|it| it.address == *address).map(|it| it.acked_offset).max()
    }
}

impl SyncCount {
    /// `reply` answers `INFO stats`.
    pub(crate) fn from_reply(reply: &Value) -> Option<Self> {
        let get_count = |name| find_info_field(reply, name)?.parse::<u64>().ok();
        Some(Self(get_count("sync_full")?.wrapping_add(get_count("sync_partial_ok")?)))
    }
}

impl ConnectedReplica {
    /// Parses `ip=HOST,port=PORT,state=online,offset=OFFSET,...`.
    fn parse(description: &str) -> Option<Self> {
        let field = |name| description.split(',').find_map(|pair| pair.strip_prefix(name));
        Some(Self {
            address: Address::new(field("ip=")?, field("port=")?.parse().ok()?),
            is_online: field("state=")? == "online",
            acked_offset: field("offset=")?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(replication_id: &str, offset: Offset) -> Position {
        Position { replication_id: replication_id.into(), offset }
    }

    #[test]
    fn master_info_has_replica_offsets_and_the_promotion_point() {
        let info = "# Replication\r\nrole:master\r\nconnected_slaves:2\r\n\
            slave0:ip=::1,port=6380,state=online,offset=80,lag=0\r\n\
            slave1:ip=10.0.0.3,port=6379,state=wait_bgsave,offset=0,lag=0\r\n\
            master_replid:new\r\nmaster_replid2:old\r\n\
            master_repl_offset:90\r\nsecond_repl_offset:51\r\n";
        let replica = |host, port, is_online, acked_offset| ConnectedReplica {
            address: Address::new(host, port),
            is_online,
            acked_offset,
        };
        let expected = MasterInfo {
            position: position("new", 90),
            promoted_at: Some(position("old", 50)),
            replicas: vec![replica("::1", 6380, true, 80), replica("10.0.0.3", 6379, false, 0)],
            sync_count: None,
        };
        assert_eq!(ReplicationInfo::parse(info), Some(ReplicationInfo::Master(expected)));
    }

    #[test]
    fn replica_info_has_the_applied_offset() {
        let info = "role:slave\r\nmaster_link_status:up\r\nmaster_sync_in_progress:0\r\n\
            slave_read_repl_offset:90\r\nslave_repl_offset:70\r\nslave_priority:0\r\n\
            master_replid:id\r\n";
        let expected =
            ReplicaInfo { position: position("id", 70), master_link: MasterLink::Up, priority: 0 };
        assert_eq!(ReplicationInfo::parse(info), Some(ReplicationInfo::Replica(expected)));
    }
}
