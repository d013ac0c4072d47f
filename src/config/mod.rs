//! The client configuration: URL parsing, the builder and validation.

mod address_map;
mod builder;
#[cfg(feature = "tls")]
mod certificates;
mod credentials;
#[cfg(feature = "serde")]
mod deserialize;
mod idempotency;
mod options;
mod settings;
#[cfg(test)]
mod tests;
mod tls;
mod url;
mod validate;

use std::{borrow::Cow, fmt, sync::Arc, time::Duration};

use address_map::AddressMap;
pub use credentials::Credentials;
pub(crate) use credentials::Login;
pub(crate) use idempotency::Digest;
pub use options::{Consistency, Durability, Options, ReadFrom};
use redis::ProtocolVersion;
use tls::Tls;

use crate::{
    address::Address,
    error::{Error, ErrorKind},
};

/// The servers to connect to, and the options of a client.
///
/// Parse one from a URL, or start from [`Config::new`]. Builder methods work on either.
///
/// ```
/// # use std::time::Duration;
/// # use actix_redis_sentinel::Config;
/// let parsed: Config = "redis+sentinel://:secret@s1,s2,s3/mymaster?timeout=2s".parse()?;
///
/// let built = Config::new("mymaster", ["s1", "s2", "s3"])
///     .password("secret")
///     .timeout(Duration::from_secs(2));
/// # Ok::<(), actix_redis_sentinel::Error>(())
/// ```
///
/// Builder methods never fail or panic: starting a client reports a bad value, as
/// [`ErrorKind::Config`]. `Debug` shows no password.
#[derive(Clone)]
#[must_use]
pub struct Config {
    pub(crate) deployment: Deployment,
    pub(crate) database: u32,
    pub(crate) login: Login,
    pub(crate) sentinel_login: Login,
    pub(crate) client_name: Option<String>,
    pub(crate) protocol: ProtocolVersion,
    pub(crate) timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) sentinel_retry: Duration,
    pub(crate) pool_size: u32,
    pub(crate) pool_idle_timeout: Duration,
    pub(crate) max_pending: usize,
    pub(crate) read_from: Option<ReadFrom>,
    pub(crate) consistency: Consistency,
    pub(crate) max_lag: Duration,
    pub(crate) durability: Durability,
    pub(crate) cache_ttl: Option<Duration>,
    pub(crate) cache_size: usize,
    pub(crate) replica_choice: Option<ReplicaChoice>,
    pub(crate) address_map: AddressMap,
    pub(crate) tls: Tls,
    /// The first value given to the builder that it could not parse.
    builder_error: Option<Error>,
}

impl Config {
    #[inline]
    pub(crate) fn resolve_timeout(&self, options: &Options) -> Duration {
        options.timeout.unwrap_or(self.timeout)
    }

    #[inline]
    pub(crate) fn resolve_consistency(&self, options: &Options) -> Consistency {
        options.consistency.unwrap_or(self.consistency)
    }

    #[inline]
    pub(crate) fn resolve_durability(&self, options: &Options) -> Durability {
        options.durability.unwrap_or(self.durability)
    }

    /// `None` if neither sets it. The default then depends on the message's intent.
    #[inline]
    pub(crate) fn resolve_read_from(&self, options: &Options) -> Option<ReadFrom> {
        options.read_from.or(self.read_from)
    }

    fn with_defaults(deployment: Deployment) -> Self {
        Self {
            deployment,
            database: 0,
            login: Login::default(),
            sentinel_login: Login::default(),
            client_name: None,
            protocol: ProtocolVersion::RESP2,
            timeout: Duration::from_secs(5),
            connect_timeout: Duration::from_secs(2),
            sentinel_retry: Duration::from_secs(1),
            pool_size: 16,
            pool_idle_timeout: Duration::from_secs(60),
            max_pending: 256 << 20,
            read_from: None,
            consistency: Consistency::default(),
            max_lag: Duration::from_secs(1),
            durability: Durability::default(),
            cache_ttl: None,
            cache_size: 64 << 20,
            replica_choice: None,
            address_map: AddressMap::default(),
            tls: Tls::default(),
            builder_error: None,
        }
    }

    /// `None` for a single server without Sentinel.
    pub(crate) fn master_name(&self) -> Option<&Arc<str>> {
        match &self.deployment {
            Deployment::Sentinel { master_name, .. } => Some(master_name),
            Deployment::Standalone(_) => None,
        }
    }

    /// Whether the user gave this address, rather than a sentinel announcing it.
    pub(crate) fn is_configured_address(&self, address: &Address) -> bool {
        match &self.deployment {
            Deployment::Sentinel { sentinels, .. } => sentinels.contains(address),
            Deployment::Standalone(server) => server == address,
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("deployment", &self.deployment)
            .field("database", &self.database)
            .field("login", &self.login)
            .field("sentinel_login", &self.sentinel_login)
            .field("client_name", &self.client_name)
            .field("protocol", &self.protocol)
            .field("timeout", &self.timeout)
            .field("connect_timeout", &self.connect_timeout)
            .field("sentinel_retry", &self.sentinel_retry)
            .field("pool_size", &self.pool_size)
            .field("pool_idle_timeout", &self.pool_idle_timeout)
            .field("max_pending", &self.max_pending)
            .field("read_from", &self.read_from)
            .field("consistency", &self.consistency)
            .field("max_lag", &self.max_lag)
            .field("durability", &self.durability)
            .field("cache_ttl", &self.cache_ttl)
            .field("cache_size", &self.cache_size)
            .field("replica_choice", &self.replica_choice.is_some())
            .field("address_map", &self.address_map)
            .field("tls", &self.tls)
            .finish()
    }
}

/// The URL syntax, for error messages.
const URL_FORM: &str = "redis+sentinel://[[user]:password@]host[:port][,host...]/MASTER_NAME[/DB]";

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The text between a pair of enclosing quotes.
fn strip_quotes(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

fn build_config_error(cause: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::Config, cause)
}

/// How the master is found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Deployment {
    Sentinel { master_name: Arc<str>, sentinels: Vec<Address> },
    Standalone(Address),
}

/// Returns an index into the candidates. `None` routes the read to the master, or defers it under
/// `ReadFrom::ReplicasOnly`.
pub(crate) type ReplicaChoice = Arc<dyn Fn(&[Candidate<'_>]) -> Option<usize> + Send + Sync>;

/// A replica that is fresh enough for the read being routed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Candidate<'a> {
    /// The address that Sentinel announces for it.
    pub address: &'a Address,
    /// How far it may be behind the master.
    pub lag: Duration,
    /// The smoothed round trip from this process.
    pub round_trip: Duration,
}
