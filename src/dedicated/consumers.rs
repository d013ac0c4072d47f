//! Connections for blocking commands, one call to each.
//!
//! They do not count against `pool_size`: a consumer may block without limit, and must starve
//! neither another consumer nor a transaction.

use std::{sync::Arc, time::Instant};

use super::{DedicatedConnections, task::TaskHandle};
use crate::{
    delivery::{ConnectionMode, Request, Target},
    driver::ConnectionDriver,
    error::{Error, ErrorKind},
    mutex::lock,
};

/// Redis's default `maxclients`.
const MAX_CONSUMER_COUNT: usize = 10_000;

pub(super) struct Consumer {
    task: TaskHandle,
    last_call_at: Instant,
}

impl Consumer {
    pub(super) fn is_idle_since(&self, is_expired: impl Fn(Instant) -> bool) -> bool {
        self.task.is_idle() && is_expired(self.last_call_at)
    }
}

impl DedicatedConnections {
    pub(crate) fn submit_blocking_command(&self, request: Request) {
        if self.data.shared.topology().closing {
            return self.data.reject(request, Error::closed());
        }
        let mut consumers = lock(&self.consumers);
        let last_call_at = Instant::now();
        let consumer = match consumers.iter().position(|consumer| consumer.task.is_idle()) {
            Some(index) => &mut consumers[index],
            None if consumers.len() >= MAX_CONSUMER_COUNT => {
                let cause = format!("{MAX_CONSUMER_COUNT} blocking commands are already waiting");
                return self.data.reject(request, Error::new(ErrorKind::Overloaded, cause));
            }
            None => {
                let driver = ConnectionDriver::new(
                    Arc::clone(&self.data),
                    Target::Master,
                    ConnectionMode::Blocking,
                );
                consumers.push_mut(Consumer { task: TaskHandle::spawn(driver), last_call_at })
            }
        };
        consumer.last_call_at = last_call_at;
        consumer.task.submit(request, &self.data, Error::closed);
    }
}
