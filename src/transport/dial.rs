//! Name resolution and TCP.

use std::{io, net::SocketAddr, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpStream, lookup_host};

use super::attempt::Attempt;
use crate::error::{Error, ErrorKind};

/// Detects a dead peer in 30 s, and keeps an idle connection in NAT and load balancer tables.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(15))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// Not cached: a restarted pod keeps its host name but changes its IP address.
pub(super) async fn resolve(attempt: &Attempt<'_>) -> Result<Vec<SocketAddr>, Error> {
    let lookup = lookup_host((attempt.dial_address.host(), attempt.dial_address.port()));
    let mut sockets = Vec::new();
    for socket in
        run_dial_step(attempt, "DNS response", "cannot resolve the host name", lookup).await?
    {
        if !sockets.contains(&socket) {
            sockets.push(socket);
        }
    }
    Ok(sockets)
}

pub(super) fn build_no_address_error(attempt: &Attempt<'_>) -> Error {
    add_address_advice(
        attempt,
        attempt.build_error(ErrorKind::ConnectionLost, "the host name has no address"),
    )
}

pub(super) async fn connect(attempt: &Attempt<'_>, socket: SocketAddr) -> Result<TcpStream, Error> {
    let connect = async {
        let tcp = TcpStream::connect(socket).await?;
        tcp.set_nodelay(true)?;
        SockRef::from(&tcp).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(tcp)
    };
    run_dial_step(attempt, "TCP connection", "cannot connect", connect).await
}

async fn run_dial_step<T>(
    attempt: &Attempt<'_>,
    expected: &str,
    failure_message: &str,
    step: impl Future<Output = io::Result<T>>,
) -> Result<T, Error> {
    let wrap_error = |error: io::Error| {
        let cause = format!("{failure_message}: {error}");
        attempt.build_error(ErrorKind::ConnectionLost, cause).with_source(error)
    };
    let result =
        attempt.run_step(expected, step).await.and_then(|result| result.map_err(wrap_error));
    result.map_err(|error| add_address_advice(attempt, error))
}

/// Adds the origin of the address to `error`, unless the address is in the configuration.
fn add_address_advice(attempt: &Attempt<'_>, error: Error) -> Error {
    if attempt.dial_address != *attempt.address {
        error.with_advice(&format!("`address_map` sends it to {}", attempt.dial_address))
    } else if attempt.config.is_configured_address(attempt.address) {
        error
    } else {
        let advice = "Sentinel announces this address, so if the node is up but not reachable \
                      from here (Docker, NAT, port forwarding), set `address_map`";
        error.with_advice(advice)
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::{address::Address, config::Config, transport::Peer};

    #[tokio::test]
    async fn a_socket_has_keepalive_and_no_delay() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = listener.local_addr().unwrap();
        let (config, address) = (Config::new("m", [socket]), Address::new("127.0.0.1", 1));
        let attempt = Attempt::new(&config, &address, Peer::Master).unwrap();
        let tcp = connect(&attempt, socket).await.unwrap();
        let options = SockRef::from(&tcp);
        assert!(tcp.nodelay().unwrap() && options.keepalive().unwrap());
        let probing =
            options.tcp_keepalive_interval().unwrap() * options.tcp_keepalive_retries().unwrap();
        assert_eq!(options.tcp_keepalive_time().unwrap() + probing, Duration::from_secs(30));
    }
}
