//! Throughput on a store that is empty, holds 100,000 records, and holds a million.
//!
//! A tenth of the records have expired, and each round starts a new engine, so its sweeper is at
//! work while it is timed.

use std::time::Duration;

use axum::Router;
use sqlx::{AssertSqlSafe, Executor, sqlite::SqlitePoolOptions};
use tower_steady_dedupe::{Dedupe, Fingerprint, MemoryStore, Record, RecordId, State, Store};
use tower_steady_store::RedisStore;

use crate::{
    Table,
    harness::{CHARGE, Keys, Load, bare, deduped, per_second, race, verdict},
    sql::{new_postgres, new_sqlite, on_postgres, on_sqlite},
};

const SIZES: [u32; 3] = [0, 100_000, 1_000_000];

pub(crate) async fn memory(table: &mut Table) {
    let stores = each_size(async |size| {
        filled(MemoryStore::with_capacity(usize::MAX, usize::MAX), size).await
    })
    .await;
    compare(table, "memory", 8000, |n| deduped(bare(), Dedupe::leased(stores[n].clone()))).await;
}

pub(crate) async fn redis(table: &mut Table, redis: &str) {
    let stores = each_size(async |size| {
        let database = SIZES.iter().position(|&other| other == size).unwrap() + 1;
        let client = redis::Client::open(format!("{redis}/{database}")).unwrap();
        filled(RedisStore::new(client).await.unwrap(), size).await
    })
    .await;
    compare(table, "Redis", 3200, |n| deduped(bare(), Dedupe::leased(stores[n].clone()))).await;
}

pub(crate) async fn sqlite(table: &mut Table) {
    let stores = each_size(async |size| {
        let folder = tempfile::tempdir().unwrap();
        let (pool, store) = new_sqlite(SqlitePoolOptions::new(), &folder).await;
        let fill = fill(size, "randomblob(16)", "zeroblob(16)");
        let fill = format!("PRAGMA cache_size = -500000; {fill}; PRAGMA wal_checkpoint(TRUNCATE)");
        pool.acquire().await.unwrap().detach().execute(AssertSqlSafe(fill)).await.unwrap();
        (store, folder)
    })
    .await;
    compare(table, "SQLite", 1600, |n| on_sqlite(&stores[n].0)).await;
}

pub(crate) async fn postgres(table: &mut Table, postgres: &str) {
    let stores = each_size(async |size| {
        let (pool, store) = new_postgres(postgres, &format!("size_{size}")).await;
        let fill = fill(size, "uuid_send(gen_random_uuid())", "'0123456789abcdef'");
        for step in [&fill, "VACUUM ANALYZE steady_records", "CHECKPOINT"] {
            pool.execute(AssertSqlSafe(step)).await.unwrap();
        }
        store
    })
    .await;
    compare(table, "PostgreSQL", 1600, |n| on_postgres(&stores[n])).await;
}

async fn each_size<T>(make: impl AsyncFn(u32) -> T) -> [T; 3] {
    [make(SIZES[0]).await, make(SIZES[1]).await, make(SIZES[2]).await]
}

async fn compare(table: &mut Table, name: &str, requests: u64, app: impl Fn(usize) -> Router) {
    let load = Load::new(Keys::New, 16, requests);
    let [empty, some, many] = race(load, async |n| app(n).into()).await.map(per_second);
    table.row(format!(
        "\n{name} with 0, 100,000 and 1,000,000 records: requests a second from 16 clients\n  \
         {empty:.0}, {some:.0}, {many:.0}: {:.0}% of empty, {:.0}% of a tenth {}",
        100.0 * many / empty,
        100.0 * many / some,
        verdict(many >= 0.8 * some),
    ));
}

async fn filled<S: Store>(store: S, size: u32) -> S {
    const AT_ONCE: u32 = 500;
    let put = async |number: u32| {
        let id = RecordId::new("requests", "acct", &format!("{number:036}").parse().unwrap());
        let ttl = Duration::from_secs(if number < size / 10 { 0 } else { 3600 });
        let record =
            Record::new(State::Succeeded, Fingerprint::default(), CHARGE.repeat(2).into(), ttl);
        store.claim(&id, &record).await.unwrap();
    };
    for first in (0..size).step_by(AT_ONCE as usize) {
        futures_util::future::join_all((first..first + AT_ONCE).map(&put)).await;
    }
    store
}

fn fill(size: u32, id: &str, fingerprint: &str) -> String {
    let (expired, key) = (size / 10, "k".repeat(36));
    format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {size})
        INSERT INTO steady_records
            (id, version, state, token, created_at, expires_at, fingerprint, namespace, scope, key, data)
        SELECT {id}, 1, 1, n, n, n + CASE WHEN n < {expired} THEN 0 ELSE 9000000000000 END,
            {fingerprint}, 'requests', 'acct', '{key}', '{CHARGE}{CHARGE}'
        FROM numbers WHERE n < {size}"
    )
}
