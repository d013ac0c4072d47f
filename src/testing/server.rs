//! One data node or sentinel, across restarts.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    path::PathBuf,
    process::Command,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use redis::{Cmd, ConnectionAddr, FromRedisValue, IntoConnectionInfo, RedisConnectionInfo};

use super::{
    admin_connection::AdminConnection,
    builder::LabBuilder,
    conf,
    port::Port,
    process::{self, Process, Workspace},
    wait::wait_until,
};
use crate::{address::Address, mutex::lock};

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
const LOG_TAIL_LINE_COUNT: usize = 5;

/// What a [`Lab`](super::Lab) has done to one of its servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServerState {
    /// Running with no fault.
    Running,
    /// Reachable by clients, but partitioned from the other servers.
    Isolated,
    /// Stopped with `SIGSTOP`: its sockets stay open and it does not reply.
    Frozen,
    /// It has no process.
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Node,
    Sentinel,
}

/// The `redis-server` that a lab runs.
#[derive(Debug)]
pub(super) struct Program {
    path: OsString,
    pub(super) major_version: u32,
}

impl Program {
    pub(super) fn find() -> io::Result<Self> {
        let path = env::var_os("REDIS_SERVER").filter(|path| !path.is_empty());
        let path = path.unwrap_or_else(|| "redis-server".into());
        let add_hint = |e: io::Error| {
            let text = format!("{e}; install Redis, or set REDIS_SERVER to a redis-server program");
            io::Error::new(e.kind(), text)
        };
        let banner =
            process::run_command(Command::new(&path).arg("--version")).map_err(add_hint)?;
        let major_version = banner
            .split_once(" v=")
            .and_then(|(_, version)| version.split('.').next()?.parse().ok())
            .ok_or_else(|| add_hint(io::Error::other(format!("{path:?} is not a Redis server"))))?;
        Ok(Self { path, major_version })
    }
}

#[derive(Debug)]
pub(super) struct Server {
    pub(super) kind: Kind,
    pub(super) address: Address,
    /// A sentinel's `myid`.
    pub(super) id: String,
    pub(super) directory: PathBuf,
    process_state: Mutex<ProcessState>,
    port: Port,
    /// Where other sentinels reach this one, if they differ from clients in their use of TLS.
    peer_port: Option<Port>,
}

#[derive(Debug, Default)]
struct ProcessState {
    process: Option<Process>,
    frozen: bool,
    isolated: bool,
    cpu: Option<usize>,
}

impl Server {
    /// Reserves ports and a directory, and starts nothing.
    pub(super) fn new(
        kind: Kind,
        settings: &LabBuilder,
        workspace: &Workspace,
    ) -> io::Result<Self> {
        let port = Port::reserve(settings.ip)?;
        let mixed = settings.node.tls.is_some() != settings.sentinel.tls.is_some();
        let peer_port = (kind == Kind::Sentinel && mixed).then(|| Port::reserve(settings.ip));
        let directory = workspace.path().join(port.number().to_string());
        fs::create_dir(&directory)?;
        Ok(Self {
            kind,
            address: settings.build_address(port.number()),
            id: format!("{:08x}{:032x}", rand::random::<u32>(), rand::random::<u128>()),
            directory,
            process_state: Mutex::new(ProcessState {
                cpu: settings.cpu,
                ..ProcessState::default()
            }),
            port,
            peer_port: peer_port.transpose()?,
        })
    }

    pub(super) fn peer_port(&self) -> u16 {
        self.peer_port.as_ref().unwrap_or(&self.port).number()
    }

    pub(super) fn conf_file(&self) -> PathBuf {
        self.directory.join("conf")
    }

    pub(super) fn log_file(&self) -> PathBuf {
        self.directory.join("log")
    }

    /// The Unix socket for the lab's own commands, which needs no TLS.
    pub(super) fn admin_socket(&self) -> PathBuf {
        self.directory.join("sock")
    }

    /// Replaces the process, if there is one, with a new one that has no data.
    pub(super) fn spawn(&self, program: &Program, workspace: &Workspace) -> io::Result<()> {
        let mut process_state = self.lock_state();
        process_state.process = None;
        process_state.frozen = false;
        self.erase_data()?;

        let mut command = Command::new(&program.path);
        command.arg(self.conf_file());
        if self.kind == Kind::Sentinel {
            command.arg("--sentinel");
        }
        command.stderr(File::options().create(true).append(true).open(self.log_file())?);
        let cpu = process_state.cpu;
        let process = process_state.process.insert(workspace.spawn(command)?);
        cpu.map_or(Ok(()), |cpu| process.pin(cpu))
    }

    fn erase_data(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            if path.is_dir() {
                fs::remove_dir_all(path)?;
            } else if path != self.conf_file() && path != self.log_file() {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Waits for a new process to answer, or to exit.
    pub(super) fn wait_for_startup(&self) -> io::Result<()> {
        let answered = wait_until("a server to start", || match self.state() {
            ServerState::Killed => Ok(false),
            _ => self.connect().map(|_| true),
        })?;
        if answered {
            return Ok(());
        }
        let log = self.log()?;
        let lines: Vec<_> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINE_COUNT)..].join("\n");
        Err(io::Error::other(format!("{} exited as it started:\n{tail}", self.address)))
    }

    pub(super) fn log(&self) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.log_file())?).into_owned())
    }

    pub(super) fn state(&self) -> ServerState {
        match *self.lock_state() {
            ProcessState { process: None, .. } => ServerState::Killed,
            ProcessState { frozen: true, .. } => ServerState::Frozen,
            ProcessState { isolated: true, .. } => ServerState::Isolated,
            ProcessState { .. } => ServerState::Running,
        }
    }

    pub(super) fn kill(&self) {
        self.lock_state().process = None;
    }

    pub(super) fn set_frozen(&self, frozen: bool) -> io::Result<()> {
        let mut process_state = self.lock_state();
        self.get_process(&process_state)?.send_signal(if frozen { "STOP" } else { "CONT" })?;
        process_state.frozen = frozen;
        Ok(())
    }

    pub(super) fn set_isolated(&self, isolated: bool) {
        self.lock_state().isolated = isolated;
    }

    pub(super) fn pin(&self, cpu: usize) -> io::Result<()> {
        let mut process_state = self.lock_state();
        self.get_process(&process_state)?.pin(cpu)?;
        process_state.cpu = Some(cpu);
        Ok(())
    }

    pub(super) fn process_id(&self) -> io::Result<u32> {
        self.get_process(&self.lock_state()).map(Process::id)
    }

    pub(super) fn connect(&self) -> io::Result<redis::Connection> {
        self.check_responsive()?;
        let login = RedisConnectionInfo::default()
            .set_username(conf::ADMIN_USER)
            .set_password(conf::PASSWORD)
            .set_skip_set_lib_name();
        let open = || {
            let target = ConnectionAddr::Unix(self.admin_socket()).into_connection_info()?;
            let client = redis::Client::open(target.set_redis_settings(login))?;
            let connection = client.get_connection_with_timeout(REPLY_TIMEOUT)?;
            connection.set_read_timeout(Some(REPLY_TIMEOUT))?;
            Ok(connection)
        };
        open().map_err(|e| self.build_query_error(e))
    }

    pub(super) fn query<T: FromRedisValue>(&self, command: &Cmd) -> io::Result<T> {
        command.query(&mut self.open_admin_connection()?).map_err(|e| self.build_query_error(e))
    }

    pub(super) fn query_pipeline<T: FromRedisValue>(
        &self,
        commands: &redis::Pipeline,
    ) -> io::Result<T> {
        commands.query(&mut self.open_admin_connection()?).map_err(|e| self.build_query_error(e))
    }

    fn open_admin_connection(&self) -> io::Result<AdminConnection> {
        self.check_responsive()?;
        AdminConnection::open(&self.admin_socket(), REPLY_TIMEOUT)
            .map_err(|e| self.build_query_error(e))
    }

    fn check_responsive(&self) -> io::Result<()> {
        match self.state() {
            state @ (ServerState::Frozen | ServerState::Killed) => {
                Err(self.build_state_error(state))
            }
            _ => Ok(()),
        }
    }

    fn build_query_error(&self, cause: redis::RedisError) -> io::Error {
        io::Error::other(format!("{}: {cause}", self.address))
    }

    fn build_state_error(&self, state: ServerState) -> io::Error {
        io::Error::new(io::ErrorKind::NotConnected, format!("{} is {state:?}", self.address))
    }

    fn get_process<'a>(&self, process_state: &'a ProcessState) -> io::Result<&'a Process> {
        process_state.process.as_ref().ok_or_else(|| self.build_state_error(ServerState::Killed))
    }

    /// Clears a process that has exited, so that its ID is never signalled.
    fn lock_state(&self) -> MutexGuard<'_, ProcessState> {
        let mut process_state = lock(&self.process_state);
        process_state.process.take_if(Process::has_exited);
        process_state
    }
}
