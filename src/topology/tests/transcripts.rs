//! Replays `tests/transcripts`: the events of real sentinels, each followed by the report that
//! its sentinel would then give.

use std::collections::HashMap;

use super::*;
use crate::{
    error::{Error, ErrorKind},
    sentinel::{Failover, FailoverStage, SentinelEvent},
    snapshot::ReplicaState,
    topology::write_pause::MAX_PAUSE_PER_STAGE,
};

struct Line<'a> {
    millis: u64,
    sentinel: &'a str,
    channel: &'a str,
    payload: &'a str,
}

impl<'a> Line<'a> {
    fn parse(line: &'a str) -> Self {
        let [millis, sentinel, channel, payload] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("invalid line {line:?}");
        };
        Self { millis: millis.parse().unwrap(), sentinel, channel, payload }
    }

    /// The address whose host is the payload's word at `index`.
    fn parse_address(&self, index: usize) -> Address {
        let mut words = self.payload.split(' ').skip(index);
        Address::new(words.next().unwrap(), words.next().unwrap().parse().unwrap())
    }

    /// Applies the change that the event describes to its sentinel's report.
    fn apply(&self, report: &mut Report) {
        let from = report.master.clone();
        let failover = |stage| Some(Failover { from, stage });
        let about_replica = self.payload.starts_with("slave ");
        match self.channel {
            "+try-failover" => report.failover = failover(FailoverStage::Tried),
            "+elected-leader" => report.failover = failover(FailoverStage::Elected),
            "-failover-abort-no-good-slave" => report.failover = None,
            "+promoted-slave" => {
                report.failover = failover(FailoverStage::Promoted);
                (report.epoch, report.master) = (Epoch(1), self.parse_address(2));
            }
            "+switch-master" => {
                (report.epoch, report.master, report.failover) =
                    (Epoch(1), self.parse_address(3), None);
                report.replicas.clear();
            }
            "+slave" | "+sdown" | "-sdown" if about_replica => {
                let liveness = if self.channel == "+sdown" { Liveness::Down } else { Liveness::Up };
                report.replicas.retain(|replica| replica.address != self.parse_address(2));
                report
                    .replicas
                    .push(ListedNode { liveness, ..build_listed_node(&self.parse_address(2)) });
            }
            _ => {}
        }
    }
}

#[test]
fn recorded_failovers_are_followed() {
    for (file, text) in read_data_files("transcripts") {
        println!("{file}");
        replay(&text, file.starts_with("leader-killed"));
    }
}

fn replay(text: &str, leader_dies: bool) {
    let ports = text.split([' ', ';']).filter_map(|word| word.split_once('=')).take(6);
    let ports: HashMap<_, _> = ports
        .map(|(name, port)| (name, Address::new("127.0.0.1", port.parse().unwrap())))
        .collect();
    let nodes = ["n0", "n1", "n2"].map(|name| ports[name].clone());
    let sentinels = ["s0", "s1", "s2"].map(|name| ports[name].clone());

    let mut harness = Harness::with_sentinels(&sentinels);
    let mut reports = HashMap::new();
    for sentinel in &sentinels {
        let report = build_report(sentinel, (0, &nodes[0]), &nodes, &sentinels);
        harness.apply_sentinel_update(sentinel, SentinelUpdate::Report(report.clone()));
        reports.insert(sentinel, report);
    }

    let (mut master, mut paused_until) = (nodes[0].clone(), 0);
    for line in text.lines().filter(|line| !line.starts_with('#')).map(Line::parse) {
        let (sentinel, context) = (&ports[line.sentinel], (line.millis, line.channel));
        harness.run_until(line.millis);
        match line.channel {
            "+try-failover" | "+elected-leader" | "+promoted-slave" => {
                paused_until = line.millis + MAX_PAUSE_PER_STAGE.as_millis() as u64;
            }
            "-failover-abort-no-good-slave" => paused_until = 0,
            _ => {}
        }
        let check = |harness: &Harness, master: &Address, paused_until| {
            assert_eq!(harness.topology.master(), Some(master), "{context:?}");
            assert_eq!(
                harness.topology.is_holding_writes(),
                line.millis < paused_until,
                "{context:?}"
            );
        };
        let state =
            |harness: &Harness| harness.topology.replica(&line.parse_address(2)).map(|it| it.state);

        let report = reports.get_mut(sentinel).unwrap();
        line.apply(report);
        if let Some(event) = SentinelEvent::parse(line.channel, line.payload, MASTER_NAME) {
            harness.apply_sentinel_update(sentinel, SentinelUpdate::Event(event));
            check(&harness, &master, paused_until);
            if line.channel == "+sdown" && line.payload.starts_with("slave ") {
                assert_eq!(state(&harness), Some(ReplicaState::Down), "{context:?}");
            }
            harness.apply_sentinel_update(sentinel, SentinelUpdate::Report(report.clone()));
        }
        match line.channel {
            "+switch-master" => (master, paused_until) = (line.parse_address(3), 0),
            "+slave" => assert!(state(&harness).is_some(), "{context:?}"),
            "+failover-state-wait-promotion" if leader_dies => {
                harness.apply_sentinel_update(
                    sentinel,
                    SentinelUpdate::Lost(Error::new(ErrorKind::ConnectionLost, "killed")),
                );
            }
            _ => {}
        }
        check(&harness, &master, paused_until);
    }
    assert!(!harness.topology.is_holding_writes());
}
