//! Network partitions without a firewall.
//!
//! Servers authenticate to each other as dedicated ACL users, so clients are not affected. Revoking
//! the sentinels' permissions turns their pings into errors, which they treat as no reply. The
//! replicas' user is disabled instead: if `PSYNC` were denied, Redis 6.2 would free its backlog.

use std::io;

use redis::cmd;

use super::{
    Lab,
    conf::{ISOLATED_GRANTS, ISOLATED_USER, PEER_USER, REPLICA_USER},
    failover::{is_replica_of, query_replication},
    server::{Kind, Server, ServerState},
    wait::ensure,
};
use crate::address::Address;

impl Lab {
    /// Partitions a server from the other servers, while clients still reach it.
    ///
    /// A master keeps acknowledging writes while the sentinels replace it. A replica serves
    /// increasingly stale data, and the sentinels flag it as down. A sentinel sees no failover, and
    /// keeps reporting the old master.
    ///
    /// It relies on the lab's own `masteruser` and `sentinel auth-user` settings.
    pub fn isolate(&self, server: &Address) -> io::Result<()> {
        self.set_isolated(&*self.find_server(server)?, true)
    }

    /// As [`isolate`](Self::isolate), with `replicas` on the same side of the partition as
    /// `master`: they keep replicating from it. [`heal`](Self::heal) each server afterwards.
    pub fn isolate_with_replicas(&self, master: &Address, replicas: &[Address]) -> io::Result<()> {
        let master = self.find_server(master)?;
        let replicas = replicas.iter().map(|replica| self.find_server(replica));
        let replicas = replicas.collect::<io::Result<Vec<_>>>()?;
        for replica in &replicas {
            let message =
                format_args!("{} is not a replica of {}", replica.address, master.address);
            ensure(is_replica_of(&query_replication(replica)?, &master.address), message)?;
        }
        master.query::<()>(cmd("ACL").arg(&["SETUSER", ISOLATED_USER, "+@all"]))?;
        replicas.iter().try_for_each(|replica| self.set_isolated(replica, true))?;
        self.set_isolated(&master, true)
    }

    /// Ends the isolation of a server.
    pub fn heal(&self, server: &Address) -> io::Result<()> {
        let server = self.find_server(server)?;
        if server.kind == Kind::Node {
            let grants = Vec::from_iter(ISOLATED_GRANTS.split(' '));
            let mut commands = redis::pipe();
            commands.cmd("ACL").arg("SETUSER").arg(ISOLATED_USER).arg(grants);
            commands.cmd("CLIENT").arg(&["KILL", "USER", ISOLATED_USER]);
            server.query_pipeline::<()>(&commands)?;
        }
        self.set_isolated(&server, false)
    }

    fn set_isolated(&self, server: &Server, isolated: bool) -> io::Result<()> {
        let grant = if isolated { "-@all" } else { "+@all" };
        let mut commands = redis::pipe();
        commands.cmd("ACL").arg(&["SETUSER", PEER_USER, grant]);
        commands.cmd("CLIENT").arg(&["KILL", "USER", PEER_USER]);
        match server.kind {
            Kind::Node => {
                let (state, user) =
                    if isolated { ("off", ISOLATED_USER) } else { ("on", REPLICA_USER) };
                commands.cmd("ACL").arg(&["SETUSER", REPLICA_USER, state]);
                commands.cmd("CLIENT").arg(&["KILL", "USER", REPLICA_USER]);
                commands.cmd("CONFIG").arg(&["SET", "masteruser", user]);
                commands.cmd("CLIENT").arg(&["KILL", "TYPE", "master"]);
                server.query_pipeline::<()>(&commands)?;
            }
            Kind::Sentinel => {
                let user = if isolated { ISOLATED_USER } else { PEER_USER };
                commands.add_command(self.build_sentinel_command("SET")).arg("auth-user").arg(user);
                server.query_pipeline::<()>(&commands)?;
                self.disconnect_from_nodes(server)?;
            }
        }
        server.set_isolated(isolated);
        Ok(())
    }

    /// Makes a sentinel authenticate again, which Redis 6.2 does not do when `auth-user` changes.
    fn disconnect_from_nodes(&self, sentinel: &Server) -> io::Result<()> {
        let name = format!(" name=sentinel-{:.8}-", sentinel.id);
        for node in self.list_servers(Kind::Node) {
            if !matches!(node.state(), ServerState::Running | ServerState::Isolated) {
                continue;
            }
            let clients: String = node.query(cmd("CLIENT").arg("LIST"))?;
            let links = clients.lines().filter(|client| client.contains(&name));
            for id in links.filter_map(|link| link.strip_prefix("id=")?.split(' ').next()) {
                node.query::<()>(cmd("CLIENT").arg(&["KILL", "ID", id]))?;
            }
        }
        Ok(())
    }
}
