//! An actix-web handler on one worker, under wrk on the servers' CPU.

use std::{
    net::TcpListener,
    process::{Command, Stdio},
};

use actix_web::{
    App, HttpResponse, HttpServer,
    web::{self, Data, ServiceConfig},
};
use anyhow::{Result, ensure};
use tokio::sync::OnceCell;

use super::{
    dataset::DATASET,
    meter::{self, Sample},
    runtime::Runtime,
    worker::Parameters,
};
use crate::{
    clients::Commands,
    machine::Process,
    target::{Port, Target},
};

pub fn run<C: Commands>(parameters: &'static Parameters, connections: usize) -> Result<Sample> {
    run_server(parameters, connections, |app| {
        // The client is made by the first request, so that it lives on the worker's thread.
        app.app_data(Data::new(OnceCell::<C>::new())).route("/", web::get().to(handle_get::<C>));
    })
}

pub fn run_server(
    parameters: &'static Parameters,
    connections: usize,
    routes: impl Fn(&mut ServiceConfig) + Copy + Send + 'static,
) -> Result<Sample> {
    let listener = TcpListener::bind((Port::HOST, 0))?;
    let url = format!("http://{}/", listener.local_addr()?);
    Runtime::Actix.launch(move || async move {
        let app =
            move || App::new().app_data(Data::new(parameters.target.clone())).configure(routes);
        Ok(HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run().await?)
    });

    // wrk inherits this thread's CPU, and ends by itself if this process is killed.
    parameters.cpus.servers.enter()?;
    let limit = format!("-d{}s", parameters.window.as_secs() + 10);
    let _wrk = Process::start(
        Command::new("wrk")
            .args(["-t1", &format!("-c{connections}"), &limit, &url])
            .stdout(Stdio::null()),
    )?;
    meter::measure(parameters.window, parameters.cpus.servers)
}

async fn handle_get<C: Commands>(client: Data<OnceCell<C>>, target: Data<Target>) -> HttpResponse {
    let lookup = async {
        let mut client = client.get_or_try_init(|| Box::pin(C::connect(&target))).await?.clone();
        Ok(client.get(DATASET.keys[0]).await?.to_vec())
    };
    build_response(lookup.await)
}

/// Checks and counts a handler's value for the first key.
pub fn build_response(value: Result<Vec<u8>>) -> HttpResponse {
    let check = |value: Vec<u8>| {
        ensure!(value == DATASET.values[0].as_bytes(), "wrong reply to GET");
        Ok(value)
    };
    match value.and_then(check) {
        Ok(value) => {
            meter::record_call();
            HttpResponse::Ok().body(value)
        }
        Err(error) => {
            meter::fail(format!("{error:#}"));
            HttpResponse::InternalServerError().finish()
        }
    }
}
