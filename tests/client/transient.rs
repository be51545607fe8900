//! Failures that pass, though no usual status or I/O error says so.

use std::net::SocketAddr;

use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tower::{BoxError, Layer, service_fn};
use tower_steady::{OutcomeExt, http::Body};
use tower_steady_test::Fault;

use crate::{
    adapters::{self, Via, reqwest_builder},
    mock::Mock,
    support::*,
    wire::Accepted,
};

on_sockets!([http1]: a_tls_servers_internal_error_is_retried);

#[tokio::test(start_paused = true)]
async fn a_failure_that_invites_a_retry_gets_one_where_that_is_safe() {
    let spellings = ["should-retry", "stripe-should-retry", "x-should-retry"];
    let invited = spellings.map(|name| [409, 500].map(|status| answer(status, &[(name, "true")])));
    for fault in invited.into_iter().flatten().chain([421, 425].map(Fault::status)) {
        let server = || Mock::new([fault.clone()]);
        assert_eq!(server().story(deduping(), post()).await, "200 succeeded, sent 2", "{fault:?}");
        let story = server().story(plain(), post()).await;
        assert!(story.ends_with("sent 1, stop unsafe-to-repeat"), "{story}");
    }
    let replayed = answer(500, &[("should-retry", "true"), ("idempotent-replayed", "true")]);
    let story = Mock::new([replayed]).story(deduping(), post()).await;
    assert_eq!(story, "500 unknown, sent 1, stop not-retryable");
}

/// Reads the start of what the client sends, and answers with `bytes`.
async fn answer_with(mut stream: TcpStream, bytes: &[u8]) {
    _ = stream.read(&mut [0; 4096]).await;
    stream.write_all(bytes).await.unwrap();
    stream.shutdown().await.unwrap();
    _ = stream.read_to_end(&mut Vec::new()).await;
}

async fn a_tls_servers_internal_error_is_retried(via: Via) {
    const INTERNAL_ERROR: u8 = 80;
    const HANDSHAKE_FAILURE: u8 = 40;
    for (alert, story) in [
        (INTERNAL_ERROR, "error not-sent, sent 3, stop attempts, applied 0"),
        (HANDSHAKE_FAILURE, "error not-sent, sent 1, stop not-retryable, applied 0"),
    ] {
        let refuse = move |accepted: Accepted| async move {
            answer_with(accepted.stream, &[21, 3, 3, 0, 2, 2, alert]).await;
        };
        let scene = via.scene(plain(), []).behind("https", refuse).await;
        assert_eq!(scene.story(post()).await, story);
    }
}

#[tokio::test]
async fn a_forward_proxy_that_opens_no_tunnel_is_tried_again() {
    for (answer, attempts) in
        [("HTTP/1.1 503 Busy\r\n\r\n", 3), ("", 3), ("HTTP/1.1 407 Who\r\n\r\n", 1)]
    {
        let scene =
            Via { adapter: adapters::hyper, is_reqwest: false, http2: false }.scene(plain(), []);
        let scene = scene.behind("http", |it| answer_with(it.stream, answer.as_bytes())).await;
        let builder = reqwest_builder().proxy(reqwest::Proxy::all(&scene.origin).unwrap());
        let client = plain().build().unwrap().reqwest(builder).unwrap();
        let report =
            client.post(format!("https://{}", scene.proxy.address())).send().await.report();
        assert_eq!((report.outcome.as_str(), report.attempts), ("not-sent", attempts), "{answer}");
    }
}

#[tokio::test]
async fn a_resolvers_error_of_any_type_is_retried() {
    let resolver =
        service_fn(async |_| Err::<std::vec::IntoIter<SocketAddr>, BoxError>("SERVFAIL".into()));
    let connector = HttpConnector::new_with_resolver(resolver);
    let client =
        plain().build().unwrap().layer(Client::builder(TokioExecutor::new()).build(connector));
    let result = client.send(post().uri("http://shop.invalid/").body(Body::empty()).unwrap()).await;
    assert_eq!(ended(&result), "error not-sent, sent 3, stop attempts");
}

#[tokio::test]
async fn a_request_that_hyper_will_not_take_is_not_sent() {
    let client = plain().build().unwrap().layer(Client::builder(TokioExecutor::new()).build_http());
    for head in [post(), post().version(http::Version::HTTP_09)] {
        let result = client.send(head.body(Body::empty()).unwrap()).await;
        assert_eq!(ended(&result), "error not-sent, sent 1, stop not-retryable");
    }
}
