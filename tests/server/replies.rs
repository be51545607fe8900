//! What is recorded of a reply, and what a duplicate gets.

use std::convert::Infallible;

use axum::{body::Body, extract::State, response::AppendHeaders};
use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady_dedupe::{Dedupe, MemoryStore};
use tower_steady_server::dedupe::NotApplied;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_replay_has_every_header_but_cookies_and_those_of_one_hop() {
    const KEPT: [(&str, &str); 7] = [
        ("location", "/charges/1"),
        ("etag", "\"1\""),
        ("content-type", "text/csv"),
        ("content-encoding", "gzip"),
        ("cache-control", "no-store"),
        ("link", "<a>"),
        ("link", "<b>"),
    ];
    const DROPPED: [(&str, &str); 4] = [
        ("set-cookie", "csrf=secret"),
        ("connection", "close, X-Hop"),
        ("x-hop", "secret"),
        ("keep-alive", "secret"),
    ];
    let dedupe = Dedupe::leased(MemoryStore::new());
    let layer = layer(dedupe.clone());
    let handler = async || (StatusCode::CREATED, AppendHeaders(KEPT), AppendHeaders(DROPPED), ());
    let (app, _) = app(layer.clone(), handler);
    assert_eq!(send(&app, post("k")).await.header("set-cookie"), "csrf=secret");

    let replay = send(&app, post("k")).await;
    assert_eq!(replay.summary(), "201 replayed");
    let headers =
        replay.headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap()));
    let added = ["idempotent-replayed", "content-length"];
    assert_eq!(headers.filter(|(name, _)| !added.contains(name)).collect::<Vec<_>>(), KEPT);
    let record = dedupe.get(&layer.record_id("acme", &"k".parse().unwrap())).await.unwrap();
    assert!(!String::from_utf8_lossy(&record.unwrap().data).contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_binary_reply_is_replayed_with_its_trailers() {
    let (app, runs) = app(in_memory(), async |runs: State<Runs>| {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, runs.add().into())]);
        let chunks = [&b"a"[..], b"\xff\xfe\0", b"z"].map(|chunk| Frame::data(Bytes::from(chunk)));
        let frames = chunks.into_iter().chain([Frame::trailers(trailers)]).map(Ok::<_, Infallible>);
        Body::new(StreamBody::new(stream::iter(frames)))
    });
    for _ in 0..3 {
        let reply = send(&app, post("k")).await;
        assert_eq!(reply.body, b"a\xff\xfe\0z"[..]);
        assert_eq!(reply.trailers.unwrap()["etag"], "1");
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_midway_is_never_passed_off_as_whole() {
    let (app, runs) = app(in_memory(), async |runs: State<Runs>| {
        runs.add();
        Body::from_stream(stream::iter([Ok("half"), Err("lost")]))
    });
    for expected in ["500 handler-failed", "500 replayed handler-failed"] {
        let reply = send(&app, post("k")).await;
        assert_eq!((&*reply.summary(), reply.header("request-outcome")), (expected, "unknown"));
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reply_too_large_to_keep_goes_whole_to_its_first_caller() {
    for (chunks, duplicate) in [(32, "201 replayed"), (80, "201 replayed body-not-kept")] {
        let (app, runs) = app(in_memory(), async move |runs: State<Runs>| {
            runs.add();
            let chunks = (0..chunks).map(|byte| Ok::<_, Infallible>(vec![byte; 1 << 16]));
            let headers = [("location", "/1"), ("content-encoding", "gzip")];
            (StatusCode::CREATED, headers, Body::from_stream(stream::iter(chunks)))
        });
        let whole: Vec<u8> = (0..chunks).flat_map(|byte| [byte; 1 << 16]).collect();
        assert!(send(&app, post("k")).await.body == whole);
        let reply = send(&app, post("k")).await;
        assert_eq!((&*reply.summary(), reply.header("location")), (duplicate, "/1"));
        if reply.body != whole {
            assert_eq!(
                (reply.json()["status"].as_u64(), reply.header("content-encoding")),
                (Some(201), "")
            );
        }
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn leased_refusals_and_failures_are_replayed_and_say_not_to_retry() {
    for (status, outcome) in
        [(400, ""), (402, ""), (409, "failed"), (429, ""), (500, "unknown"), (503, "unknown")]
    {
        let (app, runs) = app(in_memory(), async move |runs: State<Runs>| {
            runs.add();
            (StatusCode::from_u16(status).unwrap(), "no")
        });
        assert_eq!(ask(&app, "k").await, status.to_string());
        let replay = send(&app, post("k")).await;
        assert_eq!(replay.summary(), format!("{status} replayed"));
        assert_eq!(replay.header("request-outcome"), outcome);
        assert_eq!(
            [replay.header("should-retry"), replay.header("stripe-should-retry")],
            ["false"; 2]
        );
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_handlers_own_not_applied_frees_a_leased_key() {
    let (app, runs) = app(in_memory(), async |runs: State<Runs>| match runs.add() {
        1 => Err((StatusCode::SERVICE_UNAVAILABLE, NotApplied, "try later")),
        2 => Ok((StatusCode::CREATED, [("x", "")])),
        _ => Ok((StatusCode::BAD_GATEWAY, [("request-outcome", "not-sent")])),
    });
    let first = send(&app, post("k")).await;
    assert_eq!((first.header("request-outcome"), first.header("should-retry")), ("failed", ""));
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["201", "201 replayed"]);

    assert_eq!(send(&app, post("passed-on")).await.header("request-outcome"), "unknown");
    assert_eq!(ask(&app, "passed-on").await, "502 replayed");
    assert_eq!(runs.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn not_applied_is_not_believed_after_an_unkeyed_call() {
    let (app, mails) = app(in_memory(), async |mails: State<Runs>| {
        send_mail(&mails).await;
        (StatusCode::SERVICE_UNAVAILABLE, NotApplied, ())
    });
    assert_eq!([ask(&app, "k").await, ask(&app, "k").await], ["503", "500 outcome-unknown"]);
    assert_eq!(mails.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_route_that_has_moved_can_leave_its_key_to_the_new_one() {
    let moved = axum::routing::post((NotApplied, axum::response::Redirect::permanent("/charges")));
    let app = axum::Router::new().route("/old", moved).fallback(()).layer(in_memory());
    assert_eq!(send(&app, head("k").uri("/old").body(Body::empty()).unwrap()).await.status, 308);
    assert_eq!(ask(&app, "k").await, "200");
}

#[tokio::test(start_paused = true)]
async fn a_leased_panic_is_never_run_again() {
    let (app, runs) = app(in_memory(), async |runs: State<Runs>| assert_eq!(runs.add(), 0));
    for _ in 0..3 {
        let reply = send(&app, post("k")).await;
        assert_eq!(reply.summary(), "500 outcome-unknown");
        assert_eq!(
            (reply.header("request-outcome"), reply.header("should-retry")),
            ("unknown", "false")
        );
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_inner_error_reaches_its_caller_and_is_recorded_as_a_failure() {
    let service = in_memory().layer(service_fn(async |_| Err::<Response<Body>, _>("broken")));
    assert_eq!(service.clone().oneshot(post("k")).await.unwrap_err(), "broken");
    let replay = Reply::read(service.oneshot(post("k")).await.unwrap()).await;
    assert_eq!(replay.summary(), "500 replayed handler-failed");
}
