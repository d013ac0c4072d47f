//! The three interfaces that send a command, and their replies.

mod errors;
mod handle;
mod replies;

use actix_redis_sentinel::redis::{self, Pipeline};

use crate::support::parse_command;

fn build_pipeline(lines: &[&str]) -> Pipeline {
    let mut pipeline = redis::pipe();
    for line in lines {
        match line.strip_prefix("ignored ") {
            Some(line) => pipeline.add_command(parse_command(line)).ignore(),
            None => pipeline.add_command(parse_command(line)),
        };
    }
    pipeline
}

fn build_transaction(lines: &[&str]) -> Pipeline {
    build_pipeline(lines).atomic().clone()
}
