//! A counter that survives a failover. Set `REDIS_URL`, then `curl -X POST localhost:8080/hits`.

use actix_redis_sentinel::{Client, Error, Read, Write, redis::Cmd, web::health};
use actix_web::{App, HttpServer, web};

async fn increment_hits(redis: Client) -> Result<String, Error> {
    redis.send(Write::new(Cmd::incr("hits", 1))).await
}

async fn get_hits(redis: Client) -> Result<String, Error> {
    let hits: Option<u64> = redis.send(Read::new(Cmd::get("hits"))).await?;
    Ok(hits.unwrap_or(0).to_string())
}

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    env_logger::init();
    let url = std::env::var("REDIS_URL")
        .map_err(|_| "set REDIS_URL, as in redis+sentinel://127.0.0.1:26379/mymaster")?;
    let client = Client::connect(url.parse()?).await?;

    let redis = client.clone();
    let app = move || {
        App::new()
            .app_data(redis.clone())
            .route("/hits", web::post().to(increment_hits))
            .route("/hits", web::get().to(get_hits))
            .route("/ready", web::get().to(health))
    };
    HttpServer::new(app).bind(("127.0.0.1", 8080))?.run().await?;

    client.shutdown().await;
    Ok(())
}
