//! Runs `tests/scenarios`. A new case is a few lines there.
//!
//! A case starts with `== description`. It has sentinels `s0 s1 s2`, all configured, and nodes
//! `a b c`. In a report's lists, each entry may end in `:down`, `:disconnected` or `:priority0`.
//!
//! | Line | Meaning |
//! |---|---|
//! | `url URL` | Restarts the client with this configuration. |
//! | `steady` | All sentinels report `a` at epoch 0, and `b` and `c` are in sync with it. |
//! | `wait MS` | Time passes, with calls and a probe round every 100 ms. |
//! | `poll MS` | The same, and each connected sentinel repeats its report in every round. |
//! | `idle MS` | Time passes without calls, with the rounds that the client schedules. |
//! | `suspend MS` | Time passes without rounds. |
//! | `slow MS` | A round starts, and its replies arrive after this time. |
//! | `stall OFFSET` | A write at this offset of history `h` is unconfirmed after a `WAIT`. |
//! | `s0,s1 report NODE EPOCH` | A report from each of these sentinels. |
//! | `s0 publish CHANNEL PAYLOAD` | An event in Sentinel's format. Every port is 1. |
//! | `s0 lost [KIND]` | Its connection fails. |
//! | `s0 resolve IP,IP` | Its name has these addresses. |
//! | `a is ROLE HISTORY OFFSET` | Its reply from now on. |
//! | `a is frozen`, `unreachable`, `stopped`, `denied` | Likewise. |
//! | `expect KEY=VALUE ...` | See `Case::observe`. |
//!
//! - `report` takes `from=NODE:STAGE`, `replicas=`, `peers=`, `id=`, `master=down`, `ping=stalled`.
//! - `is ROLE` takes `run=`, `online=NODE[@ACKED],...`, `promoted_at=HISTORY:OFFSET`, `priority=`,
//!   `syncs=`.
//! - In `expect`, `events` and `rounds` are those since they were last expected. `confirmed.MS` is
//!   for a write that was executed that long ago.

use std::collections::BTreeMap;

use super::*;
use crate::{
    config::Durability,
    error::{Error, ErrorKind},
    sentinel::{Failover, FailoverStage, SentinelEvent},
    snapshot::{Health, StalledWrite, SyncCount},
};

const STEADY: [&str; 5] = [
    "s0,s1,s2 report a 0",
    "a is master h 10 online=b,c",
    "b,c is replica h 10",
    "wait 100",
    "expect master=a in_sync=b,c required=b,c confirmed=10 health=Ready connect=Ok",
];

#[test]
fn every_scenario_passes() {
    let mut failures = Vec::new();
    for (file, text) in read_data_files("scenarios") {
        let mut case = Case::new();
        for (index, line) in text.lines().enumerate() {
            if let Err(mismatch) = case.run_line(line) {
                failures.push(format!("{file}:{}: {mismatch}", index + 1));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

struct Case {
    harness: Harness,
    /// How each node replies to probes, as the words after `is`.
    nodes: BTreeMap<Address, String>,
    /// Each connected sentinel's report, and its last contact with the master if that has stalled.
    reports: BTreeMap<Address, (Report, Option<Instant>)>,
    round_count: usize,
}

impl Case {
    fn new() -> Self {
        let harness = Harness::with_sentinels(&parse_addresses("s0,s1,s2"));
        Self { harness, nodes: BTreeMap::new(), reports: BTreeMap::new(), round_count: 0 }
    }

    fn run_line(&mut self, line: &str) -> Result<(), String> {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [] | ["#", ..] => {}
            ["==", ..] => *self = Self::new(),
            ["url", url] => self.harness = Harness::new(&url.parse().unwrap(), Instant::now()),
            ["steady"] => {
                STEADY.iter().try_for_each(|line| self.run_line(line))?;
                self.harness.events.clear();
            }
            [mode @ ("wait" | "poll" | "idle"), millis] => {
                self.pass_time(mode, millis.parse().unwrap())
            }
            ["suspend", millis] => {
                self.harness.now += Duration::from_millis(millis.parse().unwrap())
            }
            ["slow", millis] => self.run_round(Duration::from_millis(millis.parse().unwrap())),
            ["stall", offset] => {
                let term = self.harness.topology.master.as_ref().unwrap().term;
                let (position, since) =
                    (build_position("h", offset.parse().unwrap()), self.harness.now);
                self.harness.apply_input(Input::WriteStalled(StalledWrite {
                    term,
                    position,
                    since,
                }));
            }
            ["expect", ref expectations @ ..] => {
                for (key, expected) in expectations.iter().map(|it| it.split_once('=').unwrap()) {
                    let actual = self.observe(key);
                    if actual != expected {
                        return Err(format!("{key} is {actual}, expected {expected}"));
                    }
                }
            }
            [nodes, "is", ref state @ ..] => {
                self.nodes
                    .extend(parse_addresses(nodes).into_iter().map(|it| (it, state.join(" "))));
            }
            [sentinels, verb, ref words @ ..] => {
                for sentinel in parse_addresses(sentinels) {
                    let Some(update) = parse_update(&sentinel, verb, words) else { continue };
                    if let SentinelUpdate::Report(report) = &update {
                        let stalled_at = find_option(words, "ping").map(|_| self.harness.now);
                        self.reports.insert(sentinel.clone(), (report.clone(), stalled_at));
                    } else if verb == "lost" {
                        self.reports.remove(&sentinel);
                    }
                    self.harness.apply_sentinel_update(&sentinel, update);
                }
            }
            _ => panic!("invalid line {line:?}"),
        }
        Ok(())
    }

    fn pass_time(&mut self, mode: &str, millis: u64) {
        let start = self.harness.get_elapsed_millis();
        for time in (start + 1..=start + millis).filter(|time| time % 100 == 0) {
            self.harness.run_until(time);
            if mode != "idle" {
                self.harness.apply_input(Input::Activity);
            } else if !self.harness.is_round_due() {
                continue;
            }
            self.run_round(Duration::ZERO);
            for (sentinel, (report, stalled_at)) in self.reports.iter().filter(|_| mode == "poll") {
                let age = stalled_at.map_or(Duration::ZERO, |at| self.harness.now - at);
                let report = Report { master_ping_age: Some(age), ..report.clone() };
                self.harness.apply_sentinel_update(sentinel, SentinelUpdate::Report(report));
            }
        }
        self.harness.run_until(start + millis);
    }

    fn run_round(&mut self, latency: Duration) {
        let round_start = self.harness.start_round();
        self.round_count += 1;
        self.harness.now += latency;
        for node in self.nodes.keys() {
            if let Some(result) = self.build_probe_result(node, round_start) {
                self.harness.apply_probe(node, result);
            }
        }
    }

    fn build_probe_result(&self, node: &Address, round_start: RoundStart) -> Option<ProbeResult> {
        let words: Vec<_> = self.nodes[node].split(' ').collect();
        let error = Error::new(ErrorKind::ConnectionLost, "cannot connect");
        let reply = match words[0] {
            "frozen" => return None,
            "unreachable" => return Some(ProbeResult::Unreachable(error)),
            "stopped" => return Some(ProbeResult::Stopped(error)),
            "denied" => ProbeReply::Denied,
            _ => ProbeReply::Replication(parse_info(&words)),
        };
        let run_id = find_option(&words, "run").unwrap_or(node.host());
        Some(build_result(round_start, run_id, reply))
    }

    /// What a write's barrier would show now.
    fn get_master_info(&self) -> MasterInfo {
        let words = &self.nodes[self.harness.topology.master().unwrap()];
        let ReplicationInfo::Master(info) = parse_info(&Vec::from_iter(words.split(' '))) else {
            panic!("the master is {words}");
        };
        info
    }

    fn observe(&mut self, key: &str) -> String {
        let Harness { topology, state, start, now, .. } = &self.harness;
        let (in_sync, replicas) = (&topology.in_sync, topology.replicas.iter());
        let get_confirmed = |durability, age_millis| {
            let (master, executed_at) =
                (self.get_master_info(), *now - Duration::from_millis(age_millis));
            let offset = in_sync.get_confirmed_offset(durability, &master, executed_at, *now);
            offset.map_or("-".into(), |offset| offset.to_string())
        };
        let (node, field) = key.split_once('.').unwrap_or((key, "state"));
        match key {
            "master" => join_hosts(topology.master()),
            "promoted" => join_hosts(&topology.promoted_replica),
            "paused" => topology.is_holding_writes().to_string(),
            "linked" => join_hosts(&in_sync.linked),
            "required" => join_hosts(&in_sync.members),
            "in_sync" => {
                let readable =
                    replicas.filter(|it| it.is_in_sync && it.readable_until >= Some(*now));
                join_hosts(readable.map(|replica| &replica.address))
            }
            "needs_wait" => in_sync.needs_confirmation(Durability::InSync).to_string(),
            "wait_count" => {
                in_sync.count_required(Durability::InSync, &self.get_master_info()).to_string()
            }
            "confirmed" => get_confirmed(Durability::InSync, 0),
            _ if node == "confirmed" => get_confirmed(Durability::InSync, field.parse().unwrap()),
            "confirmed_all" => get_confirmed(Durability::All, 0),
            "health" => match &topology.health {
                Health::Down(error) => format!("Down:{:?}", error.kind()),
                Health::Degraded(reason) if reason.contains("no replica is in sync") => {
                    "Degraded:Unreplicated".into()
                }
                health => get_variant_name(health),
            },
            "connect" => match state.get_startup_result() {
                None => "-".into(),
                Some(Ok(())) => "Ok".into(),
                Some(Err(error)) => format!("{:?}", error.kind()),
            },
            "events" => join_words(self.harness.events.drain(..).map(|it| get_variant_name(&it))),
            "rounds" => std::mem::take(&mut self.round_count).to_string(),
            "queried" => std::mem::take(&mut self.harness.needs_sentinel_query).to_string(),
            "dialed" => join_hosts(&Vec::from_iter(state.list_sentinels())),
            "probed" => join_words(state.list_targets().map(|it| it.address().host().into())),
            "shown" => join_hosts(topology.sentinels.iter().map(|sentinel| &sentinel.address)),
            _ if node.starts_with('s') => {
                get_variant_name(topology.get_sentinel_state(&build_address(node)).unwrap())
            }
            _ => topology.replica(&build_address(node)).map_or("-".into(), |replica| match field {
                "state" => get_variant_name(&replica.state),
                "reached" => replica.reached_round.0.to_string(),
                "replied" => replica.replied_round.0.to_string(),
                "lag" => replica.lag.unwrap().as_millis().to_string(),
                "until" => (replica.readable_until.unwrap() - *start).as_millis().to_string(),
                "cutoff" => (replica.probation_cutoff)
                    .map_or("-".into(), |cutoff| (cutoff - *start).as_millis().to_string()),
                _ => panic!("unknown key {key}"),
            }),
        }
    }
}

fn join_words(words: impl Iterator<Item = String>) -> String {
    words.reduce(|joined, word| format!("{joined},{word}")).unwrap_or_else(|| "-".into())
}

fn join_hosts<'a>(addresses: impl IntoIterator<Item = &'a Address>) -> String {
    join_words(addresses.into_iter().map(|address| address.host().into()))
}

fn get_variant_name(value: &impl std::fmt::Debug) -> String {
    format!("{value:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

fn parse_addresses(hosts: &str) -> Vec<Address> {
    hosts.split_terminator(',').map(build_address).collect()
}

fn find_option<'a>(words: &[&'a str], name: &str) -> Option<&'a str> {
    words.iter().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn parse_liveness(word: &str) -> Liveness {
    match word {
        "up" | "priority0" => Liveness::Up,
        "down" => Liveness::Down,
        "disconnected" => Liveness::Disconnected,
        _ => panic!("unknown flag {word}"),
    }
}

/// Each is `HOST[/ID][:FLAG]`.
fn parse_listed_nodes(text: &str) -> Vec<ListedNode> {
    let parse_entry = |entry: &str| {
        let (name, flag) = entry.split_once(':').unwrap_or((entry, "up"));
        let (host, id) = name.split_once('/').unwrap_or((name, name));
        ListedNode {
            address: build_address(host),
            liveness: parse_liveness(flag),
            priority: if flag == "priority0" { 0 } else { DEFAULT_PRIORITY },
            ..build_listed_node(&build_address(id))
        }
    };
    text.split_terminator(',').map(parse_entry).collect()
}

fn parse_update(sentinel: &Address, verb: &str, words: &[&str]) -> Option<SentinelUpdate> {
    Some(match (verb, words) {
        ("report", [master, epoch, options @ ..]) => {
            let id = find_option(options, "id").map_or(sentinel.clone(), build_address);
            let vote = (epoch.parse().unwrap(), &build_address(master));
            let base =
                build_report(&id, vote, &parse_addresses("a,b,c"), &parse_addresses("s0,s1,s2"));
            SentinelUpdate::Report(Report {
                failover: find_option(options, "from").map(parse_failover),
                master_liveness: find_option(options, "master")
                    .map_or(Liveness::Up, parse_liveness),
                replicas: find_option(options, "replicas")
                    .map_or(base.replicas, parse_listed_nodes),
                peers: find_option(options, "peers").map_or(base.peers, parse_listed_nodes),
                ..base
            })
        }
        ("publish", [channel, payload @ ..]) => {
            SentinelUpdate::Event(SentinelEvent::parse(channel, &payload.join(" "), MASTER_NAME)?)
        }
        ("lost", []) => SentinelUpdate::Lost(Error::new(ErrorKind::ConnectionLost, "refused")),
        ("lost", ["Auth"]) => SentinelUpdate::Lost(Error::new(ErrorKind::Auth, "wrong password")),
        ("resolve", [ips]) => SentinelUpdate::Resolved(parse_addresses(ips)),
        _ => panic!("invalid sentinel line {verb} {words:?}"),
    })
}

fn parse_failover(text: &str) -> Failover {
    let (from, name) = text.split_once(':').unwrap();
    let stages = [FailoverStage::Tried, FailoverStage::Elected, FailoverStage::Promoted];
    let stage = stages.into_iter().find(|it| get_variant_name(it).eq_ignore_ascii_case(name));
    Failover { from: build_address(from), stage: stage.unwrap() }
}

fn parse_info(words: &[&str]) -> ReplicationInfo {
    let [role, history, offset, ..] = *words else { panic!("invalid node state {words:?}") };
    let parse_position =
        |(history, offset): (&str, &str)| build_position(history, offset.parse().unwrap());
    let position = parse_position((history, offset));
    let master_link = match role {
        "replica" => MasterLink::Up,
        "unlinked" => MasterLink::Down,
        "syncing" => MasterLink::Syncing,
        "master" => {
            let online = find_option(words, "online").unwrap_or_default().split_terminator(',');
            let online = online.map(|entry| entry.split_once('@').unwrap_or((entry, offset)));
            let online = online.map(|(host, acked)| (build_address(host), acked.parse().unwrap()));
            let promoted_at = find_option(words, "promoted_at").and_then(|it| it.split_once(':'));
            let promoted_at = promoted_at.map(parse_position);
            return ReplicationInfo::Master(MasterInfo {
                promoted_at,
                sync_count: Some(SyncCount(
                    find_option(words, "syncs").map_or(0, |it| it.parse().unwrap()),
                )),
                ..build_master_info(position, online)
            });
        }
        _ => panic!("unknown role {role}"),
    };
    let priority =
        find_option(words, "priority").map_or(DEFAULT_PRIORITY, |it| it.parse().unwrap());
    ReplicationInfo::Replica(ReplicaInfo { position, master_link, priority })
}
