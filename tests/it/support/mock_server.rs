//! A mock server whose replies the test writes as raw bytes.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use actix_redis_sentinel::redis::{Parser, from_redis_value};

/// Calls `write_reply` for each command, with the socket, the connection's index and the arguments.
pub(crate) fn start_mock_server(
    write_reply: impl Fn(&TcpStream, usize, &[String]) -> io::Result<()> + Copy + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for (connection_index, socket) in listener.incoming().enumerate() {
            thread::spawn(move || -> io::Result<()> {
                let (socket, mut parser) = (socket?, Parser::new());
                while let Ok(command) = parser.parse_value(&socket) {
                    let arguments: Vec<Vec<u8>> = from_redis_value(command).unwrap();
                    let arguments =
                        Vec::from_iter(arguments.into_iter().map(String::from_utf8_lossy_owned));
                    write_reply(&socket, connection_index, &arguments)?;
                }
                Ok(())
            });
        }
    });
    address
}
