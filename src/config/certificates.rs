//! Builds a rustls configuration from PEM files.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, ring},
    pki_types::{
        CertificateDer, PrivateKeyDer, ServerName,
        pem::{self, PemObject},
    },
};

use super::{Tls, build_config_error};
use crate::error::Error;

impl Tls {
    /// Reads the PEM files on every call, so that they can rotate. This blocks.
    pub(crate) fn load_client_config(&self) -> Result<Arc<ClientConfig>, Error> {
        if let Some(custom) = &self.custom {
            return Ok(Arc::clone(custom));
        }
        // rustls panics when left to choose between two compiled-in providers. Installing one for
        // the whole process is the app's decision.
        #[allow(deprecated, reason = "an app that wants post-quantum key exchange installs aws-lc")]
        let provider = CryptoProvider::get_default()
            .map_or_else(|| Arc::new(ring::default_provider()), Arc::clone);
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| {
                build_config_error(format!("the rustls crypto provider is unusable: {error}"))
                    .with_source(error)
            })?
            .with_root_certificates(self.ca.as_deref().map_or_else(load_system_roots, load_roots)?);
        let config = match (&self.cert, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => builder
                .with_client_auth_cert(load_certificates("tls_cert", cert)?, load_private_key(key)?)
                .map_err(|error| {
                    build_config_error(format!("`tls_key` does not match `tls_cert`: {error}"))
                        .with_source(error)
                })?,
            _ => {
                return Err(build_config_error(
                    "`tls_cert` and `tls_key` require each other: set both",
                ));
            }
        };
        Ok(Arc::new(config))
    }

    pub(super) fn validate_enabled(&self) -> Result<(), Error> {
        if self.custom.is_some() && self.has_files() {
            return Err(build_config_error(
                "`rustls_config` replaces `tls_ca`, `tls_cert` and `tls_key`: set one or the other",
            ));
        }
        for (option, name) in [
            ("tls_server_name", &self.server_name),
            ("sentinel_tls_server_name", &self.sentinel_server_name),
        ] {
            if name.as_deref().is_some_and(|name| ServerName::try_from(name).is_err()) {
                return Err(build_config_error(format!(
                    "`{option}` must be a host name, without a port"
                )));
            }
        }
        self.load_client_config().map(drop)
    }
}

/// Loaded once per process: there are over a hundred to parse.
fn load_system_roots() -> Result<Arc<RootCertStore>, Error> {
    static ROOTS: OnceLock<Arc<RootCertStore>> = OnceLock::new();
    if let Some(roots) = ROOTS.get() {
        return Ok(Arc::clone(roots));
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(build_config_error(
            "this system has no root certificates: install them, or set `tls_ca`",
        ));
    }
    Ok(Arc::clone(ROOTS.get_or_init(|| Arc::new(roots))))
}

fn load_roots(path: &Path) -> Result<Arc<RootCertStore>, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(load_certificates("tls_ca", path)?);
    if roots.is_empty() {
        return Err(build_pem_error("tls_ca", path, "certificate", pem::Error::NoItemsFound));
    }
    Ok(Arc::new(roots))
}

fn load_certificates(option: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) })
        .map_err(|error| build_pem_error(option, path, "certificate", error))
}

fn load_private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_file(path)
        .map_err(|error| build_pem_error("tls_key", path, "unencrypted private key", error))
}

/// Omits the parser's errors: they quote the file, which may contain a private key.
fn build_pem_error(option: &str, path: &Path, expected: &str, error: pem::Error) -> Error {
    match error {
        _ if path.to_string_lossy().contains("-----BEGIN") => {
            build_config_error(format!("`{option}` takes the path of a PEM file, not its contents"))
        }
        pem::Error::Io(error) => {
            build_config_error(format!("cannot read the `{option}` file {path:?}: {error}"))
                .with_source(error)
        }
        _ => build_config_error(format!(
            "the `{option}` file {path:?} contains no valid {expected} in PEM form"
        )),
    }
}
