//! Ends the calls that a connection has completed, and records their metrics.

use std::mem;

use super::{ConnectionDriver, DriverContext};
use crate::{
    address::Role,
    delivery::Completion,
    error::{Error, ErrorKind},
};

impl ConnectionDriver {
    /// Wakes the callers of completed requests, and passes signals to the control thread.
    pub(crate) fn flush_outputs(&mut self) {
        let DriverContext { data, now, .. } = &self.context;
        let outputs = &mut self.state.outputs;
        if mem::take(&mut outputs.needs_probe) {
            data.shared.probe_signal.notify();
        }
        if let Some(started_at) = outputs.waiting_read_at.take() {
            data.shared.record_waiting_read(started_at);
        }
        if let Some(write) = outputs.stalled_write.take() {
            data.shared.stalled_write.send_replace(Some(write));
        }
        if mem::take(&mut outputs.has_node_failed) && self.state.target().role() == Role::Master {
            data.shared.sentinel_query_signal.notify();
        }
        self.metrics.set_pending(self.state.request_count());
        if self.state.outputs.completions.is_empty() {
            return;
        }
        let mut completions = mem::take(&mut self.state.outputs.completions);
        data.pending_bytes.release(completions.iter().map(|it| it.request.pending_bytes()).sum());
        let answered = completions.iter().filter(|it| was_answered(it)).map(|it| &it.request);
        self.metrics.record_calls(
            answered.map(|it| (it.access.read_criteria().is_some(), it.started_at())),
            *now,
        );
        for Completion { request, result } in completions.drain(..) {
            data.complete(request, result, self.state.node());
        }
        self.state.outputs.completions = completions;
    }
}

impl Drop for ConnectionDriver {
    fn drop(&mut self) {
        if !self.state.is_idle() || !self.state.outputs.reroutes.is_empty() {
            let is_closing = self.context.snapshots.load().closing;
            let stopped = || Error::connection_lost("the connection's thread stopped");
            self.abort(&if is_closing { Error::closed() } else { stopped() });
        }
        self.flush_outputs();
    }
}

fn was_answered(completion: &Completion) -> bool {
    let is_reply =
        |error: &Error| matches!(error.kind(), ErrorKind::Server | ErrorKind::NotReplicated);
    completion.result.as_ref().err().is_none_or(is_reply)
        && !completion.request.call().is_abandoned()
}
