//! The deployment: startup, server addresses, and per-server process control.

use std::{
    fmt, fs, io,
    sync::{Arc, Mutex, MutexGuard},
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{Cmd, FromRedisValue};

use super::{
    builder::LabBuilder,
    conf,
    process::Workspace,
    server::{Kind, Program, Server, ServerState},
    wait::wait_until,
};
use crate::{address::Address, config::Config, mutex::lock};

const URL_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A master, its replicas and their sentinels, as child processes on free loopback ports.
///
/// Every method blocks, and may be called from any thread. One that waits for the servers times
/// out after a minute, with an error that names the unmet condition. The servers and their files
/// are gone once the lab is dropped or this process ends, even by a signal.
pub struct Lab {
    pub(super) settings: LabBuilder,
    pub(super) program: Program,
    /// Declared before the workspace, whose drop waits for the servers to end.
    registry: Mutex<Registry>,
    pub(super) workspace: Workspace,
}

pub(super) struct Registry {
    servers: Vec<Arc<Server>>,
    /// The master that the sentinels last reported.
    pub(super) master: Address,
}

impl Lab {
    /// Starts a master, two replicas and three sentinels, and returns once they could fail over.
    pub fn start() -> io::Result<Self> {
        Self::builder().start()
    }

    /// Returns a builder for a lab with other settings.
    pub fn builder() -> LabBuilder {
        LabBuilder::new()
    }

    pub(super) fn launch(settings: LabBuilder) -> io::Result<Self> {
        let program = Program::find()?;
        let workspace = Workspace::create()?;
        let master = Arc::new(Server::new(Kind::Node, &settings, &workspace)?);
        let registry = Registry { master: master.address.clone(), servers: vec![master.clone()] };
        let lab = Self { settings, program, registry: Mutex::new(registry), workspace };

        lab.start_servers(&[master])?;
        // Sequentially, because a replica that connects during another's sync waits a second. And
        // before the sentinels, which are slow to poll again a replica that they found unlinked.
        for _ in 0..lab.settings.replicas {
            lab.add_replica()?;
            wait_until("a replica to link", || lab.check_links(&lab.master()?))?;
        }
        lab.add_servers(Kind::Sentinel, lab.settings.sentinels)?;
        lab.settle()?;
        Ok(lab)
    }

    /// The configuration of a client for this deployment: [`url`](Self::url), parsed.
    pub fn config(&self) -> io::Result<Config> {
        self.config_with("")
    }

    /// [`url_with`](Self::url_with), parsed.
    pub fn config_with(&self, options: &str) -> io::Result<Config> {
        self.url_with(options).parse().map_err(|e| io::Error::new(io::ErrorKind::InvalidInput, e))
    }

    /// A URL for this deployment, with its passwords and TLS files.
    pub fn url(&self) -> String {
        self.url_with("")
    }

    /// As [`url`](Self::url), with more options, such as `"timeout=1s&read_from=random"`.
    pub fn url_with(&self, options: &str) -> String {
        let LabBuilder { node, sentinel, master_name, .. } = &self.settings;
        let escape = |text: &str| utf8_percent_encode(text, URL_ESCAPES).to_string();
        let tls = node.tls.as_ref().or(sentinel.tls.as_ref());
        let scheme = if node.tls.is_some() { "rediss" } else { "redis" };
        let userinfo = node.password.as_ref().map(|password| format!(":{}@", escape(password)));
        let userinfo = userinfo.unwrap_or_default();

        let mut query = Vec::new();
        let sentinels: Vec<_> = self.sentinels().iter().map(Address::to_string).collect();
        let url = if sentinels.is_empty() {
            format!("{scheme}://{userinfo}{}", self.lock_registry().master)
        } else {
            let password = sentinel.password.as_deref();
            query
                .extend(password.map(|password| format!("sentinel_password={}", escape(password))));
            if sentinel.tls.is_some() != node.tls.is_some() {
                query.push(format!("sentinel_tls={}", sentinel.tls.is_some()));
            }
            format!("{scheme}+sentinel://{userinfo}{}/{}", sentinels.join(","), escape(master_name))
        };
        let mut files = Vec::from_iter(tls.map(|tls| ("tls_ca", &tls.ca)));
        if let Some(tls) = node.tls.iter().chain(&sentinel.tls).find(|tls| tls.mutual) {
            files.extend([("tls_cert", &tls.cert), ("tls_key", &tls.key)]);
        }
        for (option, path) in files {
            query.push(format!("{option}={}", escape(&path.to_string_lossy())));
        }
        query.extend((!options.is_empty()).then(|| options.to_owned()));
        if query.is_empty() { url } else { format!("{url}?{}", query.join("&")) }
    }

    /// The name under which the sentinels monitor the master.
    pub fn master_name(&self) -> &str {
        &self.settings.master_name
    }

    /// Every data node, whatever its role and state, oldest first.
    pub fn nodes(&self) -> Vec<Address> {
        collect_addresses(&self.list_servers(Kind::Node))
    }

    /// Every data node but the [`master`](Self::master), whatever its state.
    pub fn replicas(&self) -> io::Result<Vec<Address>> {
        let master = self.master()?;
        Ok(self.nodes().into_iter().filter(|node| *node != master).collect())
    }

    /// Every sentinel, whatever its state, oldest first.
    pub fn sentinels(&self) -> Vec<Address> {
        collect_addresses(&self.list_servers(Kind::Sentinel))
    }

    /// Whether a server is running, isolated, frozen or killed.
    pub fn state(&self, server: &Address) -> io::Result<ServerState> {
        Ok(self.find_server(server)?.state())
    }

    /// The ID of a server's current process.
    pub fn process_id(&self, server: &Address) -> io::Result<u32> {
        self.find_server(server)?.process_id()
    }

    /// All that a server has logged, over all its restarts.
    pub fn log(&self, server: &Address) -> io::Result<String> {
        self.find_server(server)?.log()
    }

    /// A connection to one server with every permission, whatever its password and TLS settings.
    /// A reply may take 30 seconds.
    pub fn connection(&self, server: &Address) -> io::Result<redis::Connection> {
        self.find_server(server)?.connect()
    }

    /// Runs one command, with the rights of a new [`connection`](Self::connection).
    pub fn query<T: FromRedisValue>(&self, server: &Address, command: &Cmd) -> io::Result<T> {
        self.find_server(server)?.query(command)
    }

    /// Ends a server with `SIGKILL`. Its port stays reserved.
    pub fn kill(&self, server: &Address) -> io::Result<()> {
        self.find_server(server).map(|server| server.kill())
    }

    /// Stops a server with `SIGSTOP`: connections stay open and nothing is answered.
    ///
    /// A sentinel that was frozen for over two seconds spends the next 30 in TILT mode, in which
    /// it answers queries but starts no failover.
    pub fn freeze(&self, server: &Address) -> io::Result<()> {
        self.find_server(server)?.set_frozen(true)
    }

    /// Resumes a frozen server with `SIGCONT`.
    pub fn resume(&self, server: &Address) -> io::Result<()> {
        self.find_server(server)?.set_frozen(false)
    }

    /// Starts one more replica, and returns as soon as it answers. [`settle`](Self::settle) waits
    /// for it to sync and for the sentinels to find it, which takes them up to ten seconds.
    pub fn add_replica(&self) -> io::Result<Address> {
        self.add_server(Kind::Node)
    }

    /// Starts one more sentinel, and returns as soon as it answers. [`settle`](Self::settle) waits
    /// for the others to find it.
    pub fn add_sentinel(&self) -> io::Result<Address> {
        self.add_server(Kind::Sentinel)
    }

    /// Runs a server on this CPU from now on, using Linux's `taskset`.
    pub fn pin(&self, server: &Address, cpu: usize) -> io::Result<()> {
        self.find_server(server)?.pin(cpu)
    }

    fn add_server(&self, kind: Kind) -> io::Result<Address> {
        self.add_servers(kind, 1)?.pop().ok_or_else(|| io::Error::other("no server was added"))
    }

    fn add_servers(&self, kind: Kind, count: usize) -> io::Result<Vec<Address>> {
        let servers = (0..count)
            .map(|_| Server::new(kind, &self.settings, &self.workspace).map(Arc::new))
            .collect::<io::Result<Vec<_>>>()?;
        self.start_servers(&servers)?;
        self.lock_registry().servers.extend_from_slice(&servers);
        Ok(collect_addresses(&servers))
    }

    /// Configures new servers and starts them concurrently.
    fn start_servers(&self, servers: &[Arc<Server>]) -> io::Result<()> {
        let master = self.master()?;
        let replicas = self.replicas()?;
        let sentinels = self.list_running(Kind::Sentinel);
        for server in servers {
            let text = match server.kind {
                Kind::Node => {
                    let master = Some(&master).filter(|master| **master != server.address);
                    conf::render_node(&self.settings, server, master, self.program.major_version)
                }
                Kind::Sentinel => {
                    let peers = sentinels.iter().chain(servers).map(Arc::as_ref);
                    conf::render_sentinel(&self.settings, server, &master, &replicas, peers)
                }
            };
            fs::write(server.conf_file(), text)?;
            server.spawn(&self.program, &self.workspace)?;
        }
        servers.iter().try_for_each(|server| server.wait_for_startup())
    }

    pub(super) fn find_server(&self, address: &Address) -> io::Result<Arc<Server>> {
        let found = self.lock_registry().servers.iter().find(|s| s.address == *address).cloned();
        found.ok_or_else(|| {
            io::Error::new(io::ErrorKind::NotFound, format!("{address} is not in this lab"))
        })
    }

    pub(super) fn list_servers(&self, kind: Kind) -> Vec<Arc<Server>> {
        self.lock_registry().servers.iter().filter(|server| server.kind == kind).cloned().collect()
    }

    pub(super) fn list_running(&self, kind: Kind) -> Vec<Arc<Server>> {
        let mut servers = self.list_servers(kind);
        servers.retain(|server| server.state() == ServerState::Running);
        servers
    }

    pub(super) fn lock_registry(&self) -> MutexGuard<'_, Registry> {
        lock(&self.registry)
    }
}

fn collect_addresses(servers: &[Arc<Server>]) -> Vec<Address> {
    servers.iter().map(|server| server.address.clone()).collect()
}

impl fmt::Debug for Lab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lab")
            .field("nodes", &self.nodes())
            .field("sentinels", &self.sentinels())
            .finish_non_exhaustive()
    }
}
