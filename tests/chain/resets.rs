//! What a handler passes on from a child, in an error or in trailers, is not said of the handler.

use std::{convert::Infallible, fmt::Debug, iter::repeat};

use axum::{Router, body::Body};
use futures_util::{TryFutureExt, stream};
use http::{HeaderMap, Method, Request, Response};
use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_steady::{
    Error, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, serve};

use crate::support::{Dependency, inbound, policy, request};

/// A keyed POST from a client with no stack.
async fn post(url: String) -> Result<Response<hyper::body::Incoming>, BoxError> {
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let request = Request::post(url).header("idempotency-key", "k").body(String::new())?;
    Ok(client.request(request).await?)
}

async fn says_refused(url: String) -> bool {
    let read = async { Ok::<_, BoxError>(post(url).await?.into_body().collect().await?) };
    read.await.map_err(Error::new).is_err_and(|error| {
        error.find::<h2::Error>().and_then(h2::Error::reason) == Some(h2::Reason::REFUSED_STREAM)
    })
}

async fn assert_not_passed_on<E>(wrap: fn(BoxError) -> E)
where
    E: Into<BoxError> + Debug + Send + 'static,
{
    let child = Proxy::to_service(Router::new(), repeat(Fault::Refuse));
    let url = child.url("/");
    assert!(says_refused(url.clone()).await);
    let dedupe = DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "a", Scope::single_tenant());
    let call = move || post(url.clone()).map_err(wrap);
    let again = call.clone();
    let parents = [
        serve(inbound().layer(service_fn(move |_| call()))),
        serve(dedupe.layer(service_fn(move |_| again()))),
    ];
    for parent in parents {
        let reply = post(parent.url("/")).await.unwrap();
        assert_eq!(reply.headers()["request-outcome"], "unknown");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_stream_from_a_client_with_no_stack_is_not_the_handlers_own() {
    assert_not_passed_on(|boxed| boxed).await;
    assert_not_passed_on(std::io::Error::other).await;
    assert_not_passed_on(tonic::Status::from_error).await;
    assert_not_passed_on(|boxed| anyhow::Error::from_boxed(boxed).context("charging")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_is_one_that_ends_the_handlers_body() {
    let child = Proxy::to_service(Router::new(), repeat(Fault::Refuse));
    let url = child.url("/");
    let parent = serve(inbound().layer(service_fn(move |_| {
        let call = post(url.clone());
        async {
            let chunk = call.await.map(|_| "");
            Ok::<_, Infallible>(Response::new(Body::from_stream(stream::iter([chunk]))))
        }
    })));
    assert!(!says_refused(parent.url("/")).await);
}

#[tokio::test(start_paused = true)]
async fn a_grpc_status_in_trailers_is_true_of_the_handlers_calls() {
    for (method, code, expected) in [
        (Method::POST, 9, Some("unknown")),
        (Method::GET, 14, None),
        (Method::POST, 0, Some("not-sent")),
    ] {
        let child = Dependency::on(policy("child"), Router::new().fallback(()));
        let server = Router::new().fallback(async move || {
            child.call(method).await.unwrap();
            let trailers = HeaderMap::from_iter([
                ("grpc-status".parse().unwrap(), code.into()),
                ("request-outcome".parse().unwrap(), "not-sent".parse().unwrap()),
            ]);
            let body = Body::empty().with_trailers(async { Some(Ok(trailers)) });
            ([("content-type", "application/grpc")], Body::new(body))
        });
        let call = request(Method::POST, &[("content-type", "application/grpc")]);
        let body = server.layer(inbound()).oneshot(call).await.unwrap().collect().await.unwrap();
        let outcome = body.trailers().unwrap().get("request-outcome");
        assert_eq!(outcome.map(|value| value.to_str().unwrap()), expected, "{code}");
    }
}
