//! The layer says `failed`, `refused` or `succeeded`, or frees a key, only on evidence.

use std::io;

use axum::{
    Json, Router,
    body::Body,
    extract::{Request, State, rejection::JsonRejection},
    response::IntoResponse,
};
use http::{Response, StatusCode};
use sqlx::SqliteConnection;
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, service_fn};
use tower_http::timeout::TimeoutLayer;
use tower_steady::{Classifier, Policy, ProxyLayer, Verdict};
use tower_steady_dedupe::{Dedupe, Ending, Fingerprint, Finished, Intent, MemoryStore};
use tower_steady_server::dedupe::{DedupeLayer, KeyRule, NotApplied, Resolution, Tx};

use crate::{
    databases::{Database, Sqlite},
    leases::after_a_crash,
    support::*,
};

async fn state<C: Send + 'static>(layer: &DedupeLayer<C>, key: &str) -> serde_json::Value {
    send(&layer.status_route(), post(key)).await.json()["state"].take()
}

async fn times_out_after_its_effect<C: Send + 'static>(layer: DedupeLayer<C>) {
    let (slow, runs) = charging(in_memory().keys(|_| KeyRule::Ignored), secs(60));
    let timeout = TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, millis(20));
    let app = slow.layer(timeout).layer(layer.clone());
    for expected in ["408", "408 replayed"] {
        let reply = send(&app, post("k")).await;
        assert_eq!((&*reply.summary(), reply.header("request-outcome")), (expected, "unknown"));
    }
    assert_eq!((runs.count(), state(&layer, "k").await), (1, "unknown".into()));
}

#[tokio::test]
async fn an_inner_timeout_is_unknown_and_is_not_run_again() {
    let database = Sqlite::new().await;
    times_out_after_its_effect(layer(database.instance().await)).await;
    times_out_after_its_effect(in_memory()).await;
}

#[tokio::test]
async fn every_redirect_commits_and_only_see_other_says_that_the_write_is_done() {
    let database = Sqlite::new().await;
    let layer = layer(database.instance().await);
    for code in [300, 302, 303, 304, 305] {
        let (app, _) = app(layer.clone(), async move |mut tx: Tx<SqliteConnection>| {
            Sqlite::write(&mut tx, code.into()).await;
            StatusCode::from_u16(code).unwrap()
        });
        let key = code.to_string();
        assert_eq!(ask(&app, &key).await, key);
        assert_eq!(ask(&app, &key).await, format!("{code} replayed"));
        assert_eq!(state(&layer, &key).await, if code == 303 { "succeeded" } else { "unknown" });
    }
    assert_eq!(database.rows().await, [300, 302, 303, 304, 305]);
}

#[tokio::test(start_paused = true)]
async fn the_status_route_doubts_a_record_whose_reply_proves_nothing() {
    let dedupe = Dedupe::leased(MemoryStore::new());
    let layer = layer(dedupe.clone());
    // As version 0.1 recorded them.
    for (code, ending) in [(302_u16, Ending::Success), (408, Ending::Refusal)] {
        let id = layer.record_id("acme", &code.to_string().parse().unwrap());
        let data = [[1, 0], code.to_be_bytes(), [0, 0]].concat().into();
        let intent = Intent::new(id, Fingerprint::default(), secs(60));
        dedupe.run(intent, move |_| async move { Finished { ending, data, value: () } }).await;
        assert_eq!(state(&layer, &code.to_string()).await, "unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_looks_like_a_frameworks_rejection_does_not_free_the_key() {
    let replies: [fn() -> Response<Body>; 6] = [
        || (StatusCode::INTERNAL_SERVER_ERROR, "Invalid URL: no base").into_response(),
        || (StatusCode::BAD_REQUEST, "Invalid URL: empty host").into_response(),
        || {
            (StatusCode::UNPROCESSABLE_ENTITY, "Failed to deserialize the JSON body")
                .into_response()
        },
        || StatusCode::METHOD_NOT_ALLOWED.into_response(),
        || StatusCode::NOT_FOUND.into_response(),
        || tonic::Status::unimplemented("").into_http(),
    ];
    for reply in replies {
        let effects = Runs::default();
        let handler = async move |effects: State<Runs>| {
            effects.add();
            reply()
        };
        let app = Router::new().fallback(handler).with_state(effects.clone()).layer(in_memory());
        for _ in 0..3 {
            assert_ne!(send(&app, post("k")).await.header("request-outcome"), "failed");
        }
        assert_eq!(effects.count(), 1, "{:?}", reply());
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_marked_not_applied_leaves_the_key_to_a_corrected_request() {
    let (app, _) = app(in_memory(), async |amount: Result<Json<u8>, JsonRejection>| {
        amount.map_err(|rejection| (NotApplied, rejection))
    });
    for (body, expected) in [("x", "400"), ("5", "200"), ("5", "200 replayed")] {
        assert_eq!(send(&app, typed("k", "application/json", body)).await.summary(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn failing_to_take_a_transaction_says_nothing_of_earlier_effects() {
    let (app, effects) = app(in_memory(), async |effects: State<Runs>, request: Request| {
        effects.add();
        let (head, _) = request.into_parts();
        Tx::<SqliteConnection>::take(&head.extensions).await.map(drop)
    });
    ask(&app, "k").await;
    assert_eq!((&*ask(&app, "k").await, effects.count()), ("500 replayed handler-failed", 1));
}

#[tokio::test(start_paused = true)]
async fn a_childs_not_applied_status_does_not_free_its_parents_key() {
    let (app, effects) = app(in_memory(), async |effects: State<Runs>| {
        effects.add();
        let sent = NotApplied::status(tonic::Status::unavailable("later")).into_http::<Body>();
        tonic::Status::from_header_map(sent.headers()).unwrap().into_http::<Body>()
    });
    for _ in 0..2 {
        let reply = send(&app, typed("k", "application/grpc", "")).await;
        assert_eq!(reply.header("request-outcome"), "unknown");
    }
    assert_eq!(effects.count(), 1);
}

#[tokio::test]
async fn a_handler_that_started_and_failed_is_unknown_though_it_was_rolled_back() {
    let database = Sqlite::new().await;
    let handler = async |runs: State<Runs>, _: Tx<SqliteConnection>| match runs.add() {
        1 => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        2 => panic!("after an effect elsewhere"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, NotApplied, ()).into_response(),
    };
    let (app, _) = app(layer(database.instance().await), handler);
    for expected in ["unknown", "unknown", "failed"] {
        assert_eq!(send(&app, post("k")).await.header("request-outcome"), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_given_without_reading_the_store_is_unknown() {
    let store = Flaky::to(&MemoryStore::new());
    let dedupe = Dedupe::leased(store.clone()).max_running(1).unwrap().max_waiting(0);
    let (app, _) = charging(layer(dedupe), secs(1));
    assert_eq!(ask(&app, "k").await, "201");

    let cut = Body::from_stream(futures_util::stream::iter([Err::<&str, _>("reset")]));
    let mut replies = vec![send(&app, head("k").body(cut).unwrap()).await];
    let busy = start(&app, "other", millis(1)).await;
    replies.push(send(&app, post("k")).await);
    busy.await.unwrap();
    store.set(Link::Down);
    replies.push(send(&app, post("k")).await);
    let answers = replies.iter().map(|r| (r.header("steady-problem"), r.header("request-outcome")));
    assert_eq!(
        answers.collect::<Vec<_>>(),
        ["unreadable-request", "overloaded", "store-unavailable"].map(|name| (name, "unknown"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_reruns_refusal_is_unknown_unless_the_first_run_is_known_to_have_had_no_effect() {
    for (reconciled, outcome, expected) in
        [(false, "unknown", "unknown"), (true, "failed", "refused")]
    {
        let (store, _link) = after_a_crash().await;
        let mut layer = layer(Dedupe::leased(store).rerun_abandoned());
        if reconciled {
            layer = layer.reconcile(async |_, _| Resolution::NotApplied);
        }
        let (app, _) = app(layer.clone(), async || (StatusCode::CONFLICT, "it exists already"));
        assert_eq!(send(&app, post("k")).await.header("request-outcome"), outcome);
        assert_eq!(state(&layer, "k").await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_client_stream_may_have_applied_its_first_messages() {
    let refuse = async || tonic::Status::out_of_range("message too large").into_http::<Body>();
    let (app, _) = app(in_memory(), refuse);
    for (key, messages, outcome) in [("one", 1, ""), ("three", 3, "unknown")] {
        let call = typed(key, "application/grpc", "\0\0\0\0\x01x".repeat(messages));
        assert_eq!(send(&app, call).await.header("request-outcome"), outcome);
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxied_request_that_had_no_effect_and_may_pass_leaves_its_key_free() {
    for (first, retried) in [
        (None, "201"),
        (Some(429), "201"),
        (Some(401), "201"),
        (Some(402), "402 replayed"),
        (Some(503), "503 replayed"),
    ] {
        let calls = Runs::default();
        let upstream = service_fn(move |_| {
            let status = if calls.add() == 1 { first } else { Some(201) };
            async move {
                sleep(millis(1)).await;
                let status = status.ok_or(io::Error::from(io::ErrorKind::ConnectionRefused))?;
                Ok::<_, io::Error>(Response::builder().status(status).body(Body::empty()).unwrap())
            }
        });
        let unsent = Classifier::new(|reply| reply.err().map(|_| Verdict::not_sent()));
        let stack = Policy::new("upstream").max_attempts(1).classifier(unsent).build().unwrap();
        let proxy =
            ServiceBuilder::new().layer(ProxyLayer::default()).service(stack.layer(upstream));
        let gateway = in_memory().layer(proxy);
        assert_eq!(send(&gateway, post("k")).await.status, first.unwrap_or(502));
        assert_eq!(send(&gateway, post("k")).await.summary(), retried, "after {first:?}");
    }
}
