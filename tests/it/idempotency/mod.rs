//! `idempotency_key` and `exactly_once`: one execution, and the first reply every time.

mod batches;
mod faults;
mod keys;
mod rejections;
mod replies;

use actix_redis_sentinel::Options;

fn with_key(key: &str) -> Options {
    Options::new().idempotency_key(key)
}

fn with_generated_key() -> Options {
    Options::new().exactly_once(true)
}
