//! Transactional mode on each PostgreSQL library, beside the same write in that library's own
//! transaction, as Markdown.
//!
//! `cargo bench --bench drivers --features drivers` starts its own PostgreSQL. `STEADY_ROUNDS` sets
//! the length.

mod delay;
mod libraries;

use axum::{Router, body::Bytes, routing::post};
use libraries::Library;
use tower_steady_dedupe::Dedupe;
use tower_steady_load::{Keys, Load, charged, deduped, per_second, race, verdict};
use tower_steady_server::dedupe::Tx;
use tower_steady_store::PgStore;

#[tokio::main(worker_threads = 2)]
async fn main() {
    let server = tower_steady_services::Private::start("postgres");
    let pool = sqlx::PgPool::connect(&server.url).await.unwrap();
    let charges = "CREATE TABLE charges (id TEXT PRIMARY KEY, amount BIGINT, currency TEXT)";
    sqlx::raw_sql(charges).execute(&pool).await.unwrap();
    let urls = [server.url.clone(), delay::in_front_of(&server.url)];
    println!("| Requests/s | 1 client | 16 clients | 16, 1 ms each way | Round trips added |");
    println!("|---|--:|--:|--:|--:|");
    let rows = [
        row::<sqlx::PgConnection>("sqlx", &urls, Some(0.55)).await,
        row::<tower_steady_store::TokioPostgresClient>("tokio-postgres", &urls, Some(0.7)).await,
        row::<diesel_async::AsyncPgConnection>("Diesel", &urls, None).await,
        row::<sea_orm::DatabaseTransaction>("SeaORM", &urls, None).await,
    ];
    let rows = rows.join("\n");
    let [met, missed] = [true, false].map(|met| rows.matches(verdict(met)).count());
    println!("{rows}\n\ntargets met: {met} of {}", met + missed);
}

/// `target` is the share of the bare rate that 16 clients must reach.
async fn row<C: Library>(name: &str, [near, far]: &[String; 2], target: Option<f64>) -> String {
    let (near, far) = (apps::<C>(near).await, apps::<C>(far).await);
    let times = async |apps: &[Router; 2], clients, requests| -> [f64; 2] {
        race(Load::new(Keys::New, clients, requests), async |n| apps[n].clone().into()).await
    };
    let cell = |[bare, ours]: [f64; 2], target: Option<f64>| {
        let verdict = target.map_or("", |target| verdict(bare / ours >= target));
        format!("{:.0} ({:.0}%){verdict}", per_second(ours), 100.0 * bare / ours)
    };
    let alone = cell(times(&near, 1, 100).await, None);
    let together = cell(times(&near, 16, 480).await, target);
    let delayed = cell(times(&far, 16, 96).await, None);
    let [bare, ours] = times(&far, 1, 6).await;
    let added = (ours - bare) / (2 * delay::EACH_WAY).as_nanos() as f64;
    let verdict = verdict(added.round() <= 1.0);
    format!("| {name} | {alone} | {together} | {delayed} | {added:.1}{verdict} |")
}

/// The bare handler, and the deduplicated one.
async fn apps<C: Library>(url: &str) -> [Router; 2] {
    let pool = C::pool(url);
    let dedupe = Dedupe::transactional(PgStore::new(pool.clone()).await.unwrap());
    let bare = move |_: Bytes| async move {
        C::write_in_transaction(&pool).await;
        charged()
    };
    let ours = |mut tx: Tx<C>, _: Bytes| async move {
        tx.write().await;
        charged()
    };
    [
        Router::new().route("/charges", post(bare)).with_state(()),
        deduped(Router::new().route("/charges", post(ours)), dedupe),
    ]
}
