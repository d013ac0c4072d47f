//! Our client's idle resource usage, and its overhead on the servers.

use std::{
    future::pending,
    io::{self, BufRead, BufReader},
    process, thread,
    time::{Duration, Instant},
};

use actix_redis_sentinel::testing::Lab;
use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use super::{
    dataset::DATASET, deployment::Deployment, meter, runtime::Runtime, worker::run_open_loop,
    workload::Workload,
};
use crate::{
    clients::{Commands, ours::Messages},
    info::Info,
    machine::{Cpus, Process, Usage, read_cpu_time},
    markdown,
    target::Target,
};

pub const NAME: &str = "footprint";
/// One period of an idle client's queries of the sentinels.
const WINDOW: Duration = Duration::from_secs(20);
/// A client becomes idle 10 s after its last call.
const IDLE_DELAY: Duration = Duration::from_secs(12);
/// One idle client's share of a server's CPU is too small to measure.
const IDLE_CLIENT_COUNT: usize = 200;

#[derive(Debug, Serialize, Deserialize)]
pub struct Parameters {
    target: Target,
    cpus: Cpus,
    clients: usize,
    /// Whether each client makes 1,000 writes and 9,000 reads a second.
    busy: bool,
}

/// What the client's process used over a window.
#[derive(Debug, Serialize, Deserialize)]
pub struct ClientUsage {
    cpu_percent: f64,
    /// Growth since before the first client was made, including the code that was paged in.
    resident_mib: f64,
}

/// The client's process: prints a line once its clients run, and then measures itself.
pub fn run_clients(parameters: &'static Parameters) -> Result<ClientUsage> {
    parameters.cpus.client.enter()?;
    let (key, value) = (DATASET.keys[0], DATASET.values[0]);
    let (_, max_file_count) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_file_count, max_file_count)?;
    let before = Usage::measure(process::id())?;
    Runtime::Actix.launch(move || async move {
        // Concurrently, because each waits for its replicas' probation.
        let connects = (0..parameters.clients).map(|_| Messages::connect(&parameters.target));
        let mut clients = try_join_all(connects).await?;
        for client in &mut clients {
            // Opens the connections that an application would have.
            for call_index in 0..100 {
                Workload::Get.call(client, call_index).await?;
            }
            client.set(key, value).await?;
            if parameters.busy {
                Runtime::Actix.spawn(run_open_loop(
                    client.clone(),
                    Runtime::Actix,
                    Workload::Mixed,
                    10,
                ));
            }
        }
        meter::record_call();
        pending().await
    });
    meter::wait_for_first_call()?;
    thread::sleep(if parameters.busy { Duration::from_millis(500) } else { IDLE_DELAY });
    println!("ready");

    let (started, cpu) = (Instant::now(), read_cpu_time()?);
    io::stdin().read_line(&mut String::new())?;
    let cpu_percent = 100.0 * (read_cpu_time()? - cpu).div_duration_f64(started.elapsed());
    let grown = Usage::measure(process::id())?.resident_kib.saturating_sub(before.resident_kib);
    meter::check()?;
    Ok(ClientUsage { cpu_percent, resident_mib: grown as f64 / 1024.0 })
}

/// The mean load on a master, a replica and a sentinel.
type Loads = [Load; 3];

#[derive(Clone, Copy, Default)]
struct Load {
    /// Other than the callers' `GET`s and `SET`s.
    commands: f64,
    cpu_seconds: f64,
}

/// The servers' load for each second of a window.
fn measure_servers(lab: &Lab) -> Result<Loads> {
    let roles = [vec![lab.master()?], lab.replicas()?, lab.sentinels()];
    let started = Instant::now();
    let mut loads = Loads::default();
    let mut add_counters = |sign: f64| {
        for (load, servers) in loads.iter_mut().zip(&roles) {
            for server in servers {
                let (info, weight) = (Info::query(lab, server)?, sign / servers.len() as f64);
                let callers = (info.count_calls("get") + info.count_calls("set")) as f64;
                load.commands += weight * (info.get_number("total_commands_processed")? - callers);
                load.cpu_seconds += weight
                    * (info.get_number("used_cpu_sys")? + info.get_number("used_cpu_user")?);
            }
        }
        anyhow::Ok(())
    };
    add_counters(-1.0)?;
    thread::sleep(WINDOW);
    let seconds = started.elapsed().as_secs_f64();
    add_counters(1.0)?;
    Ok(loads.map(|load| Load {
        commands: load.commands / seconds,
        cpu_seconds: load.cpu_seconds / seconds,
    }))
}

fn measure_with_clients(lab: &Lab, parameters: &Parameters) -> Result<(ClientUsage, Loads)> {
    eprintln!(
        "{NAME}: {} {} clients",
        parameters.clients,
        if parameters.busy { "busy" } else { "idle" }
    );
    let mut process = Process::spawn_self(&[], "footprint", parameters)?;
    let mut lines = BufReader::new(process.0.stdout.take().context("no output")?).lines();
    let mut next_line = || anyhow::Ok(lines.next().context("the client's process failed")??);
    next_line()?;
    let loads = measure_servers(lab)?;
    drop(process.0.stdin.take());
    Ok((serde_json::from_str(&next_line()?)?, loads))
}

pub fn measure_and_print(deployment: &Deployment, cpus: Cpus) -> Result<()> {
    let Deployment { lab, target, .. } = deployment;
    let parameters = |clients, busy| Parameters { target: target.clone(), cpus, clients, busy };
    let baseline = measure_servers(lab)?;
    let (ClientUsage { cpu_percent, resident_mib }, _) =
        measure_with_clients(lab, &parameters(1, false))?;
    let (_, idle) = measure_with_clients(lab, &parameters(IDLE_CLIENT_COUNT, false))?;
    let (_, busy) = measure_with_clients(lab, &parameters(1, true))?;

    markdown::print_header(&["An idle client", "Measured", "Required", "Met"]);
    for (title, value, limit, unit) in
        [("CPU", cpu_percent, 0.5, "%"), ("Resident memory", resident_mib, 5.0, " MiB")]
    {
        let (shown, required) = (format!("{value:.2}{unit}"), format!("under {limit}{unit}"));
        markdown::print_row(&[title, &shown, &required, markdown::format_verdict(value < limit)]);
    }

    println!();
    markdown::print_header(&["Added commands and CPU", "Master", "Each replica", "Each sentinel"]);
    for (title, loads, scale) in [
        ("One idle client", idle, 1.0 / IDLE_CLIENT_COUNT as f64),
        (
            &format!("1,000 idle clients, scaled from {IDLE_CLIENT_COUNT}"),
            idle,
            1000.0 / IDLE_CLIENT_COUNT as f64,
        ),
        ("One client at 10,000 calls/s (its calls count in CPU only)", busy, 1.0),
    ] {
        let added = loads.iter().zip(baseline).map(|(load, baseline)| {
            let commands = scale * (load.commands - baseline.commands);
            let cpu = scale * (load.cpu_seconds - baseline.cpu_seconds) * 100.0;
            format!("{commands:.1}/s, {cpu:.3}%")
        });
        markdown::print_row(&[title.to_owned()].into_iter().chain(added).collect::<Vec<_>>());
    }
    Ok(())
}
