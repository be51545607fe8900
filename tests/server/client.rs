//! What our own client makes of the layer's answers.

use std::time::Duration;

use axum::{Router, body::Body, extract::State};
use http::StatusCode;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use tower_steady::{
    Outcome, OutcomeExt, Policy,
    journal::{read_status, status_request},
    server::KeyRule,
};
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
async fn a_recorded_failure_is_not_retried_and_a_refused_claim_is() {
    let (failing, _) = app(in_memory(), async || StatusCode::SERVICE_UNAVAILABLE);
    assert!(matches!(call(&failing, secs(1)).await, (Outcome::Unknown { .. }, 1)));
    let (full, _) = charging(layer(Dedupe::leased(MemoryStore::with_capacity(0, 0))), secs(0));
    assert!(matches!(call(&full, secs(1)).await, (Outcome::Unknown { .. }, 3)));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_is_in_doubt_is_never_recorded_as_one() {
    let (flaky, _) = app(in_memory().keys(|_| KeyRule::Ignored), async |runs: State<Runs>| {
        if runs.add() == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::FORBIDDEN }
    });
    let policy = Policy::new("child").dedupe_window(secs(3600));
    let child = policy.build().unwrap().layer(flaky);
    let forwards = move || async move { child.oneshot(post("c")).await.unwrap().map(Body::new) };
    let admits = async || (StatusCode::FORBIDDEN, [("request-outcome", "unknown")]);

    let layers = [in_memory(), in_memory()];
    let apps = [app(layers[0].clone(), forwards).0, app(layers[1].clone(), admits).0];
    for (app, layer) in apps.iter().zip(layers) {
        for expected in ["403", "403 replayed"] {
            let reply = send(app, post("k")).await;
            assert_eq!((&*reply.summary(), reply.header("request-outcome")), (expected, "unknown"));
        }
        assert_eq!(send(&layer.status_route(), post("k")).await.json()["state"], "unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_after_a_childs_write_never_says_that_nothing_was_done() {
    for refusal in [StatusCode::PAYMENT_REQUIRED, StatusCode::TOO_MANY_REQUESTS] {
        let layer = in_memory();
        let (app, mails) = app(layer.clone(), async move |mails: State<Runs>| {
            send_mail(&mails).await;
            refusal
        });
        for _ in 0..2 {
            assert_eq!(call(&app, secs(1)).await.0.as_str(), "unknown", "{refusal}");
        }
        assert_eq!(send(&layer.status_route(), post("k")).await.json()["state"], "unknown");
        assert_eq!(mails.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_refusal_after_a_childs_write_has_its_doubt_beside_its_status() {
    let (app, _) = app(in_memory(), async |mails: State<Runs>| {
        send_mail(&mails).await;
        let status = [("grpc-status".parse().unwrap(), 9.into())].into_iter().collect();
        let body = Body::empty().with_trailers(async { Some(Ok(status)) });
        ([("content-type", "application/grpc")], Body::new(body))
    });
    for _ in 0..2 {
        let trailers = send(&app, typed("k", "application/grpc", "")).await.trailers.unwrap();
        assert_eq!(trailers["request-outcome"], "unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancellation_is_not_recorded_as_a_refusal() {
    let layer = in_memory();
    let (app, _) = app(layer.clone(), async || StatusCode::from_u16(499).unwrap());
    assert_eq!(ask(&app, "k").await, "499");
    assert_eq!(send(&layer.status_route(), post("k")).await.json()["state"], "unknown");
}

#[tokio::test(start_paused = true)]
async fn a_childs_rejection_does_not_free_its_parents_key() {
    let child = Router::new().fallback(async |_: axum::Json<u8>| ());
    let child = Policy::new("child").build().unwrap().layer(child);
    let forwards = move || async move { child.oneshot(post("c")).await.unwrap().map(Body::new) };
    let (app, _) = app(in_memory(), forwards);
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["415", "415 replayed"]);
}

#[tokio::test(start_paused = true)]
async fn the_status_of_another_request_under_the_key_resolves_nothing() {
    let layer = in_memory();
    let (app, _) = charging(layer.clone(), secs(0));
    assert_eq!(send(&app, typed("k", "text/plain", "5")).await.status, 201);
    let ask_about = async |amount: &str| {
        let request = head("k").header("content-type", "text/plain").body(amount).unwrap();
        let question = status_request(request, "/status".parse().unwrap());
        let told = send(&layer.status_route(), question.map(Body::new)).await;
        (told.json()["state"].take(), read_status(&told.body).as_str())
    };
    assert_eq!(ask_about("5").await, ("succeeded".into(), "succeeded"));
    assert_eq!(ask_about("7").await, ("mismatch".into(), "unknown"));
    assert!(read_status(&send(&layer.status_route(), post("k")).await.body).is_unknown());
}
