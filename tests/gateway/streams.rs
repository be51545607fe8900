//! Event streams and gRPC streams last, though they are quiet.

use std::{convert::Infallible, time::Duration};

use axum::{Router, body::Body, extract::Request, routing::post};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower_steady_test::{Server, serve};

use crate::support::*;

fn two_messages(pause: Duration) -> Body {
    let second = async move {
        sleep(pause).await;
        "two"
    };
    Body::from_stream(stream::iter(["one"]).chain(stream::once(second)).map(Ok::<_, Infallible>))
}

/// Sends two events with `pause` between them. Its gRPC methods pause there, or before their head.
pub(crate) fn events(pause: Duration) -> Server {
    let grpc = async move |request: Request| {
        let is_late = request.uri().path().ends_with("Late");
        let (before, between) =
            if is_late { (pause, Duration::ZERO) } else { (Duration::ZERO, pause) };
        sleep(before).await;
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let body = two_messages(between).with_trailers(async { Some(Ok(trailers)) });
        ([("content-type", "application/grpc")], Body::new(body))
    };
    let events =
        async move || ([("content-type", "text/event-stream; charset=utf-8")], two_messages(pause));
    serve(Router::new().route("/a.B/{method}", post(grpc)).fallback(events))
}

#[tokio::test]
async fn quiet_streams_last() {
    let source = events(long_wait());
    let limits =
        "deadline = '1500ms'\ndedupe.work_limit = '1500ms'\n".to_owned() + &dedupe("sqlite://r.db");
    let tables = table("plain", "/", source.url(""), "")
        + &table("short", "/short", source.url(""), &limits);
    let gateway = Gateway::start(&tables).await;
    let grpc = |path| {
        gateway.send(gateway.request("POST", path).header("content-type", "application/grpc"), "x")
    };
    let keyed = || gateway.post("/short", "k", &[("authorization", "a")]);
    let (a, b, c, d, e) = tokio::join!(
        gateway.call("GET", "/"),
        gateway.call("GET", "/short"),
        keyed(),
        grpc("/a.B/Watch"),
        grpc("/a.B/Late")
    );
    assert_eq!([a, b, c, d, e].map(http::Response::into_body), ["onetwo"; 5]);
    let again = keyed().await;
    assert_eq!((verdict(&again).0, header(&again, "steady-problem")), (200, "body-not-kept"));
    assert_eq!(gateway.unresolved().await.len(), 0);
}

#[tokio::test]
async fn a_keyed_stream_is_replayed_if_it_is_short_and_is_unknown_if_it_falls_silent() {
    let (short, silent) = (events(Duration::from_millis(50)), events(PATIENCE));
    let tables = table("short", "/", short.url(""), DEDUPE)
        + &table("silent", "/silent", silent.url(""), &format!("{DEDUPE}tunnel_timeout = '300ms'"));
    let mut gateway = Gateway::start(&tables).await;
    let head = gateway.request("POST", "/silent").header("idempotency-key", "k");
    let response = gateway.client.request(head.body("x".into()).unwrap()).await.unwrap();
    assert!(response.into_body().collect().await.is_err());
    assert_eq!(gateway.logged().await["outcome"], "unknown");
    assert_eq!(gateway.unresolved().await.len(), 1);
    for replayed in ["", "true"] {
        let response = gateway.post("/", "k", &[]).await;
        assert_eq!(
            (&**response.body(), header(&response, "idempotent-replayed")),
            ("onetwo", replayed)
        );
    }
}
