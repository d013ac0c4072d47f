//! The lab, verified with the redis crate as an independent client.

use std::{
    env, fs,
    io::{self, BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    slice, thread,
};

use actix_redis_sentinel::{
    Address,
    redis::{self, TypedCommands, cmd},
    testing::{Lab, ServerState, Tls},
};

use crate::support::{
    connections::{get_value, is_listening, is_unresponsive, open_connection},
    query_server, run_command, wait_until_blocking,
};

fn get_role(lab: &Lab, node: &Address) -> String {
    let info: redis::InfoDict = query_server(lab, node, cmd("INFO").arg("replication")).unwrap();
    info.get("role").unwrap()
}

fn query_master_address(lab: &Lab, sentinel: &Address) -> Address {
    let command = cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(lab.master_name()).take();
    let (host, port): (String, u16) = query_server(lab, sentinel, &command).unwrap();
    Address::new(&host, port)
}

#[test]
fn planned_failover_changes_the_master_and_keeps_the_data() -> io::Result<()> {
    let lab = Lab::start()?;
    let old = lab.master()?;
    assert_eq!((lab.replicas()?.len(), lab.sentinels().len()), (2, 3));
    open_connection(&old).set("key", "kept").unwrap();

    let new = lab.fail_over()?;
    assert_ne!(new, old);
    assert_eq!(lab.master()?, new);
    assert_eq!(get_role(&lab, &old), "master");

    lab.settle_now()?;
    assert_eq!(get_role(&lab, &old), "slave");
    assert_eq!(get_value(&lab, &new, "key").as_deref(), Some("kept"));
    Ok(())
}

#[test]
fn killed_master_is_replaced_and_rejoins_empty() -> io::Result<()> {
    let lab = Lab::start()?;
    let old = lab.master()?;
    open_connection(&old).set("key", "kept").unwrap();
    lab.query::<()>(&old, &cmd("SAVE"))?;
    lab.settle()?;

    lab.kill(&old)?;
    assert_eq!(lab.state(&old)?, ServerState::Killed);
    lab.wait_for_new_master(&old)?;
    lab.restart(&old)?;
    assert_eq!(get_value(&lab, &old, "key"), None);

    lab.settle_now()?;
    assert_eq!(get_value(&lab, &old, "key").as_deref(), Some("kept"));
    Ok(())
}

#[test]
fn frozen_master_is_unresponsive_until_resumed_and_is_replaced() -> io::Result<()> {
    let lab = Lab::start()?;
    let old = lab.master()?;
    let mut connection = open_connection(&old);

    lab.freeze(&old)?;
    assert_eq!(lab.state(&old)?, ServerState::Frozen);
    assert!(is_unresponsive(&mut connection));
    lab.wait_for_new_master(&old)?;

    lab.resume(&old)?;
    lab.settle()?;
    assert_eq!(get_role(&lab, &old), "slave");
    Ok(())
}

#[test]
fn isolated_master_acknowledges_writes_that_its_replacement_lacks() -> io::Result<()> {
    let lab = Lab::start()?;
    let old = lab.master()?;
    let mut connection = open_connection(&old);

    lab.isolate(&old)?;
    connection.set("before", "lost").unwrap();
    let new = lab.wait_for_new_master(&old)?;
    connection.set("after", "lost").unwrap();
    assert_eq!(get_value(&lab, &new, "before"), None);

    // After a split vote, a second leader could promote a healed node.
    lab.settle()?;
    lab.heal(&old)?;
    lab.settle_now()?;
    assert_eq!(get_value(&lab, &old, "after"), None);
    Ok(())
}

#[test]
fn replica_isolated_with_its_master_keeps_replicating_and_is_not_promoted() -> io::Result<()> {
    let lab = Lab::start()?;
    let old = lab.master()?;
    let [minority, majority] = &lab.replicas()?[..] else { unreachable!() };
    let error = lab.isolate_with_replicas(minority, slice::from_ref(majority)).unwrap_err();
    assert!(error.to_string().contains("is not a replica of"), "{error}");

    lab.isolate_with_replicas(&old, slice::from_ref(minority))?;
    open_connection(&old).set("key", "lost").unwrap();
    wait_until_blocking(|| get_value(&lab, minority, "key").is_some());
    assert_eq!(&lab.wait_for_new_master(&old)?, majority);
    assert_eq!(get_value(&lab, majority, "key"), None);

    // After a split vote, a second leader could promote a healed node.
    lab.settle()?;
    lab.heal(&old)?;
    lab.heal(minority)?;
    lab.settle_now()?;
    assert_eq!(get_value(&lab, minority, "key"), None);
    Ok(())
}

#[test]
fn immediate_restart_of_the_master_keeps_the_data() -> io::Result<()> {
    let lab = Lab::start()?;
    let old = lab.master()?;
    open_connection(&old).set("key", "kept").unwrap();
    lab.settle()?;

    lab.restart(&old)?;
    lab.settle_now()?;
    for node in lab.nodes() {
        assert_eq!(get_value(&lab, &node, "key").as_deref(), Some("kept"), "{node}");
    }
    Ok(())
}

#[test]
fn isolated_replica_serves_stale_data_until_restarted() -> io::Result<()> {
    let lab = Lab::start()?;
    let replica = lab.replicas()?.remove(0);
    lab.isolate(&replica)?;
    open_connection(&lab.master()?).set("key", "new").unwrap();
    lab.settle()?;
    wait_until_blocking(|| lab.log(&replica).unwrap().contains("NOPERM"));
    assert_eq!(open_connection(&replica).get("key").unwrap(), None);

    lab.restart(&replica)?;
    lab.settle()?;
    assert_eq!(get_value(&lab, &replica, "key").as_deref(), Some("new"));
    Ok(())
}

#[test]
fn isolated_sentinel_reports_the_old_master_until_healed() -> io::Result<()> {
    let lab = Lab::start()?;
    let (old, stale) = (lab.master()?, lab.sentinels().remove(0));
    lab.isolate(&stale)?;
    let new = lab.fail_over()?;
    lab.settle_now()?;
    assert_eq!(query_master_address(&lab, &stale), old);
    assert_eq!(lab.master()?, new);

    lab.heal(&stale)?;
    lab.settle()?;
    assert_eq!(query_master_address(&lab, &stale), lab.master()?);
    Ok(())
}

#[test]
fn restarted_sentinels_keep_their_state_and_fail_over_again() -> io::Result<()> {
    let lab = Lab::builder().password("a \"b\" \\ é").sentinel_password("c d").start()?;
    let second = lab.fail_over()?;
    lab.settle_now()?;
    lab.sentinels().iter().try_for_each(|sentinel| lab.kill(sentinel))?;
    assert_eq!(lab.master()?, second);

    lab.sentinels().iter().try_for_each(|sentinel| lab.restart(sentinel))?;
    lab.settle()?;
    assert_eq!(query_master_address(&lab, &lab.sentinels()[0]), second);
    lab.kill(&second)?;
    let third = lab.wait_for_new_master(&second)?;

    for (server, password) in [(&third, "a \"b\" \\ é"), (&lab.sentinels()[0], "c d")] {
        let mut connection = open_connection(server);
        assert_eq!(connection.ping().unwrap_err().code(), Some("NOAUTH"));
        cmd("AUTH").arg(password).exec(&mut connection).unwrap();
    }
    Ok(())
}

#[test]
fn added_servers_join_and_the_first_sync_can_be_delayed() -> io::Result<()> {
    let lab = Lab::builder().replicas(0).sentinels(1).start()?;
    let master = lab.master()?;
    let delay_syncs = |seconds: u32| {
        lab.query::<()>(
            &master,
            cmd("CONFIG").arg(&["SET", "repl-diskless-sync-delay"]).arg(seconds),
        )
    };
    open_connection(&master).set("key", "value").unwrap();

    delay_syncs(3600)?;
    let replica = lab.add_replica()?;
    let sentinel = lab.add_sentinel()?;
    wait_until_blocking(|| lab.log(&master).unwrap().contains("Delay next BGSAVE"));
    assert_eq!(get_value(&lab, &replica, "key"), None);

    delay_syncs(0)?;
    lab.settle()?;
    assert_eq!(get_value(&lab, &replica, "key").as_deref(), Some("value"));
    lab.begin_failover(&sentinel)?;
    assert_eq!(lab.wait_for_new_master(&master)?, replica);
    Ok(())
}

#[test]
fn ipv6_and_host_names_are_announced() -> io::Result<()> {
    let builders = [Lab::builder().ipv6(), Lab::builder().announce_hostnames()];
    for (builder, host) in builders.into_iter().zip(["::1", "localhost"]) {
        let lab = builder.master_name("cache").start()?;
        assert!(lab.config().is_ok(), "{}", lab.url());
        let new = lab.fail_over()?;
        assert_eq!(query_master_address(&lab, &lab.sentinels()[0]).host(), host);
        open_connection(&new).set("key", "value").unwrap();
    }
    Ok(())
}

#[test]
fn tls_rejects_plaintext_clients_and_fails_over() -> io::Result<()> {
    let files = tempfile::tempdir()?;
    let (cert, key) = (files.path().join("cert.pem"), files.path().join("key.pem"));
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    fs::write(&cert, identity.cert.pem())?;
    fs::write(&key, identity.signing_key.serialize_pem())?;
    let tls = || Tls::new(&cert, &cert, &key);
    let is_plain = |server: &Address| {
        let client = redis::Client::open(format!("redis://{server}")).unwrap();
        client.get_connection().and_then(|mut connection| connection.ping()).is_ok()
    };

    for (builder, expected) in [
        (Lab::builder().node_tls(tls()), (false, true)),
        (Lab::builder().sentinel_tls(tls()), (true, false)),
        (Lab::builder().node_tls(tls().mutual()).sentinel_tls(tls().mutual()), (false, false)),
    ] {
        let lab = builder.start()?;
        assert!(lab.config().is_ok(), "{}", lab.url());
        assert_eq!((is_plain(&lab.fail_over()?), is_plain(&lab.sentinels()[0])), expected);
    }
    Ok(())
}

#[test]
fn standalone_url_contains_the_password() -> io::Result<()> {
    let lab = Lab::builder().replicas(0).sentinels(0).password("p@ss/word?").start()?;
    redis::Client::open(lab.url()).unwrap().set("key", "value").unwrap();
    assert_eq!(get_value(&lab, &lab.master()?, "key").as_deref(), Some("value"));
    lab.query::<()>(&lab.master()?, cmd("DEBUG").arg("SLEEP").arg(0))?;
    assert!(!format!("{lab:?}").contains("p@ss"));
    Ok(())
}

#[test]
fn invalid_config_line_is_reported_with_the_server_output() {
    let error = Lab::builder().node_config("no-such-directive 1").start().unwrap_err();
    assert!(error.to_string().contains("no-such-directive"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn pinned_server_keeps_its_cpu_affinity_after_a_restart() -> io::Result<()> {
    let get_cpu_affinity = |process: &str| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        list.unwrap().trim().to_owned()
    };
    let cpu = get_cpu_affinity("self").split(['-', ',']).next().unwrap().to_owned();
    let lab = Lab::builder().replicas(0).sentinels(0).cpu(cpu.parse().unwrap()).start()?;
    lab.restart(&lab.master()?)?;
    assert_eq!(get_cpu_affinity(&lab.process_id(&lab.master()?)?.to_string()), cpu);
    Ok(())
}

/// Re-executes itself as a child process that owns a lab with a frozen node, then ends the child.
#[test]
fn no_process_or_file_remains_after_a_panic_or_a_signal() -> io::Result<()> {
    const ROLE: &str = "LAB_TEST_OWNER";
    if env::var_os(ROLE).is_some() {
        let lab = Lab::builder().replicas(1).sentinels(1).start()?;
        lab.freeze(&lab.replicas()?[0])?;
        let servers = [lab.nodes(), lab.sentinels()].concat();
        let ports: Vec<_> = servers.iter().map(|server| server.port().to_string()).collect();
        println!("\nports {}", ports.join(" "));
        io::stdin().read_line(&mut String::new())?;
        panic!("panic requested by the parent process");
    }

    for signal in [None, Some("TERM"), Some("KILL")] {
        let temp = tempfile::tempdir()?;
        let mut owner = Command::new(env::current_exe()?)
            .args(["--exact", "--nocapture", thread::current().name().unwrap()])
            .env(ROLE, "1")
            .env("TMPDIR", temp.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let mut output = BufReader::new(owner.stdout.take().unwrap()).lines();
        let ports = output.find_map(|line| Some(line.ok()?.strip_prefix("ports ")?.to_owned()));
        let ports = ports.expect("the owner's lab did not start");
        let servers = ports.split(' ').map(|port| Address::new("127.0.0.1", port.parse().unwrap()));
        let listening = || servers.clone().filter(is_listening).count();
        let files = || fs::read_dir(temp.path()).unwrap().count();
        assert_eq!((listening(), files()), (3, 1));

        if let Some(signal) = signal {
            // To the whole group, as a terminal sends Ctrl-C.
            let script = format!("kill -s {signal} -- -{}", owner.id());
            assert!(Command::new("sh").args(["-c", &script]).status()?.success());
        }
        assert!(!owner.wait()?.success());
        wait_until_blocking(|| (listening(), files()) == (0, 0));
    }
    Ok(())
}

#[test]
fn aborted_failover_is_requested_again() -> io::Result<()> {
    let lab = Lab::builder().replicas(1).sentinels(1).start()?;
    let (leader, replica) = (&lab.sentinels()[0], &lab.replicas()?[0]);
    run_command::<()>(&lab, replica, "ACL SETUSER lab-peer -slaveof -replicaof");

    let promoted = thread::scope(|scope| {
        let failover = scope.spawn(|| lab.fail_over_through(leader));
        wait_until_blocking(|| lab.log(leader).unwrap().contains("-failover-abort"));
        run_command::<()>(&lab, replica, "ACL SETUSER lab-peer +@all");
        failover.join().unwrap()
    })?;

    assert_eq!(&promoted, replica);
    Ok(())
}
