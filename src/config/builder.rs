//! One method per option.

use std::{
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use redis::ProtocolVersion;

use super::{
    Candidate, Config, Consistency, Credentials, Deployment, Durability, ReadFrom,
    build_config_error, credentials::Password,
};
use crate::{address::Address, error::Error};

const SENTINEL_PORT: u16 = 26379;

impl Config {
    /// The master that `sentinels` watch under `master_name`, with every option at its default.
    ///
    /// A sentinel is `host`, `host:port` or `redis://host:port`. The port defaults to 26379.
    pub fn new(
        master_name: impl AsRef<str>,
        sentinels: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        let (sentinels, builder_error) = match parse_sentinels(sentinels) {
            Ok(sentinels) => (sentinels, None),
            Err(builder_error) => (Vec::new(), Some(builder_error)),
        };
        let master_name = master_name.as_ref().trim().into();
        Self {
            builder_error,
            ..Self::with_defaults(Deployment::Sentinel { master_name, sentinels })
        }
    }

    /// The database number. Defaults to 0.
    pub fn database(mut self, database: u32) -> Self {
        self.database = database;
        self
    }

    /// The ACL user on the data nodes. Defaults to `default`.
    pub fn username(mut self, username: impl Into<String>) -> Self {
        self.login.username = filter_empty(username);
        self
    }

    /// The password for the data nodes. It is never sent to a sentinel. Defaults to none.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.login.password = Password::from_text(password.into());
        self
    }

    /// Replaces [`password`](Self::password) with a file that is read for each new connection, so
    /// that a mounted secret can rotate. A final line break is ignored. Defaults to none.
    pub fn password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.login.password = Some(Password::File(path.into()));
        self
    }

    /// Replaces [`password`](Self::password) with a callback that is called for each new
    /// connection. Defaults to none.
    ///
    /// It runs on the client's threads, within `connect_timeout`, so it must not block and should
    /// cache what is slow to fetch. If it fails, the connection is tried again later, and the
    /// error's text is logged.
    ///
    /// ```
    /// # use actix_redis_sentinel::{Config, Credentials};
    /// # async fn fetch_token() -> std::io::Result<String> { Ok("token".into()) }
    /// let config = Config::new("mymaster", ["s1", "s2", "s3"]).credentials(|| async {
    ///     fetch_token().await.map(|token| Credentials::new("app", token))
    /// });
    /// ```
    pub fn credentials<F, E>(mut self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Display,
    {
        self.login.password = Some(Password::from_callback(fetch));
        self
    }

    /// The ACL user on the sentinels. Defaults to `default`.
    pub fn sentinel_username(mut self, username: impl Into<String>) -> Self {
        self.sentinel_login.username = filter_empty(username);
        self
    }

    /// The password for the sentinels. It is never sent to a data node. Defaults to none.
    pub fn sentinel_password(mut self, password: impl Into<String>) -> Self {
        self.sentinel_login.password = Password::from_text(password.into());
        self
    }

    /// As [`password_file`](Self::password_file), for the sentinels. Defaults to none.
    pub fn sentinel_password_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.sentinel_login.password = Some(Password::File(path.into()));
        self
    }

    /// As [`credentials`](Self::credentials), for the sentinels. Defaults to none.
    pub fn sentinel_credentials<F, E>(
        mut self,
        fetch: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Credentials, E>> + Send + 'static,
        E: Display,
    {
        self.sentinel_login.password = Some(Password::from_callback(fetch));
        self
    }

    /// The name shown in `CLIENT LIST`: printable ASCII, without spaces. Defaults to none.
    pub fn client_name(mut self, name: impl Into<String>) -> Self {
        self.client_name = filter_empty(name);
        self
    }

    /// The protocol used with data nodes, which determines the shape of replies. Defaults to RESP2.
    pub fn protocol(mut self, protocol: ProtocolVersion) -> Self {
        self.protocol = protocol;
        self
    }

    /// Bounds a whole call, including any wait for a master. A blocking command adds its own
    /// block time. Defaults to 5 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Bounds one connection attempt, including its handshake. Defaults to 2 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// The maximum delay before reconnecting to a sentinel. Defaults to 1 s.
    pub fn sentinel_retry(mut self, delay: Duration) -> Self {
        self.sentinel_retry = delay;
        self
    }

    /// How many connections can be leased per node. Defaults to 16.
    pub fn pool_size(mut self, connections: u32) -> Self {
        self.pool_size = connections;
        self
    }

    /// How long a returned lease's connection stays open unused. Defaults to 60 s.
    pub fn pool_idle_timeout(mut self, timeout: Duration) -> Self {
        self.pool_idle_timeout = timeout;
        self
    }

    /// The bytes that pending requests may take, for the whole client. Past it, calls fail as
    /// [`Overloaded`](crate::ErrorKind::Overloaded), though a lone larger request is accepted.
    /// Defaults to 256 MiB.
    pub fn max_pending(mut self, bytes: usize) -> Self {
        self.max_pending = bytes;
        self
    }

    /// Enables the client-side cache, and is the longest that an entry lives. Unset by default.
    ///
    /// A cached read sees this client's writes at once, and other clients' within `max_lag`.
    /// Requires Redis 7.0 or Valkey. [`Options::cache`](crate::Options::cache) bypasses the cache.
    pub fn cache_ttl(mut self, ttl: Duration) -> Self {
        self.cache_ttl = Some(ttl);
        self
    }

    /// The memory of the client-side cache, in bytes, for the whole client. Defaults to 64 MiB.
    pub fn cache_size(mut self, bytes: usize) -> Self {
        self.cache_size = bytes;
        self
    }

    /// Where reads go. Once set, it also splits calls made through the redis crate's traits into
    /// reads and writes. By default those use the master, and a `Read` follows
    /// [`ReadFrom::Replicas`].
    pub fn read_from(mut self, read_from: ReadFrom) -> Self {
        self.read_from = Some(read_from);
        self
    }

    /// Picks the replica for each read that may go to one: an index into the candidates, which
    /// are all fresh enough, or `None` as if there were none. A panic counts as `None`. By default
    /// [`read_from`](Self::read_from) picks.
    ///
    /// ```
    /// # use actix_redis_sentinel::Config;
    /// let config = Config::new("mymaster", ["s1", "s2", "s3"]).replica_choice(|replicas| {
    ///     replicas.iter().position(|replica| replica.address.host().ends_with(".zone-a"))
    /// });
    /// ```
    pub fn replica_choice(
        mut self,
        choose: impl Fn(&[Candidate<'_>]) -> Option<usize> + Send + Sync + 'static,
    ) -> Self {
        // It also runs on the control thread, which a panic would terminate.
        self.replica_choice = Some(Arc::new(move |candidates| {
            catch_unwind(AssertUnwindSafe(|| choose(candidates))).unwrap_or(None)
        }));
        self
    }

    /// Whether reads must see acknowledged writes. Defaults to [`Consistency::ReadYourWrites`].
    pub fn consistency(mut self, consistency: Consistency) -> Self {
        self.consistency = consistency;
        self
    }

    /// How far a replica may be behind the master and still be in sync. Defaults to 1 s.
    ///
    /// Reads see other processes' writes only if all use the same value. A frozen replica delays
    /// writes by up to `max_lag` plus 2 s, so keep [`timeout`](Self::timeout) above that.
    pub fn max_lag(mut self, lag: Duration) -> Self {
        self.max_lag = lag;
        self
    }

    /// Which nodes must have a write before it is acknowledged. Defaults to
    /// [`Durability::InSync`].
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = durability.normalize();
        self
    }

    /// Dials `reachable` in place of `announced`, both `host:port`, as Docker, NAT and port
    /// forwarding require. Call it once per address. By default addresses are dialled as announced.
    pub fn address_map(mut self, announced: impl ToString, reachable: impl ToString) -> Self {
        let parse = |text: String| Address::parse(&text, None);
        match (parse(announced.to_string()), parse(reachable.to_string())) {
            (Ok(announced), Ok(reachable)) => {
                self.address_map.entries.insert(announced, reachable);
            }
            (Err(reason), _) | (_, Err(reason)) => {
                self.builder_error.get_or_insert(build_config_error(format!(
                    "an address in `address_map` {reason}"
                )));
            }
        }
        self
    }

    /// Maps each address about to be dialled that [`address_map`](Self::address_map) does not
    /// list. `None` leaves it as it is. Defaults to no callback.
    pub fn address_mapper(
        mut self,
        map: impl Fn(&Address) -> Option<Address> + Send + Sync + 'static,
    ) -> Self {
        self.address_map.callback = Some(Arc::new(map));
        self
    }

    /// Uses TLS to the data nodes, and to the sentinels unless
    /// [`sentinel_tls`](Self::sentinel_tls) says otherwise. Needs the `tls` feature. Defaults to
    /// off.
    pub fn tls(mut self, enabled: bool) -> Self {
        self.tls.enabled = enabled;
        self
    }

    /// Whether the sentinels use TLS. Defaults to the same as [`tls`](Self::tls).
    pub fn sentinel_tls(mut self, enabled: bool) -> Self {
        self.tls.sentinel_enabled = Some(enabled);
        self
    }

    /// A PEM file of the CA certificates to trust, read for each new connection. Defaults to the
    /// system's roots.
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.ca = Some(path.into());
        self
    }

    /// A PEM file of this client's certificate chain, for mutual TLS, read for each new
    /// connection. Defaults to none.
    pub fn tls_cert(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.cert = Some(path.into());
        self
    }

    /// A PEM file of the key for [`tls_cert`](Self::tls_cert), read for each new connection.
    /// Defaults to none.
    pub fn tls_key(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.key = Some(path.into());
        self
    }

    /// The name that servers' certificates must contain, for when Sentinel announces IP addresses.
    /// Defaults to each server's own host.
    pub fn tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.server_name = filter_empty(name);
        self
    }

    /// The name that sentinels' certificates must contain. Defaults to the same as
    /// [`tls_server_name`](Self::tls_server_name).
    pub fn sentinel_tls_server_name(mut self, name: impl Into<String>) -> Self {
        self.tls.sentinel_server_name = filter_empty(name);
        self
    }

    /// Uses this rustls configuration in place of `tls_ca`, `tls_cert` and `tls_key`. It turns
    /// [`tls`](Self::tls) on, unless the sentinels alone have been set to use TLS. Defaults to
    /// none.
    #[cfg(feature = "tls")]
    pub fn rustls_config(
        mut self,
        config: impl Into<Arc<tokio_rustls::rustls::ClientConfig>>,
    ) -> Self {
        self.tls.custom = Some(config.into());
        self.tls.enabled |= self.tls.sentinel_enabled != Some(true);
        self
    }
}

fn filter_empty(text: impl Into<String>) -> Option<String> {
    Some(text.into()).filter(|text| !text.is_empty())
}

fn parse_sentinels(lists: impl IntoIterator<Item = impl ToString>) -> Result<Vec<Address>, Error> {
    let lists: Vec<String> = lists.into_iter().map(|list| list.to_string()).collect();
    let entries = lists.iter().flat_map(|list| list.split(',')).map(str::trim);
    let mut sentinels = Vec::new();
    for (entry, position) in entries.filter(|entry| !entry.is_empty()).zip(1..) {
        let sentinel = parse_sentinel(entry).map_err(|reason| {
            build_config_error(format!("the address of sentinel {position} {reason}"))
        })?;
        if !sentinels.contains(&sentinel) {
            sentinels.push(sentinel);
        }
    }
    Ok(sentinels)
}

fn parse_sentinel(entry: &str) -> Result<Address, &'static str> {
    if entry.contains('@') {
        return Err(
            "contains credentials: set them as `sentinel_username` and `sentinel_password`",
        );
    }
    let address = match entry.split_once("://") {
        None => entry,
        Some((scheme, address)) if scheme.eq_ignore_ascii_case("redis") => address,
        Some(_) => return Err("must be host, host:port or redis://host:port; for TLS, set `tls`"),
    };
    Address::parse(address.trim_end_matches('/'), Some(SENTINEL_PORT))
}
