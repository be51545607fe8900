//! The rows of the `dedupe` benchmark that compare with other crates: `peers memory`, or
//! `peers redis URL`.

use std::sync::Arc;

use axum::{Router, body::Body, http::Request, routing::get};
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use idempotent::{IdempotencyStore, middleware::IdempotencyLayer, valkey::ValkeyStore};
use ruts::{
    CookieOptions, Session, SessionLayer,
    store::{Ttl, moka::MokaStore},
};
use tokio::runtime::{Builder, Runtime};
use tower::Service;
use tower_steady_dedupe::{Dedupe, MemoryStore};
use tower_steady_load::{Contender, Keys, Load, bare, deduped, per_second, race, verdict};
use tower_steady_store::RedisStore;

fn main() {
    match std::env::args().nth(2) {
        Some(url) => runtime(2).block_on(redis(&url)),
        None => memory(),
    }
}

fn runtime(threads: usize) -> Runtime {
    Builder::new_multi_thread().worker_threads(threads).enable_all().build().unwrap()
}

fn idempotent(store: impl IdempotencyStore + Clone) -> Router {
    let layer = IdempotencyLayer::new(store);
    bare().layer(layer.scope(|head| Some(head.headers.get("tenant")?.to_str().ok()?.to_owned())))
}

/// In its fastest mode, which takes no fingerprint. Its scope is a session, so it needs one.
async fn axum_idempotent() -> Contender {
    let options = IdempotentOptions::new(3600).use_idempotency_key_header(None, false);
    let sessions = SessionLayer::new(Arc::new(MokaStore::builder().build()));
    let log_in = async |session: Session<MokaStore>| {
        session.set("user", &1, Ttl::new(3600).unwrap(), None).await.unwrap();
    };
    let mut app = bare()
        .layer(IdempotentLayer::<MokaStore>::new(options.replay_header_name("idempotent-replayed")))
        .route("/", get(log_in))
        .layer(sessions.with_cookie_options(CookieOptions::build().name("session").max_age(3600)))
        .layer(tower_cookies::CookieManagerLayer::new());
    let reply = app.call(Request::new(Body::empty())).await.unwrap();
    let cookie = reply.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    Contender(app, cookie.parse().unwrap())
}

/// Each request has a task of its own, as on a server.
fn memory() {
    let make = async |index| match index {
        0 => bare().into(),
        1 => deduped(bare(), Dedupe::leased(MemoryStore::new())).into(),
        2 => idempotent(idempotent::memory::MemoryStore::builder().try_build().unwrap()).into(),
        _ => axum_idempotent().await,
    };
    for (name, threads, keys, clients) in [
        ("Memory: ns added", 1, Keys::New, 1),
        ("1,000 at once", 1, Keys::New, 1000),
        ("Two threads", 2, Keys::New, 2),
        ("Replays", 1, Keys::Replayed, 1),
    ] {
        let load = Load { task_per_request: true, ..Load::new(keys, clients, 3000) };
        let [bare, ours, one, other] = runtime(threads).block_on(race(load, make));
        let [ours, one, other] = [ours, one, other].map(|nanos| nanos - bare);
        println!("| {name} | {ours:.0} | {one:.0} | {other:.0} | {:.2} |", ours / one.min(other));
    }
}

async fn redis(url: &str) {
    let client = redis::Client::open(url).unwrap();
    let apps = [
        deduped(bare(), Dedupe::leased(RedisStore::new(client).await.unwrap())),
        idempotent(ValkeyStore::with_url(url).try_build().await.unwrap()),
    ];
    for (name, keys, target) in [
        ("Redis, 64 clients: requests/s", Keys::New, Some(1.77)),
        ("Replays", Keys::Replayed, None),
    ] {
        let load = Load::new(keys, 64, 3840);
        let [ours, peer] = race(load, async |n| apps[n].clone().into()).await.map(per_second);
        let verdict = target.map_or("", |target| verdict(ours >= target * peer));
        println!("| {name} | {ours:.0} | {peer:.0} | | {:.2}×{verdict} |", ours / peer);
    }
}
