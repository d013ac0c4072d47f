//! The `drill` command: runs drills in parallel, and prints a summary table.

use std::{
    cmp::Reverse,
    num::NonZero,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use actix_redis_sentinel::testing::{Lab, LabBuilder};
use anyhow::{Result, ensure};

use super::{
    drills::{DRILLS, Drill},
    findings::{self, Findings, Metric},
    harness::Harness,
    load::Parameters,
};
use crate::{Selection, clients::ClientKind, markdown, target::Target};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The number of runs of each drill for each client.
    #[arg(long, default_value = "1")]
    runs: NonZero<usize>,
    /// The number of drills that run in parallel, each with its own servers.
    #[arg(long, default_value = "4")]
    jobs: NonZero<usize>,
}

/// One client in one drill, once.
struct Run {
    drill: &'static Drill,
    client_kind: ClientKind,
    number: usize,
    outcome: OnceLock<Result<Findings>>,
}

pub fn run(args: &Args) -> Result<()> {
    let Args { selection, runs: repeats, jobs } = args;
    selection.check(DRILLS.iter().map(|drill| drill.name))?;
    let mut runs = Vec::new();
    for drill in DRILLS.iter().filter(|drill| selection.includes(drill.name)) {
        for &client_kind in
            drill.client_kinds.iter().filter(|&&client_kind| selection.includes_client(client_kind))
        {
            let run = |number| Run { drill, client_kind, number, outcome: OnceLock::new() };
            runs.extend((0..repeats.get()).map(run));
        }
    }
    ensure!(!runs.is_empty(), "those clients take part in none of those drills");

    let (heavy, mut light): (Vec<_>, Vec<_>) = runs.iter().partition(|run| run.drill.is_heavy());
    // The longest first, so that no job is still busy with one after the others have finished.
    light.sort_by_key(|run| Reverse(run.drill.down_after));
    execute_runs(&light, jobs.get());
    execute_runs(&heavy, 1);

    print_table(runs.chunks(repeats.get()));
    let our_runs = Vec::from_iter(runs.iter().filter(|run| run.client_kind.is_ours()));
    let passed_count = our_runs.iter().filter(|run| run.list_violations().is_empty()).count();
    println!("\n{passed_count} of {} runs of our client met every requirement.", our_runs.len());
    let violations: Vec<_> = runs.iter().flat_map(Run::list_violations).collect();
    ensure!(violations.is_empty(), "\n{}", violations.join("\n"));
    Ok(())
}

fn execute_runs(runs: &[&Run], jobs: usize) {
    let (next, finished) = (AtomicUsize::new(0), AtomicUsize::new(0));
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(run) = runs.get(next.fetch_add(1, Relaxed)) {
                    let summary = match run.outcome.get_or_init(|| run.execute()) {
                        Ok(findings) => format_summary(findings),
                        Err(error) => format!("{error:#}"),
                    };
                    let finished_count = finished.fetch_add(1, Relaxed) + 1;
                    eprintln!(
                        "[{finished_count}/{}] {}: {summary}",
                        runs.len(),
                        run.format_label()
                    );
                }
            });
        }
    });
}

impl Run {
    fn execute(&self) -> Result<Findings> {
        let Self { drill, client_kind, number, .. } = *self;
        let lab = drill.node_config.iter().copied().fold(Lab::builder(), LabBuilder::node_config);
        let lab = lab.down_after(drill.down_after).start()?;
        let mut target = Target::from_lab(&lab)?;
        target.sentinels.truncate(drill.configured_sentinels);
        target.options = drill.options.iter().map(ToString::to_string).collect();
        target.exactly_once = drill.exactly_once;

        let mut harness =
            Harness::start(lab, &Parameters { client_kind, load: drill.load, target })?;
        (drill.script)(&mut harness, number)?;
        harness.finish()
    }

    fn format_label(&self) -> String {
        format!("{}, {}, run {}", self.drill.name, self.client_kind, self.number + 1)
    }

    fn findings(&self) -> Option<&Findings> {
        self.outcome.get()?.as_ref().ok()
    }

    /// The requirements that our client violated, or the error that ended the run.
    fn list_violations(&self) -> Vec<String> {
        let violations = match self.outcome.get() {
            Some(Err(error)) => vec![format!("{error:#}")],
            Some(Ok(findings)) if self.client_kind.is_ours() => self
                .drill
                .list_requirements(self.client_kind)
                .filter_map(|limit| limit.find_violation(findings))
                .collect(),
            _ => Vec::new(),
        };
        violations.iter().map(|violation| format!("{}: {violation}", self.format_label())).collect()
    }
}

fn format_summary(findings: &Findings) -> String {
    let notable = findings.iter().filter(|(_, value)| **value != 0.0);
    let statistics = notable
        .map(|(metric, &value)| format!("{} {}", metric.title(), findings::format_value(value)));
    statistics.collect::<Vec<_>>().join(", ")
}

const COLUMNS: [Metric; 12] = {
    use Metric::*;
    [
        Lost,
        Duplicated,
        Reordered,
        StalePairs,
        FailedWrites,
        FailedReads,
        IncorrectReads,
        SlowestRead,
        SlowestWrite,
        MisreportedUnexecuted,
        SentToOldMaster,
        Resumed,
    ]
};

/// Prints a row for each group of runs, with the minimum and maximum of each metric.
fn print_table<'a>(groups: impl Iterator<Item = &'a [Run]>) {
    let titles = COLUMNS.map(Metric::title);
    markdown::print_header(&[&["drill", "client"], &titles[..], &["other", "met"]].concat());
    for runs in groups {
        let Run { drill, client_kind, .. } = runs[0];
        let range = |metric| {
            let values = || runs.iter().filter_map(|run| run.findings()?.get(&metric).copied());
            let min = findings::format_value(values().min_by(f64::total_cmp)?);
            let max = findings::format_value(values().max_by(f64::total_cmp)?);
            Some(if min == max { max } else { format!("{min} to {max}") })
        };
        let others = drill.list_limits(client_kind).map(|limit| limit.metric());
        let others = others.filter(|metric| !COLUMNS.contains(metric));
        let others =
            others.filter_map(|metric| Some(format!("{} {}", metric.title(), range(metric)?)));

        let mut row = vec![drill.title.to_owned(), client_kind.to_string()];
        row.extend(COLUMNS.map(|metric| range(metric).unwrap_or_default()));
        row.push(others.collect::<Vec<_>>().join(", "));
        let met = runs.iter().filter(|run| run.list_violations().is_empty()).count();
        row.push(if client_kind.is_ours() {
            format!("{met} of {}", runs.len())
        } else {
            String::new()
        });
        markdown::print_row(&row);
    }
}
