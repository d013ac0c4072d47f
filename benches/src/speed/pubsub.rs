//! Delivery of numbered messages to several subscribers.

use std::{pin::pin, sync::mpsc, thread, time::Duration};

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;
use redis::Script;

use super::{
    meter::{self, Sample},
    runtime::Runtime,
    worker::Parameters,
};
use crate::clients::{ClientKind, Subscribe, Text, fred, ours, redis_rs, rustis};

const CHANNEL: Text = "numbers";
const BATCH: u64 = 256;

/// Publishing from a script costs the client's process next to nothing.
const PUBLISH: &str = "
    for n = tonumber(ARGV[2]), tonumber(ARGV[3]) do
        redis.call('PUBLISH', ARGV[1], string.format('%064d', n))
    end";

pub fn run(parameters: &'static Parameters, subscribers: usize) -> Result<Sample> {
    match parameters.client_kind {
        ClientKind::Ours => measure_delivery::<ours::Messages>(parameters, subscribers),
        ClientKind::Rustis => measure_delivery::<rustis::Rustis>(parameters, subscribers),
        ClientKind::RedisRs => measure_delivery::<redis_rs::Multiplexed>(parameters, subscribers),
        ClientKind::Fred => measure_delivery::<fred::Fred>(parameters, subscribers),
        other => bail!("{other} has no subscriber"),
    }
}

fn measure_delivery<C: Subscribe + 'static>(
    parameters: &'static Parameters,
    subscribers: usize,
) -> Result<Sample> {
    let (ready, subscribed) = mpsc::channel();
    parameters.runtime.launch(move || async move {
        for _ in 0..subscribers {
            let messages = C::subscribe(&parameters.target, CHANNEL).await?;
            parameters.runtime.spawn(async move {
                let mut messages = pin!(messages);
                for expected in 0.. {
                    let number = messages.try_next().await?;
                    ensure!(number == Some(expected), "got {number:?} for message {expected}");
                    meter::record_call();
                }
                Ok(())
            });
        }
        Ok(ready.send(())?)
    });
    if subscribed.recv().is_ok() {
        Runtime::Blocking.launch(move || async move { publish(parameters, subscribers as u64) });
    }
    meter::measure(parameters.window, parameters.cpus.servers)
}

/// Keeps at most three batches ahead of the subscribers, so that no buffer overflows.
fn publish(parameters: &Parameters, subscribers: u64) -> Result<()> {
    parameters.cpus.servers.enter()?;
    let mut master =
        redis_rs::build_client(&parameters.target, parameters.target.master)?.get_connection()?;
    let script = Script::new(PUBLISH);
    let mut next = 0;
    loop {
        while next > meter::get_call_count() / subscribers + 2 * BATCH {
            thread::sleep(Duration::from_micros(50));
        }
        script.arg(CHANNEL).arg(next).arg(next + BATCH - 1).invoke::<()>(&mut master)?;
        next += BATCH;
    }
}
