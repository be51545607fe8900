//! What a service says of itself once its handler, or its proxy, may have caused an effect.

use std::{future::pending, iter::repeat};

use axum::Router;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_steady::{
    Hedge, Outcome, OutcomeExt, Policy, ProxyLayer, Safety, Scope, Stop,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, serve};

use crate::support::{Dependency, Log, WINDOW, inbound, ms, policy, request};

/// A server that notes the header `name` of each request, and answers `status` after a while.
fn noting(name: &'static str, status: u16) -> (Log<Option<String>>, Router) {
    let log = Log::new();
    let seen = log.clone();
    let server = Router::new().fallback(async move |headers: HeaderMap| {
        seen.push(headers.get(name).map(|value| value.to_str().unwrap().to_owned()));
        tokio::time::sleep(ms(150)).await;
        StatusCode::from_u16(status).unwrap()
    });
    (log, server)
}

#[tokio::test]
async fn a_childs_error_that_a_handler_returns_is_neither_proof_nor_cause_to_retry() {
    for (fault, method, outcome) in
        [(Fault::Refuse, Method::POST, "unknown"), (Fault::Reset, Method::GET, "failed")]
    {
        let http2 = method == Method::POST;
        let client = || Client::builder(TokioExecutor::new()).http2_only(http2).build_http();
        let child = Proxy::to_service(Router::new(), repeat(fault));
        let (url, runs) = (child.url("/"), Log::new());
        let (to_child, run) = (policy("child").build().unwrap().layer(client()), runs.clone());
        let parent = serve(inbound().layer(service_fn(move |_| {
            run.push(());
            to_child.send(Request::get(&url).body(String::new()).unwrap())
        })));
        let call = Request::builder().method(method).uri(parent.url("/")).body("x".to_owned());
        let result = policy("parent").build().unwrap().layer(client()).send(call.unwrap()).await;

        assert_eq!(result.outcome().as_str(), outcome);
        assert_eq!((runs.take().len(), child.seen().len()), (1, 3));
    }
}

#[tokio::test]
async fn a_childs_refused_stream_does_not_say_that_a_keyed_handler_never_ran() {
    let client = || Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let child = Proxy::to_service(Router::new(), repeat(Fault::Refuse));
    let (url, to_child) = (child.url("/"), policy("child").build().unwrap().layer(client()));
    let handler =
        service_fn(move |_| to_child.send(Request::get(&url).body(String::new()).unwrap()));
    let dedupe = DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "a", Scope::single_tenant());
    let parent = serve(inbound().layer(dedupe.layer(handler)));
    let once = policy("parent").dedupe_window(WINDOW).max_attempts(1).build().unwrap();
    let call = Request::post(parent.url("/")).body(String::new()).unwrap();
    let result = once.layer(client()).send(call).await;

    assert_eq!(result.outcome().as_str(), "unknown");
    assert_eq!(result.unwrap().headers()["should-retry"], "false");
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_rerun_only_if_its_write_would_not_apply_twice() {
    for (dedupes, scoped, own, runs) in
        [(false, true, 503, 1), (true, false, 503, 1), (true, true, 503, 3), (true, true, 402, 1)]
    {
        let (keys, child) = noting("idempotency-key", 200);
        let to_child =
            if dedupes { policy("child").dedupe_window(WINDOW) } else { policy("child") };
        let child = Dependency::on(to_child, child);
        let layer = if scoped { inbound().scope(Scope::single_tenant()) } else { inbound() };
        let parent = Router::new().fallback(async move || {
            child.status(Method::POST).await;
            StatusCode::from_u16(own).unwrap()
        });
        let parent = Dependency::on(policy("parent").dedupe_window(WINDOW), parent.layer(layer));

        assert!(parent.call(Method::POST).await.outcome().is_unknown());
        let keys = keys.take();
        assert_eq!(keys, vec![keys[0].clone(); runs], "{dedupes} {scoped} {own}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_proxy_forbids_a_retry_that_could_apply_twice_however_the_call_stopped() {
    for (method, dedupes, key, forbids) in [
        (Method::POST, false, &[][..], true),
        (Method::POST, true, &[], true),
        (Method::POST, true, &[("idempotency-key", "k")], false),
        (Method::PUT, false, &[], false),
    ] {
        for hangs in [true, false] {
            let server = service_fn(move |_| async move {
                if hangs {
                    pending::<()>().await;
                }
                Response::builder().status(500).body(String::new())
            });
            let policy = if dedupes { policy("a").dedupe_window(WINDOW) } else { policy("a") };
            let stack = policy.deadline(ms(500)).build().unwrap();
            let proxy = ProxyLayer::default().layer(stack.layer(server));
            let response = proxy.oneshot(request(method.clone(), key)).await.unwrap();

            assert_eq!(response.headers()["request-outcome"], "unknown");
            assert_eq!(
                response.headers().contains_key("should-retry"),
                forbids,
                "{method} {key:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_key_reaches_a_dependency_that_names_the_header_otherwise() {
    let (keys, server) = noting("x-key", 200);
    let renamed = policy("a").dedupe_window(WINDOW).key_header("x-key".parse().unwrap());
    let keyed = request(Method::POST, &[("idempotency-key", "op-1")]);
    Dependency::on(renamed, server).send(keyed).await.unwrap();
    assert_eq!(keys.take(), [Some("op-1".to_owned())]);
}

#[tokio::test(start_paused = true)]
async fn hedged_copies_of_a_closure_give_their_calls_the_same_keys() {
    let (keys, server) = noting("idempotency-key", 200);
    let child = Dependency::on(policy("child").dedupe_window(WINDOW), server);
    let hedged = Policy::new("work").hedge(Hedge::after(ms(10)).including_repeatable_writes());
    let hedged = hedged.max_attempts(2).dedupe_window(WINDOW);
    let retrier = hedged.retrier(|_| None).unwrap().safety(Safety::Repeatable);
    let work = async |_| {
        tokio::time::sleep(ms(20)).await;
        child.call(Method::POST).await?;
        child.call(Method::POST).await
    };
    retrier.run(work).await.unwrap();

    let keys = keys.take();
    assert_eq!(keys, [0, 0, 2, 2].map(|first| keys[first].clone()));
    assert_ne!(keys[0], keys[2]);
}

#[tokio::test(start_paused = true)]
async fn a_keyed_closure_is_not_retried_after_an_unkeyed_write_inside_it() {
    let (posts, server) = noting("idempotency-key", 200);
    let child = Dependency::on(policy("child"), server);
    let retrier = Policy::new("work").dedupe_window(WINDOW).retrier(|_| None).unwrap();
    let work = async |_| {
        child.call(Method::POST).await?;
        Err::<(), BoxError>("the next step failed".into())
    };
    let report = retrier.run(work).await.unwrap_err().report();

    assert!(matches!(report.outcome, Outcome::Unknown { .. }));
    assert_eq!((report.stop, posts.take().len()), (Some(Stop::UnsafeToRepeat), 1));
}
