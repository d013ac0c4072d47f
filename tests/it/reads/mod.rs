//! Replica reads: load balancing, freshness and correctness.

mod cursors;
mod exclusion;
mod freshness;
mod ordering;
mod policies;
mod probation;

use actix_redis_sentinel::{Client, testing::Lab};

use crate::support::{run_command, topology::connect_until_ready};

/// Sets `key` to `value`, and returns a client that has every replica in use.
async fn seed_and_connect(lab: &Lab, options: &str) -> Client {
    run_command::<()>(lab, &lab.master().unwrap(), "SET key value");
    lab.settle().unwrap();
    connect_until_ready(lab.config_with(options).unwrap()).await
}
