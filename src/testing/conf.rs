//! The servers' configuration files.

use std::{
    fmt::{self, Display, Write},
    path::{self, Path},
};

use super::{
    builder::{LabBuilder, ServerSettings, Tls},
    server::Server,
};
use crate::address::Address;

/// The ACL user for the lab's own commands.
pub(super) const ADMIN_USER: &str = "lab-admin";
/// The ACL user for a sentinel's connections to other servers.
pub(super) const PEER_USER: &str = "lab-peer";
/// The ACL user for a replica's connection to its master.
pub(super) const REPLICA_USER: &str = "lab-replica";
/// The ACL user for an isolated server's connections to data nodes. It cannot replicate or publish.
pub(super) const ISOLATED_USER: &str = "lab-isolated";
pub(super) const ISOLATED_GRANTS: &str = "-@all +ping +info +client";
/// The password of all these users.
pub(super) const PASSWORD: &str = "lab-password";

const FAILOVER_TIMEOUT_MS: u32 = 5_000;

/// The configuration of a data node, which is a replica if `master` is given.
pub(super) fn render_node(
    settings: &LabBuilder,
    server: &Server,
    master: Option<&Address>,
    major_version: u32,
) -> String {
    let mut conf = Conf::with_common_settings(settings, &settings.node, server);
    conf.add_port(server.address.port(), settings.node.tls.is_some());
    if let Some(tls) = &settings.node.tls {
        conf.add_line("port 0").add_certificates(tls);
    }
    conf.add_line(r#"save """#)
        .add_line("repl-diskless-sync yes")
        .add_line("repl-diskless-sync-delay 0")
        .add_line(format_args!("replica-announce-ip {}", server.address.host()))
        .add_line(format_args!("user {ISOLATED_USER} on >{PASSWORD} {ISOLATED_GRANTS}"))
        .add_line(format_args!("user {REPLICA_USER} on >{PASSWORD} ~* &* +@all"))
        .add_line(format_args!("masteruser {REPLICA_USER}"))
        .add_line(format_args!("masterauth {PASSWORD}"));
    if major_version >= 7 {
        conf.add_line("enable-debug-command local");
    }
    if let Some(master) = master {
        conf.add_line(format_args!("replicaof {} {}", master.host(), master.port()));
    }
    conf.finish(&settings.node)
}

/// The configuration of a sentinel. Listing its peers avoids seconds of discovery.
pub(super) fn render_sentinel<'a>(
    settings: &LabBuilder,
    server: &Server,
    master: &Address,
    replicas: &[Address],
    peers: impl Iterator<Item = &'a Server>,
) -> String {
    let (own_tls, node_tls) = (settings.sentinel.tls.as_ref(), settings.node.tls.as_ref());
    let mut conf = Conf::with_common_settings(settings, &settings.sentinel, server);
    conf.add_line("port 0")
        .add_port(server.address.port(), own_tls.is_some())
        .add_port(server.peer_port(), node_tls.is_some());
    if let Some(tls) = own_tls.or(node_tls) {
        conf.add_certificates(tls);
    }
    if settings.announce_hostnames {
        conf.add_line("sentinel resolve-hostnames yes").add_line("sentinel announce-hostnames yes");
    }

    let name = Quoted(&settings.master_name);
    let (host, quorum) = (master.host(), settings.sentinels / 2 + 1);
    let down_after = settings.down_after.as_millis();
    conf.add_line(format_args!("sentinel myid {}", server.id))
        .add_line(format_args!("sentinel announce-ip {host}"))
        .add_line(format_args!("sentinel sentinel-user {PEER_USER}"))
        .add_line(format_args!("sentinel sentinel-pass {PASSWORD}"))
        .add_line(format_args!("sentinel monitor {name} {host} {} {quorum}", master.port()))
        .add_line(format_args!("sentinel down-after-milliseconds {name} {down_after}"))
        .add_line(format_args!("sentinel failover-timeout {name} {FAILOVER_TIMEOUT_MS}"))
        .add_line(format_args!("sentinel auth-user {name} {PEER_USER}"))
        .add_line(format_args!("sentinel auth-pass {name} {PASSWORD}"));
    for replica in replicas {
        conf.add_line(format_args!("sentinel known-replica {name} {host} {}", replica.port()));
    }
    for peer in peers.filter(|peer| peer.id != server.id) {
        let (port, id) = (peer.peer_port(), &peer.id);
        conf.add_line(format_args!("sentinel known-sentinel {name} {host} {port} {id}"));
    }
    conf.finish(&settings.sentinel)
}

struct Conf(Vec<String>);

impl Conf {
    fn with_common_settings(
        settings: &LabBuilder,
        server_settings: &ServerSettings,
        server: &Server,
    ) -> Self {
        // `localhost` can resolve to either family; the dash makes an address optional.
        let ipv6_bind =
            if settings.announce_hostnames && settings.ip.is_ipv4() { " -::1" } else { "" };
        let mut conf = Self(Vec::new());
        conf.add_line(format_args!("bind {}{ipv6_bind}", settings.ip))
            .add_path("dir", &server.directory)
            .add_path("logfile", &server.log_file())
            .add_path("unixsocket", &server.admin_socket());
        for user in [ADMIN_USER, PEER_USER] {
            conf.add_line(format_args!("user {user} on >{PASSWORD} ~* &* +@all"));
        }
        if let Some(password) = &server_settings.password {
            conf.add_line(format_args!("requirepass {}", Quoted(password)));
        }
        if settings.node.tls.is_some() {
            conf.add_line("tls-replication yes");
        }
        conf
    }

    fn add_line(&mut self, line: impl Display) -> &mut Self {
        self.0.push(line.to_string());
        self
    }

    fn add_path(&mut self, directive: &str, path: &Path) -> &mut Self {
        // The server reads relative paths from its own directory, not from ours.
        let path = path::absolute(path).unwrap_or_else(|_| path.to_owned());
        self.add_line(format_args!("{directive} {}", Quoted(&path.to_string_lossy())))
    }

    fn add_port(&mut self, port: u16, tls: bool) -> &mut Self {
        self.add_line(format_args!("{} {port}", if tls { "tls-port" } else { "port" }))
    }

    fn add_certificates(&mut self, tls: &Tls) -> &mut Self {
        self.add_path("tls-ca-cert-file", &tls.ca)
            .add_path("tls-cert-file", &tls.cert)
            .add_path("tls-key-file", &tls.key)
            .add_line(format_args!("tls-auth-clients {}", if tls.mutual { "yes" } else { "no" }))
    }

    fn finish(mut self, server_settings: &ServerSettings) -> String {
        self.0.extend_from_slice(&server_settings.extra_lines);
        self.0.join("\n") + "\n"
    }
}

/// Quotes any text as one argument in a configuration file.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.as_bytes().escape_ascii().fmt(f)?;
        f.write_char('"')
    }
}
