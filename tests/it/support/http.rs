//! A minimal HTTP/1.0 client: one request per connection, with caller-supplied headers.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
};

use super::TEST_TIMEOUT;

/// Sends a request such as `GET /ready`, and returns the status and the body.
pub(crate) fn send_request(
    server: SocketAddr,
    request: &str,
    body: &str,
) -> io::Result<(u16, String)> {
    send_request_with_headers(server, request, &format!("Host: {server}"), body)
}

pub(crate) fn send_request_with_headers(
    server: SocketAddr,
    request: &str,
    headers: &str,
    body: &str,
) -> io::Result<(u16, String)> {
    let mut socket = TcpStream::connect(server)?;
    socket.set_read_timeout(Some(TEST_TIMEOUT))?;
    let length = body.len();
    let text = format!("{request} HTTP/1.0\r\n{headers}\r\nContent-Length: {length}\r\n\r\n{body}");
    socket.write_all(text.as_bytes())?;
    let mut response = String::new();
    socket.read_to_string(&mut response)?;
    let (head, body) = response.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok((head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned()))
}
