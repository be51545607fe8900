//! The stack among other tower layers.

use std::{
    iter::repeat,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use futures_util::future::join_all;
use http::{Request, Version, header::AUTHORIZATION};
use tower::{Layer, ServiceBuilder, ServiceExt, limit::ConcurrencyLimit};
use tower_steady::{BoxError, Error, Policy, Verdict, http::Body};
use tower_steady_test::Fault;

use crate::{
    mock::{Mock, send},
    support::*,
};

fn failing_twice() -> Mock {
    Mock::new([Fault::status(503), Fault::Reset])
}

#[tokio::test(start_paused = true)]
async fn a_signer_inside_the_stack_signs_each_attempt_afresh() {
    let (mock, nonces) = (failing_twice(), AtomicU32::new(0));
    let signer = mock.clone().map_request(|mut request: Request<Body>| {
        request.headers_mut().append(AUTHORIZATION, nonces.fetch_add(1, Relaxed).into());
        request
    });
    send(deduping(), signer, post(), "hello".into()).await.unwrap();
    let seen = mock.seen();
    let lines = seen.iter().flat_map(|seen| seen.request.headers().get_all(AUTHORIZATION));
    assert_eq!(lines.collect::<Vec<_>>(), ["0", "1", "2"]);
    let key = seen[0].header("idempotency-key").unwrap();
    assert!(seen.iter().all(|seen| seen.header("idempotency-key") == Some(key)));
}

#[tokio::test(start_paused = true)]
async fn every_attempt_waits_for_readiness_and_keeps_the_whole_head() {
    #[derive(Clone)]
    struct Marker;

    let mock = failing_twice();
    let head = put().uri("/a?b=c").version(Version::HTTP_2).extension(Marker).header("d", "e");
    let result = send(plain(), ConcurrencyLimit::new(mock.clone(), 1), head, "hello".into()).await;
    assert_eq!(ended(&result), "200 succeeded, sent 3");
    for seen in mock.seen() {
        assert_eq!((seen.header("d"), seen.request.version()), (Some("e"), Version::HTTP_2));
        assert!(
            seen.request.uri() == "/a?b=c" && seen.request.extensions().get::<Marker>().is_some()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_share_one_permit_all_get_through() {
    let mock = Mock::new([Fault::status(503), Fault::Pass].into_iter().cycle().take(8));
    let service =
        plain().build().unwrap().layer(ConcurrencyLimit::new(mock.with_latency(millis(5)), 1));
    let calls = (0..5).map(|_| service.clone().oneshot(get().body(Body::from("")).unwrap()));
    for result in join_all(calls).await {
        assert_eq!(result.unwrap().status(), 200);
    }
}

/// One call through two stacks.
async fn nested(outer: Policy, inner: Policy, mock: &Mock) -> String {
    let service = (outer.build().unwrap(), inner.build().unwrap()).layer(mock.clone());
    ended(&service.oneshot(post().body(Body::from("hello")).unwrap()).await)
}

#[tokio::test(start_paused = true)]
async fn stacked_retries_do_not_multiply() {
    for fault in [Fault::status(503), Fault::status(429), Fault::Reset] {
        let mock = Mock::new(repeat(fault));
        nested(deduping(), deduping(), &mock).await;
        assert_eq!(mock.seen().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outer_stack_keeps_an_inner_stacks_doubt() {
    let mock = Mock::new([Fault::DropReply, Fault::status(401)]);
    assert!(nested(plain(), deduping(), &mock).await.starts_with("401 unknown"));
}

#[tokio::test(start_paused = true)]
async fn a_buffer_or_timeout_inside_the_stack_changes_nothing() {
    let mock = Mock::new([Fault::Reset, HANG]);
    let inner = ServiceBuilder::new().buffer(1).timeout(secs(1)).service(mock.clone());
    let result = send(deduping(), inner, post(), "hello".into()).await;
    assert_eq!(ended(&result), "200 succeeded, sent 3");
}

#[tokio::test(start_paused = true)]
async fn load_shed_inside_the_stack_is_not_sent_and_not_retried() {
    let mut limited = ConcurrencyLimit::new(Mock::new([]), 1);
    let shedding = ServiceBuilder::new().load_shed().service(limited.clone());
    limited.ready().await.unwrap();
    let result = send(plain(), shedding, post(), "hello".into()).await;
    assert_eq!(ended(&result), "error not-sent, sent 1, stop not-retryable");
}

#[tokio::test(start_paused = true)]
async fn an_inner_calls_doubt_crosses_a_spawn_in_its_error() {
    #[derive(Debug)]
    struct Wrapped(Error);
    impl std::fmt::Display for Wrapped {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            self.0.fmt(f)
        }
    }
    impl std::error::Error for Wrapped {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }

    let hopeful = plain().retrier(|_| Some(Verdict::not_applied().transient())).unwrap();
    let wrappers: [fn(Error) -> BoxError; 2] = [Into::into, |error| Wrapped(error).into()];
    for wrap in wrappers {
        let mock = Mock::new(repeat(Fault::DropReply));
        let call = hopeful.run(async |_| {
            let inner = tokio::spawn(send(plain(), mock.clone(), post(), "hello".into()));
            inner.await.unwrap().map_err(wrap)
        });
        assert!(call.await.unwrap_err().outcome().is_unknown());
        assert_eq!(mock.seen().len(), 1);
    }
}
