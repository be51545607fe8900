//! The keys that a handler's calls are given.

use std::collections::HashSet;

use axum::{Router, extract::Request};
use http::{HeaderMap, Method, StatusCode};
use tower::ServiceExt;
use tower_steady::{
    CallOptions, Context, Safety, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::{DedupeLayer, NotApplied},
};
use tower_steady_test::{Fault, Proxy, serve};

use crate::support::{Dependency, Log, WINDOW, inbound, policy, request};

fn scope() -> Scope {
    Scope::from_fn(|head| head.headers.get("tenant").cloned())
}

/// A dependency that notes each key.
fn child(name: &str, keys: &Log<String>) -> Dependency {
    let keys = keys.clone();
    let note = async move |headers: HeaderMap| {
        keys.push(headers["idempotency-key"].to_str().unwrap().to_owned());
    };
    Dependency::on(policy(name).dedupe_window(WINDOW), Router::new().fallback(note))
}

fn keyed(tenant: &str, key: &str) -> Request {
    request(Method::POST, &[("tenant", tenant), ("idempotency-key", key)])
}

fn step(name: &'static str) -> Request {
    let mut request = request(Method::POST, &[]);
    request.extensions_mut().insert(CallOptions::new().step(name));
    request
}

fn distinct(keys: &[String]) -> usize {
    keys.iter().collect::<HashSet<_>>().len()
}

/// A new instance of a service that posts twice to one dependency and once to another.
fn posting(keys: &Log<String>) -> Router {
    let (stock, bank) = (child("stock", keys), child("bank", keys));
    Router::new().fallback(async move || {
        for next in [&stock, &stock, &bank] {
            next.call(Method::POST).await.unwrap();
        }
        (StatusCode::SERVICE_UNAVAILABLE, NotApplied, "")
    })
}

/// Both layers that can give a handler its keys.
const LAYERS: [fn(Router) -> Router; 2] = [
    |router| router.layer(inbound().scope(scope())),
    |router| {
        router.layer(DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "requests", scope()))
    },
];

async fn child_keys(layer: fn(Router) -> Router, request: Request) -> Vec<String> {
    let keys = Log::new();
    layer(posting(&keys)).oneshot(request).await.unwrap();
    keys.take()
}

#[tokio::test(start_paused = true)]
async fn a_rerun_on_any_instance_repeats_its_keys_and_identical_calls_get_different_ones() {
    for layer in LAYERS {
        let first = child_keys(layer, keyed("acme", "k1")).await;
        assert_eq!(distinct(&first), 3);
        assert_eq!(child_keys(layer, keyed("acme", "k1")).await, first);
        assert_eq!(child_keys(layer, keyed("acme", "\"k1\"")).await, first);
    }
}

#[tokio::test(start_paused = true)]
async fn no_two_tenants_or_operations_share_a_key() {
    for layer in LAYERS {
        let mut keys = vec!["k1".to_owned()];
        for (tenant, key) in
            [("acme", "k1"), ("acme", "k2"), ("zeta", "k1"), ("a:b", "c"), ("a", "b:c")]
        {
            keys.extend(child_keys(layer, keyed(tenant, key)).await);
        }
        assert_eq!(distinct(&keys), 16);
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_tenant_or_a_key_child_keys_are_random() {
    let mut keys = Vec::new();
    for _ in 0..2 {
        keys.extend(child_keys(|router| router.layer(inbound()), keyed("acme", "k1")).await);
        for header in [("tenant", "acme"), ("idempotency-key", "k1")] {
            keys.extend(child_keys(LAYERS[0], request(Method::POST, &[header])).await);
        }
    }
    assert_eq!(distinct(&keys), 18);
}

#[tokio::test(start_paused = true)]
async fn named_steps_keep_their_keys_in_any_order_and_across_spawn() {
    let keys = Log::new();
    for order in [["seat", "meal"], ["meal", "seat"]] {
        let next = child("airline", &keys);
        let server = Router::new().fallback(async move || {
            next.send(step(order[0])).await.unwrap();
            let task = tokio::spawn(Context::current().scope(next.send(step(order[1]))));
            task.await.unwrap().unwrap();
        });
        LAYERS[0](server).oneshot(keyed("acme", "k1")).await.unwrap();
    }
    let [seat, meal, meal_again, seat_again] = keys.take().try_into().unwrap();
    assert!(seat == seat_again && meal == meal_again && seat != meal);
}

#[tokio::test(start_paused = true)]
async fn counts_rewind_for_each_attempt_of_an_enclosing_retry() {
    let keys = Log::new();
    let next = child("stock", &keys);
    let retrier = policy("work").retrier(|_| None).unwrap().safety(Safety::Repeatable);
    let server = LAYERS[0](Router::new().fallback(async move || {
        let post = || next.call(Method::POST);
        post().await.unwrap();
        let twice_then_fail = |_| {
            let (first, second) = (post(), post());
            async { Err::<(), _>(format!("{:?}", (first.await.is_ok(), second.await.is_ok()))) }
        };
        retrier.run(twice_then_fail).await.unwrap_err();
        post().await.unwrap();
    }));

    server.clone().oneshot(keyed("acme", "k1")).await.unwrap();
    let first = keys.take();
    let places: Vec<_> = first.iter().flat_map(|key| first.iter().position(|k| k == key)).collect();
    assert_eq!(places, [0, 1, 2, 1, 2, 1, 2, 7]);
    server.oneshot(keyed("acme", "k1")).await.unwrap();
    assert_eq!(keys.take(), first);
}

#[tokio::test]
async fn a_lost_reply_reruns_a_chain_and_its_last_service_applies_once() {
    let effects = Log::new();
    let log = effects.clone();
    let dedupe =
        DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "requests", Scope::single_tenant());
    let ledger = Router::new().fallback(async move || log.push(())).layer(dedupe);
    let last = Proxy::to_service(ledger, []);
    let client = |origin| Dependency::at(policy("next").dedupe_window(WINDOW), origin);
    let relay = |origin| client(origin).relay().layer(inbound().scope(Scope::single_tenant()));
    let middle = serve(relay(last.url("")));
    let first = Proxy::to_service(relay(middle.url("")), [Fault::DropReply]);

    assert_eq!(client(first.url("")).status(Method::POST).await, 200);
    assert_eq!((last.seen().len(), effects.take().len()), (2, 1));
}
