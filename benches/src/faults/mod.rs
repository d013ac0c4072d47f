//! The `drill` and `soak` commands.
//!
//! A child process runs the [`load`] and reports each call. This process applies the faults through a
//! [`harness`], and the [`checker`] then compares the reports with the servers' data.

mod checker;
mod contention;
pub mod drill;
mod drills;
#[cfg(test)]
mod faulty;
mod findings;
mod harness;
mod history;
pub mod load;
mod scenarios;
pub mod soak;
mod staleness;
