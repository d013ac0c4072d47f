//! CPUs and processes, as Linux reports them.

use std::{
    env, fs,
    path::Path,
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    time::ClockId,
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

/// The CPU of the client under test, and the CPU of everything else.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cpus {
    pub client: Cpu,
    pub servers: Cpu,
}

impl Cpus {
    /// The first two that this process may use.
    pub fn choose() -> Result<Self> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).map(Cpu);
        match (cpus.next(), cpus.next()) {
            (Some(client), Some(servers)) => Ok(Self { client, servers }),
            _ => bail!("the benchmark needs two CPUs"),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cpu(usize);

impl Cpu {
    /// Pins the calling thread, and every thread and process that it starts from now on.
    pub fn enter(self) -> Result<()> {
        self.pin(0)
    }

    /// How long it has had nothing to run, in steps of 10 ms.
    pub fn read_idle_time(self) -> Result<Duration> {
        let (stat, name) = (fs::read_to_string("/proc/stat")?, format!("cpu{} ", self.0));
        let idle = stat.lines().find_map(|line| line.strip_prefix(&name)?.split(' ').nth(3));
        Ok(Duration::from_millis(10) * idle.context("/proc/stat lacks a CPU")?.parse()?)
    }

    /// Pins the main thread of a process.
    pub fn pin(self, pid: u32) -> Result<()> {
        let mut set = CpuSet::new();
        set.set(self.0)?;
        Ok(sched_setaffinity(Pid::from_raw(pid.try_into()?), &set)?)
    }
}

/// The CPU time of all threads of this process.
pub fn read_cpu_time() -> Result<Duration> {
    Ok(ClockId::CLOCK_PROCESS_CPUTIME_ID.now()?.into())
}

/// The resource usage of a process.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub sockets: usize,
    pub threads: usize,
    pub resident_kib: usize,
}

impl Usage {
    pub fn measure(pid: u32) -> Result<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let field = |name| {
            let mut lines = status.lines();
            let value = lines.find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
            anyhow::Ok(value.with_context(|| format!("process {pid} has no {name}"))?.parse()?)
        };
        let sockets = fs::read_dir(format!("/proc/{pid}/fd"))?
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
            .filter(|link| link.to_string_lossy().starts_with("socket:"))
            .count();
        Ok(Self { sockets, threads: field("Threads:")?, resident_kib: field("VmRSS:")? })
    }
}

/// A child process that is killed when dropped.
pub struct Process(pub Child);

impl Process {
    /// Runs this program's hidden `subcommand`, under the `wrapper` command if there is one.
    pub fn spawn_self(
        wrapper: &[String],
        subcommand: &str,
        parameters: &impl Serialize,
    ) -> Result<Self> {
        Self::spawn(&env::current_exe()?, wrapper, subcommand, parameters)
    }

    /// As [`Self::spawn_self`], for another build of this program.
    pub fn spawn(
        executable: &Path,
        wrapper: &[String],
        subcommand: &str,
        parameters: &impl Serialize,
    ) -> Result<Self> {
        let mut words = wrapper.iter().map(Path::new).chain([executable]);
        let mut command = Command::new(words.next().context("no program")?);
        command.args(words).arg(subcommand).arg(serde_json::to_string(parameters)?);
        Self::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.spawn();
        child.map(Self).with_context(|| format!("cannot run {}", command.get_program().display()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
