//! Collecting a response inside its attempt, for gRPC and for plain HTTP.

use std::iter;

use axum::{Router, routing::any};
use http_body_util::BodyExt;
use hyper_util::{client::legacy, rt::TokioExecutor};
use tonic::Code;
use tower::{Layer, ServiceExt};
use tower_steady::{
    Outcome, OutcomeExt, Policy, Stop,
    http::{Body, Route},
};
use tower_steady_test::{Fault, Proxy};

use crate::support::*;

#[tokio::test]
async fn a_status_in_trailers_is_retried_and_earlier_messages_are_not_delivered() {
    let script = Script::new([fail_after(0, Code::Unavailable), fail_after(1, Code::Unavailable)]);
    let reply = script.client(policy().collect_up_to(1024)).call(PUT).await;
    assert_eq!(summary(&reply), (Outcome::Succeeded, 3, None));
    assert_eq!(reply.unwrap().into_inner(), "an entry of 20 bytes");
}

#[tokio::test]
async fn the_last_attempt_is_delivered_whole_with_its_report() {
    let script = Script::new(iter::repeat_n(fail_after(2, Code::Unavailable), 3));
    let (messages, status) = script.client(policy().collect_up_to(1024)).until_error(PUT).await;
    assert_eq!((messages.join(" "), status.code()), ("m1 m2".into(), Code::Unavailable));
    assert_eq!(summary(&status), (UNKNOWN, 3, Some(Stop::Attempts)));
}

#[tokio::test]
async fn a_stream_past_the_limit_or_on_a_route_without_one_is_handed_over() {
    let mut uncollected = Route::new("/test.Ledger/");
    uncollected.collect_up_to = Some(0);
    let policy = || Policy::new("ledger").deadline(ms(400));
    for policy in [policy().collect_up_to(20), policy().collect_up_to(1024).route(uncollected)] {
        let client = Script::new([Step::HangAfter(5)]).client(policy);
        let (messages, status) = client.until_error(SEND).await;
        assert_eq!((messages.len(), status.code()), (5, Code::DeadlineExceeded));
    }
}

#[tokio::test]
async fn a_stalled_or_cut_reply_is_retried() {
    let script = Script::new([Step::HangAfter(1)]);
    let proxy = Proxy::to_service(Script::new([]).routes(), [Fault::CutBody]);
    let policy = || policy().collect_up_to(1024).attempt_timeout(ms(300));
    for client in [script.client(policy()), Client::new(policy(), proxy.address())] {
        assert_eq!(summary(&client.call(GET).await), (Outcome::Succeeded, 2, None));
    }
}

#[tokio::test]
async fn an_http_body_cut_short_is_retried_only_where_that_is_safe() {
    for (method, limit, attempts) in [("GET", 1000, 2), ("GET", 10, 1), ("POST", 1000, 1)] {
        let pages = Router::new().fallback(any(async || "x".repeat(100)));
        let proxy = Proxy::to_service(pages, [Fault::CutBody]);
        let stack = Policy::new("pages").collect_up_to(limit).build().unwrap();
        let client = stack.layer(legacy::Client::builder(TokioExecutor::new()).build_http());
        let request = http::Request::builder().method(method).uri(proxy.url("/"));
        let response = client.oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!((response.outcome(), proxy.seen().len()), (Outcome::Succeeded, attempts));
        let length = response.into_body().collect().await.map(|body| body.to_bytes().len());
        assert_eq!(length.ok(), (attempts == 2).then_some(100));
    }
}

#[tokio::test]
async fn a_cut_body_does_not_turn_a_classifiers_failure_into_a_success() {
    let pages = Router::new().fallback(any(async || ([("job", "lost")], "x".repeat(100))));
    let proxy = Proxy::to_service(pages, [Fault::CutBody]);
    let lost = tower_steady::http::Classifier::new(|reply| {
        reply.ok()?.headers.contains_key("job").then(tower_steady::Verdict::unknown)
    });
    let stack = Policy::new("pages").collect_up_to(1000).classifier(lost).build().unwrap();
    let client = stack.layer(legacy::Client::builder(TokioExecutor::new()).build_http());
    let request = http::Request::post(proxy.url("/")).body(Body::empty()).unwrap();
    assert_eq!(client.oneshot(request).await.outcome(), UNKNOWN);
}
