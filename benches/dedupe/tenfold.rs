//! What ten times the work costs, in time and in heap.
//!
//! `cargo bench --bench tenfold` starts its own PostgreSQL. It is apart from the `dedupe`
//! benchmark, which its allocator would slow down.

#[expect(dead_code, reason = "the `dedupe` benchmark uses the rest")]
mod databases;

use std::{array, convert::Infallible, future::ready, time::Duration};

use axum::{
    Router,
    http::{Request, Response},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use peak_alloc::PeakAlloc;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{CallOptions, Effect, IdempotencyKey, Policy, RateLimit, http::Body};
use tower_steady_dedupe::{Dedupe, Ending, Fingerprint, Finished, Intent, RecordId};
use tower_steady_load::{CHARGE, Keys, Load, deduped, median, round, verdict};
use tower_steady_outbox::Outbox;
use tower_steady_server::{
    admin::Admin,
    dedupe::{DedupeLayer, Scope},
};

use crate::databases::{DAY, Database, Postgres, Sqlite};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// Each size is ten times the one before.
const WORK: [&str; 6] = [
    "A handler's writes: 100, 1,000",
    "A handler's steps: 100, 1,000",
    "A handler's steps: 1,000, 10,000",
    "Unresolved operations, listed: 500, 5,000",
    "Unresolved operations, the admin service's first page",
    "Destinations with an entry each: 1,000, 10,000",
];

/// The seconds that some work took, and the most heap that it added.
type Cost = [f64; 2];

async fn cost(work: impl Future) -> Cost {
    HEAP.reset_peak_usage();
    let (start, heap) = (Instant::now(), HEAP.current_usage());
    work.await;
    [start.elapsed().as_secs_f64(), (HEAP.peak_usage() - heap) as f64]
}

/// A cell that says how much more `10 * size` costs than `size`, by the medians of five rounds.
async fn growth(size: u32, measure: impl AsyncFn(u32) -> Cost) -> String {
    let mut ratios = Vec::<Cost>::new();
    for _ in 0..5 {
        let (few, many) = (measure(size).await, measure(10 * size).await);
        ratios.push(array::from_fn(|figure| many[figure] / few[figure]));
    }
    let [time, heap] = [0, 1].map(|figure| median(ratios.iter().map(|it| it[figure]).collect()));
    // A hash table's size is a power of two, so ten times the entries can take 16 times the room.
    format!("{time:.1}×, {heap:.1}×{}", verdict(time <= 12.0 && heap <= 16.0))
}

/// A database whose operations each logged a write, and then failed.
async fn with_unresolved<D: Database>(server: &str, count: u32) -> D {
    let database = D::new(server).await;
    let dedupe = Dedupe::transactional(database.store());
    let bank = Policy::new("bank").dedupe_window(DAY).build().unwrap();
    let bank = bank.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty()))));
    let fail = |_| {
        let (id, bank) =
            (RecordId::new("requests", "acct", &IdempotencyKey::random()), bank.clone());
        dedupe.run(Intent::new(id, Fingerprint::default(), DAY), async move |operation| {
            let charge = Request::post("http://bank.test/charges").body(Body::from(CHARGE));
            bank.send(charge.unwrap()).await.unwrap();
            drop(operation.transaction().await.unwrap());
            Finished { ending: Ending::Failure, data: <_>::default(), value: () }
        })
    };
    stream::iter(0..count).map(fail).buffer_unordered(16).count().await;
    database
}

async fn one_request<D: Database>(database: &D, handler: Router) -> Cost {
    let app = deduped(handler, Dedupe::transactional(database.store())).into();
    cost(round(&app, Load::new(Keys::New, 1, 1))).await
}

async fn listing<D: Database>(database: &D, count: u32) -> Cost {
    let dedupe = Dedupe::transactional(database.store());
    let listed = dedupe.unresolved("requests").try_fold(0, |sum, _| ready(Ok(sum + 1)));
    cost(async { assert_eq!(listed.await.unwrap(), count) }).await
}

async fn first_page<D: Database>(database: &D) -> Cost {
    let dedupe = Dedupe::transactional(database.store());
    let admin = Admin::new().source(DedupeLayer::new(dedupe, "requests", Scope::single_tenant()));
    let page = admin.oneshot(Request::get("/unresolved").body(Body::empty()).unwrap());
    cost(async { assert!(page.await.unwrap().status().is_success()) }).await
}

async fn destinations<D: Database>(database: &D, count: u32) -> Cost {
    let outbox = Outbox::new(database.store(), "webhooks", DAY).unwrap();
    let mut tx = database.pool().begin().await.unwrap();
    for destination in 0..count {
        outbox.entry(&CHARGE).to(destination).add(&mut tx).await.unwrap();
    }
    tx.commit().await.unwrap();
    let cost = cost(outbox.relay(async |_, _: String| Effect::Succeeded).drain(DAY)).await;
    assert_eq!(outbox.backlog().stats().await.unwrap(), Default::default());
    cost
}

/// One call under each key. The rate is low, so the limit must remember every key.
async fn rate_limit_keys(count: u32) -> Cost {
    let limit = RateLimit::new(1, Duration::from_secs(60)).unwrap();
    let api = Policy::new("api").rate_limit(limit).build().unwrap();
    let api = api.layer(service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty()))));
    cost(async {
        for key in 0..count {
            let options = CallOptions::new().rate_limit_key(key);
            let request = Request::get("http://api.test/").extension(options);
            api.send(request.body(Body::empty()).unwrap()).await.unwrap();
        }
    })
    .await
}

/// A cell for each of [`WORK`].
async fn column<D: Database>(server: &str) -> [String; WORK.len()] {
    let database = &D::new(server).await;
    let steps = async |count| one_request(database, D::with_steps(count)).await;
    let writes = async |count| one_request(database, D::with_calls(count, Duration::ZERO)).await;
    let few = with_unresolved::<D>(server, 500).await;
    let many = with_unresolved::<D>(server, 5_000).await;
    let holding = |count| if count == 500 { &few } else { &many };
    [
        growth(100, writes).await,
        growth(100, steps).await,
        growth(1_000, steps).await,
        growth(500, async |count| listing(holding(count), count).await).await,
        growth(500, async |count| first_page(holding(count)).await).await,
        growth(1_000, async |count| destinations(database, count).await).await,
    ]
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let server = tower_steady_services::Private::start("postgres");
    let [postgres, sqlite] = [column::<Postgres>(&server.url).await, column::<Sqlite>("").await];
    let mut table = "| Ten times the work: time, heap | PostgreSQL | SQLite |
|---|--:|--:|
"
    .to_owned();
    for (row, work) in WORK.iter().enumerate() {
        table += &format!(
            "| {work} | {} | {} |
",
            postgres[row], sqlite[row]
        );
    }
    let keys = growth(10_000, rate_limit_keys).await;
    table += &format!(
        "
Rate-limit keys, from 10,000 to 100,000: {keys}.
"
    );
    let [met, missed] = [true, false].map(|met| table.matches(verdict(met)).count());
    println!(
        "{table}
targets met: {met} of {}",
        met + missed
    );
}
