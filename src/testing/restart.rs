//! Restarting a server without erasing its replicas.
//!
//! Replicas copy an empty master as soon as it listens again. Sentinel's
//! `master-reboot-down-after-period` does not prevent that: the sentinel clears its reboot flag at
//! the first `PONG`, and even a failover comes after the replicas' resync. So a master without
//! persistence must stay down until it has been replaced.

use std::io;

use super::{
    Lab,
    failover::{Fields, get_field, is_replica_of, query_replication},
    server::{Kind, Server, ServerState},
    wait::{ensure, wait_until},
};
use crate::address::Address;

/// Sentinel's default. A failover after a longer delay might not fit in the lab's timeout.
const MAX_DOWN_AFTER_MS: u64 = 30_000;

impl Lab {
    /// Kills a server unless it is dead, starts it at the same address, and waits for it to answer.
    ///
    /// It has no data, and keeps its configuration file as Sentinel last rewrote it. So a killed
    /// master comes back as a master, and a sentinel remembers its epoch.
    ///
    /// A master is started only after the sentinels have replaced it, so the deployment keeps its
    /// data. If they cannot replace it, or [`down_after`](super::LabBuilder::down_after) is over
    /// 30 seconds, it is started at once and its replicas copy its empty data set.
    pub fn restart(&self, server: &Address) -> io::Result<()> {
        let server = self.find_server(server)?;
        server.kill();
        if self.has_running_replica(&server.address) && self.can_fail_over() {
            wait_until("a failover before the restart", || {
                let address = &server.address;
                self.get_new_master(address)?;
                ensure(!self.has_running_replica(address), format_args!("{address} has a replica"))
            })?;
        }
        server.spawn(&self.program, &self.workspace)?;
        server.wait_for_startup()?;
        if server.state() == ServerState::Isolated {
            self.heal(&server.address)?;
        }
        Ok(())
    }

    fn has_running_replica(&self, master: &Address) -> bool {
        // Sentinel kills a node's connections when it reconfigures the node, so retry once.
        let query = |node: &Server| query_replication(node).or_else(|_| query_replication(node));
        let nodes = self.list_running(Kind::Node);
        nodes.iter().any(|node| query(node).is_ok_and(|info| is_replica_of(&info, master)))
    }

    fn can_fail_over(&self) -> bool {
        let sentinels = self.list_running(Kind::Sentinel);
        let ready = sentinels.iter().filter(|it| self.can_lead_failover(it).unwrap_or(false));
        ready.count() > self.sentinels().len() / 2
    }

    fn can_lead_failover(&self, sentinel: &Server) -> io::Result<bool> {
        let master: Fields = sentinel.query(&self.build_sentinel_command("MASTER"))?;
        let replicas: Vec<Fields> = sentinel.query(&self.build_sentinel_command("REPLICAS"))?;
        let down_after_ms = get_field(&master, "down-after-milliseconds").parse::<u64>();
        let is_promotable = |replica: &Fields| {
            !get_field(replica, "flags").contains("s_down")
                && get_field(replica, "slave-priority") != "0"
        };
        Ok(down_after_ms.is_ok_and(|it| it <= MAX_DOWN_AFTER_MS)
            && replicas.iter().any(is_promotable))
    }
}
