//! The servers of a benchmark, filled with the dataset.

use std::{fs, path::PathBuf, time::Duration};

use actix_redis_sentinel::testing::{Lab, Tls};
use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use super::dataset;
use crate::{
    machine::Cpus,
    target::{Port, Target},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Setup {
    /// A master, two replicas and three sentinels, all on the servers' CPU.
    Standard,
    Tls,
    TenReplicas,
    /// One of the two replicas runs on the client's CPU.
    CpuPerReplica,
}

pub struct Deployment {
    pub setup: Setup,
    pub lab: Lab,
    pub target: Target,
    _certificates: TempDir,
}

impl Deployment {
    /// The servers inherit the calling thread's CPU.
    pub fn start(setup: Setup, cpus: Cpus) -> Result<Self> {
        let certificates = TempDir::new()?;
        let mut tls_ca = None;
        // Saturated servers must not cause a failover or a resync.
        let mut builder = Lab::builder()
            .down_after(Duration::from_secs(30))
            .node_config("client-output-buffer-limit replica 0 0 0");
        match setup {
            Setup::Standard | Setup::CpuPerReplica => {}
            Setup::TenReplicas => builder = builder.replicas(10),
            Setup::Tls => {
                let [ca, cert, key] = write_certificates(&certificates)?;
                let tls = Tls::new(&ca, cert, key);
                builder = builder.node_tls(tls.clone()).sentinel_tls(tls);
                tls_ca = Some(ca);
            }
        }
        let lab = builder.start()?;
        dataset::seed(&mut lab.connection(&lab.master()?)?)?;
        if setup == Setup::CpuPerReplica {
            cpus.client.pin(lab.process_id(&lab.replicas()?[0])?)?;
        }
        let target = Target { tls_ca, ..Target::from_lab(&lab)? };
        Ok(Self { setup, lab, target, _certificates: certificates })
    }
}

/// Returns the files of an authority, a certificate for the servers, and its key.
fn write_certificates(directory: &TempDir) -> Result<[PathBuf; 3]> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "benchmark authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    let cert = CertificateParams::new([Port::HOST.to_string()])?.signed_by(&key, &authority)?;

    let files = ["ca.pem", "cert.pem", "key.pem"].map(|name| directory.path().join(name));
    for (file, pem) in files.iter().zip([authority.pem(), cert.pem(), key.serialize_pem()]) {
        fs::write(file, pem)?;
    }
    Ok(files)
}
