//! Entries expire on time, although the server has sent no invalidation.

use std::time::{Duration, Instant};

use actix_redis_sentinel::{Client, redis::Value};
use tokio::time::sleep;

use super::{connect_with_long_max_lag, count_reads, send_read};
use crate::support::{
    TEST_TIMEOUT, parse_command, query_server, standalone::Standalone, wait_until,
};

const TTL: Duration = Duration::from_secs(1);

/// Without the background task, a key is deleted and invalidated only when it is read.
fn start_lazy_server() -> Standalone {
    let server = Standalone::start();
    server.run_command::<()>("DEBUG SET-ACTIVE-EXPIRE 0");
    server
}

/// Sends `line` twice. Returns whether the second read was a hit that returned `expected`.
async fn is_second_read_a_hit(
    server: &Standalone,
    client: &Client,
    line: &str,
    expected: &str,
) -> bool {
    send_read::<()>(client, line).await;
    let read_count = count_reads(&server.lab, line);
    let reply: Vec<Option<String>> = send_read(client, line).await;
    reply == [Some(expected.to_owned())] && count_reads(&server.lab, line) == read_count
}

#[actix_rt::test]
async fn an_entry_expires_with_its_key() {
    let server = start_lazy_server();
    let client = connect_with_long_max_lag(server.config()).await;
    for (key, line) in [("a", "GET a"), ("b", "MGET b")] {
        // Under machine load, the key can expire before the second read.
        wait_until("a hit before the expiry", async || {
            server.run_command::<()>(&format!("SET {key} 1 PX {}", TTL.as_millis()));
            is_second_read_a_hit(&server, &client, line, "1").await
        })
        .await;
    }
    sleep(TTL + Duration::from_millis(2)).await;
    assert_eq!(send_read::<Value>(&client, "GET a").await, Value::Nil);
    assert_eq!(send_read::<Value>(&client, "GET b").await, Value::Nil);
}

#[actix_rt::test]
async fn an_entry_expires_after_cache_ttl() {
    let server = Standalone::start();
    let client =
        Client::connect(server.config().cache_ttl(TTL).max_lag(TEST_TIMEOUT)).await.unwrap();
    server.run_command::<()>("SET key 1");
    wait_until("a hit before the expiry", async || {
        is_second_read_a_hit(&server, &client, "GET key", "1").await
    })
    .await;
    // The server sends no invalidation for this.
    server.run_command::<()>("SWAPDB 0 1");
    sleep(TTL).await;
    assert_eq!(send_read::<Value>(&client, "GET key").await, Value::Nil);
}

/// On a server without field TTLs, this checks that the same reads stay cached.
#[actix_rt::test]
async fn an_entry_expires_with_a_hash_field() {
    let server = start_lazy_server();
    let client = connect_with_long_max_lag(server.config()).await;
    let reads =
        ["HGET {} a", "HMGET {} b a", "HEXISTS {} a", "HSTRLEN {} a", "HKEYS {}", "HGETALL {}"];
    let lines =
        Vec::from_iter((0..).zip(reads).map(|(key, it)| it.replace("{}", &format!("{key}"))));
    let (mut has_field_ttls, mut replies) = (false, Vec::new());
    for (key, line) in lines.iter().enumerate() {
        let expire = parse_command(&format!("HPEXPIRE {key} {} FIELDS 1 a", TTL.as_millis()));
        let mut reply = Value::Nil;
        wait_until("a read before the expiry", async || {
            let started = Instant::now();
            server.run_command::<()>(&format!("HSET {key} a 1 b 2"));
            has_field_ttls = query_server::<()>(&server.lab, &server.node, &expire).is_ok();
            reply = send_read(&client, line).await;
            !has_field_ttls || started.elapsed() < TTL
        })
        .await;
        replies.push(reply);
    }
    let initial_count = server.count_calls("hgetall");
    sleep(TTL + Duration::from_millis(2)).await;
    for (line, earlier) in lines.iter().zip(replies) {
        let reply: Value = send_read(&client, line).await;
        assert_eq!(reply, server.run_command(line), "{line}");
        assert!(has_field_ttls || reply == earlier, "{line}");
    }
    assert_eq!(server.count_calls("hgetall") - initial_count, if has_field_ttls { 2 } else { 1 });
}
