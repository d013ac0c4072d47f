//! A deployment with a client under load, fault injection, and the collected evidence.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    sync::{Arc, Mutex, MutexGuard, OnceLock},
    thread::{self, JoinHandle, sleep},
    time::Duration,
};

use actix_redis_sentinel::{Address, testing::Lab};
use anyhow::{Context, Result, anyhow, ensure};
use redis::{Cmd, cmd};

use super::{
    checker::{self, Evidence, to_milliseconds},
    findings::{Findings, Metric},
    history::{History, Pairs, ReadOutcome, Time, WriteOutcome, now},
    load::{self, LIST, Load, Parameters},
};
use crate::{
    info::Info,
    machine::{Process, Usage},
};

/// The maximum round trip of a write to a healthy master on a loaded machine.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(50);

pub struct Harness {
    client: Process,
    pub lab: Lab,
    load: Load,
    history: Arc<Mutex<History>>,
    reader: JoinHandle<Result<()>>,
    switch: Arc<OnceLock<Time>>,
    evidence: Evidence,
    /// What was measured while the load ran.
    findings: Findings,
}

/// Sets each key that `load` reads to its index, and waits for replication.
pub fn seed_keys(lab: &Lab, load: Load) -> Result<()> {
    let pairs: Vec<_> =
        (0..load.key_count()).map(|number| (load::format_key(number), number)).collect();
    lab.query::<()>(&lab.master()?, &Cmd::mset(&pairs))?;
    Ok(lab.settle()?)
}

/// Polls until `condition` is true, and returns the elapsed time, or `None` after `timeout`.
fn measure_until(
    timeout: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<Option<Duration>> {
    let started = now();
    while !condition()? {
        if now() - started > timeout {
            return Ok(None);
        }
        sleep(Duration::from_millis(50));
    }
    Ok(Some(now() - started))
}

pub fn wait_until(description: &str, condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let waited = measure_until(Duration::from_secs(60), condition)?;
    waited.map(drop).with_context(|| format!("timed out waiting for {description}"))
}

impl Harness {
    /// Returns once the client has been under load for a second.
    pub fn start(lab: Lab, parameters: &Parameters) -> Result<Self> {
        seed_keys(&lab, parameters.load)?;
        let mut client = Process::spawn_self(&[], "load", parameters)?;
        let mut output = BufReader::new(client.0.stdout.take().context("no output")?);
        ensure!(!output.fill_buf()?.is_empty(), "the client did not start");

        let history = Arc::<Mutex<History>>::default();
        let written = Arc::clone(&history);
        let reader = thread::spawn(move || {
            for line in output.lines() {
                lock_history(&written).add(serde_json::from_str(&line?)?);
            }
            Ok(())
        });
        sleep(Duration::from_secs(1));
        let (switch, evidence, findings) = Default::default();
        Ok(Self { client, lab, load: parameters.load, history, reader, switch, evidence, findings })
    }

    /// Stops the load, and checks all that it reported.
    pub fn finish(mut self) -> Result<Findings> {
        drop(self.client.0.stdin.take());
        ensure!(self.client.0.wait()?.success(), "the client's process failed");
        self.reader.join().map_err(|_| anyhow!("the reader panicked"))??;
        let history = lock_history(&self.history);

        self.evidence.list = self.lab.query(&self.lab.master()?, &Cmd::lrange(LIST, 0, -1))?;
        self.evidence.switch = self.switch.get().copied();
        self.findings.append(&mut checker::check(&history, &self.evidence));
        self.findings.retain(|metric, _| match self.load {
            Load::Numbered => true,
            Load::RandomKeys => {
                !Metric::LIST_METRICS.contains(metric) && !Metric::PAIR_METRICS.contains(metric)
            }
            Load::ReadBack => {
                Metric::PAIR_METRICS.contains(metric)
                    || matches!(metric, Metric::FailedWrites | Metric::FailedReads)
            }
        });
        Ok(self.findings)
    }

    pub fn get_pairs(&self) -> Pairs {
        lock_history(&self.history).pairs
    }

    /// How many writes and how many reads have failed since `time`.
    pub fn count_failures_since(&self, time: Time) -> (usize, usize) {
        let History { writes, reads, .. } = &*lock_history(&self.history);
        let writes = writes.iter().rev().take_while(|write| write.end >= time);
        let reads = reads.iter().rev().take_while(|read| read.end >= time);
        (
            writes.filter(|write| write.outcome != WriteOutcome::Acknowledged).count(),
            reads.filter(|read| read.outcome == ReadOutcome::Failed).count(),
        )
    }

    pub fn measure_usage(&self) -> Result<Usage> {
        Usage::measure(self.client.0.id())
    }

    /// Records the time of the next `+switch-master` from any sentinel.
    pub fn watch_for_switch(&self) -> Result<()> {
        for sentinel in self.lab.sentinels() {
            let mut connection = self.lab.connection(&sentinel)?;
            cmd("SUBSCRIBE").arg("+switch-master").exec(&mut connection)?;
            connection.set_read_timeout(None)?;
            let switch = Arc::clone(&self.switch);
            // The thread ends with the sentinel at the latest.
            thread::spawn(move || connection.recv_response().map(|_| switch.set(now())));
        }
        Ok(())
    }

    /// Waits for Sentinel to demote `old`, and keeps the last list that it had as a master.
    pub fn wait_for_demotion(&mut self, old: &Address) -> Result<()> {
        let mut inspection = redis::pipe();
        inspection.atomic().cmd("INFO").arg("replication").lrange(LIST, 0, -1);
        wait_until("the old master to be demoted", || {
            sleep(Duration::from_millis(100));
            // The demotion closes this connection too, and is followed by a time of loading.
            let Ok((info, list)) = inspection.query::<(String, _)>(&mut self.lab.connection(old)?)
            else {
                return Ok(false);
            };
            let demoted = !info.contains("role:master");
            if !demoted {
                self.evidence.old_list = Some(list);
            }
            Ok(demoted)
        })
    }

    /// Kills the master, and returns it once it has been replaced.
    pub fn kill_master(&mut self) -> Result<Address> {
        let master = self.lab.master()?;
        self.inject_fault(|harness| {
            harness.lab.kill(&master)?;
            Ok(harness.lab.wait_for_new_master(&master).map(drop)?)
        })?;
        Ok(master)
    }

    /// Freezes the master, and returns it once it has been resumed.
    pub fn freeze_master(&mut self, duration: Duration) -> Result<Address> {
        let master = self.lab.master()?;
        self.inject_fault(|harness| {
            harness.lab.freeze(&master)?;
            sleep(duration);
            Ok(harness.lab.resume(&master)?)
        })?;
        Ok(master)
    }

    /// Partitions the master and `replica_count` of its replicas from all but the clients. Heals the
    /// partition `duration` after the master has been replaced.
    pub fn partition_master(&mut self, replica_count: usize, duration: Duration) -> Result<()> {
        let (master, mut replicas) = (self.lab.master()?, self.lab.replicas()?);
        replicas.truncate(replica_count);
        self.inject_fault(|harness| {
            harness.lab.isolate_with_replicas(&master, &replicas)?;
            Ok(harness.lab.wait_for_new_master(&master).map(drop)?)
        })?;
        sleep(duration);
        replicas.iter().chain([&master]).try_for_each(|node| self.lab.heal(node))?;
        Ok(self.lab.settle_now()?)
    }

    /// Connects a replica that never acknowledges. The lab's partition closes replication links,
    /// whereas in a real one they count toward `min-replicas-to-write` until they lag.
    pub fn add_unresponsive_replica(&self) -> Result<()> {
        let master = self.lab.master()?;
        let count_online = || anyhow::Ok(Info::query(&self.lab, &master)?.count_online_replicas());
        let initial_count = count_online()?;
        let mut socket = TcpStream::connect((master.host(), master.port()))?;
        socket.write_all(b"SYNC\r\n")?;
        // It is online once it has read the snapshot, until the master closes the connection.
        thread::spawn(move || io::copy(&mut socket, &mut io::sink()));
        wait_until("the unresponsive replica", || Ok(count_online()? > initial_count))
    }

    pub fn stop_sentinels(&self, duration: Duration) -> Result<()> {
        let sentinels = self.lab.sentinels();
        sentinels.iter().try_for_each(|sentinel| self.lab.kill(sentinel))?;
        sleep(duration);
        sentinels.iter().try_for_each(|sentinel| self.lab.restart(sentinel))?;
        Ok(self.lab.settle()?)
    }

    /// Closes the client's connections to every node, between a command and its reply.
    pub fn cut_connections(&mut self) -> Result<()> {
        let master = self.lab.master()?;
        self.inject_fault(|harness| cut_node_connections(&harness.lab, &master))?;
        self.lab.replicas()?.iter().try_for_each(|replica| cut_node_connections(&self.lab, replica))
    }

    /// Pauses replication on `replicas` for `duration`, and returns at once. They still serve reads.
    pub fn pause_replication(&self, replicas: &[Address], duration: Duration) -> Result<()> {
        let pause = cmd("CLIENT").arg("PAUSE").arg(duration.as_millis() as u64).arg("WRITE").take();
        Ok(replicas.iter().try_for_each(|replica| self.lab.query(replica, &pause))?)
    }

    /// Pauses replication on `replicas` for `duration`, and waits until the pause ends.
    pub fn lag_replicas(&self, replicas: &[Address], duration: Duration) -> Result<()> {
        self.pause_replication(replicas, duration)?;
        sleep(duration);
        Ok(())
    }

    /// Starts a planned failover that detaches the promoted replica with 300 to 400 ms of lag.
    pub fn begin_failover_with_lag(&self, sentinel: &Address) -> Result<()> {
        // Sentinel detaches the replica 100 to 250 ms after the command.
        self.pause_replication(&self.lab.replicas()?, Duration::from_millis(500))?;
        sleep(Duration::from_millis(170));
        Ok(self.lab.begin_failover(sentinel)?)
    }

    /// The replica that has served the most reads. A fault on an unused replica would test nothing.
    pub fn find_busiest_replica(&self) -> Result<Address> {
        let replicas = self.lab.replicas()?;
        let busiest = self.count_reads(&replicas)?.into_iter().zip(replicas).max();
        Ok(busiest.context("no replica")?.1)
    }

    /// Measures how soon a replica that is ready gets a read.
    pub fn measure_rejoin_time(&mut self, replica: &Address) -> Result<()> {
        let reads = || anyhow::Ok(Info::query(&self.lab, replica)?.count_calls("get"));
        let before = reads()?;
        let waited = measure_until(Duration::from_secs(12), || Ok(reads()? > before))?;
        self.findings.insert(Metric::Rejoined, waited.map_or(f64::INFINITY, to_milliseconds));
        Ok(())
    }

    /// Measures the distribution of reads over the nodes so far.
    pub fn measure_read_distribution(&mut self) -> Result<()> {
        let total = |reads: &[u64]| reads.iter().sum::<u64>() as f64;
        let on_replicas = self.count_reads(&self.lab.replicas()?)?;
        let all = total(&on_replicas) + total(&self.count_reads(&[self.lab.master()?])?);
        self.findings.insert(Metric::OnReplicas, 100.0 * total(&on_replicas) / all);
        if let (Some(min), Some(max @ 1..)) = (on_replicas.iter().min(), on_replicas.iter().max()) {
            let mean = total(&on_replicas) / on_replicas.len() as f64;
            self.findings.insert(Metric::Imbalance, 100.0 * (max - min) as f64 / mean);
        }
        Ok(())
    }

    fn count_reads(&self, nodes: &[Address]) -> Result<Vec<u64>> {
        nodes.iter().map(|node| Ok(Info::query(&self.lab, node)?.count_calls("get"))).collect()
    }

    /// Applies a fault during which writes may fail.
    pub fn inject_fault(&mut self, fault: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let started = now();
        fault(self)?;
        self.evidence.may_fail.push(started - MAX_ROUND_TRIP..now() + MAX_ROUND_TRIP);
        Ok(())
    }
}

/// Stalls `node` so that commands queue up ahead of a `CLIENT KILL`. It then executes them all in
/// one event loop iteration, before writing any reply.
fn cut_node_connections(lab: &Lab, node: &Address) -> Result<()> {
    let (mut sleep_connection, mut kill_connection) =
        (lab.connection(node)?, lab.connection(node)?);
    sleep_connection
        .send_packed_command(&cmd("DEBUG").arg(&["SLEEP", "0.010"]).get_packed_command())?;
    sleep(Duration::from_millis(6));
    Ok(build_client_kill().exec(&mut kill_connection)?)
}

/// Closes only the connections of the client under test: the lab and the servers are other users.
pub fn build_client_kill() -> Cmd {
    cmd("CLIENT").arg(&["KILL", "USER", "default"]).take()
}

fn lock_history(history: &Mutex<History>) -> MutexGuard<'_, History> {
    history.lock().expect("adding a record does not panic")
}
