//! Stalled dependencies and slow callers hold only their share, and only for so long.

use std::convert::Infallible;

use axum::{Router, body::Body, routing::get};
use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http_body_util::BodyExt;
use tokio::{io::AsyncWriteExt, time::timeout};
use tower_steady_test::{Server, serve};
use tower_steady_tests::ms;

use crate::{support::*, wire::*};

/// `/stalled` sends one byte and no more, `/endless` never stops, and the rest say `ok`.
fn streams() -> Server {
    let chunk = |size| Ok::<_, Infallible>(Bytes::from(vec![0; size]));
    let stalled =
        async move || Body::from_stream(stream::iter([chunk(1)]).chain(stream::pending()));
    let endless = async move || Body::from_stream(stream::repeat(chunk(64 << 10)));
    let routes = Router::new().route("/stalled", get(stalled)).route("/endless", get(endless));
    serve(routes.fallback(async |_: Bytes| "ok"))
}

async fn until_served(gateway: &Gateway) {
    let served = async {
        while gateway.call("GET", "/").await.body() != "ok" {
            tokio::time::sleep(ms(50)).await;
        }
    };
    timeout(PATIENCE, served).await.unwrap();
}

#[tokio::test]
async fn a_response_counts_against_max_requests_until_its_body_ends() {
    let (dependency, other) = (streams(), answering("other", []));
    let tables = table("a", "/", dependency.url(""), "max_requests = 50")
        + &table("b", "/b", other.url(""), "");
    let (gateway, mut held) = (Gateway::start(&tables).await, Vec::new());
    for _ in 0..505 {
        let request = gateway.request("GET", "/stalled").body(().into()).unwrap();
        let response = gateway.client.request(request).await.unwrap();
        held.extend(Some(response).filter(|response| response.status() == 200));
    }
    assert_eq!((held.len(), dependency.connections()), (50, 50));
    assert_eq!(gateway.call("GET", "/b").await.body(), "other");
    held.pop();
    until_served(&gateway).await;
}

#[tokio::test]
async fn a_caller_that_stops_reading_loses_its_response_and_no_other() {
    let dependency = streams();
    let tables = table("a", "/", dependency.url(""), "max_requests = 2");
    for http2 in [false, true] {
        let mut gateway = Gateway::start(&format!("caller_timeout = '1s'\n{tables}")).await;
        gateway.client = client(http2);
        let get =
            |path| gateway.client.request(gateway.request("GET", path).body(().into()).unwrap());
        let mut waiting = get("/stalled").await.unwrap().into_body();
        waiting.frame().await.unwrap().unwrap();
        let _unread = get("/endless").await.unwrap();
        let line = gateway.logged().await;
        assert_eq!((&line["status"], &line["complete"]), (&200.into(), &false.into()));
        until_served(&gateway).await;
        assert!(
            timeout(ms(1_000), waiting.frame()).await.is_err(),
            "the dependency's silence ended it"
        );
    }
}

#[tokio::test]
async fn a_caller_that_stops_sending_is_disconnected() {
    let dependency = streams();
    let tables = table(
        "a",
        "/",
        dependency.url(""),
        &("deadline = 'none'\n".to_owned() + &dedupe("sqlite://r.db")),
    );
    let gateway = Gateway::start(&format!("caller_timeout = '1s'\n{tables}")).await;
    let post = "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\nAuthorization: a\r\n";
    let callers = [
        String::new(),
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".into(),
        "GET / HTTP/1.1\r\nHost: a\r\n\r\n".into(),
        post.into(),
        format!("{post}\r\nhalf"),
        format!("{post}Idempotency-Key: k\r\n\r\nhalf"),
    ];
    let closed = callers.iter().map(async |text| {
        read_until(&mut send_raw(&gateway.address, text).await, "never sent").await
    });
    assert!(join_all(closed).await[2].ends_with("ok"));

    // A head that never ends gains nothing by dripping.
    let mut stream = send_raw(&gateway.address, "GET / HTTP/1.1\r\nX: ").await;
    let drip = async {
        while stream.write_all(b"x").await.is_ok() {
            tokio::time::sleep(ms(50)).await;
        }
    };
    timeout(PATIENCE, drip).await.unwrap();
}

#[tokio::test]
async fn callers_over_max_connections_wait_their_turn() {
    let dependency = streams();
    let tables = table("a", "/", dependency.url(""), "");
    let gateway = Gateway::start(&format!("max_connections = 1\n{tables}")).await;
    let request = "GET / HTTP/1.1\r\nHost: a\r\n\r\n";
    let mut first = send_raw(&gateway.address, request).await;
    read_head(&mut first).await;
    let mut second = send_raw(&gateway.address, request).await;
    assert!(timeout(ms(300), read_head(&mut second)).await.is_err());
    drop(first);
    assert!(read_head(&mut second).await.starts_with("HTTP/1.1 200"));
}
