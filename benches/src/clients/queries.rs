//! [`Commands`] for every client that takes the redis crate's `Cmd` and `Pipeline`.

use std::collections::HashMap;

use anyhow::Result;
use redis::{Cmd, FromRedisValue, Pipeline};

use super::{Commands, Reply, Text, WAIT_TIMEOUT_MS, check_replica_count};
use crate::target::Target;

/// Whether a request changes data, for the clients that route by that.
#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
}

pub trait ReplyValue: FromRedisValue + Send + 'static {}

impl<T: FromRedisValue + Send + 'static> ReplyValue for T {}

/// Carries commands and pipelines to a server.
pub trait Queries: Clone + Send + Sync + 'static {
    fn open(target: &Target) -> impl Reply<Self>;

    /// See [`Commands::for_worker`].
    fn share(&self, target: &Target) -> impl Reply<Self> {
        Self::open(target)
    }

    fn send_command<T: ReplyValue>(&mut self, access: Access, command: Cmd) -> impl Reply<T>;
    fn send_pipeline<T: ReplyValue>(&mut self, access: Access, pipeline: Pipeline)
    -> impl Reply<T>;

    fn write_durably(&mut self, write: Cmd, replicas: u16) -> impl Reply<()> {
        async move {
            let mut pipeline = Pipeline::with_capacity(2);
            pipeline.add_command(write).ignore().cmd("WAIT").arg(replicas).arg(WAIT_TIMEOUT_MS);
            let (confirmed,) = self.send_pipeline(Access::Write, pipeline).await?;
            check_replica_count(confirmed, replicas)
        }
    }
}

impl<Q: Queries> Commands for Q {
    type Bytes = Vec<u8>;

    fn connect(target: &Target) -> impl Reply<Self> {
        Self::open(target)
    }

    fn for_worker(&self, target: &Target) -> impl Reply<Self> {
        self.share(target)
    }

    fn get(&mut self, key: Text) -> impl Reply<Vec<u8>> {
        self.send_command(Access::Read, Cmd::get(key))
    }

    fn set(&mut self, key: Text, value: Text) -> impl Reply<()> {
        self.send_command(Access::Write, Cmd::set(key, value))
    }

    fn set_durably(&mut self, key: Text, value: Text, replicas: u16) -> impl Reply<()> {
        self.write_durably(Cmd::set(key, value), replicas)
    }

    fn lrange(&mut self, key: Text) -> impl Reply<Vec<Vec<u8>>> {
        self.send_command(Access::Read, Cmd::lrange(key, 0, -1))
    }

    fn hgetall(&mut self, key: Text) -> impl Reply<HashMap<String, Vec<u8>>> {
        self.send_command(Access::Read, Cmd::hgetall(key))
    }

    fn mget(&mut self, keys: &'static [Text]) -> impl Reply<Vec<Vec<u8>>> {
        self.send_command(Access::Read, Cmd::mget(keys))
    }

    fn bitcount(&mut self, key: Text) -> impl Reply<usize> {
        self.send_command(Access::Read, Cmd::bitcount(key))
    }

    fn pipeline(&mut self, keys: &'static [Text]) -> impl Reply<Vec<Vec<u8>>> {
        let mut pipeline = Pipeline::with_capacity(keys.len());
        for key in keys {
            pipeline.get(key);
        }
        self.send_pipeline(Access::Read, pipeline)
    }

    async fn transaction(&mut self, key: Text, value: Text) -> Result<Vec<u8>> {
        let mut pipeline = Pipeline::with_capacity(2);
        pipeline.atomic().set(key, value).get(key);
        let ((), stored) = self.send_pipeline(Access::Write, pipeline).await?;
        Ok(stored)
    }

    fn evalsha(&mut self, sha: Text, key: Text) -> impl Reply<Vec<u8>> {
        let mut command = redis::cmd("EVALSHA");
        command.arg(sha).arg(1).arg(key);
        self.send_command(Access::Write, command)
    }
}
