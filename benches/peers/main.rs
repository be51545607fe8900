//! The rows of the `dedupe` benchmark that compare with other crates: `peers memory`, or
//! `peers redis URL`.

#[path = "../dedupe/harness.rs"]
mod harness;

use std::sync::Arc;

use axum::{Router, body::Body, http::Request, routing::get};
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use harness::{Contender, Keys, Load, bare, deduped, per_second, race, round, verdict};
use idempotent::{IdempotencyStore, middleware::IdempotencyLayer, valkey::ValkeyStore};
use ruts::{
    CookieOptions, Session, SessionLayer,
    store::{Ttl, moka::MokaStore},
};
use tokio::runtime::{Builder, Runtime};
use tower::Service;
use tower_steady_dedupe::{Dedupe, MemoryStore};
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

fn memory() {
    println!("\nMemory store, through axum: nanoseconds added to a request");
    println!("  {:<36}{:>7}{:>12}{:>17}", "", "ours", "idempotent", "axum-idempotent");
    let make = async |index| match index {
        0 => bare().into(),
        1 => deduped(bare(), Dedupe::leased(MemoryStore::new())).into(),
        2 => idempotent(idempotent::memory::MemoryStore::builder().try_build().unwrap()).into(),
        _ => axum_idempotent().await,
    };
    for threads in [1, 2] {
        let runtime = runtime(threads as usize);
        for (work, keys) in [("first", Keys::New), ("replay", Keys::Replayed)] {
            for (shape, clients, task_per_request) in [
                ("one task each", threads, false),
                ("task a request", threads, true),
                ("1,000 at once", 1000, false),
            ] {
                let load = Load { task_per_request, ..Load::new(keys, clients, 3000) };
                let [bare, ours, one, other] = runtime.block_on(race(load, make));
                let [ours, one, other] = [ours, one, other].map(|nanos| nanos - bare);
                let (name, ratio) =
                    (format!("{threads} thread, {work}, {shape}"), ours / one.min(other));
                println!(
                    "  {name:<36}{ours:>7.0}{one:>12.0}{other:>17.0}  {ratio:.2} {}",
                    verdict(ratio <= 0.5)
                );
            }
        }
    }
    let contended = race(Load::new(Keys::Contended, 16, 16_000), async |_| make(1).await);
    let [nanos] = runtime(2).block_on(contended);
    println!("  16 clients on each key: {:.0} requests a second", per_second(nanos));
}

async fn redis(url: &str) {
    println!("\nRedis, leased: requests a second");
    let client = redis::Client::open(url).unwrap();
    let apps = [
        deduped(bare(), Dedupe::leased(RedisStore::new(client.clone()).await.unwrap())),
        idempotent(ValkeyStore::with_url(url).try_build().await.unwrap()),
    ];
    for (work, keys) in [("first", Keys::New), ("replay", Keys::Replayed)] {
        for (clients, requests) in [(1, 400), (64, 1920)] {
            let load = Load::new(keys, clients, requests);
            let [ours, peer] = race(load, async |n| apps[n].clone().into()).await.map(per_second);
            println!(
                "  {work:<6} {clients:>2} clients: ours {ours:>6.0}, idempotent {peer:>6.0}: {:.2}× {}",
                ours / peer,
                verdict(ours >= peer),
            );
        }
    }
    let ours = Contender::from(apps[0].clone());
    let [nanos] = race(Load::new(Keys::Contended, 16, 1600), async |_| ours.clone()).await;
    println!("  16 clients on each key: {:.0}", per_second(nanos));

    let mut connection = client.get_connection().unwrap();
    let mut reads = async |keys| {
        redis::cmd("CONFIG").arg("RESETSTAT").exec(&mut connection).unwrap();
        round(&ours, Load::new(keys, 1, 1000)).await;
        let stats: redis::InfoDict = redis::cmd("INFO").query(&mut connection).unwrap();
        stats.get::<u32>("total_reads_processed").unwrap() / 1000
    };
    let (first, both) = (reads(Keys::New).await, reads(Keys::Replayed).await);
    println!(
        "  round trips: {first}, and {} for a replay {}",
        both - first,
        verdict((first, both) == (2, 3))
    );
}
