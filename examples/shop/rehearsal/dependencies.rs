//! A bank, three replicas of a stock service and a mail service, each behind a bad network.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{HeaderMap, StatusCode},
    middleware::map_request,
    routing::{get, post},
};
use tokio::time::{Instant, sleep};
use tonic::{Status, service::Routes};
use tower_steady::{
    Scope,
    dedupe::{Dedupe, MemoryStore},
    server::DedupeLayer,
};
use tower_steady_test::{Fault, Proxy, Reply, seeded};

use crate::{
    checkout::{Cart, Order},
    generated::stock_server::{Stock, StockServer},
    server::bearer,
};

const TOKEN_LIFE: Duration = Duration::from_secs(1);

pub(super) fn faults(seed: u64) -> impl Iterator<Item = Fault> + Send {
    let odds = [
        (0.04, Fault::DropReply),
        (0.02, Fault::Reset),
        (0.02, Fault::DeliverTwice),
        (0.01, Fault::CutBody),
        (0.01, Fault::status(503)),
        (0.01, Fault::ReplaceReply(Reply::new(502))),
        (0.02, Fault::StallReply(Duration::from_millis(200))),
    ];
    seeded(seed, odds)
}

/// Everything of one kind that a dependency has done.
#[derive(Default)]
pub(super) struct Effects {
    /// The key and the item of each.
    pub(super) made: Vec<(String, String)>,
    undone: HashSet<String>,
}

impl Effects {
    fn add(&mut self, headers: &HeaderMap, item: String) -> String {
        let key = String::from_utf8_lossy(headers["idempotency-key"].as_bytes()).into_owned();
        self.made.push((key.clone(), item));
        key
    }

    pub(super) fn standing(&self) -> impl Iterator<Item = &(String, String)> {
        self.made.iter().filter(|(key, _)| !self.undone.contains(key))
    }
}

#[derive(Default)]
pub(super) struct Books {
    pub(super) charges: Effects,
    pub(super) holds: Effects,
    pub(super) mails: Effects,
    /// When each was issued.
    pub(super) tokens: HashMap<String, Instant>,
}

#[derive(Clone, Default)]
pub(super) struct SharedBooks(Arc<Mutex<Books>>);

impl SharedBooks {
    pub(super) fn lock(&self) -> MutexGuard<'_, Books> {
        self.0.lock().expect("no holder panics")
    }
}

pub(super) struct Dependencies {
    pub(super) books: SharedBooks,
    pub(super) payments: Proxy,
    pub(super) stock: [Proxy; 3],
    pub(super) mail: Proxy,
}

impl Dependencies {
    pub(super) fn start() -> Self {
        let (books, dedupe) = (SharedBooks::default(), Dedupe::leased(MemoryStore::new()));
        let keyed = |name| DedupeLayer::new(dedupe.clone(), name, Scope::single_tenant());
        let bank = Router::new()
            .route("/charges", post(charge))
            .route("/refunds", post(refund))
            .route_layer(keyed("bank"))
            .route_layer(map_request({
                let books = books.clone();
                move |request| std::future::ready(check_token(&books, request))
            }))
            .route("/token", get(issue_token));
        let stock = Routes::new(StockServer::new(books.clone())).into_axum_router();
        let stock = stock.layer(keyed("stock"));
        let mail = Router::new().route("/receipts", post(send_mail)).route_layer(keyed("mail"));
        Self {
            payments: Proxy::to_service(bank.with_state::<()>(books.clone()), faults(1)),
            stock: [2, 3, 4].map(|seed| Proxy::to_service(stock.clone(), faults(seed))),
            mail: Proxy::to_service(mail.with_state::<()>(books.clone()), faults(5)),
            books,
        }
    }
}

async fn issue_token(State(books): State<SharedBooks>) -> String {
    let token = uuid::Uuid::now_v7().to_string();
    books.lock().tokens.insert(token.clone(), Instant::now());
    token
}

fn check_token(books: &SharedBooks, request: Request) -> Result<Request, StatusCode> {
    let issued = bearer(&request).and_then(|token| books.lock().tokens.get(token).copied());
    issued.filter(|at| at.elapsed() < TOKEN_LIFE).map(|_| request).ok_or(StatusCode::UNAUTHORIZED)
}

async fn charge(
    State(books): State<SharedBooks>,
    headers: HeaderMap,
    Json(cart): Json<Cart>,
) -> StatusCode {
    if cart.card == "declined" {
        return StatusCode::PAYMENT_REQUIRED;
    }
    books.lock().charges.add(&headers, cart.item);
    if cart.card == "slow" {
        // The shop gives up before this.
        sleep(Duration::from_secs(3)).await;
    }
    StatusCode::CREATED
}

async fn refund(State(books): State<SharedBooks>, Json(key): Json<String>) {
    books.lock().charges.undone.insert(key);
}

async fn send_mail(State(books): State<SharedBooks>, headers: HeaderMap, Json(order): Json<Order>) {
    books.lock().mails.add(&headers, order.item);
}

#[tonic::async_trait]
impl Stock for SharedBooks {
    async fn reserve(
        &self,
        item: tonic::Request<String>,
    ) -> tonic::Result<tonic::Response<String>> {
        let (metadata, _, item) = item.into_parts();
        if item.starts_with("rare") {
            return Err(Status::failed_precondition("sold out"));
        }
        Ok(self.lock().holds.add(&metadata.into_headers(), item).into())
    }

    async fn release(
        &self,
        hold: tonic::Request<String>,
    ) -> tonic::Result<tonic::Response<String>> {
        self.lock().holds.undone.insert(hold.get_ref().clone());
        Ok(hold.into_inner().into())
    }
}
