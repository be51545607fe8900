//! Duplicates that arrive while the first request runs, and callers that leave.

use axum::extract::State;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tower_steady_core::Context;
use tower_steady_dedupe::{Dedupe, MemoryStore};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn duplicates_on_two_instances_wait_for_the_one_run() {
    let store = MemoryStore::new();
    let instances = [(); 2].map(|()| charging(layer(Dedupe::leased(store.clone())), secs(1)));
    let replies = join_all((0..50).map(|n| send(&instances[n % 2].0, post("k")))).await;
    assert!(replies.iter().all(|reply| reply.status == 201 && reply.body == "1"));
    assert_eq!(instances[0].1.count() + instances[1].1.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_waits_five_seconds_or_until_its_deadline() {
    let store = MemoryStore::new();
    let [here, there] =
        [(); 2].map(|()| charging(layer(Dedupe::leased(store.clone())), secs(50)).0);
    start(&here, "k", secs(1)).await;
    for app in [&here, &there] {
        for (deadline, waited) in [(secs(30), 5000), (secs(1), 975)] {
            let began = Instant::now();
            let reply =
                Context::current().with_deadline(deadline).scope(send(app, post("k"))).await;
            assert_eq!((&*reply.summary(), reply.header("retry-after")), ("409 in-progress", "1"));
            assert_eq!(began.elapsed().as_millis(), waited);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_one_key_leaves_room_for_other_keys() {
    let dedupe = Dedupe::leased(MemoryStore::new()).max_waiting(40).max_running(2).unwrap();
    let (app, runs) = charging(layer(dedupe), secs(3));
    let flood = tokio::spawn(join_all((0..500).map(|_| send(&app, post("hot")))));
    sleep(secs(1)).await;
    let other = start(&app, "other", secs(1)).await;
    assert_eq!(ask(&app, "third").await, "503 overloaded");
    assert_eq!(ask(&app, "other").await, "201 replayed");
    assert_eq!(other.await.unwrap().status, 201);
    let served = flood.await.unwrap().iter().filter(|reply| reply.status == 201).count();
    assert_eq!((served, runs.count()), (11, 2));
}

#[tokio::test(start_paused = true)]
async fn the_handler_outlives_its_caller_and_a_drain_waits_for_it() {
    let dedupe = Dedupe::leased(MemoryStore::new());
    let (app, runs) = charging(layer(dedupe.clone()), secs(52));
    let began = Instant::now();
    assert!(timeout(secs(1), ask(&app, "k")).await.is_err());
    dedupe.drain().await;
    assert_eq!(began.elapsed(), secs(52));
    assert_eq!((&*ask(&app, "k").await, runs.count()), ("201 replayed", 1));
}

#[tokio::test(start_paused = true)]
async fn the_handler_runs_under_its_own_limit_and_not_the_callers_deadline() {
    let (app, runs) = app(in_memory(), async |runs: State<Runs>| {
        runs.add();
        assert_eq!(Context::current().deadline(), Some(Instant::now() + secs(60)));
        std::future::pending::<()>().await;
    });
    let began = Instant::now();
    let reply = Context::current().with_deadline(secs(1)).scope(ask(&app, "k")).await;
    assert_eq!((&*reply, began.elapsed()), ("500 outcome-unknown", secs(60)));
    assert_eq!((&*ask(&app, "k").await, runs.count()), ("500 outcome-unknown", 1));
}

#[tokio::test(start_paused = true)]
async fn a_full_memory_store_refuses_new_keys_until_records_expire() {
    let store = MemoryStore::with_capacity(100, usize::MAX);
    let (app, runs) = charging(layer(Dedupe::leased(store.clone())), secs(0));
    for key in 1..=100 {
        assert_eq!(ask(&app, &key.to_string()).await, "201");
    }
    sleep(secs(86_399)).await;
    assert_eq!(
        [ask(&app, "101").await, ask(&app, "1").await],
        ["503 store-unavailable", "201 replayed"]
    );
    assert_eq!(runs.count(), 100);
    sleep(secs(12)).await;
    assert_eq!(store.len(), 0);
    assert_eq!(ask(&app, "101").await, "201");

    let (app, _) = charging(layer(Dedupe::leased(MemoryStore::with_capacity(100, 1))), secs(0));
    assert_eq!([ask(&app, "1").await, ask(&app, "2").await], ["201", "503 store-unavailable"]);
}

#[tokio::test(start_paused = true)]
async fn an_inbound_layer_on_either_side_leaves_the_key_to_a_retry() {
    let inbound = || tower_steady::InboundLayer::new(secs(30)).shed_above(1);
    let work = axum::Router::new().fallback(async || sleep(secs(2)).await);
    let outside = work.clone().layer(in_memory()).layer(inbound());
    for app in [outside, work.layer(inbound()).layer(in_memory())] {
        for (timeout, expected) in [("0", "200"), ("soon", "200"), ("100", "200 replayed")] {
            let hasty = head(timeout).header("request-timeout-ms", timeout);
            send(&app, hasty.body(Default::default()).unwrap()).await;
            // A handler that started has the only place until it ends.
            sleep(secs(2)).await;
            assert_eq!(ask(&app, timeout).await, expected, "{timeout}");
        }
        let running = start(&app, "first", secs(1)).await;
        assert_eq!(ask(&app, "shed").await, "503 overloaded");
        running.await.unwrap();
        assert_eq!(ask(&app, "shed").await, "200");
    }
}

#[tokio::test(start_paused = true)]
async fn services_that_share_a_store_each_run_the_same_request() {
    let store = MemoryStore::new();
    for name in ["billing", "shipping"] {
        let (app, _) = charging(named(Dedupe::leased(store.clone()), name), secs(0));
        assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["201", "201 replayed"]);
    }
}
