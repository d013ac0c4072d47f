//! Compares the results that a client reported with the data on the servers.

use std::{collections::HashSet, ops::Range, time::Duration};

use super::{
    findings::{Findings, Metric},
    history::{Call, History, ReadOutcome, Time, WriteOutcome},
};

/// Observations of a run that are independent of the client.
#[derive(Debug, Default)]
pub struct Evidence {
    /// The list on the final master.
    pub list: Vec<u64>,
    /// The list on the old master, just before it was demoted.
    pub old_list: Option<Vec<u64>>,
    /// When a sentinel first published `+switch-master`.
    pub switch: Option<Time>,
    /// Intervals in which a started write may fail.
    pub may_fail: Vec<Range<Time>>,
}

pub fn check(history: &History, evidence: &Evidence) -> Findings {
    let History { writes, reads, pairs, cached_reads } = history;
    let count_writes = |predicate: &dyn Fn(&Call<WriteOutcome>) -> bool| {
        count(writes.iter().filter(|w| predicate(w)))
    };
    let count_reads = |outcome| count(reads.iter().filter(|read| read.outcome == outcome));
    let within = |spans: &[Range<Time>], time| spans.iter().any(|span| span.contains(&time));

    let stored: HashSet<_> = evidence.list.iter().collect();
    let on_old_master: HashSet<_> = evidence.old_list.iter().flatten().collect();
    let failed = |write: &Call<WriteOutcome>| write.outcome != WriteOutcome::Acknowledged;
    let lost = |write: &Call<WriteOutcome>| !failed(write) && !stored.contains(&write.number);
    let executed = |number| stored.contains(&number) || on_old_master.contains(&number);

    let mut findings = Findings::from([
        (Metric::Lost, count_writes(&lost)),
        (Metric::Duplicated, (evidence.list.len() - stored.len()) as f64),
        (Metric::Reordered, count_reordered(writes, &evidence.list)),
        (
            Metric::MisreportedUnexecuted,
            count_writes(&|w| w.outcome == WriteOutcome::NotExecuted && executed(w.number)),
        ),
        (Metric::FailedWrites, count_writes(&failed) + pairs.failed_writes as f64),
        (
            Metric::UnexpectedlyFailed,
            count_writes(&|w| failed(w) && !within(&evidence.may_fail, w.start)),
        ),
        (
            Metric::FailedReads,
            count_reads(ReadOutcome::Failed) + (pairs.failed_reads + cached_reads.failed) as f64,
        ),
        (Metric::Pairs, pairs.done as f64),
        (Metric::StalePairs, pairs.stale as f64),
        (Metric::IncorrectReads, count_reads(ReadOutcome::Incorrect)),
        (Metric::SlowestRead, get_max_latency(reads)),
        (Metric::SlowestWrite, get_max_latency(writes)),
    ]);
    if cached_reads.hits > 0 {
        findings.insert(Metric::CacheHits, cached_reads.hits as f64);
        findings.insert(Metric::Staleness, to_milliseconds(cached_reads.max_staleness));
    }
    if let Some(switch) = evidence.switch {
        let durable = writes.iter().filter(|write| !failed(write) && !lost(write));
        let resumed = durable.filter_map(|write| write.end.checked_sub(switch)).min();
        findings.insert(Metric::Resumed, resumed.map_or(f64::INFINITY, to_milliseconds));
        if evidence.old_list.is_some() {
            let late = count_writes(&|w| w.start > switch && on_old_master.contains(&w.number));
            findings.insert(Metric::SentToOldMaster, late);
        }
    }
    findings
}

/// Ignores failed writes, which have no order guarantee, and duplicates, which are counted
/// separately.
fn count_reordered(writes: &[Call<WriteOutcome>], list: &[u64]) -> f64 {
    let acknowledged = writes.iter().filter(|write| write.outcome == WriteOutcome::Acknowledged);
    let mut unseen: HashSet<_> = acknowledged.map(|write| write.number).collect();
    let mut latest = 0;
    count(list.iter().filter(|number| unseen.remove(number)).filter(|&&number| {
        latest = latest.max(number);
        number < latest
    }))
}

fn get_max_latency<Outcome>(calls: &[Call<Outcome>]) -> f64 {
    to_milliseconds(calls.iter().map(|call| call.end - call.start).max().unwrap_or_default())
}

pub fn to_milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

fn count(items: impl Iterator) -> f64 {
    items.count() as f64
}

#[cfg(test)]
mod tests {
    use super::{Metric::*, WriteOutcome::*, *};

    const fn ms(count: u64) -> Time {
        Time::from_millis(count)
    }

    /// Call `n` lasts from 10n to 10n + 5 ms.
    fn build_calls<Outcome: Copy>(outcomes: &[Outcome]) -> Vec<Call<Outcome>> {
        let call = |(number, &outcome)| Call {
            number,
            start: ms(10 * number),
            end: ms(10 * number + 5),
            outcome,
        };
        (0..).zip(outcomes).map(call).collect()
    }

    /// The nonzero findings, except the slowest write.
    fn find_violations(outcomes: &[WriteOutcome], evidence: Evidence) -> Vec<(Metric, f64)> {
        let findings =
            check(&History { writes: build_calls(outcomes), ..History::default() }, &evidence);
        findings.into_iter().filter(|&(metric, n)| n != 0.0 && metric != SlowestWrite).collect()
    }

    fn build_evidence(numbers: &[u64]) -> Evidence {
        Evidence { list: numbers.to_vec(), ..Evidence::default() }
    }

    #[test]
    fn correct_history_has_no_violations() {
        assert_eq!(find_violations(&[Acknowledged; 3], build_evidence(&[0, 1, 2])), []);
    }

    #[test]
    fn acknowledged_write_missing_from_the_list_is_lost() {
        assert_eq!(find_violations(&[Acknowledged; 4], build_evidence(&[0, 3])), [(Lost, 2.0)]);
    }

    #[test]
    fn duplicate_is_not_also_reordered() {
        assert_eq!(
            find_violations(&[Acknowledged; 3], build_evidence(&[0, 1, 2, 1])),
            [(Duplicated, 1.0)]
        );
    }

    #[test]
    fn only_acknowledged_writes_must_keep_their_order() {
        let outcomes = [Unknown, Acknowledged, Acknowledged];
        let evidence = Evidence { may_fail: vec![ms(0)..ms(1)], ..build_evidence(&[2, 0, 1]) };
        assert_eq!(find_violations(&outcomes, evidence), [(Reordered, 1.0), (FailedWrites, 1.0)]);
    }

    #[test]
    fn write_reported_unexecuted_must_be_on_neither_master() {
        let evidence = Evidence { old_list: Some(vec![1]), ..build_evidence(&[0, 3]) };
        assert_eq!(
            find_violations(&[NotExecuted, NotExecuted, NotExecuted, Unknown], evidence),
            [(MisreportedUnexecuted, 2.0), (FailedWrites, 4.0), (UnexpectedlyFailed, 4.0)],
        );
    }

    #[test]
    fn writes_resume_only_once_they_reach_the_new_master() {
        let evidence = Evidence {
            switch: Some(ms(12)),
            old_list: Some(vec![0, 1, 2]),
            ..build_evidence(&[0, 3])
        };
        assert_eq!(
            find_violations(&[Acknowledged; 4], evidence),
            [(Lost, 2.0), (SentToOldMaster, 1.0), (Resumed, 23.0)],
        );
        let evidence = Evidence { switch: Some(ms(12)), ..build_evidence(&[0]) };
        assert_eq!(find_violations(&[Acknowledged], evidence), [(Resumed, f64::INFINITY)]);
    }

    #[test]
    fn reads_are_counted_by_outcome_and_timed() {
        let mut reads = build_calls(&[
            ReadOutcome::Correct,
            ReadOutcome::Incorrect,
            ReadOutcome::Failed,
            ReadOutcome::Failed,
        ]);
        reads[0].end = ms(70);
        let findings = check(&History { reads, ..History::default() }, &Evidence::default());
        assert_eq!(
            [IncorrectReads, FailedReads, SlowestRead].map(|m| findings[&m]),
            [1.0, 2.0, 70.0]
        );
    }
}
