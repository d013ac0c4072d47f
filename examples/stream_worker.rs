//! A consumer group's worker, blocked on a stream. Run it with
//! `cargo run --example stream_worker --features testing`.
//!
//! It uses `$REDIS_URL`, or else starts a local lab and runs a failover.

use std::{env, error::Error, time::Duration};

use actix_redis_sentinel::{
    Client, ErrorKind,
    redis::{AsyncTypedCommands, streams::StreamReadOptions},
    testing::Lab,
};

const STREAM: &str = "example:jobs";
const GROUP: &str = "workers";

/// Processes jobs until a call fails, starting with those delivered but never acknowledged.
async fn process_jobs(client: &mut Client) -> Result<(), actix_redis_sentinel::Error> {
    let options = StreamReadOptions::default().group(GROUP, "worker-1").block(0).count(10);
    let mut start_id = "0";
    loop {
        let reply =
            client.xread_options(&[STREAM], &[start_id], &options).await?.unwrap_or_default();
        let jobs: Vec<_> = reply.keys.into_iter().flat_map(|stream| stream.ids).collect();
        if jobs.is_empty() {
            start_id = ">";
        }
        for job in jobs {
            println!("job {}", job.get::<String>("number").unwrap_or_default());
            client.xack(STREAM, GROUP, &[job.id]).await?;
        }
    }
}

async fn run_worker(mut client: Client) {
    while let Err(error) = process_jobs(&mut client).await
        && error.kind() != ErrorKind::Closed
    {
        eprintln!("restarting: {error}");
        actix::clock::sleep(Duration::from_millis(100)).await;
    }
}

#[actix::main]
async fn main() -> Result<(), Box<dyn Error>> {
    env_logger::init();
    let url = env::var("REDIS_URL").ok();
    let lab = url.is_none().then(Lab::start).transpose()?;
    let url = url.or(lab.as_ref().map(Lab::url)).unwrap_or_default();
    let mut client = Client::connect(url.parse()?).await?;

    match client.xgroup_create_mkstream(STREAM, GROUP, "$").await {
        Err(error) if error.code() != Some("BUSYGROUP") => return Err(error.into()),
        _ => {}
    }
    let worker = actix::spawn(run_worker(client.clone()));
    for number in 1..=8 {
        if let (3, Some(lab)) = (number, &lab) {
            lab.begin_failover(&lab.sentinels()[0])?;
        }
        client.xadd(STREAM, "*", &[("number", number)]).await?;
        actix::clock::sleep(Duration::from_millis(400)).await;
    }
    client.shutdown().await;
    Ok(worker.await?)
}
