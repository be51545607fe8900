//! Sends requests to axum routers in process, and times them in interleaved rounds.

#![allow(missing_docs, missing_debug_implementations, reason = "only benchmarks use this library")]

use std::{
    env,
    future::poll_fn,
    sync::atomic::{AtomicU64, Ordering},
    task::Poll,
};

use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    http::{HeaderValue, Request, StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use tokio::{task::JoinSet, time::Instant};
use tower::Service;
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::{DedupeLayer, Scope};

pub const CHARGE: &str = r#"{"amount":1200,"currency":"eur","customer":"cus_17"}"#;
const CHARGED: &str = r#"{"id":"ch_1","object":"charge","amount":1200,"currency":"eur"}"#;
/// The environment variable that sets how many rounds are timed.
pub const ROUNDS: &str = "STEADY_ROUNDS";

pub fn rounds() -> usize {
    let parse = |text: String| text.parse().ok().filter(|&rounds| rounds > 0);
    env::var(ROUNDS).map_or(15, |text| parse(text).expect("STEADY_ROUNDS must be above zero"))
}

pub fn charged() -> Response {
    let headers = [(header::CONTENT_TYPE, "application/json"), (header::LOCATION, "/charges/ch_1")];
    (StatusCode::CREATED, headers, CHARGED).into_response()
}

/// A handler that reads its body and is pending once, as if for I/O.
pub fn bare() -> Router {
    let charge = async |_: Bytes| {
        let mut polled = false;
        let pending_once = poll_fn(|cx| {
            if std::mem::replace(&mut polled, true) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        });
        pending_once.await;
        charged()
    };
    Router::new().route("/charges", post(charge)).with_state(())
}

pub fn deduped<C: Send + 'static>(app: Router, dedupe: Dedupe<C>) -> Router {
    app.layer(DedupeLayer::new(
        dedupe,
        "requests",
        Scope::from_fn(|head| head.headers.get("tenant").cloned()),
    ))
}

/// Which keys are sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    New,
    /// Those of as many earlier requests, which are not timed.
    Replayed,
    /// Every client sends the same new keys at once.
    Contended,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub keys: Keys,
    pub clients: u64,
    pub requests: u64,
    pub task_per_request: bool,
}

impl Load {
    pub fn new(keys: Keys, clients: u64, requests: u64) -> Self {
        Self { keys, clients, requests, task_per_request: false }
    }
}

/// A router, and the cookie that its requests carry.
#[derive(Clone)]
pub struct Contender(pub Router, pub HeaderValue);

impl From<Router> for Contender {
    fn from(app: Router) -> Self {
        Self(app, HeaderValue::from_static("none"))
    }
}

/// Whether the reply was a replay.
async fn send(Contender(app, cookie): &mut Contender, key: u64) -> bool {
    let key = u128::from(key).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let request = Request::post("/charges")
        .header(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))
        .header(header::COOKIE, cookie.clone())
        .header("tenant", HeaderValue::from_static("acct_1032D82eZvKYlo2C"))
        .header(
            "idempotency-key",
            uuid::Uuid::from_u128(key).hyphenated().encode_lower(&mut [0; 36]).as_bytes(),
        );
    let (head, body) =
        app.call(request.body(Body::from(CHARGE)).unwrap()).await.unwrap().into_parts();
    assert_eq!(to_bytes(body, usize::MAX).await.unwrap(), CHARGED);
    head.headers.contains_key("idempotent-replayed")
}

/// Nanoseconds a request, and how many were replays.
async fn pass(contender: &Contender, load: Load, first_key: u64) -> (f64, u64) {
    let (start, each) = (Instant::now(), load.requests / load.clients);
    let clients = (0..load.clients).map(|client| {
        let mut contender = contender.clone();
        let first_key = first_key + if load.keys == Keys::Contended { 0 } else { client * each };
        async move {
            let mut replays = 0;
            for key in first_key..first_key + each {
                replays += u64::from(if load.task_per_request {
                    let mut contender = contender.clone();
                    tokio::spawn(async move { send(&mut contender, key).await }).await.unwrap()
                } else {
                    send(&mut contender, key).await
                });
            }
            replays
        }
    });
    let replays = clients.collect::<JoinSet<_>>().join_all().await.into_iter().sum();
    (start.elapsed().as_nanos() as f64 / load.requests as f64, replays)
}

/// Nanoseconds a request. A contender that replays at all must replay exactly what it should.
pub async fn round(contender: &Contender, load: Load) -> f64 {
    static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
    let first_key = NEXT_KEY.fetch_add(load.requests, Ordering::Relaxed);
    let expected = match load.keys {
        Keys::New => 0,
        Keys::Replayed => load.requests - pass(contender, load, first_key).await.1,
        Keys::Contended => load.requests - load.requests / load.clients,
    };
    let (nanos, replays) = pass(contender, load, first_key).await;
    let dedupes = send(&mut contender.clone(), first_key).await;
    assert_eq!(replays, if dedupes { expected } else { 0 });
    nanos
}

/// The median nanoseconds a request of each contender. `make` is called for every round.
pub async fn race<const N: usize>(load: Load, make: impl AsyncFn(usize) -> Contender) -> [f64; N] {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..=rounds() {
        for (index, times) in times.iter_mut().enumerate() {
            times.push(round(&make(index).await, load).await);
        }
    }
    // The first round only warms up.
    times.map(|mut times| median(times.split_off(1)))
}

pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

pub fn per_second(nanos: f64) -> f64 {
    1e9 / nanos
}

/// Ends a cell that has a target. The benchmark counts these words.
pub fn verdict(met: bool) -> &'static str {
    if met { ", met" } else { ", **missed**" }
}
