//! Every header that is read: keys, timeouts, counts, hints, outcomes, gRPC statuses and reports.
//!
//! The input is a byte of choices, and then lines. A line's first byte picks its header.

#![no_main]

use std::{convert::Infallible, time::Duration};

use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use tokio::time::Instant;
use tonic::{Code, Status, metadata::MetadataMap};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{
    Context, InboundLayer, Outcome, OutcomeExt, Policy, ProxyLayer,
    http::{
        Body,
        headers::{IDEMPOTENCY_KEY, key_value, read_key},
        tonic::TonicLayer,
    },
};

const LIMIT: Duration = Duration::from_secs(30);
const NAMES: &[&str] = &[
    "connection",
    "content-type",
    "date",
    "grpc-message",
    "grpc-previous-rpc-attempts",
    "grpc-retry-pushback-ms",
    "grpc-status",
    "grpc-timeout",
    "idempotency-key",
    "idempotent-replayed",
    "request-outcome",
    "request-timeout-ms",
    "retry-after",
    "retry-after-ms",
    "retry-attempt",
    "should-retry",
    "steady-problem",
    "te",
    "x-amz-retry-after",
    "x-envoy-attempt-count",
    "x-envoy-expected-rq-timeout-ms",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choices, lines)) = input.split_first() else { return };
    let field = |line: &[u8]| {
        let (&name, value) = line.split_first()?;
        let name = NAMES[usize::from(name) % NAMES.len()].parse().unwrap();
        Some((name, HeaderValue::from_bytes(value).ok()?))
    };
    let headers: HeaderMap = lines.split(|&byte| byte == b'\n').filter_map(field).collect();

    if let Ok(Some(key)) = read_key(&headers, &IDEMPOTENCY_KEY) {
        let written = HeaderMap::from_iter([(IDEMPOTENCY_KEY, key_value(&key))]);
        assert_eq!(read_key(&written, &IDEMPOTENCY_KEY), Ok(Some(key)));
    }
    Status::with_metadata(Code::Unknown, "", MetadataMap::from_headers(headers.clone())).report();
    tower_steady_fuzz::block_on(async {
        as_a_request(&headers).await;
        as_a_response(&headers, choices).await;
    });
});

async fn as_a_request(headers: &HeaderMap) {
    let handler = service_fn(async |_| {
        assert!(Context::current().deadline().unwrap() <= Instant::now() + LIMIT);
        Response::builder().body(String::new())
    });
    let mut request = Request::new(Body::empty());
    *request.headers_mut() = headers.clone();
    _ = (InboundLayer::new(LIMIT), ProxyLayer::default()).layer(handler).oneshot(request).await;
}

async fn as_a_response(headers: &HeaderMap, choices: u8) {
    let status = [200, 400, 409, 422, 429, 500, 503, 504][usize::from(choices % 8)];
    let [grpc, keyed, in_trailers] = [8, 16, 32].map(|bit| choices & bit != 0);
    let transport = || {
        let mut response = Response::builder().status(status);
        let trailers = in_trailers.then(|| Ok(headers.clone()));
        if grpc {
            response = response.header("content-type", "application/grpc");
        }
        if !in_trailers {
            response.headers_mut().unwrap().extend(headers.clone());
        }
        let body = String::new().with_trailers(std::future::ready(trailers));
        std::future::ready(Ok::<_, Infallible>(response.body(body).unwrap()))
    };
    let mut policy = Policy::new("fuzz").seeded(0).internal().deadline(LIMIT);
    if keyed {
        policy = policy.dedupe_window(2 * LIMIT).keyed("/a/b");
    }
    let (stack, start) = (policy.build().unwrap(), Instant::now());
    let request = Request::post("/a/b");
    if grpc {
        let request = request.header("content-type", "application/grpc");
        let channel = TonicLayer::new(stack).layer(service_fn(|_| transport()));
        if let Ok(response) = channel.oneshot(request.body(Default::default()).unwrap()).await {
            _ = response.into_body().collect().await;
        }
    } else {
        let client = stack.layer(service_fn(|_| transport()));
        let outcome = client.oneshot(request.body(Body::empty()).unwrap()).await.outcome();
        assert!(status == 200 || outcome != Outcome::Succeeded);
    }
    assert!(start.elapsed() <= LIMIT);
}
