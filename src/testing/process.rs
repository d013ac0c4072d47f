//! Child processes and files that cannot outlive this process, however it ends.
//!
//! `Drop` does not run after Ctrl-C or `SIGKILL`, but the kernel always closes pipes. So each
//! clean-up is a small shell script that waits for its pipe to close.

use std::{
    io::{self, PipeWriter},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

/// A script that runs once, when this value is dropped or this process dies.
#[derive(Debug)]
struct Watchdog {
    trigger: Option<PipeWriter>,
    shell: Child,
}

impl Watchdog {
    /// Returns a second handle on the pipe too. The script waits for every such handle.
    fn start(script: &str, directory: &Path) -> io::Result<(Self, PipeWriter)> {
        let (pipe, trigger) = io::pipe()?;
        let handle = trigger.try_clone()?;
        let shell = Command::new("sh")
            .arg("-c")
            .arg(format!("trap '' HUP INT TERM; while read -r _; do :; done; {script}"))
            .arg("lab-watchdog")
            .arg(directory)
            .stdin(pipe)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // A separate process group does not receive the signals sent to this one.
            .process_group(0)
            .spawn()?;
        Ok((Self { trigger: Some(trigger), shell }, handle))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.trigger = None;
        let _ = self.shell.wait();
    }
}

/// A temporary directory that is removed after the last process started in it has ended.
#[derive(Debug)]
pub(super) struct Workspace {
    /// Each process holds a copy as its standard output. Declared first, so that it closes first.
    in_use: PipeWriter,
    _cleanup: Watchdog,
    directory: TempDir,
}

impl Workspace {
    pub(super) fn create() -> io::Result<Self> {
        let directory = TempDir::with_prefix("redis-lab-")?;
        let (cleanup, in_use) = Watchdog::start(r#"rm -rf -- "$1""#, directory.path())?;
        Ok(Self { in_use, _cleanup: cleanup, directory })
    }

    pub(super) fn path(&self) -> &Path {
        self.directory.path()
    }

    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Process> {
        // The process joins its watchdog's group, so whatever it forks dies with it.
        let (watchdog, _) = Watchdog::start("kill -s KILL 0", self.path())?;
        let child = command
            .stdin(Stdio::null())
            .stdout(self.in_use.try_clone()?)
            .process_group(watchdog.shell.id().cast_signed())
            .spawn()?;
        Ok(Process { child, _watchdog: watchdog })
    }
}

/// A process that is killed when dropped.
#[derive(Debug)]
pub(super) struct Process {
    child: Child,
    _watchdog: Watchdog,
}

impl Process {
    pub(super) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub(super) fn send_signal(&self, name: &str) -> io::Result<()> {
        run_command(Command::new("sh").arg("-c").arg(format!("kill -s {name} {}", self.id())))
            .map(drop)
    }

    pub(super) fn pin(&self, cpu: usize) -> io::Result<()> {
        let arguments = ["-apc".to_owned(), cpu.to_string(), self.id().to_string()];
        run_command(Command::new("taskset").args(arguments)).map(drop)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a command to completion and returns its standard output.
pub(super) fn run_command(command: &mut Command) -> io::Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .map_err(|e| io::Error::new(e.kind(), format!("cannot run {program}: {e}")))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("{program} failed: {}", stderr.trim())));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
