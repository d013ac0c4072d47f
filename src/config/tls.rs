//! The TLS options.

use std::{fmt, path::PathBuf};

use super::build_config_error;
use crate::error::Error;

#[derive(Clone, Default)]
pub(crate) struct Tls {
    pub(crate) enabled: bool,
    pub(crate) server_name: Option<String>,
    /// Unset, sentinels are treated like data nodes.
    pub(crate) sentinel_enabled: Option<bool>,
    pub(crate) sentinel_server_name: Option<String>,
    pub(super) ca: Option<PathBuf>,
    pub(super) cert: Option<PathBuf>,
    pub(super) key: Option<PathBuf>,
    #[cfg(feature = "tls")]
    pub(super) custom: Option<std::sync::Arc<tokio_rustls::rustls::ClientConfig>>,
}

impl Tls {
    pub(super) fn validate(&self) -> Result<(), Error> {
        if self.enabled || self.sentinel_enabled == Some(true) {
            return self.validate_enabled();
        }
        // Otherwise passwords would be sent in plaintext by a client that appears to use TLS.
        if self.has_files() || self.server_name.is_some() || self.sentinel_server_name.is_some() {
            return Err(build_config_error(
                "TLS options are set, but TLS is off: use a rediss+sentinel:// or rediss:// URL, \
                 or set `tls` or `sentinel_tls`",
            ));
        }
        Ok(())
    }

    pub(super) fn has_files(&self) -> bool {
        self.ca.is_some() || self.cert.is_some() || self.key.is_some()
    }

    #[cfg(not(feature = "tls"))]
    fn validate_enabled(&self) -> Result<(), Error> {
        Err(build_config_error(
            "TLS needs the `tls` feature of actix-redis-sentinel: add it in Cargo.toml",
        ))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The key is omitted in case it was pasted in place of its path.
        f.debug_struct("Tls")
            .field("enabled", &self.enabled)
            .field("server_name", &self.server_name)
            .field("sentinel_enabled", &self.sentinel_enabled)
            .field("sentinel_server_name", &self.sentinel_server_name)
            .field("ca", &self.ca)
            .field("cert", &self.cert)
            .finish_non_exhaustive()
    }
}
