//! redis-rs: multiplexed, under r2d2, and in its Sentinel mode.

use std::{fs, sync::Arc};

use anyhow::Result;
use futures_util::{Stream, StreamExt};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionInfo, ErrorKind, IntoConnectionInfo, Pipeline,
    RedisError, ServerErrorKind, TlsCertificates,
    aio::MultiplexedConnection,
    io::tcp::TcpSettings,
    sentinel::{SentinelClient, SentinelServerType},
};
use tokio::sync::Mutex;

use super::{
    Failover, Reply, Subscribe, Text, parse_number,
    queries::{Access, Queries, ReplyValue},
};
use crate::target::{Port, Target};

/// The size of every peer's connection pool, which is our default.
pub const POOL_SIZE: u16 = 16;

pub fn build_connection_info(target: &Target, node: Port) -> Result<ConnectionInfo> {
    let scheme = if target.tls_ca.is_some() { "rediss" } else { "redis" };
    let protocol = if target.resp3 { "resp3" } else { "resp2" };
    let info = format!("{scheme}://{node}/?protocol={protocol}").into_connection_info()?;
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

pub fn build_client(target: &Target, node: Port) -> Result<Client> {
    let info = build_connection_info(target, node)?;
    let Some(ca) = &target.tls_ca else { return Ok(Client::open(info)?) };
    let certificates = TlsCertificates { client_tls: None, root_cert: Some(fs::read(ca)?) };
    Ok(Client::build_with_tls(info, certificates)?)
}

/// No timer for each call, and the larger buffers that its documentation advises under load.
pub fn build_tuned_config() -> AsyncConnectionConfig {
    AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(1024)
        .set_write_backpressure_boundary(64 * 1024)
}

#[derive(Clone)]
pub struct Multiplexed(MultiplexedConnection);

impl Queries for Multiplexed {
    async fn open(target: &Target) -> Result<Self> {
        let client = build_client(target, target.master)?;
        Ok(Self(client.get_multiplexed_async_connection_with_config(&build_tuned_config()).await?))
    }

    async fn send_command<T: ReplyValue>(&mut self, _: Access, command: Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.0).await?)
    }

    async fn send_pipeline<T: ReplyValue>(&mut self, _: Access, pipeline: Pipeline) -> Result<T> {
        Ok(pipeline.query_async(&mut self.0).await?)
    }
}

impl Subscribe for Multiplexed {
    async fn subscribe(
        target: &Target,
        channel: Text,
    ) -> Result<impl Stream<Item = Result<u64>> + Send + 'static> {
        let mut pubsub = build_client(target, target.master)?.get_async_pubsub().await?;
        pubsub.subscribe(channel).await?;
        Ok(pubsub.into_on_message().map(|message| parse_number(message.get_payload_bytes())))
    }
}

/// Synchronous connections from r2d2. Its futures are ready at once.
#[derive(Clone)]
pub struct R2d2(r2d2::Pool<Client>);

impl Queries for R2d2 {
    async fn open(target: &Target) -> Result<Self> {
        // By default each checkout would cost a `PING`.
        let pool = r2d2::Pool::builder().max_size(POOL_SIZE.into()).test_on_check_out(false);
        Ok(Self(pool.build(build_client(target, target.master)?)?))
    }

    async fn send_command<T: ReplyValue>(&mut self, _: Access, command: Cmd) -> Result<T> {
        Ok(command.query(&mut *self.0.get()?)?)
    }

    async fn send_pipeline<T: ReplyValue>(&mut self, _: Access, pipeline: Pipeline) -> Result<T> {
        Ok(pipeline.query(&mut *self.0.get()?)?)
    }
}

/// Connections to the master or to a replica, found through the sentinels.
pub trait Source: Send + Sync + Sized + 'static {
    fn new(target: &Target, role: SentinelServerType) -> Result<Self>;

    /// Runs `command` once, and discards the connection if it is broken.
    fn run<T: ReplyValue>(&self, command: &Cmd) -> impl Reply<T>;
}

/// Whether the connection that returned `error` is broken, stalled or on a demoted master.
pub fn is_connection_broken(error: &RedisError) -> bool {
    error.is_io_error()
        || error.is_unrecoverable_error()
        || matches!(
            error.kind(),
            ErrorKind::Server(ServerErrorKind::ReadOnly | ServerErrorKind::BusyLoading)
        )
}

/// Writes to the master and reads from replicas, as an application must arrange with redis-rs.
pub struct Split<S> {
    master: S,
    replica: S,
}

impl<S: Source> Failover for Arc<Split<S>> {
    async fn discover(target: &Target) -> Result<Self> {
        Ok(Arc::new(Split {
            master: S::new(target, SentinelServerType::Master)?,
            replica: S::new(target, SentinelServerType::Replica)?,
        }))
    }

    async fn push(&self, list: &str, number: u64) -> Result<()> {
        self.master.run(&Cmd::rpush(list, number)).await
    }

    async fn store(&self, key: &str, number: u64) -> Result<()> {
        self.master.run(&Cmd::set(key, number)).await
    }

    async fn fetch(&self, key: &str) -> Result<Option<u64>> {
        let get = Cmd::get(key);
        match self.replica.run(&get).await {
            Err(_) => self.master.run(&get).await,
            found => found,
        }
    }
}

pub type ViaSentinel = Arc<Split<Reconnecting>>;

/// `SentinelClient` hands out connections and leaves it to the application to replace them.
pub struct Reconnecting(Mutex<ConnectionState>);

struct ConnectionState {
    sentinels: SentinelClient,
    connection: Option<MultiplexedConnection>,
    /// Counts connections, so that a late error does not discard the next one.
    generation: u64,
}

impl Source for Reconnecting {
    fn new(target: &Target, role: SentinelServerType) -> Result<Self> {
        let urls = target.sentinels.iter().map(|port| port.url()).collect();
        let sentinels = SentinelClient::build(urls, &target.master_name, None, role)?;
        Ok(Self(Mutex::new(ConnectionState { sentinels, connection: None, generation: 0 })))
    }

    async fn run<T: ReplyValue>(&self, command: &Cmd) -> Result<T> {
        let (mut connection, generation) = {
            let mut state = self.0.lock().await;
            let connection = match state.connection.clone() {
                Some(connection) => connection,
                None => {
                    let connection = state.sentinels.get_async_connection().await?;
                    state.generation += 1;
                    state.connection.insert(connection).clone()
                }
            };
            (connection, state.generation)
        };
        let reply = command.query_async(&mut connection).await;
        if reply.as_ref().is_err_and(is_connection_broken) {
            let mut state = self.0.lock().await;
            if state.generation == generation {
                state.connection = None;
            }
        }
        Ok(reply?)
    }
}
