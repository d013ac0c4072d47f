//! The fault injection routes. They exist only when the demo started the servers itself.

use std::io;

use actix_redis_sentinel::{
    Address,
    redis::{InfoDict, cmd},
    testing::{Lab, ServerState},
};
use actix_web::{
    HttpResponse, Result,
    error::{ErrorConflict, ErrorNotFound},
    web::{self, Data, Path, ServiceConfig},
};

pub(crate) fn configure_routes(routes: &mut ServiceConfig, lab: &Data<Lab>) {
    routes
        .app_data(lab.clone())
        .service(web::resource("/lab/fail-over").post(fail_over))
        .service(web::resource("/lab/partition-master").post(partition_master))
        .service(web::resource("/lab/heal").post(heal_partitions))
        .service(web::resource("/lab/{action}/{server}").post(apply_action));
}

async fn fail_over(lab: Data<Lab>) -> Result<HttpResponse> {
    run_blocking(move || {
        let is_running =
            |sentinel: &Address| lab.state(sentinel).ok() == Some(ServerState::Running);
        let sentinel = lab.sentinels().into_iter().find(is_running);
        let sentinel = sentinel.ok_or_else(|| io::Error::other("no sentinel is running"))?;
        lab.query(&sentinel, cmd("SENTINEL").arg("FAILOVER").arg(lab.master_name()))
    })
    .await
}

/// Partitions the master from its replicas and the sentinels. The client still reaches it.
async fn partition_master(lab: Data<Lab>) -> Result<HttpResponse> {
    run_blocking(move || {
        let master = lab.master()?;
        // With no replica to promote, the master's writes could never become durable.
        let info: InfoDict = lab.query(&master, cmd("INFO").arg("replication"))?;
        if info.get("connected_slaves") == Some(0) {
            return Err(io::Error::other("the master has no connected replica"));
        }
        lab.isolate(&master)
    })
    .await
}

async fn heal_partitions(lab: Data<Lab>) -> Result<HttpResponse> {
    run_blocking(move || {
        let is_isolated = |node: &Address| lab.state(node).ok() == Some(ServerState::Isolated);
        lab.nodes().into_iter().filter(is_isolated).try_for_each(|node| lab.heal(&node))
    })
    .await
}

async fn apply_action(lab: Data<Lab>, path: Path<(String, String)>) -> Result<HttpResponse> {
    let (action, server) = path.into_inner();
    let action = match action.as_str() {
        "kill" => Lab::kill,
        "freeze" => Lab::freeze,
        "restore" => restore_server,
        _ => return Err(ErrorNotFound("The actions are kill, freeze and restore.\n")),
    };
    let server = server.parse().ok().filter(|server| lab.state(server).is_ok());
    let server = server.ok_or_else(|| ErrorNotFound("The lab has no such server.\n"))?;
    run_blocking(move || action(&lab, &server)).await
}

fn restore_server(lab: &Lab, server: &Address) -> io::Result<()> {
    match lab.state(server)? {
        ServerState::Killed => lab.restart(server),
        ServerState::Frozen => lab.resume(server),
        ServerState::Isolated => lab.heal(server),
        _ => Ok(()),
    }
}

/// Runs `action` on the blocking thread pool, because the lab's methods block.
async fn run_blocking(
    action: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> Result<HttpResponse> {
    web::block(action).await?.map_err(ErrorConflict)?;
    Ok(HttpResponse::NoContent().finish())
}
