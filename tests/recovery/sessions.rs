//! What a handler may do to its PostgreSQL session: roles, paths, commits and constraints.

use futures_util::{FutureExt, TryStreamExt};
use http::StatusCode;
use sqlx::{Connection, Executor, PgConnection, SqliteConnection};
use tokio::time::sleep;
use tower_steady_dedupe::{Dedupe, Listing};
use tower_steady_server::dedupe::Tx;
use tower_steady_store::{PgStore, SqliteStore};
use tower_steady_tests::{libraries::Library, on_each_library, services::Private};

use crate::support::*;

on_each_library! {
    #[tokio::test]
    a_handler_may_set_any_role_or_search_path,
    a_handler_that_ends_its_own_transaction_is_unknown_and_never_rerun,
    no_other_replica_runs_a_key_whose_handler_has_committed_and_not_returned,
    a_constraint_that_fails_at_commit_on_postgres_is_final_and_named,
    a_handlers_own_transaction_nests,
    a_success_whose_transaction_is_lost_or_has_failed_is_never_recorded,
}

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

async fn a_handler_may_set_any_role_or_search_path<C: Library>() {
    let database = Postgres::new().await;
    let role = database.schema();
    database.execute(&format!("CREATE ROLE {role}")).await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(1).await);
    for sql in [
        &*format!("SET LOCAL ROLE {role}"),
        &format!("SET ROLE {role}"),
        "SET LOCAL search_path = ''",
        &format!("SET search_path = ''; SET ROLE {role}"),
        "SELECT 1",
    ] {
        let statement = sql.to_owned();
        let (app, _) = app(dedupe.clone(), async move |mut tx: Tx<C>| {
            tx.run(&statement).await.unwrap();
        });
        assert_eq!([ask(&app, sql).await, ask(&app, sql).await], ["200", "200 replayed"], "{sql}");
        let (next, _) = writing(dedupe.clone(), "");
        assert_eq!(ask(&next, &format!("after {sql}")).await, "201", "{sql}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_nested_begin_that_fails_or_is_dropped_does_not_end_the_operations_transaction() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store(1).await);
    for (key, before) in [("a", "SELECT 1 / 0"), ("b", "SELECT 1"), ("c", "SELECT 1 / 0")] {
        let (broken, _) = app(dedupe.clone(), move |mut tx: Tx<PgConnection>| async move {
            _ = tx.execute(before).await;
            match key {
                "b" => drop(tx.begin().now_or_never()),
                _ => assert!(tx.begin().await.is_err()),
            }
            StatusCode::INTERNAL_SERVER_ERROR
        });
        assert_eq!(ask(&broken, key).await, "500");
        assert_eq!(ask(&writing(dedupe.clone(), "").0, key).await, "201");
    }
}

#[cfg(feature = "drivers")]
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_store_takes_no_connection_that_the_application_has_used() {
    use deadpool_postgres::{Manager, Pool, tokio_postgres::NoTls};

    let database = Postgres::new().await;
    let pool = Pool::builder(Manager::new(database.url.parse().unwrap(), NoTls)).build().unwrap();
    let spoil = async || pool.get().await.unwrap().batch_execute("SET search_path = ''").await;
    spoil().await.unwrap();
    let dedupe = Dedupe::transactional(PgStore::new(pool.clone()).await.unwrap());
    spoil().await.unwrap();
    assert_eq!(ask(&writing(dedupe, "").0, "k").await, "201");
    assert_eq!(database.effects().await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_long_query_is_cancelled_though_the_pool_sets_a_role() {
    let database = Postgres::new().await;
    let role = database.schema();
    let grant = format!("GRANT ALL ON SCHEMA {role} TO {role}; GRANT ALL ON effects TO {role}");
    database.execute(&format!("CREATE ROLE {role}; {grant}")).await;
    let store = store_at(&format!("{}%20-c%20role%3D{role}", database.url), 1).await;
    let dedupe = Dedupe::transactional(store);
    let (slow, _) = writing(dedupe.clone().work_limit(secs(1)).unwrap(), "SELECT pg_sleep(60)");
    assert_eq!(ask(&slow, "k").await, "500 handler-failed");
    assert_eq!(ask(&writing(dedupe, "").0, "k").await, "201");
}

async fn a_handler_that_ends_its_own_transaction_is_unknown_and_never_rerun<C: Library>() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(2).await);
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

async fn no_other_replica_runs_a_key_whose_handler_has_committed_and_not_returned<C: Library>() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(1).await);
    let (first, _) = app(dedupe, async |mut tx: Tx<C>| {
        tx.run("INSERT INTO effects VALUES ('k'); COMMIT").await.unwrap();
        sleep(secs(60)).await;
    });
    tokio::spawn(ask(&first, "k"));
    until("it commits", async || database.effects().await == 1).await;
    let (second, runs) = writing(Dedupe::transactional(database.store_on::<C>(1).await), "");
    assert_eq!((&*ask(&second, "k").await, runs.get()), ("500 outcome-unknown", 0));
}

async fn a_handlers_own_transaction_nests<C: Library>() {
    let database = Postgres::new().await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(1).await);
    let (app, _) = app(dedupe, |runs: axum::extract::State<Count>, mut tx: Tx<C>| async move {
        tx.run_nested("INSERT INTO effects VALUES ('kept')", true).await.unwrap();
        tx.run_nested("INSERT INTO effects VALUES ('undone')", false).await.unwrap();
        if runs.add() < 3 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::CREATED }
    });
    for expected in ["500", "500", "201", "201 replayed"] {
        assert_eq!(ask(&app, "k").await, expected);
    }
    assert_eq!(database.effects().await, 1);
}

/// The handler ignores its errors, as one that is written in a hurry may.
async fn a_success_whose_transaction_is_lost_or_has_failed_is_never_recorded<C: Library>() {
    let database = Postgres::new().await;
    database.execute(ORPHANS).await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(1).await);
    for (sql, expected) in [
        ("SELECT 1 / 0", "503 store-unavailable"),
        ("DROP TABLE steady_records", "503 store-unavailable"),
        ("ROLLBACK", "500 outcome-unknown"),
        ("ROLLBACK; BEGIN", "500 outcome-unknown"),
        ("ROLLBACK; BEGIN; SELECT 1 / 0", "500 outcome-unknown"),
        ("ROLLBACK; BEGIN; INSERT INTO children VALUES (1)", "500 outcome-unknown"),
    ] {
        let (app, _) = app(dedupe.clone(), move |mut tx: Tx<C>| async move {
            _ = tx.run(&format!("INSERT INTO effects VALUES ('k'); {sql}")).await;
        });
        assert_eq!([ask(&app, sql).await, ask(&app, sql).await], [expected; 2], "{sql}");
    }
    assert_eq!(database.effects().await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_new_or_released_schema_is_served_under_a_publication_of_all_tables() {
    let server = Private::start("postgres");
    let pool = sqlx::PgPool::connect(&server.url).await.unwrap();
    for version in [0, 1, 4] {
        let schema = format!("CREATE SCHEMA v{version}");
        pool.execute(sqlx::AssertSqlSafe(schema)).await.unwrap();
        let url = format!("{}?options=-c%20search_path%3Dv{version}", server.url);
        let database = Postgres::at(url).await;
        database.execute(&PgStore::MIGRATIONS[..version].concat()).await;
        database.execute("CREATE PUBLICATION changes FOR ALL TABLES").await;
        crate::libraries::conforms::<sqlx::PgConnection>(&database, &database.url).await;
        database.execute("DROP PUBLICATION changes").await;
    }
}

#[cfg(unix)]
#[tokio::test]
async fn sqlite_files_that_the_store_creates_are_private() {
    use std::os::unix::fs::PermissionsExt;
    use tower_steady_dedupe::TransactionalStore;

    let folder = tempfile::tempdir().unwrap();
    let store = SqliteStore::open(folder.path().join("test.db")).await.unwrap();
    store.side_store().unwrap().open().await.unwrap();
    let files = std::fs::read_dir(folder.path()).unwrap();
    let modes = files.map(|file| file.unwrap().metadata().unwrap().permissions().mode() & 0o777);
    assert_eq!(Vec::from_iter(modes), [0o600; 6]);
}

const ORPHANS: &str = "CREATE TABLE parents (id INTEGER PRIMARY KEY);
    CREATE TABLE children (parent INTEGER
        CONSTRAINT has_parent REFERENCES parents DEFERRABLE INITIALLY DEFERRED)";

fn assert_final(reply: &Reply, cause: &str) {
    assert_eq!(reply.summary, "500 handler-failed");
    assert_eq!(reply.headers["should-retry"], "false");
    assert!(reply.body.contains(cause), "{reply:?}");
}

async fn a_constraint_that_fails_at_commit_on_postgres_is_final_and_named<C: Library>() {
    let database = Postgres::new().await;
    database.execute(ORPHANS).await;
    let dedupe = Dedupe::transactional(database.store_on::<C>(1).await);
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
