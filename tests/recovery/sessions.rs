//! What a handler may do to its PostgreSQL session: roles, paths, commits and constraints.

use futures_util::TryStreamExt;
use http::StatusCode;
use sqlx::{Executor, PgConnection, SqliteConnection};
use tokio::time::sleep;
use tower_steady_dedupe::{Dedupe, Listing};
use tower_steady_server::dedupe::Tx;
use tower_steady_store::{PgStore, SqliteStore};

use crate::support::*;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_schema_gets_its_own_records_though_a_later_one_on_the_path_has_some() {
    let (shared, tenant) = (Postgres::new().await, Postgres::new().await);
    let (first, _) = writing(Dedupe::transactional(shared.store(1).await), "");
    assert_eq!(ask(&first, "k").await, "201");
    let store = store_at(&format!("{},{}", tenant.url, shared.schema()), 1).await;
    assert_eq!(ask(&writing(Dedupe::transactional(store), "").0, "k").await, "201");
    assert_eq!((shared.effects().await, tenant.effects().await), (1, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn records_that_the_first_release_found_later_on_the_path_are_not_left_behind() {
    let (old, empty) = (Postgres::new().await, Postgres::new().await);
    old.execute(PgStore::MIGRATIONS[0]).await;
    let pool = sqlx::PgPool::connect(&format!("{},{}", empty.url, old.schema())).await.unwrap();
    let refusal = PgStore::new(pool.clone()).await.unwrap_err().to_string();
    assert!(refusal.contains(old.schema()) && refusal.contains("in_schema"), "{refusal}");
    let store = PgStore::in_schema(pool, old.schema()).await.unwrap();
    assert_eq!(ask(&writing(Dedupe::transactional(store), "").0, "k").await, "201");
    assert_eq!(old.number("SELECT count(*) FROM steady_records").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_may_set_any_role_or_search_path() {
    let database = Postgres::new().await;
    let role = database.schema();
    database.execute(&format!("CREATE ROLE {role}")).await;
    let dedupe = Dedupe::transactional(database.store(1).await);
    for sql in [
        &*format!("SET LOCAL ROLE {role}"),
        &format!("SET ROLE {role}"),
        "SET LOCAL search_path = ''",
        &format!("SET search_path = ''; SET ROLE {role}"),
        "SELECT 1",
    ] {
        let statement = sql.to_owned();
        let (app, _) = app(dedupe.clone(), async move |mut tx: Tx<PgConnection>| {
            tx.execute(sqlx::AssertSqlSafe(statement)).await.unwrap();
        });
        assert_eq!([ask(&app, sql).await, ask(&app, sql).await], ["200", "200 replayed"], "{sql}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_handler_that_ends_its_own_transaction_is_unknown_and_never_rerun() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store(2).await);
    let endings = [
        "COMMIT",
        "COMMIT; BEGIN",
        "COMMIT; SELECT 1 / 0",
        "COMMIT; BEGIN; SELECT 1 / 0",
        "ROLLBACK; INSERT INTO effects VALUES ('alone')",
    ];
    for sql in endings {
        let (app, runs) = writing(dedupe.clone(), sql);
        assert_eq!(
            [ask(&app, sql).await, ask(&app, sql).await],
            ["500 outcome-unknown"; 2],
            "{sql}"
        );
        assert_eq!(runs.get(), 1, "{sql}");
    }
    dedupe.drain().await;
    let listed: Vec<_> = layer(dedupe).list(Listing::Unresolved).try_collect().await.unwrap();
    assert_eq!(listed.len(), endings.len());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn no_other_replica_runs_a_key_whose_handler_has_committed_and_not_returned() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store(1).await);
    let (first, _) = app(dedupe, async |mut tx: Tx<PgConnection>| {
        tx.execute("INSERT INTO effects VALUES ('k'); COMMIT").await.unwrap();
        sleep(secs(60)).await;
    });
    tokio::spawn(ask(&first, "k"));
    until("it commits", async || database.effects().await == 1).await;
    let (second, runs) = writing(Dedupe::transactional(database.store(1).await), "");
    assert_eq!((&*ask(&second, "k").await, runs.get()), ("500 outcome-unknown", 0));
}

const ORPHANS: &str = "CREATE TABLE parents (id INTEGER PRIMARY KEY);
    CREATE TABLE children (parent INTEGER
        CONSTRAINT has_parent REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";

fn assert_final(reply: &Reply, cause: &str) {
    assert_eq!(reply.summary, "500 handler-failed");
    assert_eq!(reply.headers["should-retry"], "false");
    assert!(reply.body.contains(cause), "{reply:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_constraint_that_fails_at_commit_on_postgres_is_final_and_named() {
    let database = Postgres::new().await;
    database.execute(ORPHANS).await;
    let dedupe = Dedupe::transactional(database.store(1).await);
    let (app, _) = writing(dedupe, "INSERT INTO children VALUES (1)");
    assert_final(&reply(&app, "k").await, "has_parent");
    assert_eq!(database.effects().await, 0);
}

#[tokio::test]
async fn a_constraint_that_fails_at_commit_on_sqlite_is_final_and_named() {
    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("test.db")).await.unwrap();
    store.pool().execute(ORPHANS).await.unwrap();
    let (app, _) = app(Dedupe::transactional(store), async |mut tx: Tx<SqliteConnection>| {
        tx.execute("INSERT INTO children VALUES (1)").await.unwrap();
        StatusCode::CREATED
    });
    assert_final(&reply(&app, "k").await, "foreign key");
}
