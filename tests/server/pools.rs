//! How the PostgreSQL store treats the application's pool and its connections.

use axum::Router;
use http::StatusCode;
use sqlx::{Executor, PgConnection, PgPool, postgres::PgPoolOptions};
use tokio::{sync::mpsc, time::sleep};
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::Tx;
use tower_steady_store::PgStore;

use crate::{
    databases::{Database, Postgres},
    support::*,
};

/// The handler writes through its transaction, and reads through the pool. The key is its status.
async fn serve(database: &Postgres, options: PgPoolOptions) -> (Router, PgPool) {
    let connect = (*database.pool.connect_options()).clone().statement_cache_capacity(0);
    let pool = options.connect_lazy_with(connect);
    let dedupe = Dedupe::transactional(PgStore::new(pool.clone()).await.unwrap());
    let reader = pool.clone();
    let handler = async move |headers: http::HeaderMap, mut tx: Tx<PgConnection>| {
        tx.execute("INSERT INTO effects VALUES (pg_backend_pid())").await.unwrap();
        reader.execute("SELECT 1").await.unwrap();
        StatusCode::from_bytes(headers["idempotency-key"].as_bytes()).unwrap()
    };
    (app(layer(dedupe), handler).0, pool)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_may_also_use_a_pool_of_one_until_that_is_closed() {
    let (app, pool) = serve(&Postgres::new().await, PgPoolOptions::new().max_connections(1)).await;
    assert_eq!(ask(&app, "201").await, "201");
    pool.close().await;
    assert_eq!(ask(&app, "202").await, "503 store-unavailable");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn connections_that_died_while_idle_fail_no_request() {
    let database = Postgres::new().await;
    let (app, _) = serve(&database, PgPoolOptions::new()).await;
    tokio::join!(ask(&app, "200"), ask(&app, "201"), ask(&app, "202"));
    sleep(millis(200)).await;
    database.execute("SELECT pg_terminate_backend(number::int, 5000) FROM effects").await;
    assert_eq!(ask(&app, "203").await, "203");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_pools_hooks_run_and_find_nothing_left_on_a_connection() {
    const LEFTOVERS: &str = "SELECT pg_backend_pid()::bigint, \
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()) \
        + (SELECT count(*) FROM pg_prepared_statements) \
        + (SELECT count(*) FROM pg_settings WHERE source = 'session')";
    let (report, mut reports) = mpsc::unbounded_channel::<(i64, i64)>();
    let options = PgPoolOptions::new().max_connections(1).before_acquire(move |connection, _| {
        let report = report.clone();
        Box::pin(async move {
            Ok(report.send(sqlx::query_as(LEFTOVERS).fetch_one(connection).await?).is_ok())
        })
    });
    let database = Postgres::new().await;
    let (app, _) = serve(&database, options).await;
    for expected in ["502", "201", "201 replayed", "502"] {
        assert_eq!(ask(&app, &expected[..3]).await, expected);
    }
    let writer = database.rows().await[0];
    let reports = std::iter::from_fn(|| reports.try_recv().ok());
    assert_eq!(Vec::from_iter(reports.filter(|&(pid, _)| pid == writer)), [(writer, 0); 3]);
}
