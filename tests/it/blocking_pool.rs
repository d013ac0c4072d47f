//! The r2d2 pool, for synchronous code.

use std::{collections::BTreeSet, sync::mpsc, thread, time::Duration};

use actix::{Actor, Handler, Message, SyncArbiter, SyncContext};
use actix_redis_sentinel::{
    Address, Error, ErrorKind, Health, Role,
    blocking::Pool,
    redis::{self, Commands, ConnectionLike, InfoDict, pipe},
    testing::Lab,
};
use futures_util::{FutureExt, StreamExt, future::join_all};

use crate::support::{
    TEST_TIMEOUT,
    nodes::{build_slow_detection_lab, kill_master},
    parse_command, run_command, wait_until_blocking, with_timeout_ms,
};

fn connect_pool(lab: &Lab, options: &str) -> Pool {
    let pool = Pool::connect(lab.config_with(options).unwrap()).unwrap();
    wait_until_blocking(|| pool.client().health() == Health::Ready);
    pool
}

fn increment_counter(pool: &Pool) -> Result<u32, Error> {
    let (count,) = redis::transaction(&mut *pool.master()?, &["count"], |connection, atomic| {
        let count: Option<u32> = connection.get("count")?;
        atomic.set("count", count.unwrap_or(0) + 1).ignore().get("count").query(connection)
    })?;
    Ok(count)
}

fn sample_replica_addresses(pool: &Pool) -> BTreeSet<Address> {
    (0..40).map(|_| pool.replica().unwrap().address().unwrap().clone()).collect()
}

#[test]
fn commands_and_pipelines_work_with_no_runtime() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let pool = connect_pool(&lab, "database=3");
    let mut master = pool.master().unwrap();
    let () = master.set("name", "Ada").unwrap();
    assert_eq!(pool.replica().unwrap().get("name"), Ok("Ada".to_owned()));

    let mut pipeline = pipe();
    pipeline.incr("count", 1).ignore().get("name").get("count");
    assert_eq!(pipeline.query(&mut *master), Ok(("Ada".to_owned(), 1)));
    assert_eq!(pipeline.atomic().query(&mut *master), Ok(("Ada".to_owned(), 2)));
    assert_eq!(master.llen::<_, u32>("name").unwrap_err().code(), Some("WRONGTYPE"));
    assert_eq!((master.get_db(), master.check_connection(), master.is_open()), (3, true, true));
}

#[test]
fn contending_threads_share_connections_and_lose_no_increment() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let pool = connect_pool(&lab, "pool_size=4&timeout=1m");
    thread::scope(|scope| {
        for _ in 0..10 {
            scope.spawn(|| (0..10).for_each(|_| _ = increment_counter(&pool).unwrap()));
        }
    });
    assert_eq!(run_command::<u32>(&lab, &lab.master().unwrap(), "GET count"), 100);
}

#[test]
fn checkout_shares_pool_size_with_leases_and_fails_after_shutdown() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let pool = connect_pool(&lab, "pool_size=1&timeout=1m");
    let lease = futures_lite::future::block_on(pool.client().lease(Role::Master)).unwrap();
    let short_timeout_pool = pool.client().with(with_timeout_ms(300)).blocking();
    assert_eq!(
        short_timeout_pool.master().err().map(|error| error.kind()),
        Some(ErrorKind::Timeout)
    );
    drop(lease);
    assert_eq!(increment_counter(&pool), Ok(1));
    futures_lite::future::block_on(pool.client().shutdown());
    assert_eq!(increment_counter(&pool).unwrap_err().kind(), ErrorKind::Closed);
}

struct Counter(Pool);

impl Actor for Counter {
    type Context = SyncContext<Self>;
}

#[derive(Message)]
#[rtype(result = "Result<u32, Error>")]
struct Increment;

impl Handler<Increment> for Counter {
    type Result = Result<u32, Error>;

    fn handle(&mut self, _: Increment, _: &mut SyncContext<Self>) -> Self::Result {
        increment_counter(&self.0)
    }
}

#[actix_rt::test]
async fn pool_works_in_web_block_and_a_sync_arbiter() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let pool = connect_pool(&lab, "");
    let for_actors = pool.clone();
    let counter = SyncArbiter::start(3, move || Counter(for_actors.clone()));
    let by_actors = join_all((0..10).map(|_| counter.send(Increment)));
    let by_threads = join_all((0..10).map(|_| {
        let pool = pool.clone();
        actix_web::web::block(move || increment_counter(&pool))
    }));
    let (by_actors, by_threads) = tokio::join!(by_actors, by_threads);
    let counts = by_actors.into_iter().flatten().chain(by_threads.into_iter().flatten());
    assert_eq!(counts.collect::<Result<BTreeSet<_>, _>>(), Ok((1..=20).collect()));
}

/// Tokio's cooperative budget forces a task to yield, which a blocking caller cannot do.
#[test]
fn pool_does_not_deadlock_inside_an_async_task() {
    let lab = build_slow_detection_lab(0).start().unwrap();
    let config = lab.config().unwrap();
    let (done, count) = mpsc::channel();
    let task = async move {
        let pool = Pool::connect(config).unwrap();
        done.send((0..150).try_fold(0, |_, _| increment_counter(&pool)))
    };
    thread::spawn(|| actix_rt::System::new().block_on(task));
    assert_eq!(count.recv_timeout(TEST_TIMEOUT), Ok(Ok(150)));
}

#[test]
fn replica_connections_are_balanced_and_fall_back_to_the_master() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let pool = connect_pool(&lab, "");
    let replicas = lab.replicas().unwrap();
    wait_until_blocking(|| sample_replica_addresses(&pool) == replicas.iter().cloned().collect());
    replicas.iter().for_each(|replica| lab.kill(replica).unwrap());
    wait_until_blocking(|| {
        sample_replica_addresses(&pool) == BTreeSet::from([lab.master().unwrap()])
    });
}

#[test]
fn pool_never_returns_a_replaced_master() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let pool = connect_pool(&lab, "timeout=30s");
    let old = lab.master().unwrap();
    let mut old_connection = pool.master().unwrap();
    assert_eq!(increment_counter(&pool), Ok(1));

    let new = lab.fail_over().unwrap();
    assert_eq!(pool.master().unwrap().address(), Some(&new));
    let error = Error::from(old_connection.set::<_, _, ()>("late", 1).unwrap_err());
    assert_eq!((error.kind(), error.may_have_executed()), (ErrorKind::ConnectionLost, false));
    assert!(!old_connection.is_open() && !run_command::<bool>(&lab, &old, "EXISTS late"));
    drop(old_connection);
    assert_eq!(increment_counter(&pool), Ok(2));

    let last = kill_master(&lab);
    assert_eq!(increment_counter(&pool), Ok(3));
    assert_eq!(run_command::<u32>(&lab, &last, "GET count"), 3);
}

/// The replica already has a write that changes nothing, so it is confirmed before `WAIT` returns.
#[test]
fn an_unread_barrier_reply_hides_no_closed_socket() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let (pool, master) = (connect_pool(&lab, "pool_size=1&timeout=1m"), lab.master().unwrap());
    let mut connection = pool.master().unwrap();
    let id: u64 = parse_command("CLIENT ID").query(&mut *connection).unwrap();
    assert_eq!(connection.incr("count", 1), Ok(1));
    wait_until_blocking(|| {
        let info: InfoDict = run_command(&lab, &master, "INFO replication");
        let get_field = |name| info.get::<String>(name).unwrap();
        get_field("slave0").contains(&format!(",offset={},", get_field("master_repl_offset")))
    });
    assert_eq!(connection.del("missing"), Ok(0));
    drop(connection);

    // Only a socket that has been idle for 0.5 ms is checked.
    thread::sleep(Duration::from_millis(5));
    run_command::<()>(&lab, &master, &format!("CLIENT KILL ID {id}"));
    assert_eq!(pool.master().unwrap().incr("count", 1), Ok(2));
}

#[test]
fn a_connection_is_sync_and_keeps_its_client_running() {
    fn assert_sync(_: &impl Sync) {}
    let lab = build_slow_detection_lab(0).start().unwrap();
    let pool = Pool::connect(lab.config().unwrap()).unwrap();
    let (mut events, mut connection) = (pool.client().events(), pool.master().unwrap());
    assert_sync(&connection);
    drop(pool);

    // Each call is a round trip, in which the client's thread could stop.
    for expected in 1..=1000 {
        assert_eq!(connection.incr("count", 1), Ok(expected));
    }
    drop(connection);
    wait_until_blocking(|| matches!(events.next().now_or_never(), Some(None)));
}
