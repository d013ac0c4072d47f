//! Server addresses, roles and run ids.

use std::{fmt, net::Ipv6Addr, str::FromStr, sync::Arc};

use crate::error::{Error, ErrorKind};

/// The host and port of a server, as configured or as Sentinel announces it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    host: Arc<str>,
    port: u16,
}

impl Address {
    /// An address from a host name or IP address, without brackets, and a port.
    pub fn new(host: &str, port: u16) -> Self {
        // Normalized, so that equal addresses compare equal.
        let host = match host.parse::<Ipv6Addr>() {
            Ok(ip) => ip.to_string(),
            Err(_) => host.to_ascii_lowercase(),
        };
        Self { host: host.into(), port }
    }

    /// The error does not quote `text`, which may be a misplaced password.
    pub(crate) fn parse(text: &str, default_port: Option<u16>) -> Result<Self, &'static str> {
        let (host, port) = split_port(text.trim())?;
        let port = match port {
            Some(port) => port.parse().ok().filter(|port| *port != 0).ok_or(INVALID_PORT)?,
            None => default_port.ok_or("has no port")?,
        };
        Ok(Self::new(host, port))
    }

    /// The host name or IP address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.port
    }
}

const INVALID_PORT: &str = "has a port that is not a number from 1 to 65535";

fn split_port(text: &str) -> Result<(&str, Option<&str>), &'static str> {
    if let Some(bracketed) = text.strip_prefix('[') {
        let (host, rest) = bracketed.split_once(']').ok_or("lacks a closing bracket")?;
        host.parse::<Ipv6Addr>().map_err(|_| "has an invalid IPv6 address in brackets")?;
        return match rest {
            "" => Ok((host, None)),
            _ => Ok((host, Some(rest.strip_prefix(':').ok_or(INVALID_PORT)?))),
        };
    }
    let (host, port) = text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
    if port.is_some_and(|port| port.contains(':')) {
        Err("has several colons: put commas between addresses, and IPv6 in brackets, as [::1]:6379")
    } else if host.is_empty() {
        Err("has no host")
    } else if !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        Err("has a character that is invalid in a host name")
    } else {
        Ok((host, port))
    }
}

/// Parses `host:port` or `[v6]:port`.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text, None)
            .map_err(|reason| Error::new(ErrorKind::Config, format!("the address {reason}")))
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Address {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The replication role of a data node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// It accepts writes.
    Master,
    /// It replicates the master. If no replica is eligible, the client uses the master instead.
    Replica,
}

/// Identifies one run of one server process: a restart at the same address changes it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RunId(Arc<str>);

impl RunId {
    pub(crate) fn new(id: &str) -> Self {
        Self(id.into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}
