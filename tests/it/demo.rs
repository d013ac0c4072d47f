//! `scripts/demo`, as a user runs it.

use std::{
    env,
    io::{self, BufRead, BufReader},
    net::{SocketAddr, TcpStream},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread,
};

use actix_redis_sentinel::testing::Lab;
use serde_json::Value;

use crate::support::{http, run_command, wait_until_blocking};

struct Demo {
    process: Child,
    address: SocketAddr,
}

impl Demo {
    fn start(redis_url: &str) -> Self {
        let mut script = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/demo"));
        // Build scripts depend on these variables, so Cargo would rebuild the dependencies.
        let is_cargo_variable =
            |name: &String| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANI");
        env::vars()
            .map(|(name, _)| name)
            .filter(is_cargo_variable)
            .for_each(|it| _ = script.env_remove(it));
        script.env("PORT", "0").env("REDIS_URL", redis_url).env("RUST_LOG", "error");
        let mut process = script.stdout(Stdio::piped()).process_group(0).spawn().unwrap();

        let mut output = BufReader::new(process.stdout.take().unwrap());
        let address = (&mut output).lines().find_map(|line| {
            line.unwrap().strip_prefix("Open http://")?.split(' ').next()?.parse().ok()
        });
        thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        Self { process, address: address.expect("the demo did not start") }
    }

    fn send_request(&self, request: &str, body: &str) -> (u16, String) {
        http::send_request(self.address, request, body).unwrap()
    }

    fn get_state(&self) -> Value {
        self.send_request("GET /state", "").1.parse().unwrap()
    }

    fn get_count(&self, name: &str) -> u64 {
        self.get_state()["counts"][name].as_u64().unwrap()
    }

    fn send_sigint(&mut self) {
        let signal = format!("kill -s INT -- -{}", self.process.id());
        assert!(Command::new("sh").args(["-c", &signal]).status().unwrap().success());
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn demo_serves_through_a_master_crash_and_stops_its_servers_on_sigint() {
    let mut demo = Demo::start("");
    assert_eq!(demo.send_request("GET /kv/a%2Fb%FF", "").0, 404);
    assert_eq!(demo.send_request("PUT /kv/a%2Fb%FF", "<i>one").0, 204);
    assert_eq!(demo.send_request("GET /kv/a%2fb%ff", ""), (200, "<i>one".to_owned()));
    assert_eq!(demo.send_request("GET /kv/a%2Fb%FE", "").0, 404);
    assert!(demo.send_request("GET /metrics", "").1.contains("redis_sentinel_calls_total{"));

    let state = demo.get_state();
    let master = state["topology"]["master"].as_str().unwrap();
    let (kill, host) = (format!("POST /lab/kill/{master}"), format!("Host: {}", demo.address));
    for headers in [
        &format!("{host}\r\nOrigin: http://site.example"),
        &format!("{host}\r\nOrigin: http://127.0.0.1:1"),
        &format!("{host}\r\nOrigin: null"),
        &format!("{host}\r\nSec-Fetch-Site: cross-site"),
        "Host: site.example\r\nOrigin: http://site.example\r\nSec-Fetch-Site: same-origin",
        "Host: localhost.example",
    ] {
        assert_eq!(
            http::send_request_with_headers(demo.address, &kill, headers, "").unwrap().0,
            403,
            "{headers}"
        );
    }
    assert_eq!(demo.send_request(&kill.replace("POST", "GET"), "").0, 405);
    assert_eq!(demo.get_state()["lab"][master], "running");

    assert_eq!(demo.send_request(&kill, "").0, 204);
    wait_until_blocking(|| demo.send_request("PUT /kv/after", "two").0 == 204);
    assert_eq!(demo.send_request("GET /kv/after", ""), (200, "two".to_owned()));
    assert_eq!(demo.send_request("GET /kv/a%2Fb%FF", "").1, "<i>one");
    assert_ne!(demo.get_state()["topology"]["master"], master);

    demo.send_sigint();
    let servers = state["lab"].as_object().unwrap();
    assert_eq!(servers.len(), 6);
    wait_until_blocking(|| servers.keys().all(|server| TcpStream::connect(server).is_err()));
}

#[test]
fn demo_loses_no_write_while_its_master_is_partitioned() {
    let mut demo = Demo::start("");
    wait_until_blocking(|| demo.get_state()["health"]["status"] == "ready");
    let state = demo.get_state();
    let old = state["topology"]["master"].as_str().unwrap();

    assert_eq!(demo.send_request("POST /lab/partition-master", "").0, 204);
    assert_eq!(demo.get_state()["lab"][old], "isolated");
    wait_until_blocking(|| demo.get_state()["topology"]["master"] != old);
    assert_eq!(demo.send_request("POST /lab/heal", "").0, 204);
    assert_eq!(demo.get_state()["lab"][old], "running");

    let acknowledged_count = demo.get_count("acknowledged");
    wait_until_blocking(|| demo.get_count("checked") > acknowledged_count);
    assert_eq!(demo.get_count("lost"), 0);
    demo.send_sigint();
}

#[test]
fn demo_on_external_servers_has_no_controls_counts_lost_writes_and_deletes_its_keys() {
    let lab = Lab::builder().replicas(0).sentinels(1).start().unwrap();
    let master = lab.master().unwrap();
    let mut demo = Demo::start(&lab.url());
    assert_eq!(demo.send_request("POST /lab/fail-over", "").0, 404);
    assert_eq!(demo.send_request(&format!("POST /lab/kill/{master}"), "").0, 404);
    assert_eq!(run_command::<u64>(&lab, &master, "DBSIZE"), 0);

    wait_until_blocking(|| demo.get_count("checked") >= 10);
    assert_eq!((demo.get_count("lost"), demo.get_state()["lab"].is_null()), (0, true));
    let keys: Vec<String> = run_command(&lab, &master, "KEYS *");
    let key = keys.iter().min_by_key(|key| (key.len(), *key)).unwrap();
    assert!(run_command::<i64>(&lab, &master, &format!("TTL {key}")) > 0);
    let writes: u64 = run_command(&lab, &master, &format!("BITCOUNT {key}"));
    run_command::<()>(&lab, &master, &format!("DEL {key}"));
    wait_until_blocking(|| demo.get_count("lost") > 0);
    assert_eq!(demo.get_count("lost"), writes);

    demo.send_sigint();
    assert_eq!(run_command::<u64>(&lab, &master, "DBSIZE"), 0);
}
