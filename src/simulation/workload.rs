//! The calls that the clients make.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use rand::RngExt;
use redis::{Cmd, pipe};

use super::{
    Simulation,
    clock::millis,
    history::{CallRecord, Key, Operation, WriteId},
    network::CLIENT_COUNT,
};
use crate::{
    config::{Options, ReadFrom},
    driver::Reply,
    message::{Message, Read, Write},
};

const STRING_KEY_COUNT: u8 = 4;
const BLOCK_TIME: Duration = millis(250);

pub(super) struct PendingCall {
    /// An index into the history's calls.
    index: usize,
    reply: Reply,
}

/// How a call is made.
#[derive(Clone, Copy)]
struct Caller {
    client: usize,
    lease: Option<usize>,
    options: Options,
}

impl Caller {
    fn new(client: usize) -> Self {
        Self { client, lease: None, options: Options::new() }
    }
}

impl Simulation {
    /// Makes calls at random intervals, without awaiting them, until `end`.
    pub(super) fn run_workload(&mut self, client: usize, end: Instant) {
        if self.now >= end {
            return;
        }
        if !self.is_client_idle(client) {
            // A long burst is sent behind a barrier that is still in flight.
            let is_long = self.rng.random_ratio(1, 100);
            for _ in 0..if is_long { 60 } else { self.rng.random_range(1..4) } {
                self.make_random_call(client);
            }
        }
        if self.has_cache && !self.is_client_idle(client) {
            // An entry that has missed an invalidation shows only if it is read again.
            (0..STRING_KEY_COUNT)
                .for_each(|key| self.read_key(Caller::new(client), Key::String(key)));
        }
        let is_failing_over = self.sentinels.iter().any(|it| it.is_failing_over());
        let delay = self.sample_millis(if is_failing_over { 0..100 } else { 0..400 });
        self.schedule(delay, move |sim| sim.run_workload(client, end));
    }

    /// One call of each kind, with default options.
    pub(super) fn make_recovery_calls(&mut self, client: usize) {
        let caller = Caller::new(client);
        self.read_key(caller, Key::String(0));
        self.read_key(
            Caller { options: Options::new().read_from(ReadFrom::Master), ..caller },
            Key::Set,
        );
        self.write_keys(caller, &[Key::String(0)], false);
        self.write_keys(caller, &[Key::Queue], false);
    }

    fn make_random_call(&mut self, client: usize) {
        let mut caller = Caller::new(client);
        if self.rng.random_ratio(1, 8) {
            caller.options = caller.options.timeout(self.sample_millis(1..300));
        }
        let (first_call, key, other_key) =
            (self.history.calls.len(), self.sample_key(), self.sample_key());
        match self.rng.random_range(0..20) {
            0..6 => self.write_keys(caller, &[key], false),
            6 => self.write_keys(caller, &[key, other_key], false),
            7 => self.write_keys(caller, &[key, other_key], true),
            8 => self.write_keys(caller, &[Key::Queue], false),
            9 => {
                caller.lease = self.check_out_lease(client);
                if caller.lease.is_some() {
                    self.write_keys(caller, &[Key::Queue], false);
                    let is_atomic = self.rng.random();
                    self.write_keys(caller, &[key, other_key], is_atomic);
                } else {
                    self.write_keys(caller, &[Key::Queue, key], false);
                }
            }
            10..12 => self.read_key(
                Caller { options: caller.options.read_from(ReadFrom::Master), ..caller },
                key,
            ),
            12 => self.read_key(
                Caller { options: caller.options.read_from(ReadFrom::ReplicasOnly), ..caller },
                key,
            ),
            _ => self.read_key(caller, key),
        }
        if self.rng.random_ratio(1, 15) {
            let max_millis = if self.rng.random() { 2 } else { 300 };
            let delay = self.sample_millis(0..max_millis);
            self.schedule(delay, move |sim| sim.drop_call(client, first_call));
        }
    }

    fn sample_key(&mut self) -> Key {
        let index = self.rng.random_range(0..=STRING_KEY_COUNT);
        if index == STRING_KEY_COUNT { Key::Set } else { Key::String(index) }
    }

    fn read_key(&mut self, caller: Caller, key: Key) {
        let command = if key == Key::Set {
            Cmd::smembers(key.to_string())
        } else {
            Cmd::get(key.to_string())
        };
        self.make_call(
            caller,
            Read::new(command).with(caller.options).into(),
            Operation::Read(key),
        );
    }

    fn write_keys(&mut self, caller: Caller, keys: &[Key], is_atomic: bool) {
        let keys = Vec::from_iter(keys.iter().map(|&key| match key {
            // One key per client is left to the others, so that no local invalidation hides a lost
            // one.
            Key::String(index) if self.has_cache && usize::from(index) == caller.client => {
                Key::String(index + CLIENT_COUNT as u8)
            }
            key => key,
        }));
        let ids: Vec<WriteId> = keys.iter().map(|key| self.history.add_write(*key)).collect();
        let mut commands = keys.iter().zip(&ids).map(|(key, id)| match key {
            Key::String(_) => Cmd::append(key.to_string(), id.to_string()),
            Key::Set => Cmd::sadd(key.to_string(), id.to_string()),
            Key::Queue => Cmd::blpop(id.to_string(), BLOCK_TIME.as_secs_f64()),
        });
        let write = if keys.len() == 1 {
            Write::new(commands.next().unwrap())
        } else {
            let mut pipeline = pipe();
            if is_atomic {
                pipeline.atomic();
            }
            commands.for_each(|command| _ = pipeline.add_command(command));
            Write::new(pipeline)
        };
        let options = caller.options.idempotent(keys.iter().all(|key| *key == Key::Set));
        self.make_call(caller, write.with(options).into(), Operation::Write(ids));
    }

    fn make_call(&mut self, caller: Caller, message: Message, operation: Operation) {
        let Caller { client, lease, options } = caller;
        let is_blocking =
            operation.list_writes().iter().any(|id| self.history[*id].key == Key::Queue);
        let block_time = if is_blocking { BLOCK_TIME } else { Duration::ZERO };
        let index = self.history.calls.len();
        self.trace(format_args!(
            "client {client} starts call {index}: {operation:?} lease={lease:?} {options:?}"
        ));
        self.history.calls.push(CallRecord {
            client,
            operation,
            is_ordered: lease.is_none() && !is_blocking,
            is_leased: lease.is_some(),
            is_cache_hit: false,
            started_at: self.now,
            deadline: self.now + self.config.resolve_timeout(&options) + block_time,
            outcome: None,
        });
        let mut reply = self.submit(client, message, lease);
        // A hit is ready at once, although it may yield first.
        if self.has_cache
            && let Some(result) = (0..2).find_map(|_| (&mut reply).now_or_never())
        {
            self.history.calls[index].is_cache_hit = true;
            return self.record_result(index, Some(result));
        }
        self.clients[client].pending_calls.push(PendingCall { index, reply });
    }

    fn drop_call(&mut self, client: usize, index: usize) {
        let calls = &mut self.clients[client].pending_calls;
        if calls.extract_if(.., |call| call.index == index).next().is_some() {
            self.record_result(index, None);
            // Only a blocking command's connection is woken by its caller's departure.
            for pool in 0..self.pools.len() {
                if self.pools[pool].state.blocking_call().is_some() {
                    self.poll_pool(pool);
                }
            }
        }
    }

    pub(super) fn collect_results(&mut self, client: usize) {
        let mut results = Vec::new();
        self.clients[client].pending_calls.retain_mut(|call| {
            let result = (&mut call.reply).now_or_never();
            result.map(|result| results.push((call.index, result))).is_none()
        });
        for (index, result) in results {
            let written = self.history.calls[index].operation.list_writes().last();
            let key = written.filter(|_| result.is_ok()).map(|id| self.history[*id].key);
            self.record_result(index, Some(result));
            // As after a redirect, any process may read what the caller has awaited.
            let reader = self.rng.random_range(0..CLIENT_COUNT);
            if let Some(key) = key.filter(|it| *it != Key::Queue && !self.is_client_idle(reader)) {
                self.read_key(Caller::new(reader), key);
            }
        }
    }
}
