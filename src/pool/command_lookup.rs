//! Asks a server for the definition of a command that the command table lacks.

use std::{sync::Arc, time::Duration};

use redis::{Value, cmd};
use tokio::time::sleep;

use super::Dispatcher;
use crate::{
    command::{Definition, Lookup},
    config::{Options, ReadFrom},
    delivery::CallResult,
    error::{Error, ErrorKind, TransientError},
    message::Query,
};

/// Writes wait behind a lookup, so it soon leaves an unresponsive node. Each retry doubles this.
const FIRST_LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);
const LOOKUP_RETRY_DELAY: Duration = Duration::from_millis(50);

impl Dispatcher {
    /// Retries until a server answers, or no request waits for `lookup`.
    pub(super) async fn run_lookup(self: Arc<Self>, lookup: Arc<Lookup>) {
        let mut timeout = FIRST_LOOKUP_TIMEOUT;
        loop {
            match self.query_definition(&lookup.name, timeout).await {
                Ok(definition) => return drop(lookup.result.set(definition)),
                // The writes that wait for it were accepted before the shutdown.
                Err(error) if error.kind() == ErrorKind::Closed => {
                    return drop(lookup.result.set(None));
                }
                Err(_) if self.data.catalog.remove_if_unused(&lookup) => return,
                Err(_) => sleep(LOOKUP_RETRY_DELAY).await,
            }
            timeout = (timeout * 2).min(self.shared().config.timeout).max(FIRST_LOOKUP_TIMEOUT);
        }
    }

    async fn query_definition(
        &self,
        name: &[u8],
        timeout: Duration,
    ) -> Result<Option<Definition>, Error> {
        let mut definition = Definition::parse(&self.query_command("INFO", name, timeout).await?);
        if let Some(definition) = definition.as_mut().filter(|it| it.needs_docs()) {
            definition.apply_docs(&self.query_command("DOCS", name, timeout).await?);
        }
        Ok(definition)
    }

    /// Returns nil if the server denies or lacks `subcommand`. Any node may answer, so that a read
    /// does not depend on the master.
    async fn query_command(&self, subcommand: &str, name: &[u8], timeout: Duration) -> CallResult {
        let query = Query::from(cmd("COMMAND").arg(subcommand).arg(name));
        let options = Options::new().read_from(ReadFrom::Replicas).timeout(timeout);
        self.send_internal_read(query, options).await.or_else(|error| match error.server_reply() {
            Some(reply) if TransientError::from_reply(reply).is_none() => Ok(Value::Nil),
            _ => Err(error),
        })
    }
}
