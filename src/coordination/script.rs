//! Runs the module's Lua scripts on the master.

use std::time::{Duration, Instant};

use redis::{Cmd, FromRedisValue, ToRedisArgs};

use super::MAX_DURATION;
use crate::{
    client::Client,
    config::{Durability, Options},
    error::Error,
    message::Write,
};

/// Fits a script's digest, keys and arguments without reallocation, for names of ordinary length.
const ARGUMENT_CAPACITY: usize = 8;
const BYTE_CAPACITY: usize = 192;

/// Returns a handle whose writes survive a failover, and are resent after a disconnect.
pub(super) fn create_durable_handle(client: &Client) -> Client {
    // A replica count is not enough: Sentinel can promote a replica that was not counted.
    let durability = match client.durability() {
        Durability::All => Durability::All,
        Durability::InSync | Durability::Master | Durability::Replicas(_) => Durability::InSync,
    };
    let options = Options::new().durability(durability).idempotent(true).exactly_once(false);
    client.with(options.cache(false).declare_all_keys())
}

/// The end of a `timeout` that starts now. Saturates, so that `Duration::MAX` means no timeout.
pub(super) fn compute_deadline(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(MAX_DURATION)
}

/// A Lua script that is safe to execute twice with the same arguments.
pub(super) struct Script {
    source: &'static str,
    digest: String,
    key_count: usize,
}

impl Script {
    pub(super) fn new(source: &'static str, key_count: usize) -> Self {
        Self { source, digest: redis::Script::new(source).get_hash().to_owned(), key_count }
    }

    /// Runs the script within `timeout`. `arguments` starts with the keys.
    pub(super) async fn invoke<T: FromRedisValue>(
        &self,
        client: &Client,
        arguments: impl ToRedisArgs,
        timeout: Duration,
    ) -> Result<T, Error> {
        let deadline = compute_deadline(timeout);
        let by_digest = self.encode_call("EVALSHA", &self.digest, &arguments);
        match client.send(by_digest.with(Options::new().timeout(timeout))).await {
            // `EVAL` loads and runs in one command, so a failover cannot come between the two.
            Err(error) if error.code() == Some("NOSCRIPT") => {
                let options = Options::new().timeout(get_remaining_time(deadline));
                client.send(self.encode_call("EVAL", self.source, &arguments).with(options)).await
            }
            result => result,
        }
    }

    /// Queues the script with its source, because no caller remains to handle `NOSCRIPT`.
    pub(super) fn invoke_in_background(&self, client: &Client, arguments: impl ToRedisArgs) {
        client.do_send(self.encode_call("EVAL", self.source, &arguments));
    }

    fn encode_call(&self, name: &str, script: &str, arguments: &impl ToRedisArgs) -> Write {
        let mut command = Cmd::with_capacity(ARGUMENT_CAPACITY, BYTE_CAPACITY);
        Write::new(command.arg(name).arg(script).arg(self.key_count).arg(arguments))
    }
}

/// The time until `deadline` as a call's `timeout`, which must be above zero.
pub(super) fn get_remaining_time(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}
