//! Transfers that contend for one balance, each a `WATCH` transaction on a lease. Run it with
//! `cargo run --example transaction --features testing`.
//!
//! It uses `$REDIS_URL`, or else starts a local lab.

use std::{env, error::Error};

use actix_redis_sentinel::{
    Client, Role,
    redis::{AsyncTypedCommands, aio::transaction_async},
    testing::Lab,
};
use futures_util::future::try_join_all;

const FROM: &str = "example:balance:ada";
const TO: &str = "example:balance:grace";

/// Returns whether the balance was enough.
async fn transfer(client: &Client, amount: isize) -> Result<bool, actix_redis_sentinel::Error> {
    let lease = client.lease(Role::Master).await?;
    let attempts = transaction_async(lease, &[FROM], |mut lease, mut atomic| async move {
        if lease.get_int(FROM).await?.unwrap_or(0) < amount {
            return Ok(Some(false));
        }
        // `None` if the balance has changed since `WATCH`, which makes it try again.
        let done: Option<()> =
            atomic.decr(FROM, amount).incr(TO, amount).query_async(&mut lease).await?;
        Ok(done.map(|()| true))
    });
    Ok(attempts.await?)
}

#[actix::main]
async fn main() -> Result<(), Box<dyn Error>> {
    env_logger::init();
    let url = env::var("REDIS_URL").ok();
    let lab = url.is_none().then(Lab::start).transpose()?;
    let url = url.or(lab.as_ref().map(Lab::url)).unwrap_or_default();
    let mut client = Client::connect(url.parse()?).await?;

    client.mset(&[(FROM, 100), (TO, 0)]).await?;
    let outcomes = try_join_all((0..10).map(|_| transfer(&client, 30))).await?;
    let paid = outcomes.into_iter().filter(|paid| *paid).count();
    println!("{paid} of 10 succeeded, leaving {:?}", client.mget_ints(&[FROM, TO]).await?);
    client.shutdown().await;
    Ok(())
}
