//! The events that a sentinel publishes, as types.

use super::{Failover, FailoverStage};
use crate::address::Address;

/// Subscribed to by name, because restricted ACL users are refused a pattern.
pub(super) const CHANNELS: [&str; 11] = [
    "+switch-master",
    "+try-failover",
    "+elected-leader",
    "+promoted-slave",
    "-failover-abort-not-elected",
    "-failover-abort-no-good-slave",
    "-failover-abort-slave-timeout",
    "+sdown",
    "-sdown",
    "+slave",
    "+sentinel",
];

/// Valkey's abort of a coordinated failover. It is subscribed to separately, because an ACL that
/// lists only `CHANNELS` would deny the whole command.
pub(super) const OPTIONAL_CHANNELS: [&str; 1] = ["-failover-abort-master-timeout"];

/// An event about our master's deployment. Each is followed by a report.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SentinelEvent {
    Failover(Failover),
    FailoverAborted,
    ReplicaDown(Address),
    /// A change that only a report can describe. `+switch-master` is one, because it has no epoch.
    Changed,
}

impl SentinelEvent {
    /// `None` for an event that is malformed, irrelevant, or about another master name.
    pub(crate) fn parse(channel: &str, payload: &str, master_name: &str) -> Option<Self> {
        if channel == "+switch-master" {
            let (_old, rest) = parse_address(strip_word(master_name, payload)?)?;
            return parse_address(rest).map(|_new| Self::Changed);
        }
        let Subject { replica, master } = Subject::parse(payload, master_name)?;
        let failover = |stage| Self::Failover(Failover { from: master, stage });
        match channel {
            "+try-failover" => Some(failover(FailoverStage::Tried)),
            "+elected-leader" => Some(failover(FailoverStage::Elected)),
            "+promoted-slave" => Some(failover(FailoverStage::Promoted)),
            "+sdown" => Some(replica.map_or(Self::Changed, Self::ReplicaDown)),
            "-sdown" | "+slave" | "+sentinel" => Some(Self::Changed),
            _ => channel.starts_with("-failover-abort-").then_some(Self::FailoverAborted),
        }
    }
}

/// `master NAME HOST PORT`, or `KIND ID HOST PORT @ NAME MASTER_HOST MASTER_PORT`.
struct Subject {
    replica: Option<Address>,
    master: Address,
}

impl Subject {
    fn parse(payload: &str, master_name: &str) -> Option<Self> {
        let (replica, about_master) = match payload.split_once(' ')? {
            ("master", rest) => (None, rest),
            (kind @ ("slave" | "sentinel"), rest) => {
                let (_id, rest) = rest.split_once(' ')?;
                let (node, rest) = parse_address(rest)?;
                ((kind == "slave").then_some(node), strip_word("@", rest)?)
            }
            _ => return None,
        };
        let (master, _suffix) = parse_address(strip_word(master_name, about_master)?)?;
        Some(Self { replica, master })
    }
}

fn strip_word<'a>(word: &str, text: &'a str) -> Option<&'a str> {
    text.strip_prefix(word)?.strip_prefix(' ')
}

/// Parses a leading `HOST PORT`, and returns the rest.
fn parse_address(text: &str) -> Option<(Address, &str)> {
    let mut words = text.splitn(3, ' ');
    let host = words.next().filter(|host| !host.is_empty())?;
    let port = words.next()?.parse().ok()?;
    Some((Address::new(host, port), words.next().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn any_address() -> impl Strategy<Value = Address> {
        let host = prop_oneof![
            any::<std::net::Ipv4Addr>().prop_map(|ip| ip.to_string()),
            any::<std::net::Ipv6Addr>().prop_map(|ip| ip.to_string()),
            "[a-z][a-z0-9.-]{0,30}",
        ];
        (host, any::<u16>()).prop_map(|(host, port)| Address::new(&host, port))
    }

    fn format_address(address: &Address) -> String {
        format!("{} {}", address.host(), address.port())
    }

    /// One event for each channel, in Sentinel's format.
    fn build_events(name: &str, master: &Address, node: &Address) -> Vec<(String, SentinelEvent)> {
        use SentinelEvent::{Changed, FailoverAborted, ReplicaDown};
        let of_master = format!("master {name} {}", format_address(master));
        let of_replica =
            format!("slave {node} {} @ {name} {}", format_address(node), format_address(master));
        let of_sentinel = format!(
            "sentinel 2fdfac73 {} @ {name} {}",
            format_address(node),
            format_address(master)
        );
        let failover = |stage| SentinelEvent::Failover(Failover { from: master.clone(), stage });
        vec![
            (format!("{name} {} {}", format_address(master), format_address(node)), Changed),
            (of_master.clone(), failover(FailoverStage::Tried)),
            (of_master.clone(), failover(FailoverStage::Elected)),
            (of_replica.clone(), failover(FailoverStage::Promoted)),
            (of_master.clone(), FailoverAborted),
            (of_master.clone(), FailoverAborted),
            (of_master, FailoverAborted),
            (of_replica.clone(), ReplicaDown(node.clone())),
            (of_replica.clone(), Changed),
            (of_replica, Changed),
            (of_sentinel, Changed),
        ]
    }

    #[test]
    fn sdown_of_a_master_or_sentinel_is_not_a_replica_event() {
        for payload in ["master m 10.0.0.1 6379", "sentinel ab 10.0.0.2 26379 @ m 10.0.0.1 6379"] {
            assert_eq!(SentinelEvent::parse("+sdown", payload, "m"), Some(SentinelEvent::Changed));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn every_channel_parses_with_any_host_and_suffix(
            name in "[a-zA-Z0-9@._-]{1,12}|master|slave|my master",
            master in any_address(),
            node in any_address(),
            suffix in "| #quorum 3/2| new reported role is master",
        ) {
            let events = build_events(&name, &master, &node);
            for (channel, (payload, event)) in CHANNELS.iter().zip(events) {
                let parsed = SentinelEvent::parse(channel, &(payload + &suffix), &name);
                prop_assert_eq!(parsed, Some(event));
            }
        }

        #[test]
        fn events_for_another_master_name_are_dropped(
            other in "mymaster[a-z0-9-]{1,3}|[a-z]mymaster|my|MYMASTER",
            master in any_address(),
            node in any_address(),
        ) {
            let events = build_events(&other, &master, &node);
            for (channel, (payload, _)) in CHANNELS.iter().zip(events) {
                prop_assert_eq!(SentinelEvent::parse(channel, &payload, "mymaster"), None);
            }
        }

        #[test]
        fn an_event_that_lacks_its_last_words_is_dropped(
            master in any_address(),
            node in any_address(),
        ) {
            for (channel, (payload, _)) in CHANNELS.iter().zip(build_events("m", &master, &node)) {
                for (end, _) in payload.match_indices(' ') {
                    prop_assert_eq!(SentinelEvent::parse(channel, &payload[..end], "m"), None);
                }
            }
        }

        /// Starts from valid payloads, because random words almost never parse.
        #[test]
        fn an_event_with_an_invalid_port_or_separator_is_dropped(
            master in any_address(),
            node in any_address(),
            invalid in select(&["65536", "-1", "x", ""][..]),
        ) {
            for (channel, (payload, _)) in CHANNELS.iter().zip(build_events("m", &master, &node)) {
                let words: Vec<_> = payload.split(' ').collect();
                let is_structural = |word: &str| word == "@" || word.parse::<u16>().is_ok();
                for index in (0..words.len()).filter(|index| is_structural(words[*index])) {
                    let mut corrupted = words.clone();
                    corrupted[index] = invalid;
                    prop_assert_eq!(SentinelEvent::parse(channel, &corrupted.join(" "), "m"), None);
                }
            }
        }
    }
}
