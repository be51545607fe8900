//! The spans that reach an OpenTelemetry exporter.

use axum::Router;
use http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use itertools::Itertools;
use opentelemetry::trace::{SpanId, Status};
use opentelemetry_sdk::trace::SpanData;
use tokio::time::timeout;
use tower::{Layer, ServiceExt};
use tower_steady::{
    IdempotencyKey, InboundLayer, Scope,
    dedupe::{Dedupe, MemoryStore},
    http::Body,
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, Reply};

use crate::support::{HANG, Tracing, keyed_policy, ms, scripted};

/// Attributes that the exporter adds, or that differ between runs.
const INCIDENTAL: [&str; 7] =
    ["code.", "thread.", "target", "busy_ns", "idle_ns", "operation_id", "server.port"];

fn post(url: &str, key: &str) -> http::request::Builder {
    Request::post(url).header("idempotency-key", key)
}

/// Each tree whose root has the operation id of `key`, one span to a line.
fn trees(key: &str) -> Vec<String> {
    let id = IdempotencyKey::new(key).unwrap().operation_id().to_string();
    let spans = Tracing::start().spans();
    let has_id = |span: &SpanData| {
        span.attributes
            .iter()
            .any(|kv| kv.key.as_str() == "operation_id" && kv.value.as_str() == id)
    };
    let roots = spans.iter().filter(|span| span.parent_span_id == SpanId::INVALID && has_id(span));
    let mut unvisited: Vec<_> = roots.rev().map(|root| (0, root)).collect();
    let mut lines = Vec::new();
    while let Some((depth, span)) = unvisited.pop() {
        let attributes = span.attributes.iter().map(|kv| format!("{}={}", kv.key, kv.value));
        let attributes = attributes.filter(|text| !INCIDENTAL.iter().any(|n| text.starts_with(n)));
        let error = if matches!(span.status, Status::Error { .. }) { " ERROR" } else { "" };
        let other = if has_id(span) { "" } else { " (another operation)" };
        let (indent, attributes) = ("  ".repeat(depth), attributes.sorted().join(" "));
        let (kind, name) = (&span.span_kind, &span.name);
        lines.push(format!("{indent}{kind:?} {name}{error}{other}: {attributes}"));
        let children = spans.iter().filter(|s| s.parent_span_id == span.span_context.span_id());
        unvisited.extend(children.rev().map(|child| (depth + 1, child)));
    }
    lines
}

#[tokio::test]
async fn a_call_its_attempts_and_its_server_share_an_operation_id() {
    Tracing::start();
    let bank = keyed_policy("bank").build().unwrap().layer(scripted([]));
    let charge =
        async move || _ = bank.oneshot(Request::post("/").body(Body::empty()).unwrap()).await;
    let server = Router::new()
        .fallback(charge)
        .layer(DedupeLayer::new(
            Dedupe::leased(MemoryStore::new()),
            "requests",
            Scope::single_tenant(),
        ))
        .layer(InboundLayer::new(ms(30_000)));
    let hop = Proxy::to_service(server, [Fault::status(503), Fault::DropReply]);
    let shop = keyed_policy("shop").build().unwrap();
    let shop = shop.layer(Client::builder(TokioExecutor::new()).build_http());
    shop.oneshot(post(&hop.url("/"), "joined").body(Body::empty()).unwrap()).await.unwrap();

    assert_eq!(
        trees("joined"),
        [
            "Internal steady.call: attempts=3 dependency=shop outcome=succeeded",
            "  Client POST ERROR: attempt=1 error.type=503 http.request.method=POST \
             http.response.status_code=503 server.address=127.0.0.1",
            "  Client POST ERROR: attempt=2 error.type=transient http.request.method=POST \
             http.request.resend_count=1 server.address=127.0.0.1",
            "  Client POST: attempt=3 http.request.method=POST http.request.resend_count=2 \
             http.response.status_code=200 server.address=127.0.0.1",
            "Server POST: attempt=2 http.request.method=POST http.response.status_code=200",
            "  Internal steady.dedupe: dedupe.result=ran",
            "    Internal steady.call (another operation): attempts=1 dependency=bank \
             outcome=succeeded",
            "      Client POST (another operation): attempt=1 http.request.method=POST \
             http.response.status_code=200",
            "Server POST: attempt=3 http.request.method=POST http.response.status_code=200",
            "  Internal steady.dedupe: dedupe.result=replayed",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_ends_its_spans_and_says_so() {
    Tracing::start();
    let shop = keyed_policy("shop").build().unwrap().layer(scripted([HANG]));
    let call = shop.oneshot(post("/", "cancelled").body(Body::empty()).unwrap());
    timeout(ms(10), call).await.unwrap_err();
    assert_eq!(
        trees("cancelled"),
        [
            "Internal steady.call ERROR: attempts=1 dependency=shop outcome=unknown stop=cancelled",
            "  Client POST: attempt=1 http.request.method=POST",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_grpc_attempt_is_named_for_its_method() {
    Tracing::start();
    let refusal = Reply::new(200).with_header("content-type", "application/grpc");
    let script = [Fault::Answer(refusal.with_header("grpc-status", "3"))];
    let shop = keyed_policy("shop").keyed("/shop.Orders/Place").build().unwrap();
    let call = post("/shop.Orders/Place", "rpc").header("content-type", "application/grpc");
    shop.layer(scripted(script)).oneshot(call.body(Body::empty()).unwrap()).await.unwrap();
    assert_eq!(
        trees("rpc"),
        [
            "Internal steady.call ERROR: attempts=1 dependency=shop outcome=failed \
             stop=not-retryable",
            "  Client shop.Orders/Place ERROR: attempt=1 error.type=final \
             http.request.method=POST http.response.status_code=200 \
             rpc.method=shop.Orders/Place rpc.response.status_code=INVALID_ARGUMENT \
             rpc.system.name=grpc",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn what_a_server_sheds_or_times_out_is_its_error_and_a_refusal_is_not() {
    Tracing::start();
    let layer = InboundLayer::new(ms(100));
    for (layer, step, media) in [
        (layer.clone(), Fault::status(404), "text/plain"),
        (layer.clone(), HANG, "text/plain"),
        (layer.clone().shed_above(0), HANG, "text/plain"),
        (layer, HANG, "application/grpc"),
    ] {
        let call = post("/shop.Orders/Place", "served").header("content-type", media);
        layer.layer(scripted([step])).oneshot(call.body(Body::empty()).unwrap()).await.unwrap();
    }
    assert_eq!(
        trees("served"),
        [
            "Server POST: attempt=1 http.request.method=POST http.response.status_code=404",
            "Server POST ERROR: attempt=1 error.type=504 http.request.method=POST \
             http.response.status_code=504 problem=deadline-exceeded",
            "Server POST ERROR: attempt=1 error.type=503 http.request.method=POST \
             http.response.status_code=503 problem=overloaded",
            "Server shop.Orders/Place ERROR: attempt=1 error.type=DEADLINE_EXCEEDED \
             http.request.method=POST http.response.status_code=200 problem=deadline-exceeded \
             rpc.method=shop.Orders/Place rpc.response.status_code=DEADLINE_EXCEEDED \
             rpc.system.name=grpc",
        ]
    );
}
