//! The model of a data node: its log, its role and its process.

use std::{fmt::Write, time::Instant};

use super::{
    Simulation,
    clock::millis,
    history::{Key, WriteId},
    network::{Host, NODE_COUNT},
    replication::{Downstream, LinkState, Upstream},
};
use crate::address::RunId;

/// One unit of the replication stream. An offset is a count of entries.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// `None` for a `PUBLISH`, `PING` or `REPLCONF GETACK`.
    pub(super) write: Option<(Key, WriteId)>,
    pub(super) created_at: Instant,
}

#[derive(Default)]
pub(super) struct Node {
    /// The replication stream from its start, which also defines the data.
    pub(super) log: Vec<Entry>,
    pub(super) replication_id: u64,
    /// `master_replid2`, and the last offset inherited from it.
    pub(super) fork: Option<(u64, usize)>,
    /// `None` on a master.
    pub(super) upstream: Option<Upstream>,
    /// By node index. An entry outlives its connection, until this node changes its role.
    pub(super) downstreams: [Option<Downstream>; NODE_COUNT],
    pub(super) sync_count: u64,
    pub(super) is_stopped: bool,
    pub(super) loading_until: Option<Instant>,
    /// It restarted without persistence, and has not synchronized since.
    pub(super) has_lost_data: bool,
    pub(super) restart_count: u32,
}

pub(super) fn list_values(log: &[Entry], key: Key) -> impl Iterator<Item = WriteId> {
    log.iter().filter_map(move |entry| entry.write.filter(|it| it.0 == key).map(|it| it.1))
}

impl Node {
    pub(super) fn is_master(&self) -> bool {
        self.upstream.is_none()
    }

    pub(super) fn get_master(&self) -> Option<usize> {
        self.upstream.as_ref().map(|upstream| upstream.master)
    }

    pub(super) fn get_run_id(&self) -> RunId {
        RunId::new(&self.restart_count.to_string())
    }

    pub(super) fn list_connected_replicas(&self) -> impl Iterator<Item = (usize, &Downstream)> {
        let downstreams = self.downstreams.iter().enumerate();
        downstreams
            .filter_map(|(index, it)| Some((index, it.as_ref()?)))
            .filter(|it| it.1.is_connected())
    }

    /// The reply to `INFO replication`.
    pub(super) fn format_info(&self) -> String {
        let offset = self.log.len();
        let mut info =
            format!("master_replid:{}\nmaster_repl_offset:{offset}\n", self.replication_id);
        if let Some((id, last_inherited)) = self.fork {
            writeln!(info, "master_replid2:{id}\nsecond_repl_offset:{}", last_inherited + 1)
                .unwrap();
        }
        if let Some(Upstream { state, .. }) = &self.upstream {
            let status = if *state == LinkState::Up { "up" } else { "down" };
            let is_syncing = u8::from(*state == LinkState::Syncing);
            return format!(
                "{info}role:slave\nmaster_link_status:{status}\n\
                 master_sync_in_progress:{is_syncing}\nslave_repl_offset:{offset}"
            );
        }
        for (index, replica) in self.list_connected_replicas() {
            let (port, offset) = (Host::Node(index).to_address().port(), replica.acked_offset);
            let state = if replica.is_online { "online" } else { "wait_bgsave" };
            writeln!(info, "slave{index}:ip=node,port={port},state={state},offset={offset}")
                .unwrap();
        }
        info + "role:master"
    }
}

impl Simulation {
    /// Node 0 starts as the master of the others.
    pub(super) fn start_nodes(&mut self) {
        self.nodes[0].replication_id = self.generate_id();
        self.propagate(0, None);
        for node in 0..NODE_COUNT {
            if node != 0 {
                self.set_master(node, 0);
            }
            self.repeat_on_node(node, 100, Self::poll_sessions);
            self.repeat_on_node(node, 1000, Self::maintain_upstream);
        }
    }

    fn repeat_on_node(&mut self, node: usize, interval_millis: u64, action: fn(&mut Self, usize)) {
        self.repeat(millis(interval_millis), move |sim| {
            if !sim.nodes[node].is_stopped && !sim.is_frozen(Host::Node(node)) {
                action(sim, node);
            }
        });
    }

    pub(super) fn is_loading(&self, node: usize) -> bool {
        self.nodes[node].loading_until.is_some_and(|until| self.now < until)
    }

    /// `REPLICAOF NO ONE`.
    pub(super) fn promote_node(&mut self, node: usize) {
        self.trace(format_args!(
            "node {node} is promoted at offset {}",
            self.nodes[node].log.len()
        ));
        self.record_promotion(node);
        if !self.nodes[node].is_master() {
            self.close_replication_links(node);
            let id = self.generate_id();
            let state = &mut self.nodes[node];
            state.fork = Some((state.replication_id, state.log.len()));
            (state.replication_id, state.upstream) = (id, None);
            state.downstreams = Default::default();
        }
    }

    /// `REPLICAOF`.
    pub(super) fn set_master(&mut self, node: usize, master: usize) {
        self.trace(format_args!("node {node} replicates node {master}"));
        self.close_replication_links(node);
        self.nodes[node].upstream = Some(Upstream::new(master));
        self.poll_sessions(node);
        self.maintain_upstream(node);
    }

    pub(super) fn stop_node(&mut self, node: usize) {
        self.close_sessions(node);
        self.close_replication_links(node);
        self.nodes[node].is_stopped = true;
    }

    /// A master loads its append-only file. A replica has no persistence.
    pub(super) fn restart_node(&mut self, node: usize) {
        let (id, loading_time) = (self.generate_id(), self.sample_millis(0..300));
        let state = &mut self.nodes[node];
        (state.is_stopped, state.replication_id, state.fork) = (false, id, None);
        state.restart_count += 1;
        state.downstreams = Default::default();
        if state.is_master() {
            state.loading_until = Some(self.now + loading_time);
        } else {
            (state.log, state.has_lost_data) = (Vec::new(), true);
        }
    }
}
