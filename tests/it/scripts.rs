//! Scripts and functions, whether or not the node has them loaded.

use std::time::{Duration, Instant};

use actix_redis_sentinel::{
    Client, Error, Read, Role, Write,
    redis::{Cmd, Script, cmd, pipe},
    testing::Lab,
};
use futures_util::future::join_all;

use crate::support::{
    assert_before_deadline, count_calls, get_server_version,
    nodes::{PortReply, build_port_query, build_slow_detection_lab, kill_master},
    parse_command, query_server, run_command,
    standalone::Standalone,
    topology::{connect_until_ready, wait_for_master},
};

const INCREMENT: &str = "return redis.call('INCR', KEYS[1])";
const GET: &str = "return redis.call('GET', KEYS[1])";

async fn increment_counter(client: &Client) -> u32 {
    Script::new(INCREMENT).key("count").invoke_async(&mut client.clone()).await.unwrap()
}

fn build_evalsha(name: &str, source: &str) -> Cmd {
    cmd(name).arg(Script::new(source).get_hash()).arg(1).arg("count").take()
}

fn flush_scripts(lab: &Lab) {
    lab.nodes().iter().for_each(|node| run_command(lab, node, "SCRIPT FLUSH"));
}

#[tokio::test]
async fn script_executes_once_per_call_through_failovers_and_flushes() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client =
        connect_until_ready(lab.config_with("timeout=30s&read_from=replicas").unwrap()).await;
    assert_eq!(increment_counter(&client).await, 1);
    flush_scripts(&lab);
    assert_eq!(join_all((0..9).map(|_| increment_counter(&client))).await.iter().max(), Some(&10));

    let old = lab.master().unwrap();
    lab.begin_failover(&lab.sentinels()[0]).unwrap();
    let mut count = 10;
    let started = Instant::now();
    while client.topology().master() == Some(&old) {
        assert_before_deadline(started);
        count += 1;
        assert_eq!(increment_counter(&client).await, count);
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    assert_eq!(increment_counter(&client).await, count + 1);

    // The redis crate does not load a pipeline's scripts; the client's script cache does.
    wait_for_master(&client, &kill_master(&lab)).await;
    let mut transaction = pipe();
    transaction.atomic().invoke_script(&Script::new(INCREMENT).key("count"));
    assert_eq!(client.send(Write::new(transaction)).await, Ok((count + 2,)));
}

#[tokio::test]
async fn script_works_on_leases_and_blocking_connections() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = connect_until_ready(lab.config().unwrap()).await;
    let (increment, get) = (Script::new(INCREMENT), Script::new(GET));
    let mut master = client.lease(Role::Master).await.unwrap();
    let mut replica = client.lease(Role::Replica).await.unwrap();
    assert_eq!(increment.key("count").invoke_async(&mut master).await, Ok(1));
    assert_eq!(get.key("count").invoke_async(&mut replica).await, Ok(1));

    flush_scripts(&lab);
    let pool = client.blocking();
    assert_eq!(increment.key("count").invoke(&mut *pool.master().unwrap()), Ok(2));
    assert_eq!(get.key("count").invoke(&mut *pool.replica().unwrap()), Ok(2));
}

#[tokio::test]
async fn script_sent_as_a_read_is_loaded_on_a_replica() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let mut client = connect_until_ready(lab.config_with("read_from=replicas_only").unwrap()).await;
    let replica = lab.replicas().unwrap().remove(0);
    Script::new(GET).load_async(&mut client).await.unwrap();
    increment_counter(&client).await;
    lab.settle().unwrap();
    run_command::<()>(&lab, &replica, "SCRIPT FLUSH");

    let mut read = pipe();
    read.add_command(build_evalsha("EVALSHA", GET)).add_command(build_port_query());
    let (count, (_, port)): (u32, PortReply) = client.send(Read::new(&read)).await.unwrap();
    assert_eq!((count, port), (1, replica.port()));

    let writes =
        client.send::<()>(Read::new(build_evalsha("EVALSHA", INCREMENT))).await.unwrap_err();
    assert!(writes.code().is_some(), "{writes}");
    assert_eq!(run_command::<u32>(&lab, &lab.master().unwrap(), "GET count"), 1);
}

#[tokio::test]
async fn script_loaded_only_on_the_master_is_read_there() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (master, replica) = (lab.master().unwrap(), lab.replicas().unwrap().remove(0));
    query_server::<()>(&lab, &master, parse_command("SCRIPT LOAD").arg(GET)).unwrap();
    run_command::<()>(&lab, &master, "SET count 5");
    lab.settle().unwrap();
    run_command::<()>(&lab, &replica, "SCRIPT FLUSH");

    let client = connect_until_ready(lab.config().unwrap()).await;
    assert_eq!(client.send(Read::new(build_evalsha("EVALSHA", GET))).await, Ok(5));
    let error =
        client.send::<()>(Write::new(build_evalsha("EVALSHA", INCREMENT))).await.unwrap_err();
    assert_eq!((error.code(), error.may_have_executed()), (Some("NOSCRIPT"), false));
}

#[tokio::test]
async fn read_only_scripts_and_functions_are_routed_to_replicas() {
    const LIBRARY: &str = "#!lua name=library\nredis.register_function{function_name='get', \
        callback=function(keys) return redis.call('GET', keys[1]) end, flags={'no-writes'}}";
    let lab = build_slow_detection_lab(2).start().unwrap();
    let mut client =
        connect_until_ready(lab.config_with("read_from=replicas_only&timeout=30s").unwrap()).await;
    let loaded = parse_command("FUNCTION LOAD").arg(LIBRARY).exec_async(&mut client).await;
    if get_server_version(&lab) < (7, 0) {
        let error = Error::from(loaded.unwrap_err());
        return assert!(error.to_string().contains("unknown command"), "{error}");
    }
    loaded.unwrap();
    Script::new(GET).load_async(&mut client).await.unwrap();

    let reads = [
        ("eval_ro", cmd("EVAL_RO").arg(GET).arg(1).arg("count").take()),
        ("evalsha_ro", build_evalsha("EVALSHA_RO", GET)),
        ("fcall_ro", parse_command("FCALL_RO get 1 count")),
    ];
    let replace_master: [fn(&Lab) -> _; 3] =
        [|lab| lab.master().unwrap(), |lab| lab.fail_over().unwrap(), kill_master];
    for replace in replace_master {
        let master = replace(&lab);
        wait_for_master(&client, &master).await;
        for (name, read) in &reads {
            let (before, count) =
                (count_calls(&lab, &master, name), increment_counter(&client).await);
            assert_eq!(read.query_async(&mut client).await, Ok(count), "{name}");
            assert_eq!(count_calls(&lab, &master, name), before, "{name}");
        }
    }
}

#[tokio::test]
async fn a_flushed_script_is_reloaded_for_messages_and_transactions() {
    let server = Standalone::start();
    let mut client = server.connect_client().await;
    let script = Script::new("return redis.call('INCR', 'count')");
    script.load_async(&mut client).await.unwrap();
    let mut invocation = pipe();
    invocation.invoke_script(&script.prepare_invoke());
    assert_eq!(client.send(Write::new(&invocation)).await, Ok((1,)));

    server.run_command::<()>("SCRIPT FLUSH");
    assert_eq!(client.send(Write::new(&invocation)).await, Ok((2,)));

    server.run_command::<()>("SCRIPT FLUSH");
    let error = client.send::<()>(Write::new(invocation.atomic())).await.unwrap_err();
    assert_eq!(error.code(), Some("NOSCRIPT"));
    assert_eq!(client.send(Write::new(&invocation)).await, Ok((3,)));
}
