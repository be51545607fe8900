//! What counts against the limits, what may wait, and what may start.

use std::{convert::Infallible, time::Duration};

use axum::{Router, body::Body, extract::State};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::HeaderMap;
use metrics_exporter_prometheus::PrometheusBuilder;
use sqlx::{PgConnection, SqliteConnection};
use tokio::time::{Instant, interval, sleep, timeout};
use tower_steady_dedupe::{Dedupe, MemoryStore};
use tower_steady_server::{InboundLayer, dedupe::Tx};
use tower_steady_store::SqliteStore;

use crate::support::*;

/// Takes a minute for a key that starts with `slow`.
async fn slow_or_not(runs: State<Count>, headers: HeaderMap) {
    runs.add();
    if key_of(&headers).starts_with("slow") {
        sleep(secs(59)).await;
    }
}

fn sometimes_slow<C: Send + 'static>(dedupe: Dedupe<C>) -> (Router, Count) {
    app(dedupe, slow_or_not)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replays_pass_handlers_that_hold_every_connection_and_new_keys_are_told_why() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let dedupe = Dedupe::transactional(Postgres::new().await.store(2).await);
    let holding = async |runs: State<Count>, headers: HeaderMap, _tx: Tx<PgConnection>| {
        slow_or_not(runs, headers).await;
    };
    let (app, runs) = app(dedupe.store_timeout(secs(2)).unwrap(), holding);
    assert_eq!(ask(&app, "done").await, "200");
    let _running = ["slow 1", "slow 2"].map(|key| tokio::spawn(ask(&app, key)));
    until("both run", async || runs.get() == 3).await;

    assert_eq!(ask(&app, "done").await, "200 replayed");
    let queued = tokio::spawn(ask(&app, "new"));
    // The gauge counts for the whole process, where other tests may be waiting too.
    let waiting = || {
        let scrape = recorder.handle().render();
        let line =
            scrape.lines().find(|line| line.starts_with("steady_dedupe_waiting_for_conn"))?;
        line.rsplit(' ').next()?.parse::<u32>().ok()
    };
    until("it is shown", async || waiting() > Some(0)).await;
    assert_eq!(queued.await.unwrap(), "503 overloaded");
    let refused = async || ask(&app, "new").await == "503 overloaded";
    until("it falls again", async || {
        waiting() == Some(0) || refused().await && waiting() == Some(0)
    })
    .await;
}

#[tokio::test]
async fn replays_pass_a_full_house_and_a_held_write_lock() {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("test.db")).await.unwrap();
    let (leased, _) = sometimes_slow(Dedupe::leased(store.clone()));
    assert_eq!(ask(&leased, "done").await, "200");
    let dedupe = Dedupe::transactional(store).max_running(1).unwrap();
    let (locking, runs) = app(dedupe, async |runs: State<Count>, _tx: Tx<SqliteConnection>| {
        runs.add();
        sleep(secs(59)).await;
    });
    tokio::spawn(ask(&locking, "slow"));
    until("it runs", async || runs.get() == 1).await;
    assert_eq!([ask(&leased, "done").await, ask(&locking, "done").await], ["200 replayed"; 2]);
}

/// Offers twice what `places` handlers of 100 ms can do, with a deadline of 1 s.
fn starts_nothing_late<C: Send + 'static>(places: u32, dedupe: impl AsyncFnOnce() -> Dedupe<C>) {
    const BODY: usize = 64 << 10;
    const MAX_RUNNING: usize = 50;
    let runtime = one_thread();
    let dedupe = runtime.block_on(dedupe()).max_running(MAX_RUNNING).unwrap();
    let (epoch, late, seconds) = (Instant::now(), Count::default(), 4);
    let counted = late.clone();
    let handler = async move |headers: HeaderMap, _tx: Tx<C>| {
        let sent = Duration::from_micros(key_of(&headers).parse().unwrap());
        if epoch.elapsed() > sent + secs(1) {
            counted.add();
        }
        sleep(ms(100)).await;
    };
    let app = app(dedupe.clone(), handler).0.layer(InboundLayer::new(secs(1)));
    let mut in_time = 0;
    let memory = allocation_counter::measure(|| {
        runtime.block_on(async {
            let (mut ticks, mut replies) = (interval(ms(50) / places), Vec::new());
            for _ in 0..seconds * 20 * places {
                ticks.tick().await;
                let app = app.clone();
                replies.push(tokio::spawn(async move {
                    let request = head(epoch.elapsed().as_micros()).body(vec![0; BODY].into());
                    send(&app, request.unwrap()).await.summary == "200"
                }));
            }
            in_time = join_all(replies).await.into_iter().flatten().filter(|&ok| ok).count();
            dedupe.drain().await;
        });
    });
    let (capacity, kib) = ((seconds * 10 * places) as usize, memory.bytes_max / 1024);
    println!("{} late, {in_time} in time of a capacity of {capacity}, {kib} KiB", late.get());
    assert_eq!(late.get(), 0);
    assert!(in_time > capacity / 2, "{in_time} of {capacity}");
    assert!(memory.bytes_max < (2 * MAX_RUNNING * BODY) as u64, "{kib} KiB");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn overload_on_postgres_starts_no_handler_late() {
    starts_nothing_late::<PgConnection>(4, async || {
        Dedupe::transactional(Postgres::new().await.store(4).await)
    });
}

#[test]
fn overload_on_sqlite_starts_no_handler_late() {
    let folder = tempfile::tempdir().unwrap();
    starts_nothing_late(1, async || {
        Dedupe::transactional(SqliteStore::open(folder.path().join("test.db")).await.unwrap())
    });
}

#[tokio::test(start_paused = true)]
async fn work_counts_against_the_inbound_limit_until_it_ends() {
    let (app, runs) = sometimes_slow(Dedupe::leased(MemoryStore::new()));
    let app = app.layer(InboundLayer::new(secs(1)).shed_above(4));
    for number in 0..20 {
        ask(&app, &format!("slow {number}")).await;
    }
    assert_eq!(runs.get(), 4);
    sleep(secs(60)).await;
    assert_eq!(ask(&app, "quick").await, "200");
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_count_against_the_limits_in_number_and_in_time() {
    let (app, runs) = sometimes_slow(Dedupe::leased(MemoryStore::new()).max_running(10).unwrap());
    let (read, start) = (Count::default(), Instant::now());
    let upload = |key: usize| {
        let read = read.clone();
        let first = stream::once(async move {
            read.add();
            Ok::<_, Infallible>(Bytes::from(vec![0; 1 << 20]))
        });
        let body = Body::from_stream(first.chain(stream::pending()));
        let reply = send(&app, head(key).body(body).unwrap());
        async move { (reply.await.summary, start.elapsed()) }
    };
    let answers = timeout(secs(600), join_all((0..400).map(upload))).await.unwrap();
    let count = |summary, at| answers.iter().filter(|it| it.0 == summary && it.1 == at).count();
    assert_eq!(count("503 overloaded", secs(0)), 390);
    assert_eq!(count("408 unreadable-request", secs(60)), 10);
    assert_eq!((read.get(), runs.get()), (10, 0));
    assert_eq!(ask(&app, "0").await, "200");
}
