//! A single server behind a proxy, for tests without a master change.

use std::ops::Range;

use actix_redis_sentinel::{
    Address, Client, Config, Read, Write,
    redis::{Cmd, Connection, ConnectionLike, FromRedisValue},
    testing::{Lab, Proxy},
};

use super::{
    connections::open_connection, nodes::start_standalone_server, parse_command, query_server,
    wait_until,
};

pub(crate) struct Standalone {
    pub(crate) proxy: Proxy,
    pub(crate) node: Address,
    pub(crate) lab: Lab,
}

impl Standalone {
    pub(crate) fn start() -> Self {
        let (lab, node) = start_standalone_server();
        Self { proxy: Proxy::start(&node).unwrap(), node, lab }
    }

    /// A configuration that connects through the proxy, with `TEST_TIMEOUT`.
    pub(crate) fn config(&self) -> Config {
        let config = self.lab.config().unwrap().timeout(super::TEST_TIMEOUT);
        config.address_map(&self.node, self.proxy.address())
    }

    pub(crate) async fn connect_client(&self) -> Client {
        start_connected_client(self.config()).await
    }

    pub(crate) fn run_command<T: FromRedisValue>(&self, line: &str) -> T {
        super::run_command(&self.lab, &self.node, line)
    }

    pub(crate) fn count_calls(&self, command: &str) -> u64 {
        super::count_calls(&self.lab, &self.node, command)
    }

    pub(crate) fn count_rejected_calls(&self, command: &str) -> u64 {
        super::count_rejected_calls(&self.lab, &self.node, command)
    }

    /// Blocks until the proxy has forwarded the replies that the server has sent so far. One thread
    /// forwards every connection, so they precede the replies of a later connection.
    pub(crate) fn wait_for_forwarded_replies(&self) {
        let mut connection = open_connection(self.proxy.address());
        for _ in 0..2 {
            connection.req_command(&parse_command("PING")).unwrap();
        }
    }

    /// Starts a slow reload of the dataset, and waits until the server replies `LOADING`. Returns
    /// the connection that runs the reload.
    pub(crate) async fn start_loading(&self) -> Connection {
        // A loading server processes requests once per 2 MiB loaded.
        self.run_command::<()>("CONFIG SET rdbcompression no");
        self.run_command::<()>("DEBUG POPULATE 64 filler 1048576");
        self.run_command::<()>("CONFIG SET key-load-delay 100000");
        let mut loader = self.lab.connection(&self.node).unwrap();
        loader.send_packed_command(&parse_command("DEBUG RELOAD").get_packed_command()).unwrap();
        let get = parse_command("GET key");
        wait_until("LOADING", async || query_server::<()>(&self.lab, &self.node, &get).is_err())
            .await;
        loader
    }

    /// Shortens the reload of [`Self::start_loading`], except on Redis 6.2, which rejects `CONFIG`
    /// while loading.
    pub(crate) fn remove_loading_delay(&self) {
        let command = parse_command("CONFIG SET key-load-delay 0");
        drop(query_server::<()>(&self.lab, &self.node, &command));
    }

    /// The entries written by [`build_append`], in execution order.
    pub(crate) fn get_entries(&self) -> Vec<u32> {
        self.run_command("LRANGE entries 0 -1")
    }

    #[track_caller]
    pub(crate) fn assert_entries(&self, expected: Range<u32>) {
        assert_eq!(self.get_entries(), Vec::from_iter(expected));
    }
}

/// Starts a client, and opens this thread's connection to the master.
pub(crate) async fn start_connected_client(config: Config) -> Client {
    let client = Client::start(config).unwrap();
    client.with(super::with_test_timeout()).send::<()>(build_write("PING")).await.unwrap();
    client
}

pub(crate) fn build_read(line: &str) -> Read {
    Read::new(parse_command(line))
}

pub(crate) fn build_write(line: &str) -> Write {
    Write::new(parse_command(line))
}

/// An `RPUSH` of `entry`, which records the order and count of executions.
pub(crate) fn build_append(entry: u32) -> Write {
    Write::new(Cmd::rpush("entries", entry))
}
