//! The ways in which callers can be scheduled.

use std::{future::pending, thread};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::runtime::Builder;

use super::meter::{self, report_failure};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Runtime {
    /// An actix `System`, with callers as local tasks, as in an actix-web worker.
    Actix,
    /// A current-thread tokio runtime, where callers share a queue with the client's own tasks.
    Tokio,
    /// A multi-threaded tokio runtime with this many threads.
    MultiThread(usize),
    /// No runtime: a thread for each caller, whose futures must be ready at once.
    Blocking,
}

impl Runtime {
    /// Runs `main` on a new thread, and its tasks for as long as the process lives.
    pub fn launch<F>(self, main: impl FnOnce() -> F + Send + 'static)
    where
        F: Future<Output = Result<()>>,
    {
        thread::spawn(move || {
            if let Err(error) = self.block_on(main()) {
                meter::fail(format!("{error:#}"));
            }
        });
    }

    pub fn spawn(self, caller: impl Future<Output = Result<()>> + Send + 'static) {
        match self {
            Self::Actix => drop(actix::spawn(report_failure(caller))),
            Self::Tokio | Self::MultiThread(_) => drop(tokio::spawn(report_failure(caller))),
            Self::Blocking => self.launch(|| caller),
        }
    }

    fn block_on(self, main: impl Future<Output = Result<()>>) -> Result<()> {
        match self {
            Self::Actix => actix::System::new().block_on(run_then_park(main)),
            Self::Tokio => {
                Builder::new_current_thread().enable_all().build()?.block_on(run_then_park(main))
            }
            Self::MultiThread(threads) => {
                let runtime =
                    Builder::new_multi_thread().worker_threads(threads).enable_all().build();
                runtime?.block_on(run_then_park(main))
            }
            Self::Blocking => main.now_or_never().context("this client needs a runtime")?,
        }
    }
}

async fn run_then_park(main: impl Future<Output = Result<()>>) -> Result<()> {
    main.await?;
    pending().await
}
