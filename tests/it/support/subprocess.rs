//! Subprocess isolation, for tests that use process-global state: the logger, the crypto provider
//! or the resolver.

use std::{any::type_name, env, process::Command, sync::Mutex};

use log::{Level, LevelFilter, Log, Metadata, Record};

const SUBPROCESS_VARIABLE: &str = "TEST_IS_SUBPROCESS";

static LOG_LINES: Mutex<Vec<(Level, String)>> = Mutex::new(Vec::new());

/// Runs the calling test again, alone in a new process, where `body` runs with its log captured.
pub(crate) fn run_in_subprocess(body: impl AsyncFnOnce()) {
    run_with_launcher(&["env"], body);
}

/// Like [`run_in_subprocess`], with `launcher` as the subprocess's command prefix.
pub(crate) fn run_with_launcher<F: AsyncFnOnce()>(launcher: &[&str], body: F) {
    if env::var_os(SUBPROCESS_VARIABLE).is_some() {
        log::set_logger(&CapturingLogger).unwrap();
        log::set_max_level(LevelFilter::Trace);
        return actix_rt::System::new().block_on(body());
    }
    let (_crate, closure) = type_name::<F>().split_once("::").unwrap();
    let output = Command::new(launcher[0])
        .args(&launcher[1..])
        .arg(env::current_exe().unwrap())
        .args([closure.trim_end_matches("::{{closure}}"), "--exact", "--include-ignored"])
        .env(SUBPROCESS_VARIABLE, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

/// Returns the lines logged at `level` or above since the last call.
pub(crate) fn take_log(level: Level) -> Vec<String> {
    let lines = std::mem::take(&mut *LOG_LINES.lock().unwrap());
    lines.into_iter().filter(|(line_level, _)| *line_level <= level).map(|(_, line)| line).collect()
}

struct CapturingLogger;

impl Log for CapturingLogger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        LOG_LINES.lock().unwrap().push((record.level(), record.args().to_string()));
    }

    fn flush(&self) {}
}
