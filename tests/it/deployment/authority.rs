//! A certificate authority for one test.

use std::{fs, path::PathBuf};

use actix_redis_sentinel::testing::Tls;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

pub(super) struct CertificateAuthority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

pub(super) struct Identity {
    pub(super) cert: PathBuf,
    pub(super) key: PathBuf,
}

impl CertificateAuthority {
    pub(super) fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let unique_name = directory.path().file_name().unwrap().to_string_lossy();
        params.distinguished_name.push(DnType::CommonName, unique_name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, directory };
        fs::write(authority.ca_path(), authority.issuer.pem()).unwrap();
        authority
    }

    pub(super) fn ca_path(&self) -> PathBuf {
        self.directory.path().join("ca.pem")
    }

    pub(super) fn issue(&self, name: &str) -> Identity {
        self.sign(CertificateParams::new([name.to_owned()]).unwrap())
    }

    pub(super) fn sign(&self, params: CertificateParams) -> Identity {
        let key = KeyPair::generate().unwrap();
        let stem = self.directory.path().join(rand::random::<u64>().to_string());
        let identity =
            Identity { cert: stem.with_extension("pem"), key: stem.with_extension("key") };
        fs::write(&identity.cert, params.signed_by(&key, &self.issuer).unwrap().pem()).unwrap();
        fs::write(&identity.key, key.serialize_pem()).unwrap();
        identity
    }

    /// Returns server TLS settings with a certificate for `name`.
    pub(super) fn issue_server_tls(&self, name: &str) -> Tls {
        let Identity { cert, key } = self.issue(name);
        Tls::new(self.ca_path(), cert, key)
    }
}
