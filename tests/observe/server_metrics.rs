//! A server's counters, in a scrape and on its engine's handle.

use std::collections::BTreeMap;

use axum::{Router, body::Body};
use http::Request;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_steady::{
    Scope,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};

use crate::support::{ms, recorder, scrape};

#[tokio::test(start_paused = true)]
async fn each_keyed_request_is_counted_once_under_its_result() {
    let recorder = recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let dedupe = Dedupe::leased(MemoryStore::new()).max_running(1).unwrap();
    // The body is how many milliseconds the work takes.
    let server = Router::new()
        .fallback(async |work: String| sleep(ms(work.parse().unwrap_or(0))).await)
        .layer(DedupeLayer::new(dedupe.clone(), "requests", Scope::single_tenant()));
    let send = async |method: &str, key: &str, work: u64| {
        let request = Request::builder().method(method).header("idempotency-key", key);
        let response = server.clone().oneshot(request.body(Body::from(work.to_string())).unwrap());
        response.await.unwrap().status().as_u16()
    };

    for (work, status) in [(0, 200), (0, 200), (0, 200), (1, 422)] {
        assert_eq!(send("POST", "quick", work).await, status);
    }
    // Its caller leaves, and it is counted when it ends.
    timeout(ms(10), send("POST", "slow", 8_000)).await.unwrap_err();
    assert_eq!(send("POST", "other", 0).await, 503);
    assert_eq!(send("POST", "slow", 8_000).await, 409);
    assert_eq!(send("POST", "slow", 8_000).await, 200);
    assert_eq!(send("POST", "endless", 100_000).await, 500);
    // Neither of these reaches the engine.
    assert_eq!((send("GET", "quick", 0).await, send("POST", "", 0).await), (200, 400));

    let totals = BTreeMap::from([
        ("ran", 2),
        ("replayed", 3),
        ("mismatch", 1),
        ("in-progress", 1),
        ("overloaded", 1),
        ("unknown", 1),
        ("aborted", 0),
        ("expired", 0),
        ("unavailable", 0),
    ]);
    assert_eq!(dedupe.totals(), totals);
    let series = totals.into_iter().map(|(result, total)| {
        (
            format!(
                "steady_dedupe_total{{dependency=\"self\",layer=\"requests\",result=\"{result}\"}}"
            ),
            total,
        )
    });
    let mut scraped = scrape(&recorder);
    scraped.retain(|name, _| !name.starts_with("steady_unresolved"));
    assert_eq!(scraped, series.collect());
}
