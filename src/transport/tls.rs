//! The TLS handshake, and the diagnosis of its errors.

use std::{
    future::pending,
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tokio::{net::TcpStream, task::spawn_blocking, time::sleep};
use tokio_rustls::{
    TlsConnector,
    rustls::{self, AlertDescription, CertificateError, pki_types::ServerName},
};

use super::{
    Stream,
    attempt::Attempt,
    detect_protocol::{DetectedProtocol, detect_protocol},
};
use crate::error::{Error, ErrorKind};

/// How long a handshake may be pending before protocol detection starts.
const PROTOCOL_DETECTION_DELAY: Duration = Duration::from_millis(200);

pub(super) async fn connect_tls(
    attempt: &Attempt<'_>,
    tcp: TcpStream,
    socket: SocketAddr,
) -> Result<Stream, Error> {
    let name = select_server_name(attempt)?;
    let handshake = build_connector(attempt).await?.connect(name, super::Socket::Async(tcp));
    let detect_plaintext = async {
        sleep(PROTOCOL_DETECTION_DELAY.min(attempt.config.connect_timeout / 2)).await;
        if detect_protocol(socket).await != Some(DetectedProtocol::Plaintext) {
            pending().await
        }
    };
    let outcome = async {
        tokio::select! {
            stream = handshake => stream.map_err(|error| wrap_handshake_error(attempt, error)),
            () = detect_plaintext => Err(build_plaintext_port_error(attempt)),
        }
    };
    Ok(Stream::Tls(Box::new(attempt.run_step("TLS handshake", outcome).await??)))
}

async fn build_connector(attempt: &Attempt<'_>) -> Result<TlsConnector, Error> {
    let tls = attempt.config.tls.clone();
    let read = spawn_blocking(move || tls.load_client_config());
    match attempt.run_step("contents of the PEM files", read).await? {
        Ok(config) => {
            config.map(TlsConnector::from).map_err(|error| error.with_node(attempt.address))
        }
        Err(_) => Err(attempt.build_error(ErrorKind::ConnectionLost, "the runtime is stopping")),
    }
}

/// An announced host name is verified even if `address_map` redirects the connection.
fn select_server_name(attempt: &Attempt<'_>) -> Result<ServerName<'static>, Error> {
    let tls = &attempt.config.tls;
    let configured = attempt.select_by_peer(tls.sentinel_server_name.as_deref(), None);
    let announced = Some(attempt.address.host()).filter(|host| host.parse::<IpAddr>().is_err());
    let name = configured.or(tls.server_name.as_deref()).or(announced);
    ServerName::try_from(name.unwrap_or(attempt.dial_address.host()).to_owned()).map_err(|_| {
        attempt.build_error(
            ErrorKind::Tls,
            "the host is not a valid TLS server name: set `tls_server_name`",
        )
    })
}

fn build_plaintext_port_error(attempt: &Attempt<'_>) -> Error {
    let (peer_name, option) = (attempt.peer_name(), attempt.select_by_peer("sentinel_tls", "tls"));
    let cause = format!(
        "the {peer_name} does not use TLS on this port: use its TLS port, or a redis+sentinel:// \
         or redis:// URL, or set `{option}=false`"
    );
    attempt.build_error(ErrorKind::Tls, cause)
}

fn wrap_handshake_error(attempt: &Attempt<'_>, error: io::Error) -> Error {
    let diagnosis = diagnose_handshake_error(attempt, &error);
    match error.downcast::<rustls::Error>() {
        Ok(tls_error) => diagnosis.with_source(tls_error),
        Err(io_error) => diagnosis.with_source(io_error),
    }
}

fn diagnose_handshake_error(attempt: &Attempt<'_>, error: &io::Error) -> Error {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    let advice = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        None | Some(AlertReceived(AlertDescription::InternalError)) => {
            let cause = format!("the connection broke during the TLS handshake: {error}");
            return attempt.build_error(ErrorKind::ConnectionLost, cause);
        }
        Some(InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            return build_plaintext_port_error(attempt);
        }
        Some(InvalidCertificate(reason)) => match reason {
            CertificateError::UnknownIssuer | CertificateError::BadSignature => {
                "set `tls_ca` to the CA that signed its certificate"
            }
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. } => {
                attempt.select_by_peer(
                    "set `tls_server_name` or `sentinel_tls_server_name` to a name in its \
                     certificate",
                    "set `tls_server_name` to a name in its certificate",
                )
            }
            // Omits the timestamps, which would defeat the deduplication of logged errors.
            CertificateError::ExpiredContext { .. }
            | CertificateError::NotValidYetContext { .. } => {
                let cause = format!(
                    "the {}'s certificate has expired or is not valid yet: renew it, or correct \
                     this machine's clock",
                    attempt.peer_name()
                );
                return attempt.build_error(ErrorKind::Tls, cause);
            }
            _ => "it needs an X.509 v3 server certificate that is not a CA certificate",
        },
        Some(AlertReceived(_)) => super::handshake::CLIENT_CERTIFICATE_ADVICE,
        Some(_) => "check its TLS versions and ciphers",
    };
    attempt.build_error(
        ErrorKind::Tls,
        format!("TLS to the {} failed: {error}; {advice}", attempt.peer_name()),
    )
}
