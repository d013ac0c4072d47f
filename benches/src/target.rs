//! The server addresses and settings passed to a client process.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use actix_redis_sentinel::{Address, testing::Lab};
use anyhow::{Context, Result};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};

/// A deployment's addresses and connection settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub master_name: String,
    pub master: Port,
    pub replicas: Vec<Port>,
    pub sentinels: Vec<Port>,
    /// The certificate authority, if the servers speak TLS.
    pub tls_ca: Option<PathBuf>,
    pub resp3: bool,
    /// Options for our client's URL, as `name=value`.
    pub options: Vec<String>,
    /// Whether our client sets `Options::exactly_once` in a drill.
    pub exactly_once: bool,
}

impl Target {
    /// The lab as it is now, with default settings.
    pub fn from_lab(lab: &Lab) -> Result<Self> {
        Ok(Self {
            master_name: lab.master_name().to_owned(),
            master: Port::from_address(&lab.master()?),
            replicas: lab.replicas()?.iter().map(Port::from_address).collect(),
            sentinels: lab.sentinels().iter().map(Port::from_address).collect(),
            tls_ca: None,
            resp3: false,
            options: Vec::new(),
            exactly_once: false,
        })
    }

    /// The same, with our client-side cache enabled.
    pub fn with_cache(&self) -> Self {
        let mut target = self.clone();
        target.options.push("cache_ttl=10m".to_owned());
        target
    }

    pub fn build_rustls_config(&self) -> Result<Option<ClientConfig>> {
        let Some(ca) = &self.tls_ca else { return Ok(None) };
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(ca)?)?;
        let provider = CryptoProvider::get_default().context("no rustls provider")?;
        let builder = ClientConfig::builder_with_provider(provider.clone());
        let builder = builder.with_safe_default_protocol_versions()?;
        Ok(Some(builder.with_root_certificates(roots).with_no_client_auth()))
    }

    pub fn list_sentinel_hosts(&self) -> Vec<(String, u16)> {
        self.sentinels.iter().map(|port| (Port::HOST.to_string(), port.0)).collect()
    }
}

/// A server on the loopback interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port(pub u16);

impl Port {
    pub const HOST: Ipv4Addr = Ipv4Addr::LOCALHOST;

    fn from_address(address: &Address) -> Self {
        Self(address.port())
    }

    pub fn url(self) -> String {
        format!("redis://{self}")
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from((Self::HOST, self.0)).fmt(f)
    }
}
