//! Each fault does what it says, in the layer and over both versions of HTTP.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady_test::{Fault, FaultLayer, Proxy, Reply, seeded};

const PAUSE: Duration = Duration::from_millis(50);

/// Each fault, how often it delivers, and what an HTTP caller gets.
fn faults() -> [(Fault, usize, &'static str); 10] {
    [
        (Fault::Pass, 1, "200 hello"),
        (Fault::DropReply, 1, "broken"),
        (Fault::DeliverTwice, 2, "200 hello"),
        (Fault::Reset, 0, "broken"),
        (Fault::Refuse, 0, "broken"),
        (Fault::Stall(PAUSE), 1, "200 hello"),
        (Fault::StallReply(PAUSE), 1, "200 hello"),
        (Fault::CutBody, 1, "200 cut"),
        (Fault::status(503), 0, "503 "),
        (Fault::ReplaceReply(Reply::new(502).with_body("oops")), 1, "502 oops"),
    ]
}

fn echo_behind(faults: Vec<Fault>) -> (Proxy, Arc<AtomicUsize>) {
    let deliveries = Arc::new(AtomicUsize::new(0));
    let counter = deliveries.clone();
    let echo = service_fn(move |request: Request<Incoming>| {
        counter.fetch_add(1, Relaxed);
        async { Ok::<_, Infallible>(Response::new(request.into_body())) }
    });
    (Proxy::to_service(echo, faults), deliveries)
}

fn client(http2: bool) -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).http2_only(http2).build_http()
}

fn post(proxy: &Proxy, body: impl Into<Body>) -> Request<Body> {
    Request::post(proxy.url("/a?b")).header("colour", "red").body(body.into()).unwrap()
}

#[tokio::test]
async fn the_proxy_plays_each_fault() {
    for http2 in [false, true] {
        for (fault, delivered, expected) in faults() {
            let (proxy, deliveries) = echo_behind(vec![fault.clone()]);
            let got = match client(http2).request(post(&proxy, "hello")).await {
                Err(_) => "broken".to_owned(),
                Ok(response) => {
                    let status = response.status().as_u16();
                    let body = response.collect().await.map_or("cut".into(), |b| b.to_bytes());
                    format!("{status} {}", body.escape_ascii())
                }
            };
            assert_eq!((&*got, deliveries.load(Relaxed)), (expected, delivered), "{fault:?}");
            let [seen] = &proxy.seen()[..] else { panic!("one request was sent") };
            assert_eq!((seen.header("colour"), &seen.fault), (Some("red"), &fault));
            assert_eq!(seen.request.body(), if fault == Fault::Refuse { "" } else { "hello" });
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_layer_plays_each_fault() {
    for (fault, delivered, over_http) in faults() {
        let deliveries = Arc::new(AtomicUsize::new(0));
        let counter = deliveries.clone();
        let service = service_fn(move |()| {
            counter.fetch_add(1, Relaxed);
            async { Ok::<_, Infallible>(()) }
        });
        let start = Instant::now();
        let result = FaultLayer::new([fault.clone()]).layer(service).oneshot(()).await;
        assert_eq!(result.is_ok(), over_http == "200 hello", "{fault:?}");
        assert_eq!(deliveries.load(Relaxed), delivered, "{fault:?}");
        let stalls = matches!(fault, Fault::Stall(_) | Fault::StallReply(_));
        assert_eq!(start.elapsed() == PAUSE, stalls, "{fault:?}");
    }
}

#[tokio::test]
async fn trailers_cross_the_proxy_both_ways() {
    for fault in [Fault::Pass, Fault::DeliverTwice] {
        let (proxy, _) = echo_behind(vec![fault]);
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 14.into())]);
        let frames = [Frame::data(Bytes::from("hello")), Frame::trailers(trailers.clone())];
        let body = Body::new(StreamBody::new(stream::iter(frames.map(Ok::<_, Infallible>))));
        let response = client(true).request(post(&proxy, body)).await.unwrap();
        assert_eq!(response.collect().await.unwrap().trailers(), Some(&trailers));
        assert_eq!(proxy.seen()[0].trailers(), Some(&trailers));
    }
}

#[tokio::test]
async fn an_open_stream_is_forwarded_as_it_comes() {
    let (proxy, _) = echo_behind(vec![]);
    let open = stream::iter([Ok::<_, Infallible>("first")]).chain(stream::pending());
    let mut response = client(true).request(post(&proxy, Body::from_stream(open))).await.unwrap();
    assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "first");
}

#[tokio::test]
async fn a_proxy_that_is_down_refuses_connections_until_it_comes_up() {
    let (mut proxy, _) = echo_behind(vec![Fault::Pass, Fault::retry_after(429, PAUSE * 40)]);
    client(false).request(post(&proxy, "")).await.unwrap();
    proxy.go_down().await;
    assert!(client(false).request(post(&proxy, "")).await.unwrap_err().is_connect());
    proxy.come_up();
    let response = client(false).request(post(&proxy, "")).await.unwrap();
    assert_eq!(response.headers()["retry-after"], "2");
    assert_eq!(proxy.connections(), 2);
}

#[test]
fn a_seed_fixes_the_script() {
    let script = |seed| seeded(seed, [(0.5, Fault::Reset)]).take(64).collect::<Vec<_>>();
    assert_eq!(script(1), script(1));
    assert_ne!(script(1), script(2));
}
