//! deadpool-redis, which takes a connection from its pool for each call.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use deadpool_redis::{Manager, Pool, Runtime, sentinel};
use redis::{Cmd, Pipeline, sentinel::SentinelServerType};

use super::{
    queries::{Access, Queries, ReplyValue},
    redis_rs::{
        POOL_SIZE, Source, Split, build_connection_info, build_tuned_config, is_connection_broken,
    },
};
use crate::target::Target;

#[derive(Clone)]
pub struct Deadpool(Pool);

impl Queries for Deadpool {
    async fn open(target: &Target) -> Result<Self> {
        let manager = Manager::new_with_config(
            build_connection_info(target, target.master)?,
            build_tuned_config(),
        )?;
        Ok(Self(Pool::builder(manager).max_size(POOL_SIZE.into()).build()?))
    }

    async fn send_command<T: ReplyValue>(&mut self, _: Access, command: Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.0.get().await?).await?)
    }

    async fn send_pipeline<T: ReplyValue>(&mut self, _: Access, pipeline: Pipeline) -> Result<T> {
        Ok(pipeline.query_async(&mut self.0.get().await?).await?)
    }
}

pub type ViaSentinel = Arc<Split<sentinel::Pool>>;

impl Source for sentinel::Pool {
    fn new(target: &Target, role: SentinelServerType) -> Result<Self> {
        let role = match role {
            SentinelServerType::Master => sentinel::SentinelServerType::Master,
            _ => sentinel::SentinelServerType::Replica,
        };
        let urls = target.sentinels.iter().map(|port| port.url()).collect();
        let manager = sentinel::Manager::new(urls, target.master_name.clone(), None, role)?;
        let pool = Self::builder(manager)
            .max_size(POOL_SIZE.into())
            .runtime(Runtime::Tokio1)
            .wait_timeout(Some(Duration::from_secs(5)));
        Ok(pool.build()?)
    }

    async fn run<T: ReplyValue>(&self, command: &Cmd) -> Result<T> {
        let mut connection = self.get().await?;
        let reply = command.query_async(&mut connection).await;
        if reply.as_ref().is_err_and(is_connection_broken) {
            // The pool's own check is a `PING`, which a demoted master passes.
            drop(sentinel::Connection::take(connection));
        }
        Ok(reply?)
    }
}
