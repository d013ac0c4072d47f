//! The lab's proxy, verified with the redis crate as an independent client.

use std::{
    io,
    net::TcpStream,
    time::{Duration, Instant},
};

use actix_redis_sentinel::{
    redis::{Cmd, TypedCommands},
    testing::{Lab, Proxy},
};

use crate::support::{
    connections::{get_value, is_listening, is_unresponsive, open_connection},
    nodes::start_standalone_server,
    wait_until_blocking,
};

fn start_proxied_server() -> io::Result<(Lab, Proxy)> {
    let (lab, master) = start_standalone_server();
    let proxy = Proxy::start(&master)?;
    Ok((lab, proxy))
}

#[test]
fn proxy_forwards_counts_and_delays() -> io::Result<()> {
    let (_lab, proxy) = start_proxied_server()?;
    let mut connection = open_connection(proxy.address());
    let value = "x".repeat(1 << 20);
    connection.set("key", &value).unwrap();
    assert!(connection.get("key").unwrap() == Some(value));
    assert!(proxy.request_bytes() > 1 << 20 && proxy.reply_bytes() > 1 << 20);

    proxy.delay_requests(Duration::from_millis(100));
    proxy.delay_replies(Duration::from_millis(150));
    let started = Instant::now();
    connection.ping().unwrap();
    assert!(started.elapsed() >= Duration::from_millis(250));

    assert_eq!((proxy.accepted(), proxy.open()), (1, 1));
    drop(connection);
    wait_until_blocking(|| proxy.open() == 0);
    Ok(())
}

#[test]
fn proxy_drops_the_reply_to_one_executed_request() -> io::Result<()> {
    let (_lab, proxy) = start_proxied_server()?;
    let mut connection = open_connection(proxy.address());
    proxy.cut_after_request("INCR");
    connection.ping().unwrap();
    assert!(connection.incr("hits", 1).unwrap_err().is_connection_dropped());
    assert_eq!(open_connection(proxy.address()).incr("hits", 1).unwrap(), 2);
    Ok(())
}

#[test]
fn black_hole_buffers_all_traffic_until_healed() -> io::Result<()> {
    let (lab, proxy) = start_proxied_server()?;
    let mut connection = open_connection(proxy.address());
    proxy.black_hole();
    let request = Cmd::set("key", "late").get_packed_command();
    let mut new_connection = TcpStream::connect(proxy.address().to_string())?;
    io::Write::write_all(&mut new_connection, &request)?;
    assert!(is_unresponsive(&mut connection));
    assert_eq!(get_value(&lab, proxy.target(), "key"), None);

    proxy.heal()?;
    wait_until_blocking(|| get_value(&lab, proxy.target(), "key").is_some());
    Ok(())
}

#[test]
fn half_open_connection_hides_a_server_crash() -> io::Result<()> {
    let (lab, proxy) = start_proxied_server()?;
    let mut connection = open_connection(proxy.address());
    proxy.half_open();
    open_connection(proxy.address()).ping().unwrap();
    lab.kill(proxy.target())?;
    assert!(is_unresponsive(&mut connection));
    drop(connection);
    wait_until_blocking(|| proxy.open() == 0);
    Ok(())
}

#[tokio::test]
async fn proxy_refuses_disconnects_and_heals_inside_a_runtime() -> io::Result<()> {
    let (_lab, proxy) = start_proxied_server()?;
    let mut connection = open_connection(proxy.address());
    proxy.refuse();
    wait_until_blocking(|| !is_listening(proxy.address()));
    connection.ping().unwrap();

    proxy.cut_all();
    assert!(connection.ping().unwrap_err().is_connection_dropped());
    proxy.heal()?;
    open_connection(proxy.address()).ping().unwrap();
    Ok(())
}
