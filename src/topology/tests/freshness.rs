//! Seeded replication, with probe replies that are late, reordered or lost.

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

enum ProbeState {
    Idle,
    RequestInFlight(RoundStart),
    ReplyInFlight(ProbeResult),
}

#[test]
fn a_replica_in_use_has_every_write_from_before_its_round() {
    let mut in_use_count = 0;
    for seed in 0..40 {
        in_use_count += run_seed(seed);
    }
    assert!(in_use_count > 10_000, "replicas were in use only {in_use_count} times");
}

/// Returns how often a replica was in use.
fn run_seed(seed: u64) -> usize {
    let mut rng = StdRng::seed_from_u64(seed);
    let (nodes, sentinel) = (["a", "b", "c"].map(build_address), build_address("s0"));
    let mut client = Harness::with_sentinels(std::slice::from_ref(&sentinel));
    client.apply_sentinel_update(
        &sentinel,
        SentinelUpdate::Report(build_report(&sentinel, (0, &nodes[0]), &nodes, &[])),
    );

    // Index 0 is the master. Each node's progress rate changes occasionally.
    let (mut offsets, mut progress_rates) = ([0_u64; 3], [1.0; 3]);
    let mut probe_states = [const { ProbeState::Idle }; 3];
    let mut unsent = [None; 3];
    let mut written_before = vec![0];
    let mut in_use_count = 0;

    for now in (0..10_000).step_by(10) {
        client.run_until(now);
        offsets[0] += rng.random_range(0..3);
        if now % 100 == 0 {
            client.apply_input(Input::Activity);
            written_before.push(offsets[0]);
            unsent = [Some(client.start_round()); 3];
        }
        for (index, node) in nodes.iter().enumerate() {
            if rng.random_bool(0.01) {
                progress_rates[index] = [1.0, 1.0, 0.3, 0.05, 0.0][rng.random_range(0..5)];
            }
            if !rng.random_bool(progress_rates[index]) {
                continue;
            }
            offsets[index] = offsets[0].min(offsets[index] + rng.random_range(0..6));
            probe_states[index] =
                match std::mem::replace(&mut probe_states[index], ProbeState::Idle) {
                    ProbeState::Idle => {
                        unsent[index].take().map_or(ProbeState::Idle, ProbeState::RequestInFlight)
                    }
                    ProbeState::RequestInFlight(round_start) => ProbeState::ReplyInFlight(
                        build_result(round_start, "1", build_reply(index, offsets, &nodes)),
                    ),
                    ProbeState::ReplyInFlight(result) => {
                        client.apply_probe(node, result);
                        ProbeState::Idle
                    }
                };
        }
        for (replica, offset) in client.topology.replicas.iter().zip(&offsets[1..]) {
            if replica.is_in_use() {
                let needed = written_before[replica.reached_round.0 as usize];
                assert!(*offset >= needed, "seed {seed} at {now} ms: {offset} < {needed}");
                assert!(replica.lag.unwrap() <= Duration::from_secs(1), "seed {seed} at {now} ms");
                in_use_count += 1;
            }
        }
    }
    in_use_count
}

fn build_reply(index: usize, offsets: [Offset; 3], nodes: &[Address]) -> ProbeReply {
    let position = build_position("h", offsets[index]);
    let acked_offsets = nodes.iter().cloned().zip(offsets).skip(1);
    ProbeReply::Replication(match index {
        0 => ReplicationInfo::Master(build_master_info(position, acked_offsets)),
        _ => build_replica_info(position, MasterLink::Up),
    })
}
