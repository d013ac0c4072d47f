//! The client's own threads.

use std::{
    fmt::Display,
    sync::{Arc, Mutex, OnceLock, mpsc},
    thread::{self, JoinHandle, ThreadId},
    time::Duration,
};

use actix_rt::{Arbiter, ArbiterHandle, System};
use futures_util::future::BoxFuture;
use tokio::sync::{
    mpsc::{UnboundedSender, unbounded_channel},
    oneshot,
};

use crate::{
    error::{Error, ErrorKind},
    mutex::lock,
};

/// Enough for idle blocking threads to end. One that is stuck in a DNS lookup is detached.
const RUNTIME_SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(100);

/// Futures that are spawned within this time of each other share one wake-up of the data thread.
const SPAWN_INTERVAL: Duration = Duration::from_millis(1);

/// Starts a thread with an actix `System`, and calls `start` in it. Returns the value from `start`
/// while the thread runs its future. `exit_guard` is dropped as the thread's last action.
pub(crate) fn spawn_system_thread<T: Send + 'static, F: Future<Output = ()>>(
    name: &str,
    exit_guard: impl Send + 'static,
    start: impl FnOnce() -> (T, F) + Send + 'static,
) -> Result<(T, JoinHandle<()>), Error> {
    let (started, value) = mpsc::sync_channel(1);
    let run = move || {
        let _exit_guard = exit_guard;
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = match builder.enable_io().enable_time().thread_name("redis-lookup").build() {
            Ok(runtime) => Arc::new(runtime),
            Err(error) => return drop(started.send(Err(build_start_error(error)))),
        };
        System::with_tokio_rt(|| Arc::clone(&runtime)).block_on(async {
            let (value, future) = start();
            drop(started.send(Ok(value)));
            future.await;
        });
        if let Some(runtime) = Arc::into_inner(runtime) {
            runtime.shutdown_timeout(RUNTIME_SHUTDOWN_TIMEOUT);
        }
    };
    let thread = thread::Builder::new().name(name.into()).spawn(run).map_err(build_start_error)?;
    Ok((value.recv().map_err(build_start_error)??, thread))
}

fn build_start_error(cause: impl Display) -> Error {
    Error::new(ErrorKind::Overloaded, format!("the client's thread could not start: {cause}"))
}

/// Runs the connections that no caller's arbiter can, so that users' data never delays the control
/// thread. It starts on first use.
pub(crate) struct DataThread {
    control: ArbiterHandle,
    started: OnceLock<(ArbiterHandle, Option<ThreadId>)>,
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
    spawn_queue: OnceLock<UnboundedSender<BoxFuture<'static, ()>>>,
}

impl DataThread {
    pub(super) fn new(control: ArbiterHandle) -> Self {
        Self {
            control,
            started: OnceLock::new(),
            running: Mutex::default(),
            spawn_queue: OnceLock::new(),
        }
    }

    /// If no thread can be started, the control thread serves instead.
    pub(crate) fn get_arbiter(&self) -> &ArbiterHandle {
        let start = || {
            let (stop, stopped) = oneshot::channel();
            let start = || (Arbiter::current(), async { _ = stopped.await });
            let Ok((arbiter, thread)) = spawn_system_thread("redis-data", (), start) else {
                return (self.control.clone(), None);
            };
            let id = thread.thread().id();
            *lock(&self.running) = Some((stop, thread));
            (arbiter, Some(id))
        };
        &self.started.get_or_init(start).0
    }

    /// Starts `future` within about [`SPAWN_INTERVAL`], or drops it if the thread has stopped.
    pub(crate) fn spawn_batched(&self, future: BoxFuture<'static, ()>) {
        let start_queue = || {
            let (sender, mut receiver) = unbounded_channel();
            self.get_arbiter().spawn(async move {
                let mut futures = Vec::new();
                while receiver.recv_many(&mut futures, usize::MAX).await > 0 {
                    futures.drain(..).for_each(|future| drop(actix_rt::spawn(future)));
                    tokio::time::sleep(SPAWN_INTERVAL).await;
                }
            });
            sender
        };
        let _ = self.spawn_queue.get_or_init(start_queue).send(future);
    }

    pub(crate) fn is_current(&self) -> bool {
        self.started.get().is_some_and(|(_, id)| *id == Some(thread::current().id()))
    }

    /// Returns once the thread has ended. It cannot start afterwards.
    pub(crate) fn stop(&self) {
        self.started.get_or_init(|| (self.control.clone(), None));
        let Some((stop, thread)) = lock(&self.running).take() else { return };
        drop(stop);
        if thread.join().is_err() {
            log::error!("the client's data thread panicked");
        }
    }
}
