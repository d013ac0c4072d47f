//! Graceful shutdown of an HTTP server whose handlers stream from subscribers.

use std::process::{self, Command};

use actix_redis_sentinel::{Client, Error, ErrorKind, Write, redis::Cmd};
use actix_web::{
    App, HttpResponse, HttpServer,
    rt::signal::unix::{SignalKind, signal},
    web,
};
use futures_util::StreamExt;
use tokio::{task::spawn_blocking, time::timeout};

use super::{NOTICE_TIMEOUT, wait_for_subscriber_count};
use crate::support::{
    http,
    nodes::{start_single_master, wait_for_blocked_clients},
    run_command,
    subprocess::run_in_subprocess,
};

async fn stream_news(client: Client) -> Result<HttpResponse, Error> {
    let (subscriptions, notices) = client.subscriber().await?;
    subscriptions.subscribe("news").await?;
    Ok(HttpResponse::Ok().streaming(notices.map(|_| Ok::<_, Error>(web::Bytes::from("event")))))
}

async fn run_job(client: Client) -> Result<String, Error> {
    let (_, job): (String, String) = client.send(Write::new(Cmd::blpop("jobs", 60.0))).await?;
    client.send::<()>(Write::new(Cmd::set("result", &job))).await?;
    Ok(job)
}

#[test]
fn sigterm_ends_streams_and_other_handlers_complete() {
    run_in_subprocess(async || {
        let (lab, master) = start_single_master();
        let client = Client::connect(lab.config().unwrap()).await.unwrap();
        let mut sigterm = signal(SignalKind::terminate()).unwrap();
        let redis = client.clone();
        actix_web::rt::spawn(async move {
            sigterm.recv().await;
            redis.close_subscribers();
        });
        let redis = client.clone();
        let server = HttpServer::new(move || {
            let app = App::new().app_data(redis.clone());
            app.route("/news", web::to(stream_news)).route("/job", web::to(run_job))
        });
        let server = server.workers(1).shutdown_timeout(600).bind("127.0.0.1:0").unwrap();
        let address = server.addrs()[0];
        let server = actix_web::rt::spawn(server.run());
        let [stream, job] = ["GET /news", "GET /job"]
            .map(|request| spawn_blocking(move || http::send_request(address, request, "")));
        wait_for_subscriber_count(&lab, &master, 1).await;
        wait_for_blocked_clients(&lab, &master, 1).await;

        let kill = format!("kill -TERM {}", process::id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!(stream.await.unwrap().unwrap().0, 200);
        assert_eq!(client.subscriber().await.unwrap_err().kind(), ErrorKind::Closed);
        run_command::<()>(&lab, &master, "RPUSH jobs resize");
        assert_eq!(job.await.unwrap().unwrap(), (200, "resize".to_owned()));
        timeout(NOTICE_TIMEOUT, server).await.unwrap().unwrap().unwrap();
        client.shutdown().await;
    });
}
