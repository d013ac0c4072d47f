//! Topics, and the frames that a subscribed connection receives in RESP2 or RESP3.

use redis::{Msg, PushInfo, PushKind, Value};

use crate::{
    error::{Error, ErrorKind},
    snapshot::MARKER_CHANNEL,
};

/// Sentinels publish here on every data node, including one that has been replaced.
const SENTINEL_HELLO_CHANNEL: &[u8] = b"__sentinel__:hello";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TopicKind {
    Channel,
    Pattern,
}

impl TopicKind {
    pub(super) fn get_subscribe_command(self) -> &'static str {
        match self {
            Self::Channel => "SUBSCRIBE",
            Self::Pattern => "PSUBSCRIBE",
        }
    }

    pub(super) fn get_unsubscribe_command(self) -> &'static str {
        match self {
            Self::Channel => "UNSUBSCRIBE",
            Self::Pattern => "PUNSUBSCRIBE",
        }
    }
}

/// A channel or a pattern.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Topic {
    pub(super) kind: TopicKind,
    pub(super) name: Vec<u8>,
}

pub(super) enum Frame {
    Message(Publication),
    /// One confirmation, or an error for a whole command.
    Reply(Result<(), Error>),
    /// A durability marker, or a push that is unrelated to pub/sub.
    Ignored,
}

impl Frame {
    #[inline]
    pub(super) fn parse(value: Value) -> Result<Self, Error> {
        use PushKind::{Message, PMessage, PSubscribe, PUnsubscribe, Subscribe, Unsubscribe};
        let (kind, data) = match value {
            Value::Array(mut data) => {
                let kind = match data.first() {
                    Some(Value::BulkString(kind)) if kind == b"message" => Message,
                    Some(Value::BulkString(kind)) if kind == b"pmessage" => PMessage,
                    _ => return Ok(Self::Reply(Ok(()))),
                };
                data.remove(0);
                (kind, data)
            }
            Value::Push { kind, data } => match kind {
                Message | PMessage => (kind, data),
                Subscribe | PSubscribe | Unsubscribe | PUnsubscribe => {
                    return Ok(Self::Reply(Ok(())));
                }
                _ => return Ok(Self::Ignored),
            },
            Value::ServerError(error) => return Ok(Self::Reply(Err(Error::server(error)))),
            _ => return Ok(Self::Reply(Ok(()))),
        };
        let ((Message, [channel, _]) | (PMessage, [_, channel, _])) = (&kind, &data[..]) else {
            return Err(Error::new(ErrorKind::Protocol, "a pub/sub message is malformed"));
        };
        if as_bytes(channel) == MARKER_CHANNEL.as_bytes() {
            return Ok(Self::Ignored);
        }
        Ok(Self::Message(Publication(PushInfo { kind, data })))
    }
}

/// A received message: `[channel, payload]` or `[pattern, channel, payload]`.
pub(super) struct Publication(PushInfo);

impl Publication {
    /// The subscription that the server matched.
    pub(super) fn get_topic(&self) -> (TopicKind, &[u8]) {
        let is_channel = self.0.kind == PushKind::Message;
        let kind = if is_channel { TopicKind::Channel } else { TopicKind::Pattern };
        (kind, as_bytes(&self.0.data[0]))
    }

    pub(super) fn is_sentinel_hello(&self) -> bool {
        as_bytes(&self.0.data[self.0.data.len() - 2]) == SENTINEL_HELLO_CHANNEL
    }

    pub(super) fn count_bytes(&self) -> usize {
        self.0.data.iter().map(|value| as_bytes(value).len()).sum()
    }

    pub(super) fn into_message(self) -> Option<Msg> {
        Msg::from_push_info(self.0)
    }
}

fn as_bytes(value: &Value) -> &[u8] {
    if let Value::BulkString(bytes) = value { bytes } else { &[] }
}
