//! The task that drives one async dedicated connection, on the data thread.

use std::{
    future::poll_fn,
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use tokio::sync::mpsc;

use crate::{
    delivery::{ConnectionMode, Request},
    driver::{AsyncDriver, ConnectionDriver, DataPlane, build_overloaded_error},
    error::Error,
};

/// The task ends once every handle is dropped and its requests have ended.
#[derive(Clone)]
pub(super) struct TaskHandle {
    requests: mpsc::UnboundedSender<Request>,
    status: Arc<TaskStatus>,
}

/// Updated before any caller wakes, since that caller may return the connection at once.
struct TaskStatus {
    pending_count: AtomicUsize,
    is_reusable: AtomicBool,
}

struct ConnectionTask {
    requests: mpsc::UnboundedReceiver<Request>,
    has_senders: bool,
    status: Arc<TaskStatus>,
    driver: AsyncDriver,
}

impl TaskHandle {
    pub(super) fn spawn(driver: ConnectionDriver) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        let status = Arc::new(TaskStatus {
            pending_count: AtomicUsize::new(0),
            is_reusable: AtomicBool::new(true),
        });
        let data = Arc::clone(driver.data());
        let driver = AsyncDriver::new(driver);
        let mut task =
            ConnectionTask { requests, has_senders: true, status: Arc::clone(&status), driver };
        data.data_thread.get_arbiter().spawn(poll_fn(move |cx| task.poll(cx)));
        Self { requests: sender, status }
    }

    /// `build_closed_error` describes a task that has ended.
    pub(super) fn submit(
        &self,
        request: Request,
        data: &DataPlane,
        build_closed_error: impl FnOnce() -> Error,
    ) {
        let bytes = request.pending_bytes();
        if !data.pending_bytes.try_reserve(bytes) {
            return data.reject(request, build_overloaded_error());
        }
        self.status.pending_count.fetch_add(1, SeqCst);
        if let Err(unsent) = self.requests.send(request) {
            data.pending_bytes.release(bytes);
            data.reject(unsent.0, build_closed_error());
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.status.pending_count.load(SeqCst) == 0
    }

    /// Whether every request has ended, and left the connection open and without state.
    pub(super) fn is_reusable(&self) -> bool {
        self.is_idle() && self.status.is_reusable.load(SeqCst)
    }
}

impl ConnectionTask {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.has_senders
            && let Poll::Ready(request) = self.requests.poll_recv(cx)
        {
            self.has_senders = request.is_some();
            self.driver.inner.enqueue(request.into_iter());
        }
        self.driver.poll_io(cx);

        let driver = &self.driver.inner;
        let has_lease_ended =
            driver.state.mode() == ConnectionMode::Leased && !driver.is_connected();
        if self.has_senders && (has_lease_ended || driver.topology().closing) {
            self.requests.close();
            cx.waker().wake_by_ref();
        }
        self.status.is_reusable.store(driver.state.is_reusable(), SeqCst);
        self.status.pending_count.fetch_sub(driver.state.outputs.completions.len(), SeqCst);
        self.driver.finish_poll(cx);
        if self.has_senders || !self.driver.inner.state.is_idle() {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}

impl Drop for ConnectionTask {
    /// The driver fails what it holds when it is dropped.
    fn drop(&mut self) {
        self.status.is_reusable.store(false, SeqCst);
        self.requests.close();
        self.driver.inner.enqueue(iter::from_fn(|| self.requests.try_recv().ok()));
    }
}
