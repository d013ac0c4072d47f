//! The `speed` command: compares our client with its peers in each cell.

mod cache;
mod cells;
mod chart;
mod coordination;
mod dataset;
mod deployment;
pub mod footprint;
mod meter;
mod pubsub;
mod report;
mod runtime;
mod sessions;
mod socket;
mod web;
pub mod worker;
mod workload;

use std::{fs, io, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};

use self::{
    cells::{CELLS, Cell},
    chart::Chart,
    deployment::{Deployment, Setup},
    meter::Sample,
    report::Row,
    runtime::Runtime,
    worker::Parameters,
};
use crate::{
    Selection,
    clients::ClientKind,
    machine::{Cpus, Process},
    target::Target,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// How many rounds each client runs in each cell.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of a round.
    #[arg(long, default_value_t = 0.3)]
    seconds: f64,
    /// Runs each client's process under this command, such as "perf record -g -o perf.data".
    #[arg(long, value_name = "COMMAND", value_delimiter = ' ')]
    under: Vec<String>,
    /// Also writes a chart of the ratios to this file.
    #[arg(long, value_name = "SVG")]
    chart: Option<PathBuf>,
    /// A build of this program with `--features tracing`, which the `web/tracing` cell needs.
    #[arg(long, value_name = "FILE")]
    traced_executable: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    args.selection.check(CELLS.iter().map(|cell| cell.name).chain([footprint::NAME]))?;
    let cpus = Cpus::choose()?;
    cpus.servers.enter()?;
    let mut bench = Bench { args, cpus, deployment: None };

    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    for cell in CELLS.iter().filter(|cell| args.selection.includes(cell.name)) {
        if args.traced_executable.is_none()
            && cell.list_client_kinds().any(|it| it == ClientKind::Tracing)
        {
            eprintln!("{}: skipped, because --traced-executable is not set", cell.name);
            continue;
        }
        match bench.compare_clients(cell) {
            Ok(medians) => rows.extend(Row::list_for_cell(cell, &medians)),
            Err(error) => {
                eprintln!("{}: {error:#}", cell.name);
                failed.push(cell.name);
            }
        }
    }
    if !rows.is_empty() {
        report::print(&rows);
        println!();
    }
    if let Some(file) = &args.chart {
        fs::write(file, Chart(&rows).to_string())?;
    }
    if args.selection.includes(footprint::NAME) && args.selection.includes_client(ClientKind::Ours)
    {
        footprint::measure_and_print(bench.ensure_deployment(Setup::Standard)?, cpus)?;
    }
    ensure!(failed.is_empty(), "no figures for {}", failed.join(", "));
    Ok(())
}

struct Bench<'a> {
    args: &'a Args,
    cpus: Cpus,
    deployment: Option<Deployment>,
}

impl Bench<'_> {
    /// Runs one deployment at a time, so that no other uses the servers' CPU.
    fn ensure_deployment(&mut self, setup: Setup) -> Result<&Deployment> {
        let running = self.deployment.take().filter(|running| running.setup == setup);
        let deployment = running.map_or_else(|| Deployment::start(setup, self.cpus), Ok)?;
        Ok(self.deployment.insert(deployment))
    }

    /// The median sample of each client, from interleaved rounds.
    fn compare_clients(&mut self, cell: &Cell) -> Result<Vec<(ClientKind, Sample)>> {
        let selection = &self.args.selection;
        let mut results = Vec::new();
        for client_kind in
            cell.list_client_kinds().filter(|&client_kind| selection.includes_client(client_kind))
        {
            let (runtime, sample) = self.select_runtime(cell, client_kind)?;
            results.push((client_kind, runtime, vec![sample]));
        }
        for _ in 1..self.args.rounds {
            for (client_kind, runtime, samples) in &mut results {
                samples.push(self.run_round(cell, *client_kind, *runtime)?);
            }
        }
        Ok(results
            .iter()
            .map(|(client_kind, _, samples)| (*client_kind, report::compute_median(samples)))
            .collect())
    }

    /// The first round, which selects the client's fastest runtime.
    fn select_runtime(
        &mut self,
        cell: &Cell,
        client_kind: ClientKind,
    ) -> Result<(Runtime, Sample)> {
        let mut trials = Vec::new();
        for runtime in cell.list_runtimes(client_kind) {
            trials.push((runtime, self.run_round(cell, client_kind, runtime)?));
        }
        let compute_score =
            |(_, sample): &(Runtime, Sample)| cell.statistics[0].compute_score(sample);
        trials
            .into_iter()
            .max_by(|a, b| compute_score(a).total_cmp(&compute_score(b)))
            .context("no runtime")
    }

    fn run_round(
        &mut self,
        cell: &Cell,
        client_kind: ClientKind,
        runtime: Runtime,
    ) -> Result<Sample> {
        let (args, cpus) = (self.args, self.cpus);
        let Deployment { lab, target, .. } = self.ensure_deployment(cell.setup)?;
        // Excludes the replication of the previous round's writes from this round.
        lab.settle()?;
        let options = cell.options.iter().map(ToString::to_string).collect();
        let parameters = Parameters {
            job: cell.peer_job.filter(|_| !client_kind.is_ours()).unwrap_or(cell.job),
            background_writes_per_millisecond: cell.background_writes_per_millisecond,
            client_kind,
            runtime,
            target: Target { resp3: cell.resp3, options, ..target.clone() },
            cpus,
            window: Duration::try_from_secs_f64(args.seconds)? * cell.length,
        };

        let mut worker = match (&args.traced_executable, client_kind) {
            (Some(executable), ClientKind::Tracing) => {
                Process::spawn(executable, &args.under, "round", &parameters)?
            }
            _ => Process::spawn_self(&args.under, "round", &parameters)?,
        };
        let output = io::read_to_string(worker.0.stdout.take().context("no output")?)?;
        ensure!(worker.0.wait()?.success(), "{client_kind} failed");
        let sample: Sample = serde_json::from_str(&output)?;
        eprintln!(
            "{:20} {client_kind:16} {:>9} {:9.2} µs CPU  {runtime:?}",
            cell.name,
            cell.statistics[0].format_value(&sample),
            sample.cpu_per_call,
        );
        Ok(sample)
    }
}
