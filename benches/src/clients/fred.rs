//! fred.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use fred::{
    prelude::*,
    types::{
        ClusterHash, CustomCommand, MultipleKeys, RespVersion,
        config::{Options, UnresponsiveConfig},
    },
};
use futures_util::{Stream, stream};

use super::{
    Commands, Failover, Subscribe, Text, WAIT_TIMEOUT_MS, check_replica_count, parse_number,
};
use crate::target::{Port, Target};

#[derive(Clone)]
pub struct Fred(Client);

impl Fred {
    async fn start(mut builder: Builder) -> Result<Self> {
        builder.with_connection_config(|config| config.tcp.nodelay = Some(true));
        // By default a subscriber loses messages once 32 are waiting.
        builder.with_performance_config(|config| config.broadcast_channel_capacity = 4096);
        let client = builder.build()?;
        client.init().await?;
        Ok(Self(client))
    }

    /// By default a command is tried three times, so that a write can repeat.
    fn build_single_attempt_options() -> Options {
        Options { max_attempts: Some(1), ..Options::default() }
    }
}

fn to_key(key: Text) -> Key {
    Key::from_static_str(key)
}

fn to_value(value: Text) -> Value {
    Value::from_static(value.as_bytes())
}

impl Commands for Fred {
    type Bytes = Bytes;

    async fn connect(target: &Target) -> Result<Self> {
        let config = Config {
            server: ServerConfig::new_centralized(Port::HOST.to_string(), target.master.0),
            version: if target.resp3 { RespVersion::RESP3 } else { RespVersion::RESP2 },
            tls: target.build_rustls_config()?.map(Into::into),
            ..Config::default()
        };
        Self::start(Builder::from_config(config)).await
    }

    async fn get(&mut self, key: Text) -> Result<Bytes> {
        Ok(self.0.get(to_key(key)).await?)
    }

    async fn set(&mut self, key: Text, value: Text) -> Result<()> {
        Ok(self.0.set(to_key(key), to_value(value), None, None, false).await?)
    }

    async fn set_durably(&mut self, key: Text, value: Text, replicas: u16) -> Result<()> {
        let pipeline = self.0.pipeline();
        let () = pipeline.set(to_key(key), to_value(value), None, None, false).await?;
        let () = pipeline.wait(replicas.into(), WAIT_TIMEOUT_MS.into()).await?;
        let ((), confirmed) = pipeline.all().await?;
        check_replica_count(confirmed, replicas)
    }

    async fn lrange(&mut self, key: Text) -> Result<Vec<Bytes>> {
        Ok(self.0.lrange(to_key(key), 0, -1).await?)
    }

    async fn hgetall(&mut self, key: Text) -> Result<HashMap<String, Bytes>> {
        Ok(self.0.hgetall(to_key(key)).await?)
    }

    async fn mget(&mut self, keys: &'static [Text]) -> Result<Vec<Bytes>> {
        let keys: MultipleKeys = keys.iter().copied().map(to_key).collect();
        Ok(self.0.mget(keys).await?)
    }

    async fn bitcount(&mut self, key: Text) -> Result<usize> {
        let command = CustomCommand::new_static("BITCOUNT", ClusterHash::FirstKey, false);
        Ok(self.0.custom(command, vec![to_key(key)]).await?)
    }

    async fn pipeline(&mut self, keys: &'static [Text]) -> Result<Vec<Bytes>> {
        let pipeline = self.0.pipeline();
        for key in keys {
            let () = pipeline.get(to_key(key)).await?;
        }
        Ok(pipeline.all().await?)
    }

    async fn transaction(&mut self, key: Text, value: Text) -> Result<Bytes> {
        let transaction = self.0.multi();
        let () = transaction.set(to_key(key), to_value(value), None, None, false).await?;
        let () = transaction.get(to_key(key)).await?;
        let ((), stored) = transaction.exec(true).await?;
        Ok(stored)
    }

    async fn evalsha(&mut self, sha: Text, key: Text) -> Result<Bytes> {
        Ok(self.0.evalsha(fred::util::static_str(sha), to_key(key), ()).await?)
    }
}

impl Subscribe for Fred {
    async fn subscribe(
        target: &Target,
        channel: Text,
    ) -> Result<impl Stream<Item = Result<u64>> + Send + 'static> {
        let Self(client) = Self::connect(target).await?;
        let messages = client.message_rx();
        client.subscribe(channel).await?;
        Ok(stream::try_unfold((messages, client), |(mut messages, client)| async {
            let message = messages.recv().await?;
            let number = parse_number(message.value.as_bytes().context("not a string")?)?;
            Ok(Some((number, (messages, client))))
        }))
    }
}

impl Failover for Fred {
    async fn discover(target: &Target) -> Result<Self> {
        let server = ServerConfig::new_sentinel(target.list_sentinel_hosts(), &target.master_name);
        let mut builder = Builder::from_config(Config { server, ..Config::default() });
        let mut reconnect = ReconnectPolicy::new_constant(0, 10);
        reconnect.set_jitter(0);
        builder
            .set_policy(reconnect)
            .with_performance_config(|config| {
                config.default_command_timeout = Duration::from_secs(5);
            })
            .with_connection_config(|config| {
                config.connection_timeout = Duration::from_secs(1);
                config.internal_command_timeout = Duration::from_secs(1);
                config.unresponsive = UnresponsiveConfig {
                    max_timeout: Some(Duration::from_secs(1)),
                    interval: Duration::from_millis(250),
                };
            });
        let fred = Self::start(builder).await?;
        // By itself it looks for replicas only after a reconnection.
        fred.0.replicas().sync(false).await?;
        Ok(fred)
    }

    async fn push(&self, list: &str, number: u64) -> Result<()> {
        Ok(self.0.with_options(&Self::build_single_attempt_options()).rpush(list, number).await?)
    }

    async fn store(&self, key: &str, number: u64) -> Result<()> {
        Ok(self
            .0
            .with_options(&Self::build_single_attempt_options())
            .set(key, number, None, None, false)
            .await?)
    }

    async fn fetch(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.0.replicas().get(key).await?)
    }

    async fn close(self) -> Result<()> {
        Ok(self.0.quit().await?)
    }
}
