//! Leased mode and the journal on the SQL stores, with enough clients to share commits.

use std::time::Duration;

use axum::{Router, body::Bytes, routing::post};
use sqlx::sqlite::SqlitePoolOptions;
use tower_steady::{Effect, IdempotencyKey};
use tower_steady_dedupe::{Dedupe, Store, journal::Journal};

use crate::{
    Table,
    harness::{CHARGE, Keys, Load, charged, deduped, per_second, race},
    sql::{new_postgres, new_sqlite},
};

pub(crate) async fn all(table: &mut Table, postgres: &str) {
    table.row("\n64 clients whose work is elsewhere: operations a second");
    let folder = tempfile::tempdir().unwrap();
    compare(table, "PostgreSQL", new_postgres(postgres, "leased").await.1).await;
    compare(table, "SQLite", new_sqlite(SqlitePoolOptions::new(), &folder).await.1).await;
}

async fn compare(table: &mut Table, name: &str, store: impl Store + Clone) {
    let charges = Router::new().route("/charges", post(async |_: Bytes| charged()));
    let journal = Journal::new(store.clone(), "journal", Duration::from_secs(86_400)).unwrap();
    let journaled = async move |_: Bytes| {
        let key = IdempotencyKey::random();
        journal.send(&key, &CHARGE, || async { (Effect::Succeeded, ()) }).await.unwrap();
        charged()
    };
    let apps = [
        deduped(charges, Dedupe::leased(store)),
        Router::new().route("/charges", post(journaled)).with_state(()),
    ];
    let load = Load::new(Keys::New, 64, 256);
    let [leased, journal] = race(load, async |n| apps[n].clone().into()).await.map(per_second);
    table.row(format!("  {name:<10} leased {leased:>6.0}, journal {journal:>6.0}"));
}
