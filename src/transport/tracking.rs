//! The second round trip of a connection that fills the client-side cache.

use redis::{ServerError, Value, cmd};

use super::{Connection, Peer, attempt::Attempt};
use crate::{
    address::Address,
    config::Config,
    error::{Error, ErrorKind, TransientError, contains_phrase, redact_server_error},
    resp::{as_text, find_field},
};

/// Earlier servers can put an invalidation inside another reply, or ahead of the value it concerns.
const MIN_MAJOR_VERSION: u32 = 7;

/// Any key would do. A server checks the grant for a command before the one for its key.
const GRANT_CHECK_KEY: &str = "actix-redis-sentinel:cache";

/// Switches `connection` to RESP3, checks the server and the grants, and enables `CLIENT TRACKING`.
/// Returns whether the server's hash fields can expire.
pub(crate) async fn enable_tracking(
    config: &Config,
    address: &Address,
    peer: Peer,
    connection: &mut Connection,
) -> Result<bool, Error> {
    let attempt = Attempt::new(config, address, peer)?;
    let commands = [
        ("hello", cmd("HELLO").arg(3).take()),
        ("ping", cmd("PING")),
        ("pttl", cmd("PTTL").arg(GRANT_CHECK_KEY).take()),
        ("hpttl", cmd("HPTTL").arg((GRANT_CHECK_KEY, "FIELDS", 1, "field")).take()),
        ("client|tracking", cmd("CLIENT").arg(("TRACKING", "ON")).take()),
    ];
    let exchange = async {
        commands.iter().for_each(|(_, it)| connection.queue_command(it));
        connection.flush().await?;
        let mut replies = Vec::new();
        for (name, _) in &commands {
            replies.push((*name, connection.receive().await?));
        }
        Ok::<_, Error>(replies)
    };
    let replies = attempt.run_step("reply to CLIENT TRACKING", exchange).await?;
    let replies = replies.map_err(|error| error.with_node(address))?;

    let (mut missing_grants, mut has_field_ttls) = (Vec::new(), true);
    for (name, reply) in replies {
        match (name, reply) {
            ("pttl" | "hpttl", Value::ServerError(error)) if is_about_key(&error) => {}
            (_, Value::ServerError(error)) if error.code() == "NOPERM" => {
                missing_grants.push(format!("+{name}"));
            }
            ("hpttl", Value::ServerError(error)) if contains_phrase(&error, "unknown command") => {
                has_field_ttls = false;
            }
            (_, Value::ServerError(error)) => {
                return Err(build_rejection_error(&attempt, name, &error));
            }
            ("hello", reply) => check_version(&attempt, &reply)?,
            _ => {}
        }
    }
    if !missing_grants.is_empty() {
        let grants = missing_grants.join(" ");
        let cause =
            format!("`cache_ttl` needs commands that an ACL denies: grant the user {grants}");
        return Err(attempt.build_error(ErrorKind::Auth, cause));
    }
    if !config.protocol.supports_resp3() {
        connection.decoder.decode_doubles_as_strings();
    }
    Ok(has_field_ttls)
}

fn check_version(attempt: &Attempt<'_>, hello_reply: &Value) -> Result<(), Error> {
    let version = find_field(hello_reply, "version").and_then(as_text);
    let major = version.and_then(|it| it.split('.').next()?.parse::<u32>().ok());
    match major {
        Some(major @ ..MIN_MAJOR_VERSION) => Err(attempt.build_error(
            ErrorKind::Config,
            format!(
                "`cache_ttl` needs Redis {MIN_MAJOR_VERSION}.0 or later, or Valkey, but the \
                 server's major version is {major}: upgrade it, or unset `cache_ttl`"
            ),
        )),
        _ => Ok(()),
    }
}

fn build_rejection_error(attempt: &Attempt<'_>, name: &str, error: &ServerError) -> Error {
    let reason = redact_server_error(error);
    let kind = match TransientError::from_reply(error) {
        Some(_) => ErrorKind::ConnectionLost,
        None => ErrorKind::Config,
    };
    attempt.build_error(
        kind,
        format!("`cache_ttl` needs `{name}`, which the server rejected ({reason})"),
    )
}

fn is_about_key(error: &ServerError) -> bool {
    error.code() == "WRONGTYPE" || error.code() == "NOPERM" && !contains_phrase(error, "to run the")
}
