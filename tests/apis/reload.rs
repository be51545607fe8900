//! A reload reaches clients that are already built.

use std::{convert::Infallible, iter::repeat};

use http::{Request, Response};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{OutcomeExt, Registry, http::Body, settings::Settings};
use tower_steady_test::{Fault, Proxy};

use crate::{mock::Mock, reqwest_builder, support::*};

fn load(registry: &Registry, fields: &str) {
    let text = format!("[dependency.api]\nbackoff.base = '1ms'\nbudget.reserve = 100\n{fields}");
    registry.load(&<Settings>::parse("app.toml", &text).unwrap().dependencies).unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_kind_of_client_follows_and_keeps_its_connection() {
    let ok = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
    let (server, registry) = (Proxy::to_service(ok, []), Registry::new());
    load(&registry, "");
    let (stack, url) = (registry.stack("api").unwrap(), server.url("/"));
    // HTTP/2, so that no request races with its predecessor's return to the pool.
    let builder = || reqwest_builder().http2_prior_knowledge();
    let hyper = stack.layer(Client::builder(TokioExecutor::new()).http2_only(true).build_http());
    let reqwest = stack.reqwest(builder()).unwrap();
    let transport = tower_steady::reqwest::transport(builder()).unwrap();
    let middleware =
        reqwest_middleware::ClientBuilder::new(transport).with(stack.reqwest_middleware()).build();
    let channel = tonic::transport::Channel::from_shared(url.clone()).unwrap().connect_lazy();
    let tonic = stack.tonic(channel);

    for header in ["first-key", "second-key", "third-key"] {
        load(&registry, &format!("dedupe_window = '1h'\nkey_header = '{header}'"));
        let before = server.seen().len();
        hyper.send(Request::post(&url).body(Body::empty()).unwrap()).await.unwrap();
        reqwest.post(&url).send().await.unwrap();
        middleware.post(&url).send().await.unwrap();
        let request = Request::post(&url).body(tonic::body::Body::empty()).unwrap();
        tonic.clone().oneshot(request).await.unwrap();

        let seen = server.seen().split_off(before);
        assert_eq!(seen.iter().filter(|it| it.request.headers().contains_key(header)).count(), 4);
    }
    assert_eq!(server.connections(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_call_under_way_and_a_fixed_stack_keep_their_settings() {
    let registry = Registry::new();
    load(&registry, "deadline = '10s'");
    let stack = registry.stack("api").unwrap();
    let [client, fixed] =
        [&stack, &stack.current()].map(|it| it.layer(Mock::new(repeat(Fault::Stall(secs(5))))));
    let request = || post().body(Body::empty()).unwrap();

    let under_way = tokio::spawn(client.send(request()));
    tokio::time::sleep(secs(1)).await;
    load(&registry, "deadline = '2s'");
    assert!(client.send(request()).await.unwrap_err().is_timeout());
    assert!(under_way.await.unwrap().is_ok() && fixed.send(request()).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_hosts_stack_follows_and_keeps_its_own_budget() {
    let registry = Registry::new();
    load(&registry, "max_attempts = 1");
    let host = registry.stack_for("api", &"a.example".parse().unwrap()).unwrap();
    let client = host.layer(Mock::new(repeat(Fault::status(503))));

    load(&registry, "max_attempts = 4");
    assert_eq!(client.send(get().body(Body::empty()).unwrap()).await.report().attempts, 4);
    let shared = registry.stack("api").unwrap();
    assert_eq!((host.budget().totals().calls, shared.budget().totals().calls), (1, 0));
}
