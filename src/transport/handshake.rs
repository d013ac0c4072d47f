//! The first round trip: authenticate, select the protocol and database, and verify the role.

use std::time::Instant;

use redis::{Cmd, ServerError, Value, cmd};

use super::{Connection, OpenedConnection, Peer, attempt::Attempt};
use crate::{
    address::RunId,
    config::Credentials,
    error::{Error, ErrorKind, TransientError, contains_phrase, redact_server_error},
    resp::{as_text, find_field, find_info_field},
};

pub(super) const CLIENT_CERTIFICATE_ADVICE: &str =
    "if it requires a client certificate, set `tls_cert` and `tls_key` to one that it trusts";

/// Why a handshake failed.
pub(super) enum HandshakeError {
    /// No valid RESP reply was received.
    NoReply(Error),
    Other(Error),
}

impl From<Error> for HandshakeError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(super) async fn send_handshake(
    attempt: &Attempt<'_>,
    mut connection: Connection,
) -> Result<OpenedConnection, HandshakeError> {
    let config = attempt.config;
    let login = attempt.get_login().load_credentials();
    let credentials = attempt.run_step("credentials from the file or callback", login).await?;
    let credentials = credentials.map_err(|error| error.with_node(attempt.address))?;
    let database = attempt.select_by_peer(0, config.database);

    connection.queue_command(&build_hello(attempt, credentials.as_ref()));
    if database != 0 {
        connection.queue_command(cmd("SELECT").arg(database));
    }
    // A sentinel gives its id in each report, so its user needs no grant for `INFO`.
    let needs_run_id = attempt.peer != Peer::Sentinel;
    if needs_run_id {
        connection.queue_command(cmd("INFO").arg("server"));
    }
    let sent = Instant::now();
    // A server that rejects a connection sends an error, which takes precedence over a write error.
    let _ = attempt.run_step("reply to HELLO", connection.flush()).await?;
    let hello_reply = attempt.run_step("reply to HELLO", connection.receive()).await?;
    let hello_reply = hello_reply
        .map_err(|error| HandshakeError::NoReply(build_no_reply_error(attempt, error)))?;
    let round_trip = sent.elapsed();

    match hello_reply {
        Value::ServerError(error) => Err(build_hello_error(attempt, credentials.as_ref(), &error))?,
        hello_reply => check_identity(attempt, &hello_reply)?,
    }
    if database != 0
        && let Value::ServerError(error) = receive_reply(attempt, &mut connection).await?
        && !(matches!(attempt.peer, Peer::MasterAdmin | Peer::ReplicaAdmin) && is_busy(&error))
    {
        Err(build_select_error(attempt, &error))?;
    }
    let info =
        if needs_run_id { Some(receive_info(attempt, &mut connection).await?) } else { None };
    let get_field = |name| find_info_field(info.as_ref()?, name);
    let run_id = get_field("run_id").map(RunId::new);
    let is_valkey_9 = get_field("valkey_version").is_some_and(|version| version.starts_with("9."));
    Ok(OpenedConnection { connection, run_id, round_trip, is_valkey_9 })
}

fn build_hello(attempt: &Attempt<'_>, credentials: Option<&Credentials>) -> Cmd {
    // Only under RESP3 can a sentinel's connection be subscribed and still take commands.
    let resp3 = attempt.select_by_peer(true, attempt.config.protocol.supports_resp3());
    let mut hello = cmd("HELLO");
    hello.arg(if resp3 { 3 } else { 2 });
    if let Some(Credentials { username, password }) = credentials {
        hello.arg("AUTH").arg(username.as_deref().unwrap_or("default")).arg(password);
    }
    if let Some(name) = &attempt.config.client_name {
        hello.arg("SETNAME").arg(name);
    }
    hello
}

async fn receive_reply(attempt: &Attempt<'_>, connection: &mut Connection) -> Result<Value, Error> {
    let reply = attempt.run_step("end of the handshake", connection.receive()).await?;
    reply.map_err(|error| error.with_node(attempt.address))
}

fn build_no_reply_error(attempt: &Attempt<'_>, error: Error) -> Error {
    let advice = match error.kind() {
        // Under TLS 1.3 the server verifies the client certificate after the handshake.
        ErrorKind::Tls => CLIENT_CERTIFICATE_ADVICE,
        ErrorKind::Protocol => "check that this is the port of a Redis server",
        _ => "no reply to HELLO was received",
    };
    error.with_node(attempt.address).with_advice(advice)
}

fn check_identity(attempt: &Attempt<'_>, hello_reply: &Value) -> Result<(), Error> {
    let field = |name| find_field(hello_reply, name).and_then(as_text);
    let Some(mode) = field("mode") else {
        return Err(
            attempt.build_error(ErrorKind::Protocol, "the reply to HELLO is not a Redis server's")
        );
    };
    let has_sentinels = attempt.config.master_name().is_some();
    let (kind, cause) = match (attempt.peer, mode == "sentinel") {
        (Peer::Sentinel, false) => (
            ErrorKind::Config,
            "this is a data node, not a sentinel: list the sentinels (usually port 26379), or use \
             a redis:// URL for one server without Sentinel",
        ),
        (Peer::Sentinel, true) => return Ok(()),
        (_, true) if has_sentinels => (
            ErrorKind::Config,
            "this is a sentinel, not a data node: check `address_map`, and what the node announces",
        ),
        (_, true) => (
            ErrorKind::Config,
            "this is a sentinel, not a data node: use a redis+sentinel://host:port/MASTER_NAME URL",
        ),
        (Peer::Master | Peer::MasterAdmin, false)
            if has_sentinels && field("role") != Some("master") =>
        {
            return Err(Error::not_a_master().with_node(attempt.address));
        }
        _ => return Ok(()),
    };
    Err(attempt.build_error(kind, cause))
}

async fn receive_info(attempt: &Attempt<'_>, connection: &mut Connection) -> Result<Value, Error> {
    let info = receive_reply(attempt, connection).await?;
    match &info {
        // `SCRIPT KILL` must reach a busy master. A replica is read only if its run id is known.
        Value::ServerError(error) if is_busy(error) && attempt.peer != Peer::Replica => Ok(info),
        Value::ServerError(error) if TransientError::from_reply(error).is_some() => {
            Err(build_unavailable_error(attempt, error))
        }
        _ => Ok(info),
    }
}

/// Omits the username, which is the password in a mistyped `password:@host`.
fn build_hello_error(
    attempt: &Attempt<'_>,
    credentials: Option<&Credentials>,
    error: &ServerError,
) -> Error {
    let options = attempt.select_by_peer(
        "`sentinel_password` and `sentinel_username` (the URL's own password is for data nodes)",
        "`password` and `username`, which in a URL go before the @",
    );
    let (kind, advice) = match error.code() {
        "NOAUTH" if credentials.is_none() => {
            let cause = format!("the {} requires a password: set {options}", attempt.peer_name());
            return attempt.build_error(ErrorKind::Auth, cause);
        }
        "NOAUTH" | "WRONGPASS" => {
            let advice = credentials.and_then(|it| attempt.get_login().diagnose_rejection(it));
            (ErrorKind::Auth, advice.unwrap_or_else(|| format!("check {options}")))
        }
        "NOPERM" => (ErrorKind::Auth, "grant the user +hello".into()),
        "DENIED" => (ErrorKind::Config, "give it a password, or set `protected-mode no`".into()),
        _ if contains_phrase(error, "unknown command") => {
            (ErrorKind::Config, "HELLO is needed, so use Redis 6.2 or later, or Valkey".into())
        }
        _ => return build_unavailable_error(attempt, error),
    };
    let cause = format!(
        "the {} refused the login ({}): {advice}",
        attempt.peer_name(),
        redact_server_error(error)
    );
    attempt.build_error(kind, cause)
}

fn build_select_error(attempt: &Attempt<'_>, error: &ServerError) -> Error {
    let (kind, advice) = match error.code() {
        "NOPERM" => (ErrorKind::Auth, "grant the user +select"),
        "ERR" => (ErrorKind::Config, "use a `database` below the server's `databases` setting"),
        _ => return build_unavailable_error(attempt, error),
    };
    let (database, reason) = (attempt.config.database, redact_server_error(error));
    attempt.build_error(kind, format!("cannot select database {database} ({reason}): {advice}"))
}

fn build_unavailable_error(attempt: &Attempt<'_>, error: &ServerError) -> Error {
    let cause = format!(
        "the {} is temporarily rejecting connections ({})",
        attempt.peer_name(),
        redact_server_error(error)
    );
    attempt.build_error(ErrorKind::ConnectionLost, cause)
}

fn is_busy(error: &ServerError) -> bool {
    error.code() == "BUSY"
}
