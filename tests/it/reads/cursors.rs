//! A scan returns every key that existed throughout the iteration, or fails.

use std::{collections::BTreeSet, time::Instant};

use actix_redis_sentinel::{
    Address, Client, Error, ErrorKind, Options, Read, ReadFrom,
    redis::{AsyncCommands, AsyncIter, Commands, pipe},
    testing::Lab,
};

use crate::support::{
    TEST_TIMEOUT, assert_before_deadline, count_calls,
    nodes::{
        ReplicationPause, build_slow_detection_lab, kill_master, read_with_port,
        wait_for_read_distribution,
    },
    parse_command,
    topology::{connect_until_ready, wait_for_master},
    wait_until,
};

type Page = (u64, Vec<String>);
type Items = BTreeSet<String>;

const SCANS: [&str; 4] = ["SCAN", "HSCAN hash", "SSCAN set", "ZSCAN zset"];

/// More items than a compact encoding holds, because the server returns those in one page.
fn build_items() -> Items {
    (0..600).map(|number| format!("item{number}")).collect()
}

fn filter_items(elements: impl IntoIterator<Item = String>) -> Items {
    elements.into_iter().filter(|element| element.starts_with("item")).collect()
}

async fn populate_and_connect(lab: &Lab, options: &str) -> Client {
    let mut fill = pipe();
    for item in build_items() {
        fill.set(&item, 1).hset("hash", &item, 1).sadd("set", &item).zadd("zset", &item, 1);
    }
    fill.exec(&mut lab.connection(&lab.master().unwrap()).unwrap()).unwrap();
    lab.settle().unwrap();
    connect_until_ready(lab.config_with(options).unwrap()).await
}

async fn finish_scan(client: &Client, scan: &str, first: &Page) -> Result<Items, Error> {
    let (mut cursor, mut elements) = first.clone();
    let started = Instant::now();
    while cursor != 0 {
        assert_before_deadline(started);
        let (next, page): Page = client.send(Read::new(parse_command(scan).arg(cursor))).await?;
        cursor = next;
        elements.extend(page);
    }
    Ok(filter_items(elements))
}

async fn fetch_first_page(client: &Client, node: &Address) -> Page {
    let is_master = client.topology().master() == Some(node);
    let policy = if is_master { ReadFrom::Master } else { ReadFrom::Random };
    let (client, mut first) = (client.with(Options::new().read_from(policy)), Page::default());
    wait_until("a page from that node", async || {
        let (page, port) = read_with_port(&client, "SCAN 0").await;
        first = page;
        port == node.port()
    })
    .await;
    first
}

async fn collect_items(mut iterator: AsyncIter<'_, String>) -> Result<Items, Error> {
    let mut elements = Vec::new();
    let started = Instant::now();
    while let Some(element) = iterator.next_item().await {
        assert_before_deadline(started);
        elements.push(element?);
    }
    Ok(filter_items(elements))
}

fn assert_cursor_lost(outcome: Result<Items, Error>) {
    let error = outcome.map(|items| items.len()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionLost);
    assert!(error.to_string().contains("scan again from 0"), "{error}");
}

#[actix_rt::test]
async fn every_scan_command_is_complete_on_replicas_in_messages_and_pipelines() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    for protocol in ["protocol=resp2", "protocol=resp3"] {
        let client =
            populate_and_connect(&lab, &format!("read_from=replicas_only&{protocol}")).await;
        for scan in SCANS {
            let first: Page = client.send(Read::new(parse_command(scan).arg(0))).await.unwrap();
            assert!(first.0 >> 40 > 0 && i64::try_from(first.0).is_ok(), "{}", first.0);
            assert_eq!(finish_scan(&client, scan, &first).await, Ok(build_items()), "{scan}");
        }
        for atomic in [false, true] {
            assert_eq!(run_pipelined_scans(&client, atomic).await, SCANS.map(|_| build_items()));
        }
    }
    for scan in ["scan", "hscan", "sscan", "zscan"] {
        assert_eq!(count_calls(&lab, &lab.master().unwrap(), scan), 0);
    }
}

/// Runs all of [`SCANS`] to their ends, with a page of each in every pipeline.
async fn run_pipelined_scans(client: &Client, atomic: bool) -> [Items; 4] {
    let mut found = SCANS.map(|_| Items::new());
    let mut open = Vec::from_iter((0..SCANS.len()).map(|scan| (scan, 0)));
    let started = Instant::now();
    while !open.is_empty() {
        assert_before_deadline(started);
        let mut batch = pipe();
        if atomic {
            batch.atomic();
        }
        batch.get("ignored").ignore();
        for &(scan, cursor) in &open {
            batch.add_command(parse_command(SCANS[scan])).arg(cursor);
        }
        let pages: Vec<Page> = client.send(Read::new(batch)).await.unwrap();
        for ((scan, cursor), (next, elements)) in open.iter_mut().zip(pages) {
            found[*scan].extend(filter_items(elements));
            *cursor = next;
        }
        open.retain(|(_, cursor)| *cursor != 0);
    }
    found
}

#[tokio::test]
async fn redis_crate_iterators_are_complete_on_replicas() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let mut client = populate_and_connect(&lab, "read_from=replicas_only").await;
    assert_eq!(collect_items(client.scan().await.unwrap()).await, Ok(build_items()));
    assert_eq!(collect_items(client.hscan("hash").await.unwrap()).await, Ok(build_items()));
    assert_eq!(collect_items(client.sscan("set").await.unwrap()).await, Ok(build_items()));
    assert_eq!(collect_items(client.zscan("zset").await.unwrap()).await, Ok(build_items()));
    assert_eq!(count_calls(&lab, &lab.master().unwrap(), "scan"), 0);

    let mut connection = client.blocking().replica().unwrap();
    assert_eq!(filter_items(connection.scan().unwrap().map(Result::unwrap)), build_items());
}

#[tokio::test]
async fn pipeline_cannot_continue_cursors_of_two_servers() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = populate_and_connect(&lab, "").await;
    let mut pipeline = pipe();
    for node in lab.nodes() {
        pipeline.cmd("SCAN").arg(fetch_first_page(&client, &node).await.0);
    }
    let error = client.send::<()>(Read::new(pipeline)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[tokio::test]
async fn read_pipelined_with_a_cursor_sees_own_writes() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = populate_and_connect(&lab, "max_lag=1m&durability=master").await;
    let replicas = lab.replicas().unwrap();
    let (cursor, _) = fetch_first_page(&client, &replicas[0]).await;

    let pause = ReplicationPause::start(&lab, &replicas);
    client.clone().set::<_, _, ()>("fresh", 1).await.unwrap();
    let pipeline = client.send(Read::new(pipe().cmd("SCAN").arg(cursor).ignore().get("fresh")));
    client.send::<Page>(Read::new(parse_command("SCAN").arg(cursor))).await.unwrap();
    drop(pause);
    assert_eq!(pipeline.await, Ok((Some(1),)));
}

#[tokio::test]
async fn cursor_is_invalid_after_its_server_restarts() {
    let lab = build_slow_detection_lab(1).start().unwrap();
    let client = populate_and_connect(&lab, "read_from=replicas_only").await;
    let replicas = lab.replicas().unwrap();
    let first = fetch_first_page(&client, &replicas[0]).await;
    let mut connection = client.clone();
    let iterator = connection.scan().await.unwrap();

    lab.restart(&replicas[0]).unwrap();
    assert_cursor_lost(finish_scan(&client, "SCAN", &first).await);
    wait_for_read_distribution(&client, &replicas).await;
    assert_cursor_lost(finish_scan(&client, "SCAN", &first).await);
    assert_cursor_lost(collect_items(iterator).await);
    assert_cursor_lost(finish_scan(&client, "SCAN", &(17, Vec::new())).await);
}

#[tokio::test]
async fn cursor_stays_valid_after_its_server_changes_role() {
    let lab = build_slow_detection_lab(2).start().unwrap();
    let client = populate_and_connect(&lab, "").await.with(Options::new().timeout(TEST_TIMEOUT));
    let mut started_scans = Vec::new();
    for node in lab.nodes() {
        started_scans.push((fetch_first_page(&client, &node).await, node));
    }

    let master = lab.fail_over().unwrap();
    wait_for_master(&client, &master).await;
    for (first, node) in &started_scans {
        match finish_scan(&client, "SCAN", first).await {
            Ok(found) => assert_eq!(found, build_items()),
            lost if *node != master => assert_cursor_lost(lost),
            Err(error) => panic!("the promoted replica's cursor failed: {error}"),
        }
    }
    lab.settle_now().unwrap();
    wait_for_read_distribution(&client, &lab.replicas().unwrap()).await;
    for (first, _) in &started_scans {
        assert_eq!(finish_scan(&client, "SCAN", first).await, Ok(build_items()));
    }

    wait_for_master(&client, &kill_master(&lab)).await;
    let (first, _) = started_scans.iter().find(|(_, node)| *node == master).unwrap();
    assert_cursor_lost(finish_scan(&client, "SCAN", first).await);
}
