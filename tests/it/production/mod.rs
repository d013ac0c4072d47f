//! Commands that need more than routing by the command table.

mod eviction;
mod kill;
mod latency;
mod scripts;
mod streams;
mod unlisted_commands;

use actix_redis_sentinel::{
    Address,
    redis::{Cmd, cmd},
    testing::Lab,
};

use crate::support::{get_server_version, parse_command, query_server, wait_until};

fn build_eval(source: &str) -> Cmd {
    cmd("EVAL").arg(source).arg(0).take()
}

/// Functions and script flags need Redis 7.0.
fn supports_functions(lab: &Lab) -> bool {
    get_server_version(lab) >= (7, 0)
}

/// Loads a function named `run`, without flags.
fn load_function(lab: &Lab, body: &str) {
    let source = format!("#!lua name=test\nredis.register_function('run', function() {body} end)");
    query_server::<()>(lab, &lab.master().unwrap(), cmd("FUNCTION").arg("LOAD").arg(source))
        .unwrap();
}

/// Starts `script` on a connection of its own, and waits until `node` replies `BUSY`.
async fn start_busy_script(lab: &Lab, node: &Address, script: &Cmd) {
    lab.connection(node).unwrap().send_packed_command(&script.get_packed_command()).unwrap();
    wait_until_busy(lab, node).await;
}

async fn wait_until_busy(lab: &Lab, node: &Address) {
    wait_until("BUSY", async || query_server::<()>(lab, node, &parse_command("PING")).is_err())
        .await;
}
