//! Transactional mode beside the same write in a transaction of its own.

use std::{cell::Cell, fs::File, os::unix::fs::FileExt};

use axum::{Router, body::Bytes, routing::post};
use sqlx::{
    AssertSqlSafe, Executor, PgConnection, PgPool, SqliteConnection, SqlitePool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::Tx;
use tower_steady_store::{PgStore, SqliteStore};

use crate::{
    Table,
    harness::{Keys, Load, charged, deduped, per_second, race, round, verdict},
};

const CHARGES: &str = "CREATE TABLE charges (id TEXT PRIMARY KEY, amount BIGINT, currency TEXT)";

/// The handler's one write.
macro_rules! write_charge {
    ($executor:expr) => {{
        let insert = sqlx::query("INSERT INTO charges VALUES ($1, $2, $3)");
        let id = uuid::Uuid::now_v7().to_string();
        insert.bind(id).bind(1200_i64).bind("eur").execute($executor).await.unwrap();
        charged()
    }};
}

pub(crate) fn on_postgres(store: &PgStore) -> Router {
    let charge = async |mut tx: Tx<PgConnection>, _: Bytes| write_charge!(&mut *tx);
    deduped(Router::new().route("/charges", post(charge)), Dedupe::transactional(store.clone()))
}

pub(crate) fn on_sqlite(store: &SqliteStore) -> Router {
    let charge = async |mut tx: Tx<SqliteConnection>, _: Bytes| write_charge!(&mut *tx);
    deduped(Router::new().route("/charges", post(charge)), Dedupe::transactional(store.clone()))
}

/// A new schema, on a pool with sqlx's defaults but for its size.
pub(crate) async fn new_postgres(url: &str, schema: &str) -> (PgPool, PgStore) {
    let url = format!("{url}?options=-c%20search_path%3D{schema}");
    let pool = PgPoolOptions::new().max_connections(20).connect(&url).await.unwrap();
    pool.execute(AssertSqlSafe(format!("CREATE SCHEMA {schema}; {CHARGES}"))).await.unwrap();
    (pool.clone(), PgStore::new(pool).await.unwrap())
}

pub(crate) async fn new_sqlite(
    options: SqlitePoolOptions,
    folder: &tempfile::TempDir,
) -> (SqlitePool, SqliteStore) {
    let file =
        SqliteConnectOptions::new().filename(folder.path().join("db")).create_if_missing(true);
    let pool =
        options.connect_with(file.busy_timeout(std::time::Duration::from_secs(60))).await.unwrap();
    pool.execute(CHARGES).await.unwrap();
    (pool.clone(), SqliteStore::new(pool).await.unwrap())
}

/// Gives the commits since it was last called, from the counter at byte 8 of the WAL index. A
/// commit hook would be replaced by the store's own. Keep it while the database is in use, since
/// closing any handle on the file drops this process's locks on it.
pub(crate) fn commit_counter(folder: &tempfile::TempDir) -> impl Fn() -> u64 {
    let (index, last) = (File::open(folder.path().join("db-shm")).unwrap(), Cell::new(0));
    move || {
        let mut changes = [0; 4];
        index.read_exact_at(&mut changes, 8).unwrap();
        let changes = u32::from_ne_bytes(changes);
        (changes - last.replace(changes)).into()
    }
}

pub(crate) async fn postgres(table: &mut Table, url: &str) {
    table.row("\nPostgreSQL, transactional: requests a second");
    let (pool, store) = new_postgres(url, "throughput").await;
    let writer = pool.clone();
    let bare = async move |_: Bytes| {
        let mut transaction = writer.begin().await.unwrap();
        let reply = write_charge!(&mut *transaction);
        transaction.commit().await.unwrap();
        reply
    };
    let apps = [Router::new().route("/charges", post(bare)).with_state(()), on_postgres(&store)];
    for (clients, requests) in [(1, 200), (16, 480)] {
        let load = Load::new(Keys::New, clients, requests);
        let [bare, ours] = race(load, async |n| apps[n].clone().into()).await.map(per_second);
        table.row(format!(
            "  {clients:>2} clients: bare {bare:>6.0}, ours {ours:>6.0}: {:.0}% of bare {}",
            100.0 * ours / bare,
            if clients == 16 { verdict(ours >= 0.75 * bare) } else { "" },
        ));
    }
    duplicates(table, &apps[1]).await;
}

pub(crate) async fn sqlite(table: &mut Table) {
    table.row("\nSQLite, transactional, synchronous = FULL: requests a second");
    let folder = tempfile::tempdir().unwrap();
    let (pool, store) = new_sqlite(SqlitePoolOptions::new(), &folder).await;
    // One connection is SQLite's best for writers, which otherwise sleep on each other's lock.
    let writer = SqlitePoolOptions::new().max_connections(1);
    let writer = writer.connect_lazy_with((*pool.connect_options()).clone());
    let bare = Router::new().route("/charges", post(async move |_: Bytes| write_charge!(&writer)));
    let apps = [bare.with_state(()), on_sqlite(&store)];
    for clients in [1, 16] {
        let load = Load::new(Keys::New, clients, 480);
        let [bare, ours] = race(load, async |n| apps[n].clone().into()).await.map(per_second);
        table.row(format!(
            "  {clients:>2} clients: bare {bare:>6.0}, ours {ours:>6.0}: {:.0}% of bare {}",
            100.0 * ours / bare,
            verdict(ours >= 0.7 * bare),
        ));
    }
    let recount = commit_counter(&folder);
    recount();
    round(&apps[1].clone().into(), Load::new(Keys::New, 1, 100)).await;
    let commits = recount();
    table.row(format!("  commits for 100 requests: {commits} {}", verdict(commits == 100)));
    duplicates(table, &apps[1]).await;
}

async fn duplicates(table: &mut Table, app: &Router) {
    for (name, keys, clients) in
        [("replays, 1 client", Keys::Replayed, 1), ("16 clients on each key", Keys::Contended, 16)]
    {
        let [nanos] =
            race(Load::new(keys, clients, 160 * clients.min(4)), async |_| app.clone().into())
                .await;
        table.row(format!("  {name}: {:.0}", per_second(nanos)));
    }
}
