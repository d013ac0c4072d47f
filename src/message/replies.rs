//! What a payload's replies say about its execution, and the result that the caller gets.

use std::{mem, slice};

use bytes::Bytes;
use redis::{ServerError, Value};

use super::{
    CursorNodeId, Envelope, Payload, script_rejection::is_rejected_before_writing,
    shape::find_first_error,
};
use crate::{
    command::{Command, Effect},
    error::{TransientError, find_known_phrase},
};

/// In each method, `reply` is the one reply of a command, or the array of a pipeline's replies.
impl Payload {
    #[inline]
    fn split_replies<'a>(&self, reply: &'a Value) -> &'a [Value] {
        match reply {
            Value::Array(replies) if self.shape.is_pipeline() => replies,
            reply => slice::from_ref(reply),
        }
    }

    #[inline]
    pub(crate) fn has_error(&self, reply: &Value) -> bool {
        find_first_error(self.split_replies(reply)).is_some()
    }

    /// The first transient error among the replies, which may include other results.
    pub(crate) fn find_transient_error<'a>(
        &self,
        reply: &'a Value,
    ) -> Option<(TransientError, &'a ServerError)> {
        self.split_replies(reply).iter().find_map(|reply| match reply {
            // A script can start an error of its own with any code.
            Value::ServerError(error)
                if !self.flags.has_script || find_known_phrase(error).is_some() =>
            {
                Some((TransientError::from_reply(error)?, error))
            }
            _ => None,
        })
    }

    /// Whether any reply is `NOSCRIPT`, including those nested in the reply to `EXEC`.
    pub(crate) fn has_missing_script(&self, reply: &Value) -> bool {
        let replies = self.split_replies(reply);
        let executed = replies.last().and_then(Value::as_sequence).unwrap_or_default();
        let is_missing =
            |reply: &Value| matches!(reply, Value::ServerError(it) if it.code() == "NOSCRIPT");
        replies.iter().chain(executed).any(is_missing)
    }

    /// Whether the replies prove that nothing took effect. `find_source` maps a digest to a script.
    pub(crate) fn was_rejected(
        &self,
        reply: &Value,
        find_source: impl Fn(&[u8]) -> Option<Bytes>,
    ) -> bool {
        if self.envelope().is_some() {
            return matches!(reply, Value::ServerError(error) if Envelope::is_rejection(error));
        }
        let replies = self.split_replies(reply);
        if self.flags.is_transaction {
            // `EXEC` discarded a transaction that `MULTI` had begun.
            return matches!(replies, [Value::Okay, .., Value::ServerError(_)]);
        }
        self.commands().zip(replies).all(|(command, reply)| match reply {
            Value::ServerError(error) => {
                rules_out_effect(&command, error)
                    || command.is_script()
                        && is_rejected_before_writing(&command, error, &find_source)
            }
            _ => command.effect() == Effect::Read,
        })
    }

    /// Turns the replies of the server `node` into the caller's result.
    #[inline]
    pub(crate) fn convert_reply(
        &self,
        reply: &mut Value,
        node: CursorNodeId,
    ) -> Result<(), ServerError> {
        // Where `MULTI` itself was denied, its error says more than `EXEC`'s.
        if self.flags.is_transaction
            && let [Value::ServerError(error), ..] | [.., Value::ServerError(error)] =
                self.split_replies(reply)
        {
            return Err(error.clone());
        }
        for &index in self.special.iter().flat_map(|special| &special.scan_indexes) {
            if let Some(page) = self.get_reply_mut(index, reply) {
                node.add_to_cursor(page);
            }
        }
        if !matches!(reply, Value::BulkString(_) | Value::Int(_) | Value::Nil | Value::Okay) {
            *reply = self.shape.apply(mem::take(reply), self.flags)?;
        }
        Ok(())
    }

    fn get_reply_mut<'a>(&self, index: usize, reply: &'a mut Value) -> Option<&'a mut Value> {
        if !self.shape.is_pipeline() {
            return Some(reply);
        }
        let Value::Array(replies) = reply else { return None };
        if !self.flags.is_transaction {
            return replies.get_mut(index);
        }
        let Value::Array(executed) = replies.last_mut()? else { return None };
        executed.get_mut(index.checked_sub(1)?)
    }
}

fn rules_out_effect(command: &Command<'_>, error: &ServerError) -> bool {
    !command.can_fail_after_writing()
        || matches!(error.code(), "NOSCRIPT" | "EXECABORT") && find_known_phrase(error).is_some()
        || !command.is_script() && TransientError::from_reply(error).is_some()
}
