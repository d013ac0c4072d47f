//! Valkey 9.0 and 9.1 can leave input unprocessed that arrived while the connection was blocked.

use std::time::Duration;

use actix_redis_sentinel::{
    Durability, Write,
    redis::{Cmd, pipe},
    testing::Lab,
};
use futures_util::future::try_join_all;

use super::with_durability;
use crate::support::{run_command, topology::connect_until_ready};

const TIMEOUT: Duration = Duration::from_secs(15);

/// More than the 16 KiB that a server reads at a time.
const LARGE_VALUE: &[u8] = &[b'v'; 20 << 10];

#[actix_rt::test]
async fn burst_of_writes_behind_a_wait_completes() {
    let lab = Lab::start().unwrap();
    let client = connect_until_ready(lab.config().unwrap().timeout(TIMEOUT)).await;

    for value_len in (50..250).step_by(10) {
        let write = Write::new(Cmd::rpush("list", &LARGE_VALUE[..value_len]));
        try_join_all((0..256).map(|_| client.send::<()>(write.clone()))).await.unwrap();
    }

    assert_eq!(run_command::<usize>(&lab, &lab.master().unwrap(), "LLEN list"), 20 * 256);
}

#[actix_rt::test]
async fn pipeline_behind_a_paused_write_completes() {
    let lab = Lab::start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let client = with_durability(&client, Durability::Master, TIMEOUT);
    assert_eq!(client.send(Write::new(Cmd::incr("counter", 1))).await, Ok(1));

    run_command::<()>(&lab, &lab.master().unwrap(), "CLIENT PAUSE 200 WRITE");

    let commands = pipe().incr("counter", 1).set("key", LARGE_VALUE).ignore().clone();
    assert_eq!(client.send(Write::new(commands)).await, Ok((2,)));
}

#[actix_rt::test]
async fn pipeline_behind_a_blocking_command_completes() {
    let lab = Lab::start().unwrap();
    let client = connect_until_ready(lab.config().unwrap().timeout(TIMEOUT)).await;

    let commands = pipe().blpop("empty", 0.05).set("key", LARGE_VALUE).ignore().clone();

    assert_eq!(client.send(Write::new(commands)).await, Ok((None::<(String, String)>,)));
}
