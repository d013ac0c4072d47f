//! A client outlives runtimes and threads, and releases its resources on shutdown.

#[cfg(target_os = "linux")]
mod leaks;
mod runtimes;
mod shutdown;
