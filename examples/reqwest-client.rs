//! reqwest's request builder, with safe retries and a truthful outcome.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{Json, Router, routing::post};
use clap::Parser;
use tower_steady::{
    BoxError, IdempotencyKey, Outcome, OutcomeExt, Policy, Scope,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, Reply};

/// Places orders with reqwest through lost replies, a redirect and an outage, and checks what the
/// server recorded.
#[derive(Parser)]
struct Args {}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    run().await
}

async fn run() -> Result<(), BoxError> {
    // reqwest's default features would choose a TLS provider by themselves.
    #[expect(deprecated, reason = "loopback calls need no post-quantum keys")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let orders = Arc::new(Mutex::new(Vec::new()));
    let recorded = orders.clone();
    let place = post(async move |Json(order): Json<u32>| recorded.lock().unwrap().push(order));
    let dedupe =
        DedupeLayer::new(Dedupe::leased(MemoryStore::new()), "payments", Scope::single_tenant());
    let server =
        Router::new().route("/orders", place.clone().layer(dedupe)).route("/legacy", place);
    let mut network = Proxy::to_service(server, []);

    // One dependency dedupes by key. Nothing is known of the other.
    let builder = || reqwest::Client::builder().no_proxy();
    let day = Duration::from_secs(24 * 3600);
    let shop = Policy::new("shop").dedupe_window(day).build()?.reqwest(builder())?;
    let legacy = Policy::new("legacy").build()?.reqwest(builder())?;

    network.inject([Fault::DropReply, Fault::status(503)]);
    let request = shop.post(network.url("/orders")).json(&1).timeout(Duration::from_secs(5));
    let keyed = request.idempotency_key(IdempotencyKey::derive("order", "1")).send().await;
    println!("Keyed, its reply lost and then a 503: {}", keyed.report());

    network.inject([Fault::DropReply]);
    let lost = legacy.post(network.url("/legacy")).json(&2).send().await;
    println!("Unkeyed, its reply lost: {}", lost.report());

    let see_other = Reply::new(303).with_header("location", "/receipt");
    network.inject([Fault::ReplaceReply(see_other), Fault::status(429)]);
    let redirected = legacy.post(network.url("/legacy")).json(&3).send().await;
    println!("Unkeyed, redirected to a 429: {}", redirected.report());

    network.go_down().await;
    let fresh = Policy::new("legacy").build()?.reqwest(builder())?;
    let refused = fresh.post(network.url("/legacy")).json(&4).send().await;
    println!("Unkeyed, the server down: {}", refused.report());

    let orders = orders.lock().unwrap().clone();
    println!("The server holds orders {orders:?}");
    let unknown = || Outcome::Unknown { key: None };
    let outcomes = [keyed, lost, redirected, refused].map(|result| result.outcome());
    if orders != [1, 2, 3]
        || outcomes != [Outcome::Succeeded, unknown(), unknown(), Outcome::NotSent]
    {
        return Err("an order was duplicated, lost or misreported".into());
    }
    Ok(())
}

#[tokio::test]
async fn each_order_applies_at_most_once_and_is_reported_truthfully() {
    run().await.unwrap();
}
