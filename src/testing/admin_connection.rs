//! A connection for the lab's own commands.
//!
//! A child's `SIGCHLD` can interrupt a read that has a timeout, and `redis::Connection` then fails.

use std::{
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use redis::{ConnectionLike, Parser, RedisResult, Value, cmd};

use super::conf::{ADMIN_USER, PASSWORD};

pub(super) struct AdminConnection {
    stream: UnixStream,
    parser: Parser,
}

/// Repeats an interrupted read.
struct RetryingReader<R>(R);

impl<R: Read> Read for RetryingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

impl AdminConnection {
    pub(super) fn open(socket: &Path, reply_timeout: Duration) -> RedisResult<Self> {
        let stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(Some(reply_timeout))?;
        let mut connection = Self { stream, parser: Parser::new() };
        cmd("AUTH").arg(ADMIN_USER).arg(PASSWORD).exec(&mut connection)?;
        Ok(connection)
    }

    fn read_reply(&mut self) -> RedisResult<Value> {
        self.parser.parse_value(RetryingReader(&self.stream))
    }
}

impl ConnectionLike for AdminConnection {
    fn req_packed_command(&mut self, command: &[u8]) -> RedisResult<Value> {
        self.stream.write_all(command)?;
        self.read_reply()
    }

    fn req_packed_commands(
        &mut self,
        commands: &[u8],
        offset: usize,
        count: usize,
    ) -> RedisResult<Vec<Value>> {
        self.stream.write_all(commands)?;
        for _ in 0..offset {
            self.read_reply()?.extract_error()?;
        }
        (0..count).map(|_| self.read_reply()).collect()
    }

    fn get_db(&self) -> i64 {
        0
    }

    fn check_connection(&mut self) -> bool {
        cmd("PING").exec(self).is_ok()
    }

    fn is_open(&self) -> bool {
        true
    }
}
