//! PostgreSQL at each isolation level.

use futures_util::{StreamExt, future::join_all, stream};
use sqlx::PgConnection;
use tower_steady_dedupe::Dedupe;
use tower_steady_server::dedupe::Tx;
use tower_steady_store::{Isolation, PgStore};

use crate::{libraries::conforms, support::*};

/// A URL whose connections start at `level`, as after `ALTER DATABASE`.
fn with_default(database: &Postgres, level: &str) -> String {
    let level = level.replace(' ', "%5C%20");
    format!("{}%20-c%20default_transaction_isolation%3D{level}", database.url)
}

async fn store_with_default(database: &Postgres, level: &str) -> PgStore {
    store_at(&with_default(database, level), 8).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_transaction_whose_snapshot_misses_the_record_does_not_run() {
    for level in ["read committed", "repeatable read", "serializable"] {
        let database = Postgres::new().await;
        let (first, _) = writing(Dedupe::transactional(database.store(1).await), "");
        // This lock function is found first. It waits between the snapshot and the real lock.
        let schema = database.schema();
        database
            .execute(
                "CREATE FUNCTION pg_try_advisory_xact_lock(key bigint) RETURNS bool AS $$
                    SELECT pg_sleep(1) WHERE current_setting('application_name') = 'late';
                    SELECT pg_catalog.pg_try_advisory_xact_lock(key)
                $$ LANGUAGE sql",
            )
            .await;
        database
            .execute(&format!(
                "DO $$ DECLARE found regprocedure; BEGIN
                    FOR found IN SELECT oid FROM pg_proc
                        WHERE pronamespace = '{schema}'::regnamespace AND proname LIKE 'steady%'
                    LOOP
                        EXECUTE format('ALTER FUNCTION %s SET search_path = {schema}, pg_catalog', found);
                    END LOOP;
                END $$"
            ))
            .await;
        let url = format!("{}%20-c%20application_name%3Dlate", database.url);
        let late = store_with_default(&Postgres { url, pool: database.pool.clone() }, level).await;
        let (late, runs) = writing(Dedupe::transactional(late), "");
        let duplicate = tokio::spawn(ask(&late, "k"));
        let asleep = "SELECT count(*) FROM pg_stat_activity \
            WHERE application_name = 'late' AND wait_event = 'PgSleep'";
        until("the duplicate has its snapshot", async || database.number(asleep).await > 0).await;
        assert_eq!(ask(&first, "k").await, "201");
        assert_eq!((&*duplicate.await.unwrap(), runs.get()), ("201 replayed", 0), "{level}");
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn racing_replicas_run_each_key_once_and_never_abort_each_other() {
    const KEYS: usize = 150;
    for level in ["repeatable read", "serializable"] {
        let database = Postgres::new().await;
        let (mut transactional, mut leased) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let store = store_with_default(&database, level).await;
            transactional.push(writing(Dedupe::transactional(store.clone()), ""));
            leased.push(app(Dedupe::leased(store), async |runs: axum::extract::State<Count>| {
                runs.add();
                http::StatusCode::CREATED
            }));
        }
        for (first, replicas) in [(0, transactional), (KEYS, leased)] {
            let race = |key: usize| {
                join_all(replicas.iter().map(|(app, _)| tokio::spawn(ask(app, &key.to_string()))))
            };
            let races = stream::iter(first..first + KEYS).map(race).buffer_unordered(8);
            let answers = races.concat().await.into_iter().map(Result::unwrap);
            let failed = answers.filter(|answer| !answer.starts_with("201")).count();
            let runs: usize = replicas.iter().map(|(_, runs)| runs.get()).sum();
            assert_eq!((failed, runs), (0, KEYS), "{level}, from key {first}");
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn each_layer_chooses_its_level() {
    let store = store_with_default(&Postgres::new().await, "repeatable read").await;
    for (store, level) in [
        (store.clone(), "repeatable read"),
        (store.clone().isolation(Isolation::ReadCommitted), "read committed"),
        (store.clone().isolation(Isolation::Serializable), "serializable"),
    ] {
        let (app, _) = app(Dedupe::transactional(store), async |mut tx: Tx<PgConnection>| {
            let show = sqlx::query_scalar::<_, String>("SHOW transaction_isolation");
            show.fetch_one(&mut *tx).await.unwrap()
        });
        assert_eq!(reply(&app, level).await.body, level);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn handlers_that_conflict_with_each_other_may_be_retried() {
    let database = Postgres::new().await;
    let store = database.store(2).await.isolation(Isolation::Serializable);
    let both_read = std::sync::Arc::new(tokio::sync::Barrier::new(2));
    let handler = async move |runs: axum::extract::State<Count>, mut tx: Tx<PgConnection>| {
        let skew = sqlx::query("INSERT INTO effects SELECT count(*) FROM effects");
        skew.execute(&mut *tx).await.unwrap();
        if runs.add() <= 2 {
            both_read.wait().await;
        }
    };
    let (app, _) = app(Dedupe::transactional(store), handler);
    let mut first = join_all(["a", "b"].map(|key| ask(&app, key))).await;
    first.sort();
    assert_eq!(first, ["200", "503 store-unavailable"]);
    assert!(ask(&app, "a").await.starts_with("200") && ask(&app, "b").await.starts_with("200"));
    assert_eq!(database.number("SELECT sum(key::int) FROM effects").await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_store_conforms_at_each_stricter_level() {
    for level in ["repeatable read", "serializable"] {
        let database = Postgres::new().await;
        conforms::<PgConnection>(&database, &with_default(&database, level)).await;
    }
}
