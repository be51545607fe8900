//! Writes whose time runs out while they wait for one of an HTTP/2 server's streams.

use std::sync::Arc;

use axum::{Router, body::to_bytes, extract::Request};
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    service::TowerToHyperService,
};
use tokio::sync::Notify;
use tower_steady::Outcome;
use tower_steady_tests::ms;

use crate::{
    backend,
    callers::{Library, policy},
    effects::Effects,
};

/// Whether a write that timed out in the client's queue is applied once a stream is free.
async fn is_applied_late(library: Library) -> bool {
    let (effects, holding, release) =
        (Effects::default(), Arc::new(Notify::new()), Arc::new(Notify::new()));
    let (applied, held, released) = (effects.clone(), holding.clone(), release.clone());
    let routes = Router::new().fallback(async move |request: Request| {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await;
        if head.uri.path() == "/a.B/Hold" {
            held.notify_one();
            released.notified().await;
        } else if body.is_ok_and(|body| !body.is_empty()) {
            applied.apply(head.uri.path());
        }
        [("content-type", "application/grpc"), ("grpc-status", "0")]
    });
    let address = backend::listen(move |stream| {
        let service = TowerToHyperService::new(routes.clone());
        async move {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            _ = builder
                .max_concurrent_streams(1)
                .serve_connection(TokioIo::new(stream), service)
                .await;
        }
    });
    let mut late = tower_steady::http::Route::new("/a.B/Late");
    late.deadline = Some(ms(200));
    let call = library.caller(policy(false).route(late), address.await, true);
    call("/a.B/First".into(), "order").await;
    let hold = tokio::spawn(call("/a.B/Hold".into(), "order"));
    holding.notified().await;
    assert!(matches!(call("/a.B/Late".into(), "order").await, Outcome::Unknown { .. }));
    release.notify_one();
    hold.await.unwrap();
    // The server takes one request at a time, so it has dealt with any before this one.
    call("/a.B/Last".into(), "order").await;
    assert_eq!(effects.count("/a.B/Last"), 1);
    effects.count("/a.B/Late") > 0
}

#[tokio::test]
async fn a_write_that_timed_out_in_the_queue_sends_no_body_later() {
    for library in [Library::Hyper, Library::Tonic] {
        assert!(!is_applied_late(library).await, "{library:?}");
    }
}

/// reqwest takes a body in memory as bytes, out of the stack's reach. The caveats say so.
#[tokio::test]
async fn reqwest_sends_it_all_the_same_and_its_outcome_is_unknown() {
    assert!(is_applied_late(Library::Reqwest).await);
}
