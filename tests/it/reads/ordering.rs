//! Reads that follow a write which their task has not awaited.

use actix_redis_sentinel::{
    Durability, Options, Read, ReadFrom, Write,
    redis::{Cmd, Value, cmd},
};

use super::seed_and_connect;
use crate::support::{
    count_calls, nodes::build_slow_detection_lab, parse_command, run_command,
    standalone::build_write,
};

#[actix_rt::test]
async fn a_read_sees_its_tasks_earlier_write_under_every_policy() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "timeout=30s").await;
    let script = cmd("EVAL").arg("redis.call('INCR', 'count')").arg(0).take();
    let mut expected = 0;
    for read_from in [ReadFrom::Replicas, ReadFrom::Master, ReadFrom::ReplicasOnly] {
        let client = client.with(Options::new().read_from(read_from));
        let master_reads = count_calls(&lab, &lab.master().unwrap(), "get");
        for write in [&parse_command("INCR count"), &script].into_iter().cycle().take(40) {
            client.do_send(Write::new(write));
            expected += 1;
            assert_eq!(
                client.send(Read::new(Cmd::get("count"))).await,
                Ok(expected),
                "{read_from:?}"
            );
        }
        let used_master = count_calls(&lab, &lab.master().unwrap(), "get") > master_reads;
        assert_eq!(used_master, read_from != ReadFrom::ReplicasOnly);
    }
}

#[actix_rt::test]
async fn a_read_sees_its_tasks_earlier_write_of_another_durability() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "timeout=30s").await;
    for (index, durability) in
        [Durability::Master, Durability::Replicas(1), Durability::All].into_iter().enumerate()
    {
        // The read's own durability has a connection already, and the write's has yet to connect.
        client.send::<()>(Write::new(Cmd::del("key"))).await.unwrap();
        client.do_send(
            Write::new(Cmd::set("key", index)).with(Options::new().durability(durability)),
        );
        assert_eq!(client.send(Read::new(Cmd::get("key"))).await, Ok(Some(index)));
    }
}

#[actix_rt::test]
async fn pending_writes_delay_no_read_of_another_task() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "timeout=30s&max_lag=30s").await;
    run_command::<()>(&lab, &lab.master().unwrap(), "CLIENT PAUSE 60000 WRITE");
    for index in 0..20_000 {
        let client = client.clone();
        let write = async move { client.do_send(Write::new(Cmd::set(index, 1))) };
        actix_rt::spawn(write).await.unwrap();
    }
    for index in 0..200 {
        let client = client.clone();
        let read = async move { client.send(Read::new(Cmd::exists(index))).await };
        assert_eq!(actix_rt::spawn(read).await.unwrap(), Ok(false));
    }
    run_command::<()>(&lab, &lab.master().unwrap(), "CLIENT UNPAUSE");
}

#[actix_rt::test]
async fn a_script_sent_to_the_address_orders_only_its_own_tasks_reads() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = seed_and_connect(&lab, "timeout=30s&max_lag=30s").await;
    run_command::<()>(&lab, &lab.master().unwrap(), "CLIENT PAUSE 60000 WRITE");
    client.addr().do_send(build_write("EVAL redis.call('INCR','count') 0"));
    let own_read = client.addr().send(Read::new(Cmd::get("count")));

    let addr = client.addr();
    let other_read = async move { addr.send(Read::new(Cmd::get("count"))).await.unwrap() };
    assert_eq!(actix_rt::spawn(other_read).await.unwrap(), Ok(Value::Nil));
    run_command::<()>(&lab, &lab.master().unwrap(), "CLIENT UNPAUSE");
    assert_eq!(own_read.await.unwrap(), Ok(Value::BulkString(b"1".into())));
}
