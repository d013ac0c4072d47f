//! Benchmarks, fault drills and a soak for actix-redis-sentinel, compared with other Redis clients.
//!
//! Each command starts its own servers, runs each client in a child process, reports progress on
//! stderr and prints Markdown on stdout.

mod clients;
mod faults;
mod info;
mod machine;
mod markdown;
mod speed;
mod target;

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use serde::{Serialize, de::DeserializeOwned};

use crate::clients::ClientKind;

#[derive(Parser)]
#[command(about)]
enum Command {
    /// Compares throughput, latency and CPU with the peers.
    Speed(speed::Args),
    /// Runs each client through the same faults, and fails if ours violates a requirement.
    ///
    /// To run every drill 20 times for our client alone: drill --client ours --runs 20 --jobs 6
    Drill(faults::drill::Args),
    /// Runs our client through random faults, and fails on a violated guarantee or a leak.
    Soak(faults::soak::Args),
    /// The child process of a `speed` round.
    #[command(hide = true)]
    Round { parameters: String },
    /// The child process of the footprint measurement.
    #[command(hide = true)]
    Footprint { parameters: String },
    /// The child process of a drill or a soak.
    #[command(hide = true)]
    Load { parameters: String },
}

/// The subset of cells or drills, and of clients, to run.
#[derive(clap::Args)]
struct Selection {
    /// Runs only those whose name contains one of these.
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// Runs only these clients.
    #[arg(long = "client", value_name = "CLIENT", value_delimiter = ',')]
    clients: Vec<ClientKind>,
}

impl Selection {
    fn includes(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    fn includes_client(&self, client_kind: ClientKind) -> bool {
        self.clients.is_empty() || self.clients.contains(&client_kind)
    }

    /// Fails if a filter matches none of `names`.
    fn check<'a>(&self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let names: Vec<_> = names.collect();
        for filter in &self.filters {
            let matches = names.iter().any(|name| name.contains(filter));
            ensure!(matches, "{filter:?} matches none of: {}", names.join(", "));
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("off"))
        .format_timestamp_millis()
        .init();
    // rustis also brings aws-lc, and all must use the same cryptography.
    #[expect(deprecated, reason = "key exchange is not what is measured")]
    let ring = rustls::crypto::ring::default_provider();
    ring.install_default().map_err(|_| anyhow!("a rustls provider is installed already"))?;

    match Command::parse() {
        Command::Speed(args) => speed::run(&args),
        Command::Drill(args) => faults::drill::run(&args),
        Command::Soak(args) => faults::soak::run(&args),
        Command::Round { parameters } => {
            print_result(speed::worker::run(parse_parameters(&parameters)?)?)
        }
        Command::Footprint { parameters } => {
            print_result(speed::footprint::run_clients(parse_parameters(&parameters)?)?)
        }
        Command::Load { parameters } => faults::load::run(parse_parameters(&parameters)?),
    }
}

/// Parses a child process's parameters, and leaks them for its lifetime.
fn parse_parameters<T: DeserializeOwned>(parameters: &str) -> Result<&'static T> {
    Ok(Box::leak(serde_json::from_str(parameters)?))
}

fn print_result(result: impl Serialize) -> Result<()> {
    println!("{}", serde_json::to_string(&result)?);
    Ok(())
}
