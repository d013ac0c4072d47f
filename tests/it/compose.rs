//! The servers of `docker-compose.yml`, run natively with its own commands on other ports.

use std::{
    env, io,
    process::{Child, Command, Stdio},
    time::Duration,
};

use actix_redis_sentinel::{
    Address,
    redis::{self, Cmd, FromRedisValue, RedisResult, cmd},
    testing::Proxy,
};
use tempfile::TempDir;

use crate::support::wait_until_blocking;

const COMPOSE_FILE: &str = include_str!("../../docker-compose.yml");
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const NODE_PORTS: [u16; 3] = [6379, 6380, 6381];
const SENTINEL_PORTS: [u16; 3] = [26379, 26380, 26381];

fn find_values(block: &'static str, prefix: &str) -> impl Iterator<Item = &'static str> {
    block.lines().filter_map(move |line| line.trim().strip_prefix(prefix))
}

/// The shell script in the entrypoint of the YAML anchor `anchor`.
fn get_entrypoint(anchor: &str) -> String {
    let (_, block) = COMPOSE_FILE.split_once(&format!("&{anchor}\n")).unwrap();
    let lines = block.lines().map(str::trim).skip_while(|line| *line != "- |").skip(1);
    let script: Vec<_> = lines.take_while(|line| !line.starts_with("- ")).collect();
    script.join("\n").replace("$$", "$")
}

/// Free ports that replace the file's ports. A proxy that no longer listens reserves each one.
struct PortMap(Vec<(u16, Proxy)>);

impl PortMap {
    fn reserve() -> io::Result<Self> {
        let reserve = |port| {
            let reservation = Proxy::start(&Address::new("unused.invalid", port))?;
            reservation.refuse();
            Ok((port, reservation))
        };
        let ports = NODE_PORTS.into_iter().chain(SENTINEL_PORTS);
        ports.map(reserve).collect::<io::Result<_>>().map(Self)
    }

    fn get_port(&self, original: u16) -> u16 {
        let (_, reservation) = self.0.iter().find(|(port, _)| *port == original).unwrap();
        reservation.address().port()
    }

    fn substitute(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, (port, _)| {
            text.replace(&format!(" {port}"), &format!(" {}", self.get_port(*port)))
        })
    }
}

struct Service {
    command: Command,
    process: Child,
    directory: TempDir,
    has_volume: bool,
}

impl Service {
    /// `definition` is the service's YAML, from the name of its anchor onwards.
    fn start(definition: &'static str, ports: &PortMap) -> io::Result<Self> {
        let script = get_entrypoint(definition.lines().next().unwrap());
        let arguments = find_values(definition, "command: redis-server").next().unwrap();
        let master = find_values(definition, "REPLICAOF: ").next().unwrap_or_default();
        let has_volume = find_values(definition, "volumes: ").any(|it| it.ends_with(":/data]"));
        let directory = tempfile::tempdir()?;
        let mut command = Command::new("sh");
        command
            .args(["-c", &ports.substitute(&script), "entrypoint"])
            .arg(env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into()))
            .args(ports.substitute(arguments).split_whitespace())
            // These servers run outside a container, so bind them to loopback.
            .args(["--bind", "127.0.0.1"])
            .env("REPLICAOF", ports.substitute(master))
            .current_dir(directory.path())
            .stdout(Stdio::null());
        Ok(Self { process: command.spawn()?, command, directory, has_volume })
    }

    /// A child that another test is forking can hold the reservation's listener for a moment, and
    /// then the server exits because its port is in use.
    fn wait_until_listening(&mut self, port: u16) {
        wait_until_blocking(|| {
            if self.process.try_wait().unwrap().is_some() {
                self.process = self.command.spawn().unwrap();
            }
            query_server::<()>(port, &cmd("PING")).is_ok()
        });
    }

    fn stop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Replaces the container: only the files in a volume are kept.
    fn recreate(&mut self) -> io::Result<()> {
        self.stop();
        if !self.has_volume {
            self.directory = tempfile::tempdir()?;
            self.command.current_dir(self.directory.path());
        }
        self.process = self.command.spawn()?;
        Ok(())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop();
    }
}

fn query_server<T: FromRedisValue>(port: u16, command: &Cmd) -> RedisResult<T> {
    let client = redis::Client::open(("127.0.0.1", port))?;
    command.query(&mut client.get_connection_with_timeout(CONNECT_TIMEOUT)?)
}

fn query_master_port(sentinel: u16) -> Option<u16> {
    let command = cmd("SENTINEL").arg(&["GET-MASTER-ADDR-BY-NAME", "mymaster"]).take();
    let (host, port): (String, u16) = query_server(sentinel, &command).ok()?;
    assert_eq!(host, "127.0.0.1");
    Some(port)
}

#[test]
fn every_port_is_published_on_loopback_with_the_same_number() {
    let published: Vec<_> =
        find_values(COMPOSE_FILE, "- ").filter(|item| item.contains(':')).collect();
    let ports = NODE_PORTS.into_iter().chain(SENTINEL_PORTS);
    let expected: Vec<_> = ports.map(|port| format!("127.0.0.1:{port}:{port}")).collect();
    assert_eq!(published, expected);
}

#[test]
fn servers_keep_their_data_through_master_restarts_and_a_failover() -> io::Result<()> {
    let ports = PortMap::reserve()?;
    let (_, definitions) = COMPOSE_FILE.split_once("\nservices:").unwrap();
    let nodes @ [old, ..] = NODE_PORTS.map(|port| ports.get_port(port));
    let sentinels = SENTINEL_PORTS.map(|port| ports.get_port(port));
    let mut services = Vec::new();
    for (definition, port) in definitions.split("<<: *").skip(1).zip([nodes, sentinels].concat()) {
        services.push_mut(Service::start(definition, &ports)?).wait_until_listening(port);
    }

    wait_until_blocking(|| query_server::<()>(old, &Cmd::set("key", "kept")).is_ok());
    let has_key = |node| query_server(node, &Cmd::exists("key")).unwrap_or(false);
    wait_until_blocking(|| nodes.into_iter().all(has_key));
    let has_discovered_peers = |sentinel| {
        let info = query_server::<String>(sentinel, cmd("INFO").arg("sentinel"));
        info.is_ok_and(|info| info.contains("slaves=2,sentinels=3"))
    };
    wait_until_blocking(|| sentinels.into_iter().all(has_discovered_peers));

    // A later write on every node shows that the replicas have resynced with the new process.
    let restart_master = |service: &mut Service, port| {
        let token = rand::random::<u64>();
        service.recreate().unwrap();
        wait_until_blocking(|| query_server::<()>(port, &Cmd::set("token", token)).is_ok());
        move |node| query_server(node, &Cmd::get("token")) == Ok(token)
    };
    let has_resynced = restart_master(&mut services[0], old);
    wait_until_blocking(|| nodes.into_iter().all(has_resynced));
    assert!(nodes.into_iter().all(has_key));

    services[0].stop();
    let has_switched = |sentinel| query_master_port(sentinel).is_some_and(|port| port != old);
    wait_until_blocking(|| sentinels.into_iter().all(has_switched));
    wait_until_blocking(|| {
        let master = query_master_port(sentinels[0]).unwrap();
        has_key(master) && query_server::<()>(master, &Cmd::set("other", "new")).is_ok()
    });

    // A promoted replica must restart as a master, and a sentinel must remember the failover.
    let new = query_master_port(sentinels[0]).unwrap();
    let new_index = nodes.iter().position(|node| *node == new).unwrap();
    let has_token = restart_master(&mut services[new_index], new);
    assert!(has_token(new) && has_key(new));
    services[1..].iter_mut().for_each(Service::stop);
    services[NODE_PORTS.len()].recreate()?;
    wait_until_blocking(|| has_switched(sentinels[0]));
    Ok(())
}
