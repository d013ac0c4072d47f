//! A mock sentinel that the test controls, reporting real data nodes.

use std::{
    io::Write,
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use actix_redis_sentinel::{
    Address, Config,
    redis::{Parser, from_redis_value},
};

pub(crate) struct ScriptedSentinel {
    address: Address,
    state: Arc<Mutex<State>>,
}

struct State {
    master: Address,
    epoch: u64,
    failing_over: bool,
    queries: u64,
    stopped: bool,
    /// Each subscriber's socket and channels.
    subscribers: Vec<(TcpStream, Vec<String>)>,
}

impl ScriptedSentinel {
    /// Starts a sentinel that monitors `mymaster`, with no replicas and no peers.
    pub(crate) fn start(master: &Address) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = Address::new("127.0.0.1", listener.local_addr().unwrap().port());
        let state = State {
            master: master.clone(),
            epoch: 0,
            failing_over: false,
            queries: 0,
            stopped: false,
            subscribers: Vec::new(),
        };
        let state = Arc::new(Mutex::new(state));
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !shared.lock().unwrap().stopped) {
                let shared = Arc::clone(&shared);
                thread::spawn(move || serve_connection(stream.ok()?, &shared));
            }
        });
        Self { address, state }
    }

    pub(crate) fn address(&self) -> &Address {
        &self.address
    }

    pub(crate) fn config(&self) -> Config {
        Config::new("mymaster", [&self.address])
    }

    /// Reports `master` with the next epoch, without publishing an event.
    pub(crate) fn switch_without_event(&self, master: &Address) {
        let mut state = self.lock_state();
        (state.master, state.epoch) = (master.clone(), state.epoch + 1);
    }

    /// Reports `master` with the next epoch, and publishes `+switch-master`.
    pub(crate) fn switch(&self, master: &Address) {
        let old = format_host_port(&self.lock_state().master);
        self.switch_without_event(master);
        self.lock_state().failing_over = false;
        self.publish("+switch-master", format!("mymaster {old} {}", format_host_port(master)));
    }

    pub(crate) fn begin_failover(&self) {
        self.announce_failover("+try-failover", true);
    }

    pub(crate) fn abort_failover(&self) {
        self.announce_failover("-failover-abort-no-good-slave", false);
    }

    fn announce_failover(&self, channel: &str, is_in_progress: bool) {
        self.lock_state().failing_over = is_in_progress;
        let master = format_host_port(&self.lock_state().master);
        self.publish(channel, format!("master mymaster {master}"));
    }

    pub(crate) fn publish(&self, channel: &str, payload: impl AsRef<[u8]>) {
        let payload = payload.as_ref();
        let head = format!(
            ">3\r\n{}{}${}\r\n",
            encode_bulk("message"),
            encode_bulk(channel),
            payload.len()
        );
        for (stream, channels) in &mut self.lock_state().subscribers {
            if channels.iter().any(|subscribed| subscribed == channel) {
                stream.write_all(&[head.as_bytes(), payload, b"\r\n"].concat()).unwrap();
            }
        }
    }

    /// The number of `GET-MASTER-ADDR-BY-NAME` requests received.
    pub(crate) fn query_count(&self) -> u64 {
        self.lock_state().queries
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for ScriptedSentinel {
    fn drop(&mut self) {
        self.lock_state().stopped = true;
        // Wakes the listener.
        let _ = TcpStream::connect(self.address.to_string());
    }
}

/// Serves one connection until it closes.
fn serve_connection(mut stream: TcpStream, state: &Mutex<State>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut parser = Parser::new();
    loop {
        let arguments: Vec<String> = from_redis_value(parser.parse_value(&stream).ok()?).ok()?;
        let mut state = state.lock().unwrap();
        let (host, port) = (state.master.host().to_owned(), state.master.port().to_string());
        let reply = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["HELLO", ..] => encode_map(&[("mode", "sentinel")]),
            ["SUBSCRIBE", ref channels @ ..] => {
                state.subscribers.push((stream.try_clone().ok()?, arguments[1..].to_vec()));
                let confirm =
                    |name| format!(">3\r\n{}{}:1\r\n", encode_bulk("subscribe"), encode_bulk(name));
                channels.iter().copied().map(confirm).collect()
            }
            ["SENTINEL", "MYID"] => encode_bulk("scripted"),
            ["SENTINEL", "MASTER", _] => {
                let epoch = state.epoch.to_string();
                let flags =
                    if state.failing_over { "master,failover_in_progress" } else { "master" };
                encode_map(&[
                    ("ip", &host),
                    ("port", &port),
                    ("flags", flags),
                    ("config-epoch", &epoch),
                ])
            }
            ["SENTINEL", "GET-MASTER-ADDR-BY-NAME", _] => {
                state.queries += 1;
                format!("*2\r\n{}{}", encode_bulk(&host), encode_bulk(&port))
            }
            ["SENTINEL", "REPLICAS" | "SENTINELS", _] => "*0\r\n".to_owned(),
            _ => "-ERR unknown command\r\n".to_owned(),
        };
        stream.write_all(reply.as_bytes()).ok()?;
    }
}

fn encode_bulk(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

fn encode_map(fields: &[(&str, &str)]) -> String {
    let pairs = fields.iter().map(|(name, value)| encode_bulk(name) + &encode_bulk(value));
    format!("%{}\r\n{}", fields.len(), pairs.collect::<String>())
}

/// Formats an address as in event payloads: `HOST PORT`.
pub(crate) fn format_host_port(address: &Address) -> String {
    format!("{} {}", address.host(), address.port())
}
