//! Leased mode when an owner or its store goes away.

use std::time::Duration;

use axum::{Router, body::Body};
use futures_util::TryStreamExt;
use http::Response;
use tokio::time::sleep;
use tower_steady_dedupe::{Dedupe, Listing, MemoryStore};
use tower_steady_server::dedupe::{DedupeLayer, Resolution};

use crate::support::*;

/// An instance that takes `work`, and whose link to the store can be cut.
fn owner(store: &MemoryStore, work: Duration) -> (Router, Runs, Flaky) {
    let link = Flaky::to(store);
    let (app, runs) = charging(layer(Dedupe::leased(link.clone())), work);
    (app, runs, link)
}

fn peer(store: &MemoryStore) -> Dedupe {
    Dedupe::leased(store.clone()).wait(Duration::ZERO)
}

/// A store in which the owner of the key `k` was cut off 31 s ago, mid-work.
pub(crate) async fn after_a_crash() -> (MemoryStore, Flaky) {
    let store = MemoryStore::new();
    let (app, _, link) = owner(&store, secs(2));
    start(&app, "k", secs(1)).await;
    link.set(Link::Down);
    sleep(secs(30)).await;
    (store, link)
}

async fn status(layer: &DedupeLayer, key: &str) -> String {
    let request = head(key).method("GET").body(Body::empty()).unwrap();
    String::from_utf8(send(&layer.status_route(), request).await.body.into()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_crash_is_in_progress_for_its_lease_and_then_unknown_for_good() {
    let store = MemoryStore::new();
    let (first, _, link) = owner(&store, secs(2));
    let (second, runs) = charging(layer(peer(&store)), secs(0));
    start(&first, "k", secs(1)).await;
    link.set(Link::Down);
    for (pause, expected) in [(9, "409 in-progress"), (21, "500 outcome-unknown")] {
        sleep(secs(pause)).await;
        assert_eq!(ask(&second, "k").await, expected);
    }
    tokio::time::advance(secs(30 * 86_400)).await;
    sleep(secs(30)).await;
    assert_eq!((&*ask(&second, "k").await, runs.count()), ("500 outcome-unknown", 0));
}

#[tokio::test(start_paused = true)]
async fn a_lease_is_renewed_while_the_handler_runs() {
    let store = MemoryStore::new();
    let (first, _) = charging(layer(peer(&store).lease(secs(10)).unwrap()), secs(25));
    let (second, runs) = charging(layer(peer(&store).rerun_abandoned()), secs(0));
    let running = start(&first, "k", secs(0)).await;
    for _ in 0..24 {
        sleep(secs(1)).await;
        assert_eq!(ask(&second, "k").await, "409 in-progress");
    }
    assert_eq!((running.await.unwrap().status, runs.count()), (201, 0));
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_was_slow_to_be_granted_is_renewed_in_time() {
    let store = MemoryStore::new();
    let link = Flaky::to(&store);
    link.set(Link::SlowClaims(millis(2500)));
    let (first, _) = charging(layer(Dedupe::leased(link).lease(secs(3)).unwrap()), secs(5));
    start(&first, "k", millis(3200)).await;
    assert_eq!(ask(&charging(layer(peer(&store)), secs(0)).0, "k").await, "409 in-progress");
}

#[tokio::test(start_paused = true)]
async fn a_chosen_rerun_happens_once_and_fences_off_the_first_owner() {
    let (store, link) = after_a_crash().await;
    let (second, runs) = charging(layer(peer(&store).rerun_abandoned()), secs(0));
    ask(&second, "another key").await;
    assert_eq!(send(&second, typed("k", "text/plain", "other")).await.status, 422);
    assert_eq!(send(&second, post("k")).await.body, "2");
    link.set(Link::Up);
    sleep(secs(1)).await;
    assert_eq!((send(&second, post("k")).await.body, runs.count()), ("2".into(), 2));
}

#[tokio::test(start_paused = true)]
async fn a_takeover_from_a_stale_read_replays_the_first_owners_result() {
    let (store, link) = after_a_crash().await;
    let slow = Flaky::to(&store);
    slow.set(Link::SlowSwaps(secs(2)));
    let (second, runs) = charging(layer(Dedupe::leased(slow).rerun_abandoned()), secs(0));
    let duplicate = start(&second, "k", secs(1)).await;
    link.set(Link::Up);
    assert_eq!((&*duplicate.await.unwrap().summary(), runs.count()), ("201 replayed", 0));
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_callback_decides_what_a_crash_meant() {
    let found =
        || Resolution::Finished(Response::builder().status(202).body("found".into()).unwrap());
    let cases: [(fn() -> Resolution, _, _); 3] = [
        (found, ["202", "202 replayed"], 0),
        (|| Resolution::NotApplied, ["201", "201 replayed"], 1),
        (|| Resolution::Unknown, ["500 outcome-unknown"; 2], 0),
    ];
    for (verdict, expected, reruns) in cases {
        let (store, _link) = after_a_crash().await;
        let layer = layer(peer(&store)).reconcile(move |id, request| async move {
            assert_eq!((id.key().as_str(), request.uri().path()), ("k", "/charges"));
            verdict()
        });
        let (second, runs) = charging(layer, secs(0));
        assert_eq!([ask(&second, "k").await, ask(&second, "k").await], expected);
        assert_eq!(runs.count(), reruns);
        assert_eq!(ask(&second, "never crashed").await, "201");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reconcile_callback_that_panics_leaves_the_record_to_be_reconciled() {
    let (store, _link) = after_a_crash().await;
    let layer = layer(peer(&store)).reconcile(async |_, _| panic!("no answer"));
    assert_eq!(ask(&charging(layer.clone(), secs(0)).0, "k").await, "500 outcome-unknown");
    let layer = layer.reconcile(async |_, _| Resolution::NotApplied);
    assert_eq!(ask(&charging(layer, secs(0)).0, "k").await, "201");
}

#[tokio::test(start_paused = true)]
async fn an_operator_lists_and_resolves_what_is_unknown() {
    let applied = Resolution::Finished(Response::new("by hand".into()));
    for (finding, expected) in [(applied, "200 replayed"), (Resolution::NotApplied, "201")] {
        let (store, _link) = after_a_crash().await;
        let layer = layer(peer(&store));
        let (app, _) = charging(layer.clone(), secs(1));
        let running = start(&app, "running", millis(1)).await;
        let mut unresolved: Vec<_> = layer.list(Listing::Unresolved).try_collect().await.unwrap();
        unresolved.sort_by_key(|(_, record)| record.is_abandoned());
        let [(live, _), (crashed, _)] = &unresolved[..] else { panic!("{unresolved:?}") };
        assert_eq!((crashed.scope(), crashed.key().as_str()), (&b"acme"[..], "k"));

        assert!(!layer.resolve(live, Resolution::NotApplied).await.unwrap());
        running.await.unwrap();
        assert!(!layer.resolve(live, Resolution::NotApplied).await.unwrap());
        assert!(layer.resolve(crashed, finding).await.unwrap());
        assert_eq!(ask(&app, "k").await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_resolved_grpc_reply_ends_with_its_status() {
    let (store, _link) = after_a_crash().await;
    let layer = layer(peer(&store));
    let reply =
        Response::builder().header("content-type", "application/grpc").body(vec![0; 5].into());
    let id = layer.record_id("acme", &"k".parse().unwrap());
    assert!(layer.resolve(&id, Resolution::Finished(reply.unwrap())).await.unwrap());
    let replay = send(&charging(layer, secs(0)).0, post("k")).await;
    assert_eq!(replay.trailers.unwrap()["grpc-status"], "0");
}

#[tokio::test(start_paused = true)]
async fn the_status_route_tells_a_tenant_what_became_of_its_key() {
    let (store, _link) = after_a_crash().await;
    let layer = layer(peer(&store));
    assert_eq!(status(&layer, "k").await, r#"{"state":"unknown"}"#);
    assert_eq!(status(&layer, "new").await, r#"{"state":"absent"}"#);
    let running = start(&charging(layer.clone(), secs(2)).0, "new", secs(1)).await;
    assert_eq!(status(&layer, "new").await, r#"{"state":"running"}"#);
    running.await.unwrap();
    assert_eq!(status(&layer, "new").await, r#"{"state":"succeeded","status":201}"#);

    let mut other_tenant = post("new");
    other_tenant.headers_mut().insert("tenant", 2.into());
    let reply = send(&layer.status_route(), other_tenant).await;
    assert_eq!(
        (reply.json()["state"].as_str(), reply.header("cache-control")),
        (Some("absent"), "no-store")
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_runs_while_the_claim_cannot_be_written() {
    for fault in [Link::Down, Link::Hangs, Link::LosesReplies] {
        let (app, runs, link) = owner(&MemoryStore::new(), secs(0));
        link.set(fault);
        let reply = send(&app, post("k")).await;
        assert_eq!(
            (&*reply.summary(), reply.header("request-outcome")),
            ("503 store-unavailable", "unknown")
        );
        assert_eq!(runs.count(), 0);
        link.set(Link::Up);
        assert_eq!(ask(&app, "k").await, "201", "after {fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_that_cannot_be_saved_is_returned_and_saved_later() {
    let store = MemoryStore::new();
    let (app, runs, link) = owner(&store, secs(2));
    let running = start(&app, "k", secs(1)).await;
    link.set(Link::Down);
    assert_eq!(running.await.unwrap().summary(), "201");
    sleep(secs(600)).await;
    assert_eq!(ask(&charging(layer(peer(&store)), secs(0)).0, "k").await, "500 outcome-unknown");
    link.set(Link::Up);
    assert_eq!((&*ask(&app, "k").await, runs.count()), ("500 outcome-unknown", 1));
    sleep(secs(1)).await;
    assert_eq!((&*ask(&app, "k").await, runs.count()), ("201 replayed", 1));
}

#[tokio::test(start_paused = true)]
async fn the_longest_settings_never_expire_and_empty_ones_are_refused() {
    let new = || Dedupe::leased(MemoryStore::new());
    let longest = new().lease(Duration::MAX).and_then(|dedupe| dedupe.work_limit(Duration::MAX));
    let longest = longest.unwrap().store_timeout(Duration::MAX).unwrap().wait(Duration::MAX);
    let (app, _) = charging(layer(longest).retention(Duration::MAX).unwrap(), secs(100));
    start(&app, "k", secs(1)).await;
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["201 replayed"; 2]);

    let refused = [
        new().lease(Duration::ZERO).map(drop),
        new().work_limit(Duration::ZERO).map(drop),
        new().store_timeout(Duration::ZERO).map(drop),
        new().max_running(0).map(drop),
        in_memory().retention(Duration::ZERO).map(drop),
    ];
    let settings = refused.map(|refused| refused.unwrap_err().setting());
    assert_eq!(settings, ["lease", "work_limit", "store_timeout", "max_running", "retention"]);
}

#[tokio::test(start_paused = true)]
async fn only_a_success_or_a_lasting_refusal_resolves_a_crash() {
    for (code, resolved) in [
        (201, true),
        (402, true),
        (302, false),
        (307, false),
        (429, false),
        (500, false),
        (503, false),
    ] {
        let found =
            move || Resolution::Finished(Response::builder().status(code).body("".into()).unwrap());
        let expected =
            if resolved { format!("{code} replayed") } else { "500 outcome-unknown".into() };
        for by_callback in [false, true] {
            let (store, _link) = after_a_crash().await;
            let layer = layer(peer(&store));
            if by_callback {
                let reconciling = layer.clone().reconcile(move |_, _| async move { found() });
                ask(&charging(reconciling, secs(0)).0, "k").await;
            } else {
                let id = layer.record_id("acme", &"k".parse().unwrap());
                assert_eq!(layer.resolve(&id, found()).await.unwrap(), resolved, "{code}");
            }
            assert_eq!(ask(&charging(layer, secs(0)).0, "k").await, expected, "{by_callback}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_rerun_that_is_refused_for_now_leaves_the_first_run_in_doubt() {
    let (store, _link) = after_a_crash().await;
    let rerunning = layer(peer(&store).rerun_abandoned());
    let (limited, _) = app(rerunning.clone(), async || http::StatusCode::TOO_MANY_REQUESTS);
    let reply = send(&limited, post("k")).await;
    assert_eq!((&*reply.summary(), reply.header("request-outcome")), ("429", "unknown"));
    assert_eq!(ask(&charging(rerunning, secs(0)).0, "k").await, "201");
}
