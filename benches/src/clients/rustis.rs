//! rustis, which always speaks RESP3 and reads from replicas only in a cluster.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures_util::{Stream, StreamExt};
use rustis::{
    client::{
        BatchPreparedCommand, Client, Config, ReconnectionConfig, SentinelConfig, ServerConfig,
        TlsConfig,
    },
    commands::{
        BitRange, BitmapCommands, GenericCommands, HashCommands, ListCommands, ScriptingCommands,
        StringCommands,
    },
    resp::BulkString,
};

use super::{
    Commands, Failover, Subscribe, Text, WAIT_TIMEOUT_MS, check_replica_count, parse_number,
};
use crate::target::{Port, Target};

#[derive(Clone)]
pub struct Rustis(Client);

impl Commands for Rustis {
    type Bytes = BulkString;

    async fn connect(target: &Target) -> Result<Self> {
        let mut config = Config::default();
        config.server =
            ServerConfig::Standalone { host: Port::HOST.to_string(), port: target.master.0 };
        config.tls_config = target.build_rustls_config()?.map(|tls| TlsConfig::new(Arc::new(tls)));
        // The default budget refuses a second 10 MB value in flight.
        config.backpressure.max_queued_bytes = 0;
        Ok(Self(Client::connect(config).await?))
    }

    async fn get(&mut self, key: Text) -> Result<BulkString> {
        Ok(self.0.get(key).await?)
    }

    async fn set(&mut self, key: Text, value: Text) -> Result<()> {
        Ok(self.0.set(key, value).await?)
    }

    async fn set_durably(&mut self, key: Text, value: Text, replicas: u16) -> Result<()> {
        let mut pipeline = self.0.create_pipeline();
        pipeline.set(key, value).queue();
        pipeline.wait(replicas.into(), WAIT_TIMEOUT_MS.into()).queue();
        let ((), confirmed) = pipeline.execute().await?;
        check_replica_count(confirmed, replicas)
    }

    async fn lrange(&mut self, key: Text) -> Result<Vec<BulkString>> {
        Ok(self.0.lrange(key, 0, -1).await?)
    }

    async fn hgetall(&mut self, key: Text) -> Result<HashMap<String, BulkString>> {
        Ok(self.0.hgetall(key).await?)
    }

    async fn mget(&mut self, keys: &'static [Text]) -> Result<Vec<BulkString>> {
        Ok(self.0.mget(keys).await?)
    }

    async fn bitcount(&mut self, key: Text) -> Result<usize> {
        Ok(self.0.bitcount(key, BitRange::default()).await?)
    }

    async fn pipeline(&mut self, keys: &'static [Text]) -> Result<Vec<BulkString>> {
        let mut pipeline = self.0.create_pipeline();
        pipeline.reserve(keys.len());
        for key in keys {
            pipeline.get::<()>(key).queue();
        }
        Ok(pipeline.execute().await?)
    }

    async fn transaction(&mut self, key: Text, value: Text) -> Result<BulkString> {
        let mut transaction = self.0.create_transaction();
        transaction.set(key, value).queue();
        transaction.get::<()>(key).queue();
        let ((), stored) = transaction.execute().await?;
        Ok(stored)
    }

    async fn evalsha(&mut self, sha: Text, key: Text) -> Result<BulkString> {
        Ok(self.0.evalsha(sha, key, ()).await?)
    }
}

impl Subscribe for Rustis {
    async fn subscribe(
        target: &Target,
        channel: Text,
    ) -> Result<impl Stream<Item = Result<u64>> + Send + 'static> {
        let mut messages = Self::connect(target).await?.0.create_pub_sub();
        messages.subscribe(channel).await?;
        Ok(messages.map(|message| parse_number(message?.payload())))
    }
}

impl Failover for Rustis {
    async fn discover(target: &Target) -> Result<Self> {
        let mut sentinels = SentinelConfig::default();
        sentinels.instances = target.list_sentinel_hosts();
        sentinels.service_name.clone_from(&target.master_name);
        sentinels.wait_between_failures = Duration::from_millis(50);
        sentinels.master_check_interval = Some(Duration::from_secs(1));

        let mut config = Config::default();
        config.server = ServerConfig::Sentinel(sentinels);
        config.connect_timeout = Duration::from_secs(1);
        config.command_timeout = Duration::from_secs(5);
        config.reconnection =
            ReconnectionConfig::Constant { max_attempts: 0, delay: 10, jitter: 0 };
        Ok(Self(Client::connect(config).await?))
    }

    async fn push(&self, list: &str, number: u64) -> Result<()> {
        self.0.rpush(list, number).await?;
        Ok(())
    }

    async fn store(&self, key: &str, number: u64) -> Result<()> {
        Ok(self.0.set(key, number).await?)
    }

    async fn fetch(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.0.get(key).retry_on_error(true).await?)
    }
}
