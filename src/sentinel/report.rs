//! One sentinel's view of the deployment, and the query that fetches it.

use std::time::Duration;

use redis::{Cmd, Value, cmd};

use crate::{
    address::{Address, RunId},
    resp::{as_text, find_field},
    snapshot::DEFAULT_PRIORITY,
};

/// The version of a master's configuration. Each failover raises it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(pub(crate) u64);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Report {
    /// The id under which the other sentinels list this one.
    pub(crate) id: RunId,
    pub(crate) epoch: Epoch,
    pub(crate) master: Address,
    pub(crate) master_liveness: Liveness,
    /// An upper bound on the time since the sentinel received a valid `PING` reply from `master`.
    pub(crate) master_ping_age: Option<Duration>,
    pub(crate) failover: Option<Failover>,
    pub(crate) replicas: Vec<ListedNode>,
    pub(crate) peers: Vec<ListedNode>,
}

/// A failover that one sentinel is attempting.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Failover {
    pub(crate) from: Address,
    pub(crate) stage: FailoverStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FailoverStage {
    Tried,
    Elected,
    Promoted,
}

/// A replica or another sentinel.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ListedNode {
    pub(crate) address: Address,
    pub(crate) id: Option<RunId>,
    pub(crate) liveness: Liveness,
    /// A replica's `replica-priority`.
    pub(crate) priority: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Liveness {
    Up,
    /// The sentinel has no connection to it, as also happens for a moment after every switch.
    Disconnected,
    Down,
}

pub(super) const QUERY_LENGTH: usize = 6;

/// Why the replies to a query are not a valid report.
#[derive(Debug, PartialEq)]
pub(super) enum ReportError {
    /// The sentinel switched masters during the query, so the address may not belong to the epoch.
    Inconsistent,
    Malformed,
}

impl Report {
    /// During a failover the leader's `MASTER` pairs the new epoch with the old address, so the
    /// address is queried separately, between two reads of the epoch.
    pub(super) fn build_query(master_name: &str) -> [Cmd; QUERY_LENGTH] {
        let build_command = |subcommand| cmd("SENTINEL").arg(subcommand).arg(master_name).clone();
        [
            cmd("SENTINEL").arg("MYID").clone(),
            build_command("MASTER"),
            build_command("GET-MASTER-ADDR-BY-NAME"),
            build_command("REPLICAS"),
            build_command("SENTINELS"),
            build_command("MASTER"),
        ]
    }

    /// `round_trip` is the duration of the query.
    pub(super) fn parse(replies: &[Value], round_trip: Duration) -> Result<Self, ReportError> {
        let [id, before, master, replicas, peers, after] = replies else {
            return Err(ReportError::Malformed);
        };
        let (before, after) = (Fields(before), Fields(after));
        if before.parse_epoch() != after.parse_epoch()
            || before.parse_address() != after.parse_address()
        {
            return Err(ReportError::Inconsistent);
        }
        let assemble = || {
            let [host, port] = master.as_sequence()? else { return None };
            let master = parse_address(as_text(host)?, as_text(port)?)?;
            // The leader still lists the promoted node as a replica.
            let mut nodes = replicas.as_sequence()?.iter().map(Fields).chain([after]);
            let master_fields = nodes.rfind(|node| node.parse_address().as_ref() == Some(&master));
            Some(Self {
                id: RunId::new(as_text(id)?),
                epoch: after.parse_epoch()?,
                master,
                master_liveness: master_fields.unwrap_or(after).parse_liveness(),
                master_ping_age: master_fields
                    .and_then(|it| it.parse_ping_age()?.checked_add(round_trip)),
                failover: after.parse_failover(),
                replicas: parse_listed_nodes(replicas)?,
                peers: parse_listed_nodes(peers)?,
            })
        };
        assemble().ok_or(ReportError::Malformed)
    }

    /// Whether it names a promoted replica that the other sentinels may never adopt.
    pub(crate) fn is_provisional(&self) -> bool {
        self.failover.as_ref().is_some_and(|failover| failover.from != self.master)
    }

    /// How many sentinels make a majority of the group that this one knows.
    pub(crate) fn count_majority(&self) -> usize {
        self.peers.len().div_ceil(2) + 1
    }

    pub(crate) fn find_replica(&self, address: &Address) -> Option<&ListedNode> {
        self.replicas.iter().find(|replica| replica.address == *address)
    }
}

/// The names in a reply to `SENTINEL MASTERS`.
pub(super) fn parse_master_names(reply: &Value) -> Option<Vec<&str>> {
    reply.as_sequence()?.iter().map(|master| Fields(master).get("name")).collect()
}

/// Omits a sentinel whose address was reassigned, which is listed with port 0.
fn parse_listed_nodes(reply: &Value) -> Option<Vec<ListedNode>> {
    Some(reply.as_sequence()?.iter().filter_map(|node| Fields(node).parse_listed_node()).collect())
}

/// Sentinel's description of one server.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Value);

impl<'a> Fields<'a> {
    fn get(&self, name: &str) -> Option<&'a str> {
        as_text(find_field(self.0, name)?)
    }

    fn has_flag(&self, flag: &str) -> bool {
        self.get("flags").is_some_and(|flags| flags.split(',').any(|set| set == flag))
    }

    fn parse_address(&self) -> Option<Address> {
        parse_address(self.get("ip")?, self.get("port")?)
    }

    fn parse_epoch(&self) -> Option<Epoch> {
        self.get("config-epoch")?.parse().ok().map(Epoch)
    }

    fn parse_liveness(&self) -> Liveness {
        if self.has_flag("s_down") {
            Liveness::Down
        } else if self.has_flag("disconnected") {
            Liveness::Disconnected
        } else {
            Liveness::Up
        }
    }

    fn parse_failover(&self) -> Option<Failover> {
        if !self.has_flag("failover_in_progress") {
            return None;
        }
        let stage = match self.get("failover-state") {
            Some("select_slave" | "send_slaveof_noone" | "wait_promotion") => {
                FailoverStage::Elected
            }
            Some("reconf_slaves" | "update_config") => FailoverStage::Promoted,
            _ => FailoverStage::Tried,
        };
        Some(Failover { from: self.parse_address()?, stage })
    }

    fn parse_listed_node(&self) -> Option<ListedNode> {
        let id = self.get("runid").filter(|id| !id.is_empty()).map(RunId::new);
        let priority =
            self.get("slave-priority").and_then(|it| it.parse().ok()).unwrap_or(DEFAULT_PRIORITY);
        Some(ListedNode {
            address: self.parse_address()?,
            id,
            liveness: self.parse_liveness(),
            priority,
        })
    }

    fn parse_ping_age(&self) -> Option<Duration> {
        self.get("last-ok-ping-reply")?.parse().ok().map(Duration::from_millis)
    }
}

fn parse_address(host: &str, port: &str) -> Option<Address> {
    let port = port.parse().ok().filter(|port| *port != 0)?;
    Some(Address::new(host, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_bulk(text: &str) -> Value {
        Value::BulkString(text.into())
    }

    fn build_fields(fields: &str) -> Value {
        let pairs = fields.split(' ').filter_map(|field| field.split_once('='));
        Value::Map(pairs.map(|(name, value)| (build_bulk(name), build_bulk(value))).collect())
    }

    fn build_replies(before: &str, after: &str) -> Vec<Value> {
        vec![
            build_bulk("s0"),
            build_fields(before),
            Value::Array(vec![build_bulk("b"), build_bulk("2")]),
            Value::Array(vec![
                build_fields("ip=c port=3 runid= flags=s_down,slave,disconnected slave-priority=0"),
                build_fields("ip=b port=2 flags=slave,promoted last-ok-ping-reply=40"),
            ]),
            Value::Array(vec![
                build_fields("ip=s port=0 runid=gone"),
                build_fields("ip=s port=9 runid=s1"),
            ]),
            build_fields(after),
        ]
    }

    #[test]
    fn the_leader_in_mid_failover_gives_a_provisional_report() {
        let leader = "ip=a port=1 config-epoch=1 flags=master,failover_in_progress \
                      failover-state=reconf_slaves";
        let report =
            Report::parse(&build_replies(leader, leader), Duration::from_millis(2)).unwrap();
        assert_eq!((report.epoch, &report.master), (Epoch(1), &Address::new("b", 2)));
        let from = Address::new("a", 1);
        assert_eq!(report.failover, Some(Failover { from, stage: FailoverStage::Promoted }));
        assert!(report.is_provisional());
        assert_eq!(report.master_ping_age, Some(Duration::from_millis(42)));
        let replica = report.find_replica(&Address::new("c", 3)).unwrap();
        assert_eq!((replica.liveness, replica.priority), (Liveness::Down, 0));
        assert_eq!(report.peers.len(), 1);
    }

    #[test]
    fn a_switch_in_mid_query_gives_no_report() {
        let replies = build_replies("ip=b port=2 config-epoch=1", "ip=a port=1 config-epoch=2");
        assert_eq!(Report::parse(&replies, Duration::ZERO), Err(ReportError::Inconsistent));
    }

    #[test]
    fn a_reply_of_the_wrong_shape_gives_no_report() {
        let settled = "ip=b port=2 config-epoch=1";
        for index in 0..QUERY_LENGTH {
            let mut replies = build_replies(settled, settled);
            replies[index] = Value::Int(7);
            assert!(Report::parse(&replies, Duration::ZERO).is_err(), "reply {index}");
        }
    }
}
