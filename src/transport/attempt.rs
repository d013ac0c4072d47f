//! The context of one connection attempt: its target, its deadline and its error constructors.

use std::borrow::Cow;

use tokio::time::{Instant, timeout_at};

use super::Peer;
use crate::{
    address::Address,
    config::{Config, Login},
    error::{Error, ErrorKind},
};

pub(super) struct Attempt<'a> {
    pub(super) config: &'a Config,
    pub(super) peer: Peer,
    /// As configured or announced. Errors name this one.
    pub(super) address: &'a Address,
    /// After the address map.
    pub(super) dial_address: Address,
    deadline: Instant,
}

impl<'a> Attempt<'a> {
    pub(super) fn new(config: &'a Config, address: &'a Address, peer: Peer) -> Result<Self, Error> {
        let dial_address =
            config.address_map.map_address(address).map_err(|error| error.with_node(address))?;
        let deadline = Instant::now() + config.connect_timeout;
        Ok(Self { config, peer, address, dial_address, deadline })
    }

    /// Without the `tls` feature, `Config::validate` rejects every configuration that enables TLS.
    pub(super) fn uses_tls(&self) -> bool {
        let tls = &self.config.tls;
        self.select_by_peer(tls.sentinel_enabled.unwrap_or(tls.enabled), tls.enabled)
    }

    pub(super) fn select_by_peer<T>(&self, sentinel: T, data_node: T) -> T {
        if self.peer == Peer::Sentinel { sentinel } else { data_node }
    }

    pub(super) fn get_login(&self) -> &Login {
        self.select_by_peer(&self.config.sentinel_login, &self.config.login)
    }

    /// The peer's name in error messages.
    pub(super) fn peer_name(&self) -> &'static str {
        self.select_by_peer("sentinel", "data node")
    }

    /// Runs `step` until the deadline. `expected` names its result in the timeout error.
    pub(super) async fn run_step<T>(
        &self,
        expected: &str,
        step: impl Future<Output = T>,
    ) -> Result<T, Error> {
        timeout_at(self.deadline, step).await.map_err(|_| {
            let limit = humantime::format_duration(self.config.connect_timeout);
            self.build_error(
                ErrorKind::Timeout,
                format!("no {expected} within {limit} (`connect_timeout`)"),
            )
        })
    }

    pub(super) fn build_error(
        &self,
        kind: ErrorKind,
        cause: impl Into<Cow<'static, str>>,
    ) -> Error {
        Error::new(kind, cause).with_node(self.address)
    }
}
