//! The subscriber's side: check the signature, and then handle each event once.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::State,
    http::{Request, StatusCode, request::Parts},
    middleware::map_request_with_state,
    routing::post,
};
use serde::Deserialize;
use sqlx::SqliteConnection;
use standardwebhooks::Webhook;
use tower_steady::{
    BoxError, Scope,
    dedupe::Dedupe,
    server::{DedupeLayer, EventId, Tx},
    store::SqliteStore,
};

#[derive(Deserialize)]
struct Event {
    r#type: String,
    order: u32,
}

pub(crate) async fn app(store: SqliteStore, secret: Webhook) -> Result<Router, BoxError> {
    const TABLE: &str = "CREATE TABLE IF NOT EXISTS events (type TEXT, order_id INTEGER)";
    sqlx::query(TABLE).execute(store.pool()).await?;
    let (dedupe, id) = (Dedupe::transactional(store), EventId::header("webhook-id"));
    Ok(Router::new()
        .route("/events", post(handle))
        .route_layer(DedupeLayer::inbox(dedupe, "shop", Scope::single_tenant(), id))
        // The last layer runs first, so a forged event never reaches the inbox.
        .route_layer(map_request_with_state(Arc::new(secret), verify)))
}

async fn verify(
    State(secret): State<Arc<Webhook>>,
    head: Parts,
    body: Bytes,
) -> Result<Request<Body>, StatusCode> {
    secret.verify(&body, &head.headers).map_err(|_| StatusCode::UNAUTHORIZED)?;
    Ok(Request::from_parts(head, body.into()))
}

async fn handle(mut tx: Tx<SqliteConnection>, Json(event): Json<Event>) -> StatusCode {
    let insert = sqlx::query("INSERT INTO events VALUES ($1, $2)");
    match insert.bind(event.r#type).bind(event.order).execute(&mut *tx).await {
        Ok(_) => StatusCode::NO_CONTENT,
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
