//! What ten times the unresolved operations cost, in time and in heap.
//!
//! `cargo bench --bench unresolved` starts its own PostgreSQL. It is apart from the `dedupe`
//! benchmark, which its allocator would slow down.

#[expect(dead_code, reason = "the `dedupe` benchmark uses the rest")]
mod databases;

use std::{convert::Infallible, future::ready};

use axum::http::{Request, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use peak_alloc::PeakAlloc;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{IdempotencyKey, Policy, http::Body};
use tower_steady_dedupe::{Dedupe, Ending, Fingerprint, Finished, Intent, RecordId};
use tower_steady_load::{CHARGE, Keys, Load, round};
use tower_steady_server::{
    admin::Admin,
    dedupe::{DedupeLayer, Scope},
};

use crate::databases::{DAY, Database, Postgres, Sqlite};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const SIZES: [usize; 2] = [500, 5_000];
const WORK: [&str; 3] = ["List or count", "Admin page", "New requests"];

/// A database whose operations each logged a write, and then failed.
async fn with_unresolved<D: Database>(server: &str, count: usize) -> D {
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

/// Does one of [`WORK`], and returns its seconds and the most heap that it added.
async fn measure<D: Database>(database: &D, count: usize, work: usize) -> [f64; 2] {
    let dedupe = Dedupe::transactional(database.store());
    let layer = DedupeLayer::new(dedupe.clone(), "requests", Scope::single_tenant());
    HEAP.reset_peak_usage();
    let (start, heap) = (Instant::now(), HEAP.current_usage());
    if work == 0 {
        let listed = dedupe.unresolved("requests").try_fold(0, |sum, _| ready(Ok(sum + 1)));
        assert_eq!(listed.await.unwrap(), count);
    } else if work == 1 {
        let page = Request::get("/unresolved").body(Body::empty()).unwrap();
        assert!(Admin::new().source(layer).oneshot(page).await.unwrap().status().is_success());
    } else {
        round(&database.app(0).into(), Load::new(Keys::New, 16, 320)).await;
    }
    [start.elapsed().as_secs_f64(), (HEAP.peak_usage() - heap) as f64]
}

/// A cell for each of [`WORK`], by the medians of three rounds.
async fn column<D: Database>(server: &str) -> Vec<String> {
    let few = with_unresolved::<D>(server, SIZES[0]).await;
    let many = with_unresolved::<D>(server, SIZES[1]).await;
    let mut cells = Vec::new();
    for work in 0..WORK.len() {
        let mut ratios = [Vec::new(), Vec::new()];
        for _ in 0..3 {
            let few = measure(&few, SIZES[0], work).await;
            let many = measure(&many, SIZES[1], work).await;
            (0..2).for_each(|figure| ratios[figure].push(many[figure] / few[figure]));
        }
        let [time, heap] = ratios.map(tower_steady_load::median);
        cells.push(format!("{time:.1}×, {heap:.1}×"));
    }
    cells
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let server = tower_steady_services::Private::start("postgres");
    let columns = [column::<Postgres>(&server.url).await, column::<Sqlite>("").await];
    println!("| {} unresolved over {}: time, heap | PostgreSQL | SQLite |", SIZES[1], SIZES[0]);
    println!("|---|--:|--:|");
    for (row, work) in WORK.iter().enumerate() {
        println!("| {work} | {} | {} |", columns[0][row], columns[1][row]);
    }
}
