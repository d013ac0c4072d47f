//! An actor that listens to a channel. Run it with
//! `cargo run --example pubsub_actor --features testing`.
//!
//! It uses `$REDIS_URL`, or else starts a local lab and runs a failover.

use std::{env, error::Error, time::Duration};

use actix::prelude::*;
use actix_redis_sentinel::{Client, Notice, Write, redis::Cmd, testing::Lab};

struct Listener;

impl Actor for Listener {
    type Context = Context<Self>;
}

impl StreamHandler<Notice> for Listener {
    fn handle(&mut self, notice: Notice, _: &mut Context<Self>) {
        match notice {
            Notice::Message(message) => println!("{}", message.get_payload_bytes().escape_ascii()),
            Notice::Gap => println!("resubscribed; messages may have been missed"),
        }
    }
}

#[actix::main]
async fn main() -> Result<(), Box<dyn Error>> {
    env_logger::init();
    let url = env::var("REDIS_URL").ok();
    let lab = url.is_none().then(Lab::start).transpose()?;
    let url = url.or(lab.as_ref().map(Lab::url)).unwrap_or_default();
    let client = Client::connect(url.parse()?).await?;

    let (subscriptions, notices) = client.subscriber().await?;
    subscriptions.subscribe("news").await?;
    Listener::create(|context| {
        context.add_stream(notices);
        Listener
    });

    for number in 1..=8 {
        if let (3, Some(lab)) = (number, &lab) {
            lab.begin_failover(&lab.sentinels()[0])?;
        }
        client.send::<()>(Write::new(Cmd::publish("news", format!("message {number}")))).await?;
        actix::clock::sleep(Duration::from_millis(400)).await;
    }
    client.shutdown().await;
    Ok(())
}
