//! A program with threads and no runtime. Run it with
//! `cargo run --example synchronous --features testing`.
//!
//! It uses `$REDIS_URL`, or else starts a local lab and runs a failover.

use std::{env, error::Error, thread};

use actix_redis_sentinel::{blocking::Pool, redis::TypedCommands, testing::Lab};

const VISITS: &str = "example:visits";

/// Checks out a connection for each job, because a held connection closes on a master change.
fn record_visit(pool: &Pool) -> Result<(), actix_redis_sentinel::Error> {
    let written = pool.master()?.incr(VISITS, 1)?;
    let read = pool.replica()?.get_int(VISITS)?.unwrap_or(0);
    println!("wrote {written}, then read {read}");
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    env_logger::init();
    let url = env::var("REDIS_URL").ok();
    let lab = url.is_none().then(Lab::start).transpose()?;
    let url = url.or(lab.as_ref().map(Lab::url)).unwrap_or_default();
    let pool = Pool::connect(url.parse()?)?;

    let workers =
        [pool.clone(), pool.clone()].map(|pool| thread::spawn(move || record_visit(&pool)));
    for worker in workers {
        worker.join().expect("a worker panicked")?;
    }
    if let Some(lab) = &lab {
        println!("failed over to {}", lab.fail_over()?);
    }
    Ok(record_visit(&pool)?)
}
