//! One replica: its layers, its relay and its shutdown.

use std::time::Duration;

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header::AUTHORIZATION},
    middleware::map_request,
    routing::post,
};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::oneshot,
    time::timeout,
};
use tower::ServiceBuilder;
use tower_http::{catch_panic::CatchPanicLayer, compression::CompressionLayer, trace::TraceLayer};
use tower_steady::{
    BoxError, InboundLayer,
    admin::Admin,
    dedupe::{Dedupe, TransactionalStore},
    outbox::{Outbox, effect_of, store::OutboxWriter},
    server::{DedupeLayer, Scope},
    store::{PgStore, SqliteStore},
};

use crate::{
    checkout::{Customer, Order, checkout},
    clients::{Clients, WINDOW},
    database::Orders,
    reconcile::reconcile,
};

/// The environment variable that holds a [`Config`], as JSON.
pub(crate) const CONFIG: &str = "SHOP_REPLICA";
const GRACE: Duration = Duration::from_secs(10);

#[derive(Deserialize, Serialize)]
pub(crate) struct Config {
    pub(crate) store: String,
    pub(crate) payments: String,
    pub(crate) stock: Vec<String>,
    pub(crate) mail: String,
    pub(crate) admin_token: String,
    /// How long a customer has to come back before a checkout in doubt is undone.
    pub(crate) patience: Duration,
}

pub(crate) async fn run(config: Config) -> Result<(), BoxError> {
    match config.store.strip_prefix("sqlite://") {
        Some(path) => serve(SqliteStore::open(path).await?, config).await,
        None => serve(PgStore::new(PgPool::connect(&config.store).await?).await?, config).await,
    }
}

async fn serve<C: Orders>(
    store: impl TransactionalStore<Connection = C> + OutboxWriter<Connection = C> + Clone,
    config: Config,
) -> Result<(), BoxError> {
    let clients = Clients::new(&config)?;
    let receipts = Outbox::new(store.clone(), "mail", WINDOW)?;
    let mail = clients.mail.clone();
    let relay = receipts.relay(move |key, order: Order| {
        let request = mail.post("/receipts").json(&order).idempotency_key(key);
        async { effect_of(request.send().await) }
    });

    let dedupe = Dedupe::transactional(store);
    let orders = DedupeLayer::new(dedupe.clone(), "orders", Scope::from_extension::<Customer>());
    let shop = Router::new()
        .route("/checkout", post(checkout))
        .route_layer(orders.clone())
        .route_layer(map_request(authenticate))
        .with_state((clients.clone(), receipts.clone()));

    let Config { admin_token, patience, .. } = config;
    let admin = Router::new()
        .route("/reconcile", post(reconcile))
        .fallback_service(Admin::new().source(orders.clone()).source(receipts))
        .layer(map_request(move |request: Request| {
            // Hashes compare in constant time.
            let hash = |token: &str| blake3::hash(token.as_bytes());
            let allowed = bearer(&request).map(hash) == Some(hash(&admin_token));
            async move { allowed.then_some(request).ok_or(StatusCode::UNAUTHORIZED) }
        }))
        .with_state((clients, orders, patience));

    // The first is outermost.
    let layers = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(CatchPanicLayer::new())
        .layer(CompressionLayer::new())
        .layer(InboundLayer::new(Duration::from_secs(30)));
    let app = shop.nest("/admin", admin).layer(layers);

    let (listener, stop) = (TcpListener::bind("127.0.0.1:0").await?, stop_signal()?);
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, app).with_graceful_shutdown(stop).await?;
    timeout(GRACE, dedupe.drain()).await?;
    relay.drain(GRACE).await;
    Ok(())
}

/// Stands for a real log-in: any token is taken as a customer's name.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let customer: Customer = bearer(&request).ok_or(StatusCode::UNAUTHORIZED)?.into();
    request.extensions_mut().insert(customer);
    Ok(request)
}

pub(crate) fn bearer(request: &Request) -> Option<&str> {
    request.headers().get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")
}

/// SIGTERM, or the end of standard input, so that a replica never outlives the rehearsal.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, (ended, input_ended)) =
        (signal(SignalKind::terminate())?, oneshot::channel());
    std::thread::spawn(|| ended.send(std::io::stdin().lines().count()));
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = input_ended => {} }
    })
}
