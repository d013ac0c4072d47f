//! Our client, through each of its interfaces.

use std::time::Duration;

use actix::Addr;
use actix_redis_sentinel::{
    Client, Config, Durability, Error, Notice, Options, Read, Replica, Role, TopologyActor, Write,
    blocking,
};
use anyhow::{Result, bail};
use futures_util::{Stream, StreamExt, TryFutureExt};
use redis::{Cmd, Pipeline};

use super::{
    Failover, Reply, Subscribe, Text, parse_number,
    queries::{Access, Queries, ReplyValue},
};
use crate::target::Target;

pub fn build_config(target: &Target) -> Result<Config> {
    let scheme = if target.tls_ca.is_some() { "rediss" } else { "redis" };
    let sentinels: Vec<_> = target.sentinels.iter().map(ToString::to_string).collect();
    let mut options = target.options.clone();
    options.extend(target.tls_ca.iter().map(|ca| format!("tls_ca={}", ca.display())));
    options.extend(target.resp3.then(|| "protocol=resp3".to_owned()));

    let mut url = format!("{scheme}+sentinel://{}/{}", sentinels.join(","), target.master_name);
    if !options.is_empty() {
        url = format!("{url}?{}", options.join("&"));
    }
    Ok(url.parse()?)
}

/// A client in its steady state, with every replica in use and past its probation.
pub async fn connect_until_ready(target: &Target) -> Result<Client> {
    let client = Client::connect(build_config(target)?).await?;
    let is_settled = |replica: &&Replica| replica.is_in_use() && !replica.is_on_probation();
    let in_use = || client.topology().replicas().iter().filter(is_settled).count();
    let settle = async {
        while in_use() < target.replicas.len() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    if tokio::time::timeout(Duration::from_secs(15), settle).await.is_err() {
        bail!("not every replica came into use: {:?}", client.topology());
    }
    Ok(client)
}

/// `Client::send`.
#[derive(Clone)]
pub struct Messages(Client);

impl Queries for Messages {
    async fn open(target: &Target) -> Result<Self> {
        connect_until_ready(target).await.map(Self)
    }

    async fn share(&self, _: &Target) -> Result<Self> {
        Ok(self.clone())
    }

    #[inline]
    fn send_command<T: ReplyValue>(&mut self, access: Access, command: Cmd) -> impl Reply<T> {
        let reply = match access {
            Access::Read => self.0.send(Read::new(command)),
            Access::Write => self.0.send(Write::new(command)),
        };
        reply.err_into()
    }

    async fn send_pipeline<T: ReplyValue>(
        &mut self,
        access: Access,
        pipeline: Pipeline,
    ) -> Result<T> {
        Ok(match access {
            Access::Read => self.0.send(Read::new(pipeline)).await?,
            Access::Write => self.0.send(Write::new(pipeline)).await?,
        })
    }

    async fn write_durably(&mut self, write: Cmd, replicas: u16) -> Result<()> {
        let options = Options::new().durability(Durability::Replicas(replicas));
        Ok(self.0.send(Write::new(write).with(options)).await?)
    }
}

/// `Client` as a `ConnectionLike`.
#[derive(Clone)]
pub struct Connection(Client);

impl Queries for Connection {
    async fn open(target: &Target) -> Result<Self> {
        connect_until_ready(target).await.map(Self)
    }

    async fn share(&self, _: &Target) -> Result<Self> {
        Ok(self.clone())
    }

    async fn send_command<T: ReplyValue>(&mut self, _: Access, command: Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.0).await?)
    }

    async fn send_pipeline<T: ReplyValue>(&mut self, _: Access, pipeline: Pipeline) -> Result<T> {
        Ok(pipeline.query_async(&mut self.0).await?)
    }
}

/// `Client::addr`.
#[derive(Clone)]
pub struct Address(Addr<TopologyActor>);

impl Queries for Address {
    async fn open(target: &Target) -> Result<Self> {
        Ok(Self(connect_until_ready(target).await?.addr()))
    }

    async fn send_command<T: ReplyValue>(&mut self, access: Access, command: Cmd) -> Result<T> {
        Ok(T::from_redis_value(match access {
            Access::Read => self.0.send(Read::new(command)).await??,
            Access::Write => self.0.send(Write::new(command)).await??,
        })?)
    }

    async fn send_pipeline<T: ReplyValue>(
        &mut self,
        access: Access,
        pipeline: Pipeline,
    ) -> Result<T> {
        Ok(T::from_redis_value(match access {
            Access::Read => self.0.send(Read::new(pipeline)).await??,
            Access::Write => self.0.send(Write::new(pipeline)).await??,
        })?)
    }
}

/// A lease on the master for each call.
#[derive(Clone)]
pub struct Leases(Client);

impl Queries for Leases {
    async fn open(target: &Target) -> Result<Self> {
        connect_until_ready(target).await.map(Self)
    }

    async fn send_command<T: ReplyValue>(&mut self, _: Access, command: Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.0.lease(Role::Master).await?).await?)
    }

    async fn send_pipeline<T: ReplyValue>(&mut self, _: Access, pipeline: Pipeline) -> Result<T> {
        Ok(pipeline.query_async(&mut self.0.lease(Role::Master).await?).await?)
    }
}

/// A synchronous connection to the master for each call. Its futures are ready at once.
#[derive(Clone)]
pub struct Blocking(blocking::Pool);

impl Queries for Blocking {
    async fn open(target: &Target) -> Result<Self> {
        Ok(Self(blocking::Pool::connect(build_config(target)?)?))
    }

    async fn send_command<T: ReplyValue>(&mut self, _: Access, command: Cmd) -> Result<T> {
        Ok(command.query(&mut *self.0.master()?)?)
    }

    async fn send_pipeline<T: ReplyValue>(&mut self, _: Access, pipeline: Pipeline) -> Result<T> {
        Ok(pipeline.query(&mut *self.0.master()?)?)
    }
}

impl Subscribe for Messages {
    async fn subscribe(
        target: &Target,
        channel: Text,
    ) -> Result<impl Stream<Item = Result<u64>> + Send + 'static> {
        let client = Client::connect(build_config(target)?).await?;
        let (subscriptions, notices) = client.subscriber().await?;
        subscriptions.subscribe(channel).await?;
        Ok(notices.map(move |notice| {
            let _kept_open = (&client, &subscriptions);
            match notice {
                Notice::Message(message) => parse_number(message.get_payload_bytes()),
                _ => bail!("the subscriber reported a gap"),
            }
        }))
    }
}

impl Failover for Messages {
    async fn discover(target: &Target) -> Result<Self> {
        let options = Options::new().exactly_once(target.exactly_once);
        Ok(Self(Client::connect(build_config(target)?).await?.with(options)))
    }

    async fn push(&self, list: &str, number: u64) -> Result<()> {
        Ok(self.0.send(Write::new(Cmd::rpush(list, number))).await?)
    }

    async fn store(&self, key: &str, number: u64) -> Result<()> {
        Ok(self.0.send(Write::new(Cmd::set(key, number))).await?)
    }

    async fn fetch(&self, key: &str) -> Result<Option<u64>> {
        Ok(self.0.send(Read::new(Cmd::get(key))).await?)
    }

    fn may_have_executed(error: &anyhow::Error) -> bool {
        error.downcast_ref().is_none_or(Error::may_have_executed)
    }
}
