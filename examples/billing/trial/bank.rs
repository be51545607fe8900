//! A bank that honours keys, changes its price all the time, and declines some cards.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};

const LATENCY: Duration = Duration::from_millis(30);
pub(super) const PAYOUTS: usize = 300;
/// The line of the payouts that goes to a closed account.
const CLOSED: usize = 100;

#[derive(Default)]
pub(super) struct Books {
    requests: usize,
    /// The request that each key was first used for, and its reply.
    pub(super) keys: HashMap<String, (Value, StatusCode, Value)>,
    /// Each has an `id`, and the fields of its request.
    pub(super) charges: Vec<Value>,
    pub(super) transfers: Vec<Value>,
}

pub(super) type Shared = Arc<Mutex<Books>>;

pub(super) fn router(books: Shared) -> Router {
    let price = async |books: State<Shared>| Json(500 + books.lock().unwrap().requests % 100);
    Router::new()
        .route("/price", get(price))
        .route("/payouts-due", get(async || Json(payouts_due())))
        .route("/charges", post(write))
        .route("/transfers", post(write))
        .with_state(books)
}

/// Each seller has two identical lines.
pub(super) fn payouts_due() -> Vec<Value> {
    let seller =
        |line| if line == CLOSED { "closed".into() } else { format!("seller-{}", line / 2) };
    (0..PAYOUTS).map(|line| json!({ "seller": seller(line), "amount": 1000 })).collect()
}

async fn write(
    books: State<Shared>,
    uri: Uri,
    headers: HeaderMap,
    Json(asked): Json<Value>,
) -> Response {
    let key = headers.get("idempotency-key").and_then(|key| key.to_str().ok()).unwrap_or_default();
    let response = books.lock().unwrap().answer(uri.path(), key, asked);
    tokio::time::sleep(LATENCY).await;
    response
}

impl Books {
    fn answer(&mut self, path: &str, key: &str, asked: Value) -> Response {
        self.requests += 1;
        match self.keys.get(key) {
            Some((first, status, reply)) if *first == asked => {
                return (*status, [("idempotent-replayed", "true")], Json(reply)).into_response();
            }
            Some(_) => {
                let mismatch = json!({ "error": { "type": "idempotency_error" } });
                return (StatusCode::BAD_REQUEST, Json(mismatch)).into_response();
            }
            None if self.requests.is_multiple_of(97) => {
                return StatusCode::TOO_MANY_REQUESTS.into_response();
            }
            None => {}
        }
        let mut made = asked.clone();
        made["id"] = format!("object-{}", self.requests).into();
        let (status, reply) = match (asked["card"].as_str(), asked["seller"].as_str()) {
            (Some("expired"), _) => (StatusCode::PAYMENT_REQUIRED, json!({ "error": "declined" })),
            (_, Some("closed")) => (StatusCode::NOT_FOUND, json!({ "error": "closed" })),
            _ => {
                let list = if path == "/charges" { &mut self.charges } else { &mut self.transfers };
                list.push(made.clone());
                (StatusCode::CREATED, made)
            }
        };
        self.keys.insert(key.into(), (asked, status, reply.clone()));
        (status, Json(reply)).into_response()
    }
}
