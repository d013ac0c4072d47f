//! The demo: a key-value API, and a page that shows the client at work. Run `scripts/demo`.

mod controls;
mod dashboard;
mod guard;
mod kv;
mod load;

use std::{
    env,
    error::Error,
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    process::ExitCode,
};

use actix_redis_sentinel::{
    Client, Config,
    redis::{InfoDict, cmd},
    testing::Lab,
    web::health,
};
use actix_web::{
    App, HttpServer,
    middleware::from_fn,
    web::{self, Data},
};
use metrics_exporter_prometheus::PrometheusBuilder;

use crate::{
    dashboard::Dashboard,
    load::{Load, LoadProfile},
};

const LATENCY_BUCKETS: &[f64] = &[0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0];

#[actix_web::main]
async fn main() -> ExitCode {
    let filter = env_logger::Env::new().default_filter_or("info,actix_server=warn");
    env_logger::init_from_env(filter);
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// The lab's configuration, with the client-side cache unless the servers are too old for it.
fn enable_cache(lab: &Lab) -> io::Result<Config> {
    let info: InfoDict = lab.query(&lab.master()?, cmd("INFO").arg("server"))?;
    let is_too_old = info.get::<String>("redis_version").is_some_and(|it| it.starts_with("6."));
    lab.config_with(if is_too_old { "" } else { "cache_ttl=1m" })
}

async fn run() -> Result<(), Box<dyn Error>> {
    let listener = bind_listener()?;
    let address = listener.local_addr()?;
    // Install the recorder first: the client's metrics bind to it when they are created.
    let metrics = PrometheusBuilder::new().set_buckets(LATENCY_BUCKETS)?.install_recorder()?;

    let (config, lab, profile) = match get_env_var("REDIS_URL") {
        Some(url) => (url.parse()?, None, LoadProfile::EXTERNAL),
        None => {
            println!("REDIS_URL is not set: starting a master, two replicas and three sentinels.");
            let lab = Lab::start()?;
            (enable_cache(&lab)?, Some(Data::new(lab)), LoadProfile::LAB)
        }
    };
    let client = Client::connect(config).await?;
    let load = Load::start(client.clone(), profile);
    let dashboard = Dashboard::start(&client, load.clone(), metrics);

    let app = {
        let (client, lab) = (client.clone(), lab.clone());
        move || {
            App::new()
                .wrap(from_fn(guard::reject_cross_site))
                .app_data(client.clone())
                .app_data(dashboard.clone())
                .route("/health", web::get().to(health))
                .configure(kv::configure_routes)
                .configure(dashboard::configure_routes)
                .configure(|routes| {
                    lab.iter().for_each(|lab| controls::configure_routes(routes, lab))
                })
        }
    };
    let server = HttpServer::new(app).listen(listener)?.shutdown_timeout(5).run();
    print_welcome(address, lab.as_ref().map(Data::get_ref), &client, &load);
    server.await?;

    load.stop().await;
    client.shutdown().await;
    Ok(())
}

/// An environment variable, unless it is blank.
fn get_env_var(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn bind_listener() -> Result<TcpListener, String> {
    let port = get_env_var("PORT").map_or(Ok(8080), |port| port.parse::<u16>());
    let port = port.map_err(|_| "PORT must be a number from 0 to 65535")?;
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .map_err(|error| format!("cannot listen on port {port}: {error}; set PORT to another"))
}

fn print_welcome(address: SocketAddr, lab: Option<&Lab>, client: &Client, load: &Load) {
    println!("\nOpen http://{address} to watch, or try:\n");
    println!("  curl -X PUT -d hello http://{address}/kv/greeting");
    println!("  curl http://{address}/kv/greeting");
    println!("  curl http://{address}/metrics");
    if let Some((lab, master)) = lab.zip(client.topology().master()) {
        println!("  curl -X POST http://{address}/lab/fail-over");
        println!("  curl -X POST http://{address}/lab/partition-master");
        println!("  curl -X POST http://{address}/lab/heal");
        println!("  curl -X POST http://{address}/lab/kill/{master}");
        println!("\nThe servers are at {}", lab.url());
    } else {
        println!("\nWhile the page is open, a light load writes expiring keys: {}*", load.prefix());
    }
    println!("Ctrl-C stops the demo.\n");
}
