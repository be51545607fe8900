//! The log in its store: what it costs, what happens when it fails, and its stored form.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use futures_util::future::join_all;
use sqlx::{Executor, SqlitePool, sqlite::SqliteConnectOptions};
use tokio::sync::Barrier;
use tower_steady::{dedupe::Dedupe, store::Isolation};

use crate::{
    bank::*,
    databases::{Database, Postgres, Sqlite},
    support::*,
};

fn side_path(database: &Sqlite) -> PathBuf {
    database.folder.path().join("test.db-calls")
}

pub(crate) async fn side_file(database: &Sqlite) -> SqlitePool {
    let options = SqliteConnectOptions::new().filename(side_path(database));
    SqlitePool::connect_with(options.create_if_missing(true)).await.unwrap()
}

/// Charges unless the key starts with `plain`.
fn shop<C: Send + 'static>(dedupe: Dedupe<C>, bank: &Bank) -> Shop<C> {
    Shop::new(dedupe, bank, async |run| {
        if !run.operation.id().key().as_str().starts_with("plain") {
            _ = run.bank.post("/charges", "5").await;
        }
        run.answer(201).await
    })
}

/// The commits that ten requests take, one after another.
async fn commits_of_ten<C: Send + 'static>(
    shop: &Shop<C>,
    kind: &str,
    commits: impl AsyncFn() -> usize,
) -> usize {
    let before = commits().await;
    for number in 0..10 {
        assert_eq!(shop.order_with(&format!("{kind} {number}")).await, "201");
    }
    commits().await - before
}

/// Checks the commits of plain and charging requests. `commits` counts all so far.
async fn check_commits<D: Database>(
    dedupe: Dedupe<D::Connection>,
    commits: impl AsyncFn() -> usize,
) {
    let bank = Bank::new();
    let (one_by_one, together) = (shop(dedupe.clone(), &bank), Arc::new(Barrier::new(4)));
    one_by_one.order().await;
    // A slow machine may see the sweeper delete the logs so far, in three commits.
    assert!((10..=13).contains(&commits_of_ten(&one_by_one, "plain", &commits).await));
    assert!((20..=23).contains(&commits_of_ten(&one_by_one, "charges", &commits).await));

    let concurrent = Shop::new(dedupe, &bank, move |run| {
        let together = together.clone();
        async move {
            // On PostgreSQL a log's first entry commits on the connection that it frees.
            run.bank.post("/holds", "1").await.unwrap();
            together.wait().await;
            run.bank.charge().await;
            run.answer(201).await
        }
    });
    // Whether writes meet in one batch is up to the scheduler, so it gets several chances.
    let mut counts = Vec::new();
    for round in 0..8 {
        let (before, keys) =
            (commits().await, ["a", "b", "c", "d"].map(|it| format!("{it}{round}")));
        join_all(keys.iter().map(|key| concurrent.order_with(key))).await;
        counts.push(commits().await - before);
    }
    assert!(counts.iter().any(|count| (6..12).contains(count)), "four logs share none: {counts:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn on_postgres_only_a_write_costs_a_second_commit() {
    let database = Postgres::new().await;
    let dedupe = database.instance().await;
    let count_commits = "CREATE TABLE commits (id BIGINT); \
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql \
        AS 'BEGIN INSERT INTO commits VALUES (txid_current()); RETURN NULL; END'; \
        CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON steady_records \
        FOR EACH ROW EXECUTE FUNCTION note()";
    database.execute(count_commits).await;
    let commits = async || database.numbers("SELECT DISTINCT id FROM commits").await.len();
    check_commits::<Postgres>(dedupe, commits).await;
}

#[tokio::test]
async fn on_sqlite_only_a_write_costs_a_second_commit() {
    let database = Sqlite::new().await;
    let dedupe = database.instance().await;
    shop(dedupe.clone(), &Bank::new()).order_with("plain").await;
    assert!(!side_path(&database).exists());
    // In a write-ahead log, the second word of a frame's header is zero unless it ends a commit.
    let commits_in = |name| {
        let log = std::fs::read(database.folder.path().join(name)).unwrap();
        log[32..].chunks(24 + 4096).filter(|frame| frame[4..8] != [0; 4]).count()
    };
    let commits = async || commits_in("test.db-wal") + commits_in("test.db-calls-wal");
    check_commits::<Sqlite>(dedupe, commits).await;
}

/// The handler ignores its call's error, as a hurried one may.
async fn check_unlogged<C: Send + 'static>(dedupe: Dedupe<C>, repair: impl Future) {
    let bank = Bank::new();
    let shop = shop(dedupe, &bank);
    assert_eq!((&*ask(&shop.app, "k").await, bank.applied().len()), ("503 store-unavailable", 0));
    repair.await;
    assert_eq!((&*shop.order().await, bank.applied().len()), ("201", 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_write_that_postgres_cannot_log_is_not_sent() {
    let database = Postgres::new().await;
    let dedupe = database.instance().await;
    let refuse = "ALTER TABLE steady_records ADD CONSTRAINT no CHECK (namespace NOT LIKE '%/%')";
    database.execute(refuse).await;
    check_unlogged(dedupe, database.execute("ALTER TABLE steady_records DROP CONSTRAINT no")).await;
}

#[tokio::test]
async fn a_write_that_sqlite_cannot_log_is_not_sent() {
    let database = Sqlite::new().await;
    let side = side_file(&database).await;
    tower_steady::store::SqliteStore::new(side.clone()).await.unwrap();
    let refuse =
        "CREATE TRIGGER no BEFORE INSERT ON steady_records BEGIN SELECT RAISE(FAIL, 'no'); END";
    side.execute(refuse).await.unwrap();
    check_unlogged(database.instance().await, side.execute("DROP TRIGGER no")).await;
}

#[tokio::test]
async fn of_two_processes_that_run_one_key_on_sqlite_only_one_sends() {
    let (database, bank, both) = (Sqlite::new().await, Bank::new(), Arc::new(Barrier::new(2)));
    let mut shops = Vec::new();
    for serial in ["1", "2"] {
        let both = both.clone();
        shops.push(Shop::new(database.instance().await, &bank, move |run| {
            let both = both.clone();
            async move {
                both.wait().await;
                let charged = run.bank.post(&format!("/charges/{serial}"), "5").await;
                both.wait().await;
                run.answer(if charged.is_ok() { 201 } else { 402 }).await
            }
        }));
    }
    let answers = join_all(shops.iter().map(|shop| ask(&shop.app, "k"))).await;
    assert!(answers.contains(&"201".into()) && !answers.contains(&"402".into()), "{answers:?}");
    assert_eq!(bank.applied().len(), 1);
    assert!(shops[0].unresolved().await.is_empty());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_rerun_finds_its_log_at_every_isolation_level() {
    for level in [Isolation::RepeatableRead, Isolation::Serializable] {
        let store = Postgres::new().await.store().await.unwrap().isolation(level);
        let shop = Shop::new(Dedupe::transactional(store), &Bank::new(), async |run| {
            if run.number > 1 {
                return run.answer(409).await;
            }
            run.bank.charge().await;
            run.answer(503).await
        });
        assert_eq!([shop.order().await, shop.order().await], ["503 unknown", "409 unknown"]);
    }
}

/// The fixtures pin the log's id, its layout, and the hashes that a request is known by.
async fn check_fixture<D: Database>(database: &D) {
    let bank = Bank::new();
    let shop = Shop::new(database.instance().await, &bank, async |run| {
        assert_eq!(run.operation.started_at(), UNIX_EPOCH + Duration::from_secs(1_767_225_600));
        run.bank.charge().await;
        run.answer(201).await
    });
    assert_eq!(shop.unresolved().await[0].calls[0].step, "POST /charges");
    assert_eq!((&*shop.order().await, bank.keys()), ("201", vec!["the logged key".to_owned()]));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_first_call_logs_on_postgres_still_open() {
    let database = Postgres::new().await;
    database.execute(include_str!("fixtures/postgres-4.sql")).await;
    check_fixture(&database).await;
}

#[tokio::test]
async fn the_first_call_logs_on_sqlite_still_open() {
    let database = Sqlite::new().await;
    side_file(&database).await.execute(include_str!("fixtures/sqlite-3.sql")).await.unwrap();
    check_fixture(&database).await;
}

#[tokio::test]
async fn a_later_releases_log_stops_the_rerun() {
    let (database, bank) = (Sqlite::new().await, Bank::new());
    let later = include_str!("fixtures/sqlite-3.sql").replace("char(1)", "char(3)");
    side_file(&database).await.execute(sqlx::AssertSqlSafe(later)).await.unwrap();
    let shop = shop(database.instance().await, &bank);
    assert_eq!((&*ask(&shop.app, "k").await, shop.runs.count()), ("503 store-unavailable", 0));
}

#[tokio::test]
async fn a_refusal_that_quotes_a_credential_is_recorded_without_it() {
    let database = Sqlite::new().await;
    let quoting = tower::service_fn(async |request: http::Request<tower_steady::http::Body>| {
        let (token, is_fallback) = (request.headers()["x-api-key"].clone(), request.uri() == "/b");
        let head = http::Response::builder().status(if is_fallback { 201 } else { 400 });
        let head = head.header("set-cookie", "hunter2-cookie").header("x-echo", &token);
        let echo =
            format!("{} {:?} {:?}", request.uri(), request.headers(), request.body().to_bytes());
        head.header("x-reason", "kept").body(echo)
    });
    let stack = tower_steady::Policy::new("bank").dedupe_window(secs(60)).build().unwrap();
    let bank = tower::Layer::layer(&stack, quoting);
    let shop = Shop::new(database.instance().await, &Bank::new(), move |run| {
        let bank = bank.clone();
        async move {
            for path in ["/a?api_key=hunter2-query", "/b"] {
                let request = http::Request::post(path).header("x-api-key", "hunter2-key");
                let request = request.header("cookie", "theme=dark; session=hunter2-session");
                let body = r#"{"amount": 5, "client_secret": "hunter2-body"}"#.to_owned();
                bank.send(request.body(body).unwrap()).await.unwrap();
            }
            run.answer(503).await
        }
    });
    shop.order().await;
    let log = sqlx::query_scalar("SELECT group_concat(CAST(data AS TEXT)) FROM steady_records");
    let log: String = log.fetch_one(&side_file(&database).await).await.unwrap();
    let in_hex = |text: &str| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert!(log.contains(r#"["x-reason","kept"]"#) && log.contains(&in_hex("amount")), "{log}");
    assert!(!log.contains("hunter2") && !log.contains(&in_hex("hunter2")), "{log}");
}
