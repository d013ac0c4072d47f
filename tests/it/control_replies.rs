//! Mock servers that answer one of the client's own commands with an endless array.

use std::{io::Write, net::SocketAddr};

use actix_redis_sentinel::{Client, ErrorKind, SentinelState};

use crate::support::{mock_server::start_mock_server, wait_until};

/// `mode` is the field of the `HELLO` reply. Commands that start with `prefix` get the array.
fn start_endless_array_server(mode: &'static str, prefix: &'static str) -> SocketAddr {
    start_mock_server(move |mut socket, _, arguments| {
        let command = arguments.join(" ");
        if command.starts_with(prefix) {
            // No single header exceeds the limit. The array is cut off at 20 MB, in case of a bug.
            let item = format!("$10000\r\n{}\r\n", "x".repeat(10_000));
            socket.write_all(b"*100000\r\n")?;
            (0..2_000).try_for_each(|_| socket.write_all(item.as_bytes()))
        } else if command.starts_with("HELLO") {
            write!(socket, "*4\r\n+mode\r\n+{mode}\r\n+role\r\n+master\r\n")
        } else {
            socket.write_all(b"+OK\r\n")
        }
    })
}

#[actix_rt::test]
async fn endless_array_from_a_sentinel_is_a_protocol_error() {
    for prefix in ["HELLO", "S"] {
        let url =
            format!("redis+sentinel://{}/mymaster", start_endless_array_server("sentinel", prefix));
        let client = Client::start(url.parse().unwrap()).unwrap();
        wait_until("a protocol error", async || {
            matches!(client.topology().sentinels().first().map(|sentinel| sentinel.state()),
                Some(SentinelState::Lost(error)) if is_size_limit_error(error))
        })
        .await;
    }
}

#[actix_rt::test]
async fn endless_array_in_a_handshake_or_probe_is_a_protocol_error() {
    for prefix in ["HELLO", "INFO server", "INFO replication"] {
        let url = format!("redis://{}", start_endless_array_server("standalone", prefix));
        let error = Client::connect(url.parse().unwrap()).await.unwrap_err();
        assert!(is_size_limit_error(&error), "{prefix}: {error}");
    }
}

fn is_size_limit_error(error: &actix_redis_sentinel::Error) -> bool {
    error.kind() == ErrorKind::Protocol && error.to_string().contains("limit of 1048576 bytes")
}
