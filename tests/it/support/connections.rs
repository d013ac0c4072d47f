//! Connections of the redis crate, as a client that is independent of the code under test.

use std::{net::TcpStream, time::Duration};

use actix_redis_sentinel::{
    Address,
    redis::{self, Cmd, TypedCommands},
    testing::Lab,
};

use super::query_server;

/// A connection over TCP as the default user, as the code under test would make.
pub(crate) fn open_connection(address: &Address) -> redis::Connection {
    redis::Client::open(format!("redis://{address}")).unwrap().get_connection().unwrap()
}

pub(crate) fn get_value(lab: &Lab, node: &Address, key: &str) -> Option<String> {
    query_server(lab, node, &Cmd::get(key)).unwrap()
}

pub(crate) fn is_listening(address: &Address) -> bool {
    TcpStream::connect((address.host(), address.port())).is_ok()
}

/// Whether a `PING` times out while the connection stays open.
pub(crate) fn is_unresponsive(connection: &mut redis::Connection) -> bool {
    connection.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    connection.ping().is_err_and(|error| error.is_timeout())
}
