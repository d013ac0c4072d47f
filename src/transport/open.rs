//! Opens a connection: name resolution, TCP, TLS and handshake.

use std::{net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::sleep;

use super::{
    Connection, Stream,
    attempt::Attempt,
    detect_protocol, dial,
    handshake::{self, HandshakeError},
};
use crate::{
    address::{Address, RunId},
    config::Config,
    error::Error,
};

/// The delay between concurrent attempts on a host's IP addresses, as in RFC 8305.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(200);

/// The expected kind of server. It determines the credentials, the use of TLS and the checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Sentinel,
    /// A data node that must confirm that it is a master, unless it is the only server.
    Master,
    /// As `Master`, for commands that use no database, such as `INFO` and `SCRIPT KILL`. Redis
    /// rejects `SELECT` while a script runs, so this connection may be left on database 0.
    MasterAdmin,
    /// A data node in any role.
    Replica,
    /// As `MasterAdmin`, for a data node in any role.
    ReplicaAdmin,
}

/// A connection that is authenticated and has its database selected.
pub(crate) struct OpenedConnection {
    pub(crate) connection: Connection,
    /// `None` if the peer is a sentinel (no `INFO` is sent), if the server denies `INFO`, or if it
    /// replies `BUSY` because a script is running.
    pub(crate) run_id: Option<RunId>,
    pub(crate) round_trip: Duration,
    pub(crate) is_valkey_9: bool,
}

/// Connects to the first address of the host that works, within `connect_timeout`.
///
/// A `Config`, `Auth` or `Tls` error needs a configuration change. Any other may be transient.
pub(crate) async fn open(
    config: &Config,
    address: &Address,
    peer: Peer,
) -> Result<OpenedConnection, Error> {
    let attempt = Attempt::new(config, address, peer)?;
    let sockets = dial::resolve(&attempt).await?;
    // The future is large, and callers keep it inline.
    Box::pin(connect_any(&attempt, &sockets)).await
}

/// Resolves the host name of `sentinel` to socket addresses, within `connect_timeout`.
pub(crate) async fn resolve(config: &Config, sentinel: &Address) -> Result<Vec<SocketAddr>, Error> {
    dial::resolve(&Attempt::new(config, sentinel, Peer::Sentinel)?).await
}

/// As [`open`], to one result of [`resolve`]. TLS still verifies the name in `sentinel`.
pub(crate) async fn open_sentinel_at(
    config: &Config,
    sentinel: &Address,
    socket: SocketAddr,
) -> Result<OpenedConnection, Error> {
    Box::pin(connect_any(&Attempt::new(config, sentinel, Peer::Sentinel)?, &[socket])).await
}

/// The stage at which the attempt on one socket address failed.
enum ConnectError {
    Dial(Error),
    Handshake(Error),
}

async fn connect_any(
    attempt: &Attempt<'_>,
    sockets: &[SocketAddr],
) -> Result<OpenedConnection, Error> {
    let socket_count = u32::try_from(sockets.len()).unwrap_or(u32::MAX).max(1);
    let attempt_delay = CONNECTION_ATTEMPT_DELAY.min(attempt.config.connect_timeout / socket_count);
    let mut remaining_sockets = sockets.iter();
    let mut running = FuturesUnordered::new();
    let (mut handshake_error, mut dial_error) = (None, None);
    loop {
        running.extend(remaining_sockets.next().map(|socket| connect_socket(attempt, *socket)));
        let result = tokio::select! {
            result = running.next() => result,
            () = sleep(attempt_delay), if remaining_sockets.len() > 0 => continue,
        };
        match result {
            Some(Ok(opened)) => return Ok(opened),
            Some(Err(ConnectError::Handshake(error))) if error.kind().is_misconfiguration() => {
                return Err(error);
            }
            Some(Err(ConnectError::Handshake(error))) => {
                handshake_error = handshake_error.or(Some(error))
            }
            Some(Err(ConnectError::Dial(error))) => dial_error = dial_error.or(Some(error)),
            // A handshake error is more informative than a dial error.
            None => {
                return Err(handshake_error
                    .or(dial_error)
                    .unwrap_or_else(|| dial::build_no_address_error(attempt)));
            }
        }
    }
}

async fn connect_socket(
    attempt: &Attempt<'_>,
    socket: SocketAddr,
) -> Result<OpenedConnection, ConnectError> {
    let tcp = dial::connect(attempt, socket).await.map_err(ConnectError::Dial)?;
    let stream = match attempt.uses_tls() {
        #[cfg(feature = "tls")]
        true => {
            super::tls::connect_tls(attempt, tcp, socket).await.map_err(ConnectError::Handshake)?
        }
        _ => Stream::Tcp(super::Socket::Async(tcp)),
    };
    let error = match handshake::send_handshake(attempt, Connection::new(stream)).await {
        Ok(opened) => return Ok(opened),
        Err(HandshakeError::NoReply(error)) if !attempt.uses_tls() => {
            detect_protocol::diagnose_plaintext_failure(attempt, socket, error).await
        }
        Err(HandshakeError::NoReply(error) | HandshakeError::Other(error)) => error,
    };
    Err(ConnectError::Handshake(error))
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::AsyncWriteExt,
        net::{TcpListener, TcpSocket},
    };

    use super::*;
    use crate::error::ErrorKind;

    const MASTER_HELLO_REPLY: &str = "*4\r\n+mode\r\n+standalone\r\n+role\r\n+master\r\n";

    /// Starts a server that sends `reply` on every connection, and nothing else.
    async fn start_mock_server(reply: String) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = listener.local_addr().unwrap();
        tokio::spawn(async move {
            let mut open = Vec::new();
            while let Ok((mut tcp, _)) = listener.accept().await {
                tcp.write_all(reply.as_bytes()).await.unwrap();
                open.push(tcp);
            }
        });
        socket
    }

    async fn open_first(sockets: &[SocketAddr]) -> Result<OpenedConnection, Error> {
        let config = Config::new("m", ["127.0.0.1"]).connect_timeout(Duration::from_secs(60));
        let address = Address::new("redis.test", 6379);
        connect_any(&Attempt::new(&config, &address, Peer::Master)?, sockets).await
    }

    #[tokio::test]
    async fn unresponsive_and_refusing_addresses_are_skipped() {
        let refusing = TcpSocket::new_v4().unwrap();
        refusing.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let sockets = [
            start_mock_server(String::new()).await,
            refusing.local_addr().unwrap(),
            start_mock_server(format!("{MASTER_HELLO_REPLY}+run_id:abc\r\n")).await,
        ];
        let opened = tokio::time::timeout(Duration::from_secs(30), open_first(&sockets)).await;
        assert_eq!(opened.unwrap().unwrap().run_id, Some(RunId::new("abc")));
    }

    #[tokio::test]
    async fn only_permanent_errors_are_misconfigurations() {
        for (reply, kind) in [
            ("-LOADING Redis is loading the dataset in memory".into(), ErrorKind::ConnectionLost),
            (
                format!("{MASTER_HELLO_REPLY}-LOADING Redis is loading the dataset"),
                ErrorKind::ConnectionLost,
            ),
            ("-DENIED Redis is running in protected mode".into(), ErrorKind::Config),
            ("-ERR unknown command `HELLO`".into(), ErrorKind::Config),
            ("HTTP/1.1 400 Bad Request".into(), ErrorKind::Protocol),
            ("+OK".into(), ErrorKind::Protocol),
        ] {
            let error = open_first(&[start_mock_server(reply + "\r\n").await]).await.err().unwrap();
            assert_eq!(error.kind(), kind, "{error}");
        }
    }

    #[tokio::test]
    async fn a_denied_info_leaves_the_run_id_unknown() {
        let server = start_mock_server(format!("{MASTER_HELLO_REPLY}-NOPERM no\r\n")).await;
        assert_eq!(open_first(&[server]).await.unwrap().run_id, None);
    }

    #[tokio::test]
    async fn a_busy_server_is_accepted_unless_the_database_or_run_id_is_required() {
        for (peer, database, select_reply, is_accepted) in [
            (Peer::Master, 0, "", true),
            (Peer::Master, 3, "+OK\r\n", true),
            (Peer::Master, 3, "-BUSY\r\n", false),
            (Peer::MasterAdmin, 3, "-BUSY\r\n", true),
            (Peer::Replica, 0, "", false),
        ] {
            let replies = format!("{MASTER_HELLO_REPLY}{select_reply}-BUSY\r\n");
            let address = start_mock_server(replies).await.to_string().parse().unwrap();
            let config = Config::new("m", [&address]).database(database);
            let result = open(&config, &address, peer).await;
            let expected = if is_accepted { Ok(None) } else { Err(ErrorKind::ConnectionLost) };
            let actual = result.map(|opened| opened.run_id).map_err(|error| error.kind());
            assert_eq!(actual, expected, "{peer:?}, database {database}");
        }
    }

    #[tokio::test]
    async fn an_oversized_handshake_reply_is_a_protocol_error() {
        for prefix in ["", MASTER_HELLO_REPLY] {
            let server = start_mock_server(format!("{prefix}*400000000\r\n")).await;
            let error = open_first(&[server]).await.err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
        }
    }

    #[cfg(feature = "tls")]
    #[tokio::test]
    async fn a_disconnect_in_the_tls_handshake_is_connection_lost() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string().parse().unwrap();
        tokio::spawn(async move { while listener.accept().await.is_ok() {} });
        let ca = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&ca, rcgen::generate_simple_self_signed([]).unwrap().cert.pem()).unwrap();
        let config = Config::new("m", [&address]).tls(true).tls_ca(ca.path());
        let error = open(&config, &address, Peer::Sentinel).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::ConnectionLost, "{error}");
    }
}
