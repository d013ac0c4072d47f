//! A bare socket: the rate at which the replicas reply to pre-encoded `GET`s.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use anyhow::{Result, ensure};
use redis::Cmd;

use super::{
    dataset::DATASET,
    meter::{self, Sample},
    runtime::Runtime,
    worker::Parameters,
    workload::HOT_KEYS,
};
use crate::target::Port;

const BATCH: usize = 64;

pub fn run(parameters: &'static Parameters, in_flight: usize) -> Result<Sample> {
    Runtime::Blocking
        .launch(move || async move { exchange_batches(&parameters.target.replicas, in_flight) });
    meter::measure(parameters.window, parameters.cpus.servers)
}

fn exchange_batches(replicas: &[Port], in_flight: usize) -> Result<()> {
    let connect = |port: &Port| TcpStream::connect((Port::HOST, port.0));
    let sockets = replicas.iter().map(connect).collect::<Result<Vec<_>, _>>()?;
    let batches = (0..HOT_KEYS).step_by(BATCH).map(Batch::from_key).collect::<Vec<_>>();
    let mut to_send = sockets.iter().cycle().zip(batches.iter().cycle());
    let to_receive = to_send.clone();
    for (mut socket, batch) in to_send.by_ref().take(in_flight / BATCH) {
        socket.set_nodelay(true)?;
        socket.write_all(&batch.requests)?;
    }
    let mut replies = batches[0].replies.clone();
    for ((mut socket, batch), (mut next_socket, next)) in to_receive.zip(to_send) {
        socket.read_exact(&mut replies)?;
        next_socket.write_all(&next.requests)?;
        ensure!(replies == batch.replies, "wrong reply on a bare socket");
        meter::record_calls(BATCH as u64);
    }
    Ok(())
}

#[derive(Default)]
struct Batch {
    requests: Vec<u8>,
    replies: Vec<u8>,
}

impl Batch {
    fn from_key(first: usize) -> Self {
        let mut batch = Self::default();
        for (key, value) in DATASET.keys.iter().zip(&DATASET.values).skip(first).take(BATCH) {
            Cmd::get(key).write_packed_command(&mut batch.requests);
            batch.replies.extend(format!("${}\r\n{value}\r\n", value.len()).bytes());
        }
        batch
    }
}
