//! The configuration of a lab.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    time::Duration,
};

use super::Lab;
use crate::address::Address;

/// Describes a [`Lab`]. Made by [`Lab::builder`].
#[derive(Clone)]
#[must_use]
pub struct LabBuilder {
    pub(super) replicas: usize,
    pub(super) sentinels: usize,
    pub(super) master_name: String,
    pub(super) down_after: Duration,
    pub(super) ip: IpAddr,
    pub(super) announce_hostnames: bool,
    pub(super) cpu: Option<usize>,
    pub(super) node: ServerSettings,
    pub(super) sentinel: ServerSettings,
}

/// Settings that data nodes and sentinels have separately.
#[derive(Clone, Default)]
pub(super) struct ServerSettings {
    pub(super) password: Option<String>,
    pub(super) tls: Option<Tls>,
    pub(super) extra_lines: Vec<String>,
}

impl LabBuilder {
    pub(super) fn new() -> Self {
        Self {
            replicas: 2,
            sentinels: 3,
            master_name: "mymaster".to_owned(),
            down_after: Duration::from_secs(1),
            ip: Ipv4Addr::LOCALHOST.into(),
            announce_hostnames: false,
            cpu: None,
            node: ServerSettings::default(),
            sentinel: ServerSettings::default(),
        }
    }

    /// How many replicas follow the master. The default is 2.
    pub fn replicas(mut self, count: usize) -> Self {
        self.replicas = count;
        self
    }

    /// How many sentinels monitor the master; their quorum is a majority. The default is 3. With
    /// none, [`Lab::url`] is a plain `redis://` URL.
    pub fn sentinels(mut self, count: usize) -> Self {
        self.sentinels = count;
        self
    }

    /// The name under which the sentinels monitor the master. The default is `mymaster`.
    pub fn master_name(mut self, name: impl Into<String>) -> Self {
        self.master_name = name.into();
        self
    }

    /// Sentinel's `down-after-milliseconds`. The default is one second.
    pub fn down_after(mut self, duration: Duration) -> Self {
        self.down_after = duration;
        self
    }

    /// Adds a line to every data node's configuration file, after the lab's own.
    ///
    /// The lab, the replicas and the sentinels log in as ACL users whose names start with `lab-`,
    /// so `user default off` and the like affect only the code under test.
    pub fn node_config(mut self, line: impl Into<String>) -> Self {
        self.node.extra_lines.push(line.into());
        self
    }

    /// Adds a line to every sentinel's configuration file, after the lab's own.
    pub fn sentinel_config(mut self, line: impl Into<String>) -> Self {
        self.sentinel.extra_lines.push(line.into());
        self
    }

    /// The password of the data nodes' default user. The default is none.
    pub fn password(mut self, password: impl Into<String>) -> Self {
        self.node.password = Some(password.into());
        self
    }

    /// The password of the sentinels' default user. The default is none.
    pub fn sentinel_password(mut self, password: impl Into<String>) -> Self {
        self.sentinel.password = Some(password.into());
        self
    }

    /// Makes the data nodes accept only TLS. The default is plain TCP.
    pub fn node_tls(mut self, tls: Tls) -> Self {
        self.node.tls = Some(tls);
        self
    }

    /// Makes the sentinels accept TLS. The default is plain TCP.
    ///
    /// Sentinel talks to its peers as it talks to data nodes. So when only one side has TLS, each
    /// sentinel has a second port of the data nodes' kind, and announces that one.
    pub fn sentinel_tls(mut self, tls: Tls) -> Self {
        self.sentinel.tls = Some(tls);
        self
    }

    /// Listens on `::1`. The default is `127.0.0.1`.
    pub fn ipv6(mut self) -> Self {
        self.ip = Ipv6Addr::LOCALHOST.into();
        self
    }

    /// Announces every server as `localhost`. The default is its IP address.
    pub fn announce_hostnames(mut self) -> Self {
        self.announce_hostnames = true;
        self
    }

    /// Runs every server on this CPU, using Linux's `taskset`. See also [`Lab::pin`].
    pub fn cpu(mut self, cpu: usize) -> Self {
        self.cpu = Some(cpu);
        self
    }

    /// Starts the servers, and returns once the deployment is ready to fail over.
    pub fn start(self) -> io::Result<Lab> {
        Lab::launch(self)
    }

    pub(super) fn build_address(&self, port: u16) -> Address {
        if self.announce_hostnames {
            Address::new("localhost", port)
        } else {
            Address::new(&self.ip.to_string(), port)
        }
    }
}

impl fmt::Debug for LabBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LabBuilder")
            .field("master_name", &self.master_name)
            .field("replicas", &self.replicas)
            .field("sentinels", &self.sentinels)
            .finish_non_exhaustive()
    }
}

/// The PEM files that a lab's servers use for TLS.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tls {
    pub(super) ca: PathBuf,
    pub(super) cert: PathBuf,
    pub(super) key: PathBuf,
    pub(super) mutual: bool,
}

impl Tls {
    /// Servers present `cert`, to clients and to each other, and trust `ca`, which must cover the
    /// certificates of both data nodes and sentinels.
    pub fn new(ca: impl Into<PathBuf>, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { ca: ca.into(), cert: cert.into(), key: key.into(), mutual: false }
    }

    /// Requires a client certificate. The default is not to.
    pub fn mutual(mut self) -> Self {
        self.mutual = true;
        self
    }
}
