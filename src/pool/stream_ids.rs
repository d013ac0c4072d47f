//! Queries the last id of each stream that a blocking `XREAD` reads from `$` or `+`.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use redis::{Pipeline, Value, pipe};

use super::Dispatcher;
use crate::{
    config::{Options, ReadFrom},
    error::{Error, is_command_unavailable},
    message::{Payload, Query, StreamId},
};

impl Dispatcher {
    /// `None` if the ids cannot be determined, as for a key of another type.
    pub(super) async fn query_last_stream_ids(
        &self,
        payload: &Payload,
        timeout: Duration,
    ) -> Result<Option<Vec<StreamId>>, Error> {
        // An earlier command of the pipeline could add an entry that `$` must exclude.
        if payload.flags.may_write() {
            return Ok(None);
        }
        if !self.is_xrevrange_denied.load(Relaxed) {
            let mut query = pipe();
            for key in payload.iter_relative_stream_keys() {
                query.xrevrange_count(key, "+", "-", 1);
            }
            let replies = self.query_master(&query, timeout).await?;
            let first_reply = replies.first();
            if !matches!(first_reply, Some(Value::ServerError(it)) if is_command_unavailable(it)) {
                return Ok(replies.iter().map(parse_first_id).collect());
            }
            self.is_xrevrange_denied.store(true, Relaxed);
        }

        // From Redis 7.4 on, `XREAD` itself returns the last entry. It can also return nil after
        // the last entry was deleted, so a read from 0 must confirm that the stream is empty.
        let mut query = pipe();
        for key in payload.iter_relative_stream_keys() {
            for id in ["0", "+"] {
                query.cmd("XREAD").arg(&["COUNT", "1", "STREAMS"]).arg(key).arg(id);
            }
        }
        let replies = self.query_master(&query, timeout).await?;
        let parse_last_id = |replies: &[Value; 2]| match replies {
            [Value::Nil, _] => Some(StreamId::default()),
            [_, last] => get_entries(last).filter(|it| has_entries(it)).and_then(parse_first_id),
        };
        Ok(replies.as_chunks().0.iter().map(parse_last_id).collect())
    }

    async fn query_master(&self, query: &Pipeline, timeout: Duration) -> Result<Vec<Value>, Error> {
        let options = Options::new().read_from(ReadFrom::Master).timeout(timeout);
        let replies = self.send_internal_read(Query::from_raw_pipeline(query), options).await?;
        Ok(replies.into_sequence().unwrap_or_default())
    }
}

/// The entries in a reply to `XREAD` for one stream, under RESP2 or RESP3.
fn get_entries(reply: &Value) -> Option<&Value> {
    match reply {
        Value::Map(streams) => Some(&streams.first()?.1),
        reply => reply.as_sequence()?.first()?.as_sequence()?.get(1),
    }
}

fn has_entries(entries: &Value) -> bool {
    entries.as_sequence().is_some_and(|entries| !entries.is_empty())
}

/// 0-0 for an empty array of entries.
fn parse_first_id(entries: &Value) -> Option<StreamId> {
    let Some(entry) = entries.as_sequence()?.first() else { return Some(StreamId::default()) };
    let Value::BulkString(id) = entry.as_sequence()?.first()? else { return None };
    StreamId::parse(id)
}
