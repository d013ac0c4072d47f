//! Querying the master, running failovers, and waiting for the deployment to converge.

use std::{cmp::Reverse, collections::HashMap, io};

use redis::{Cmd, InfoDict, cmd};

use super::{
    Lab,
    server::{Kind, Server},
    wait::{ensure, wait_until},
};
use crate::address::Address;

/// Sentinel's fields for one master, replica or peer sentinel.
pub(super) type Fields = HashMap<String, String>;

/// One sentinel's view of the master.
struct SentinelView {
    master: Address,
    epoch: u64,
    /// False on the leader of a failover, from the promotion until its own `+switch-master`.
    has_switched: bool,
    flags: String,
}

impl Lab {
    /// The master according to the running sentinel with the highest epoch, or the last known
    /// master if none is running. It may be dead, if the sentinels have not replaced it yet.
    pub fn master(&self) -> io::Result<Address> {
        // A sentinel may have removed the master, or be killed by another thread.
        let sentinels = self.list_running(Kind::Sentinel);
        let views = sentinels.iter().filter_map(|sentinel| self.query_view(sentinel).ok());
        if let Some(newest) = views.min_by_key(|view| Reverse(view.epoch)) {
            self.find_server(&newest.master)?;
            self.lock_registry().master = newest.master;
        }
        Ok(self.lock_registry().master.clone())
    }

    /// Makes `sentinel` start a planned failover, and returns without waiting for its end.
    ///
    /// It retries while the sentinel is busy with another failover or has no replica to promote.
    pub fn begin_failover(&self, sentinel: &Address) -> io::Result<()> {
        let mut connection = self.connection(sentinel)?;
        let command = self.build_sentinel_command("FAILOVER");
        wait_until("a failover to begin", || match command.exec(&mut connection) {
            Err(e) if matches!(e.code(), Some("INPROG" | "NOGOODSLAVE")) => {
                Err(io::Error::other(e))
            }
            outcome => Ok(outcome),
        })?
        .map_err(|e| io::Error::other(format!("{sentinel} refused to fail over: {e}")))
    }

    /// Runs a planned failover, and returns the new master once the sentinels have switched to it.
    ///
    /// The old master keeps acknowledging writes for about ten seconds, as in production.
    pub fn fail_over(&self) -> io::Result<Address> {
        ensure(self.nodes().len() > 1, "a failover needs a replica")?;
        let sentinels = self.list_running(Kind::Sentinel);
        let leader = sentinels.first();
        let leader = leader.ok_or_else(|| io::Error::other("a failover needs a sentinel"))?;
        self.fail_over_through(&leader.address)
    }

    /// As [`fail_over`](Self::fail_over), led by this sentinel.
    pub fn fail_over_through(&self, leader: &Address) -> io::Result<Address> {
        let old = wait_until("the last failover to end", || self.get_master_without_failover())?;
        wait_until("a new master", || {
            // A sentinel can accept the command and then abort, for example just after a
            // disconnect.
            if self.get_master_without_failover().is_ok_and(|master| master == old) {
                self.begin_failover(leader)?;
            }
            self.get_new_master(&old)
        })
    }

    /// Waits until every running sentinel names the same master, other than `old`, and returns it.
    pub fn wait_for_new_master(&self, old: &Address) -> io::Result<Address> {
        wait_until("a new master", || self.get_new_master(old))
    }

    /// Waits until the running servers have converged: every replica follows the master and has
    /// caught up, and every sentinel knows them all and has no failover in progress.
    ///
    /// Sentinel takes about ten seconds to demote an old master; see
    /// [`settle_now`](Self::settle_now).
    pub fn settle(&self) -> io::Result<()> {
        wait_until("the lab to settle", || self.check_convergence(&self.get_healthy_master()?))
    }

    /// As [`settle`](Self::settle), but demotes an old master at once, in the way that Sentinel
    /// would later.
    pub fn settle_now(&self) -> io::Result<()> {
        wait_until("the lab to settle", || {
            let master = self.get_healthy_master()?;
            for node in self.list_running(Kind::Node) {
                if node.address != master && !is_replica_of(&query_replication(&node)?, &master) {
                    demote_node(&node, &master)?;
                }
            }
            self.check_convergence(&master)
        })
    }

    fn get_agreed_master(&self) -> io::Result<(Address, Vec<SentinelView>)> {
        let sentinels = self.list_running(Kind::Sentinel);
        let views = sentinels.iter().map(|sentinel| self.query_view(sentinel));
        let views = views.collect::<io::Result<Vec<_>>>()?;
        if let Some(first) = views.first() {
            ensure(views.iter().all(|o| o.master == first.master), "the sentinels disagree")?;
            self.lock_registry().master = first.master.clone();
        }
        Ok((self.lock_registry().master.clone(), views))
    }

    pub(super) fn get_new_master(&self, old: &Address) -> io::Result<Address> {
        let (master, views) = self.get_agreed_master()?;
        ensure(master != *old, format_args!("the master is still {old}"))?;
        ensure(views.iter().any(|view| view.has_switched), "no sentinel has switched")?;
        Ok(master)
    }

    /// The master, while no sentinel leads a failover.
    fn get_master_without_failover(&self) -> io::Result<Address> {
        let (master, views) = self.get_agreed_master()?;
        let busy = views.iter().any(|view| view.flags.contains("failover_in_progress"));
        ensure(!busy, "a sentinel is still leading a failover").map(|()| master)
    }

    fn get_healthy_master(&self) -> io::Result<Address> {
        let (master, views) = self.get_agreed_master()?;
        for SentinelView { flags, .. } in views {
            ensure(flags == "master", format_args!("a sentinel flags {master} as {flags}"))?;
        }
        Ok(master)
    }

    fn query_view(&self, sentinel: &Server) -> io::Result<SentinelView> {
        // Sentinel has no MULTI, but executes pipelined commands without running a timer in
        // between.
        let mut commands = redis::pipe();
        commands.add_command(self.build_sentinel_command("MASTER"));
        commands.add_command(self.build_sentinel_command("GET-MASTER-ADDR-BY-NAME"));
        let (fields, (host, port)): (Fields, (String, u16)) = sentinel.query_pipeline(&commands)?;
        Ok(SentinelView {
            master: Address::new(&host, port),
            epoch: get_field(&fields, "config-epoch").parse().map_err(io::Error::other)?,
            has_switched: get_field(&fields, "port") == port.to_string(),
            flags: get_field(&fields, "flags").to_owned(),
        })
    }

    fn check_convergence(&self, master: &Address) -> io::Result<()> {
        let (nodes, sentinels) = (self.list_running(Kind::Node), self.list_running(Kind::Sentinel));
        for sentinel in &sentinels {
            let listed: Vec<Fields> = sentinel.query(&self.build_sentinel_command("REPLICAS"))?;
            for replica in nodes.iter().filter(|node| node.address != *master) {
                check_listed(sentinel, &listed, replica, "slave")?;
            }
            let listed: Vec<Fields> = sentinel.query(&self.build_sentinel_command("SENTINELS"))?;
            for peer in sentinels.iter().filter(|peer| peer.address != sentinel.address) {
                check_listed(sentinel, &listed, peer, "sentinel")?;
            }
        }
        let linked = self.check_links(master)?;
        // A link is reported up before the master streams to it. PUBLISH replicates and sets no
        // key.
        let mut barrier = redis::pipe();
        barrier.publish("__lab__", "").ignore().cmd("WAIT").arg(linked).arg(100);
        let (confirmed,): (usize,) = self.find_server(master)?.query_pipeline(&barrier)?;
        ensure(
            confirmed >= linked,
            format_args!("{confirmed} of {linked} replicas confirmed the offset"),
        )
    }

    /// Checks that every running replica has finished its sync with `master`, and counts them.
    pub(super) fn check_links(&self, master: &Address) -> io::Result<usize> {
        let mut replicas = self.list_running(Kind::Node);
        replicas.retain(|node| node.address != *master);
        for replica in &replicas {
            let info = query_replication(replica)?;
            let linked = info.get::<String>("master_link_status").as_deref() == Some("up");
            let address = &replica.address;
            ensure(
                linked && is_replica_of(&info, master),
                format_args!("{address} is not linked"),
            )?;
        }
        Ok(replicas.len())
    }

    pub(super) fn build_sentinel_command(&self, subcommand: &str) -> Cmd {
        cmd("SENTINEL").arg(subcommand).arg(self.master_name()).take()
    }
}

/// Checks that `sentinel` has the run ID of `server`, and no flag on it other than `role`.
fn check_listed(sentinel: &Server, list: &[Fields], server: &Server, role: &str) -> io::Result<()> {
    let port = server.peer_port().to_string();
    let entry =
        list.iter().find(|e| get_field(e, "port") == port && !get_field(e, "runid").is_empty());
    let flags = entry.map_or("unknown", |entry| get_field(entry, "flags"));
    // Valkey keeps a peer's `master_down` flag long after the failover.
    let flags = flags.trim_end_matches(",master_down");
    ensure(flags == role, format_args!("{} has {} as {flags}", sentinel.address, server.address))
}

pub(super) fn get_field<'a>(fields: &'a Fields, name: &str) -> &'a str {
    fields.get(name).map_or("", String::as_str)
}

pub(super) fn query_replication(node: &Server) -> io::Result<InfoDict> {
    node.query(cmd("INFO").arg("replication"))
}

pub(super) fn is_replica_of(replication: &InfoDict, master: &Address) -> bool {
    replication.get("master_port") == Some(master.port())
}

fn demote_node(node: &Server, master: &Address) -> io::Result<()> {
    let mut commands = redis::pipe();
    commands.atomic().cmd("REPLICAOF").arg(master.host()).arg(master.port());
    commands.cmd("CONFIG").arg("REWRITE");
    for clients in ["normal", "pubsub"] {
        commands.cmd("CLIENT").arg(&["KILL", "TYPE", clients]);
    }
    node.query_pipeline(&commands)
}
