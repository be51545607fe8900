//! What our own client makes of the layer's answers.

use std::time::Duration;

use axum::{Router, body::Body};
use tower::{Layer, ServiceExt};
use tower_steady::{Outcome, OutcomeExt, Policy};
use tower_steady_dedupe::{Dedupe, MemoryStore};

use crate::support::*;

async fn call(app: &Router, attempt_timeout: Duration) -> (Outcome, u32) {
    let policy = Policy::new("api").deadline(secs(30)).attempt_timeout(attempt_timeout);
    let client = policy.dedupe_window(secs(3600)).build().unwrap().layer(app.clone());
    let result = client.oneshot(head("k").body(Body::from("amount=1")).unwrap()).await;
    (result.outcome(), result.report().attempts)
}

#[tokio::test(start_paused = true)]
async fn a_handler_slower_than_the_attempt_timeout_succeeds_once() {
    for wait in [secs(0), secs(5)] {
        let (app, runs) = charging(layer(Dedupe::leased(MemoryStore::new()).wait(wait)), secs(8));
        assert_eq!((call(&app, secs(1)).await.0, runs.count()), (Outcome::Succeeded, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_was_not_kept_is_still_a_success() {
    let (app, runs) = charging(in_memory().max_reply(0), secs(2));
    assert_eq!((call(&app, secs(1)).await.0, runs.count()), (Outcome::Succeeded, 1));
}

#[tokio::test(start_paused = true)]
async fn a_recorded_failure_is_unknown_and_a_refused_claim_is_not() {
    let (failing, _) = app(in_memory(), async || http::StatusCode::SERVICE_UNAVAILABLE);
    assert!(matches!(call(&failing, secs(1)).await, (Outcome::Unknown { .. }, 1)));
    let (full, _) = charging(layer(Dedupe::leased(MemoryStore::with_capacity(0, 0))), secs(0));
    assert_eq!(call(&full, secs(1)).await, (Outcome::Failed, 3));
}
