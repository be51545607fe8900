//! A caller and three services in a row: shop, orders and ledger. The handlers hold no code for
//! deadlines, keys or retries; `InboundLayer` and each dependency's stack do it all.

use std::{
    future::pending,
    iter,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    http::{Method, Request, StatusCode, Uri},
    routing::get,
};
use clap::Parser;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout},
};
use tower::{Layer, ServiceExt};
use tower_steady::{
    BoxError, CallOptions, InboundLayer, Outcome, OutcomeExt, Policy, Scope, Steady,
    dedupe::{Dedupe, MemoryStore},
    http::Body,
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, serve};

/// Shows a deadline, a cancellation and keys travelling down three services, and retries that do
/// not multiply. Fails if any of them does not.
#[derive(Parser)]
struct Args {}

fn client(dependency: &str) -> Result<Steady<Client<HttpConnector, Body>>, BoxError> {
    let policy = Policy::new(dependency).internal().dedupe_window(Duration::from_secs(3600));
    Ok(policy.build()?.layer(Client::builder(TokioExecutor::new()).build_http()))
}

fn inbound() -> InboundLayer {
    // With several tenants, take the scope from authentication: `Scope::from_extension`.
    InboundLayer::new(Duration::from_secs(30)).scope(Scope::single_tenant())
}

/// A service whose only work is one call to `dependency`, so running it twice does no harm.
fn calling(dependency: &str, url: String) -> Result<Router, BoxError> {
    let client = client(dependency)?;
    let handler = async move |method: Method, uri: Uri| {
        let request = Request::builder().method(method).uri(format!("{url}{}", uri.path()));
        match client.oneshot(request.body(Body::empty()).expect("a valid request")).await {
            Ok(response) => response.status(),
            Err(error) if error.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
            Err(_) => StatusCode::BAD_GATEWAY,
        }
    };
    Ok(Router::new().fallback(handler).layer(inbound()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    Args::parse();
    run().await
}

async fn run() -> Result<(), BoxError> {
    let entries = Arc::new(AtomicUsize::new(0));
    let written = entries.clone();
    let (started, mut audits) = mpsc::unbounded_channel();
    let audit = async move || {
        // The channel closes when this handler is dropped.
        let (_running, stopped) = oneshot::channel::<()>();
        _ = started.send(stopped);
        pending::<()>().await;
    };
    let ledger = Router::new()
        .route("/entries", get("[]").post(async move || _ = written.fetch_add(1, Relaxed)))
        .route("/audit", get(audit))
        .layer(DedupeLayer::new(
            Dedupe::leased(MemoryStore::new()),
            "ledger",
            Scope::single_tenant(),
        ))
        .layer(inbound());

    // Faults are injected in front of the first service and the last.
    let ledger = Proxy::to_service(ledger, []);
    let orders = serve(calling("ledger", ledger.url(""))?);
    let shop = Proxy::to_service(calling("orders", orders.url(""))?, []);
    let caller = client("shop")?;
    let call = |method: Method, path| {
        let options = CallOptions::new().deadline(Duration::from_secs(10));
        let request = Request::builder().method(method).uri(shop.url(path)).extension(options);
        caller.clone().oneshot(request.body(Body::empty()).expect("a valid request"))
    };

    call(Method::GET, "/entries").await?;
    let left: u32 = ledger.seen()[0].header("request-timeout-ms").unwrap_or_default().parse()?;
    println!("deadline:     the caller allowed 10000 ms, and the ledger was given {left} ms");
    assert!(left < 10_000);

    let waiting = tokio::spawn(call(Method::GET, "/audit"));
    let stopped = timeout(Duration::from_secs(5), audits.recv()).await?.ok_or("no audit")?;
    let gave_up = Instant::now();
    waiting.abort();
    _ = timeout(Duration::from_secs(5), stopped).await?;
    println!("cancellation: the ledger stopped {:.1?} after the caller left", gave_up.elapsed());

    let before = ledger.seen().len();
    shop.inject([Fault::DropReply]);
    let outcome = call(Method::POST, "/entries").await.outcome();
    let (writes, entries) = (ledger.seen().len() - before, entries.load(Relaxed));
    println!("child keys:   a lost reply reran the chain; {writes} writes made {entries} entry");
    assert_eq!((outcome, writes, entries), (Outcome::Succeeded, 2, 1));

    let before = ledger.seen().len();
    ledger.inject(iter::repeat(Fault::status(503)));
    let report = call(Method::GET, "/entries").await.report();
    let attempts = ledger.seen().len() - before;
    println!("retries:      a failing ledger saw {attempts} attempts, not 3 x 3 x 3 ({report})");
    assert_eq!((attempts, report.attempts), (3, 1));
    Ok(())
}

#[tokio::test]
async fn the_chain_keeps_its_promises() {
    run().await.unwrap();
}
