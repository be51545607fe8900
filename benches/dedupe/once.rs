//! Messages, steps, slots, the journal and a retried closure, each around the same one write.

use std::time::{Duration, SystemTime};

use futures_util::{FutureExt, future::BoxFuture};
use sqlx::{Database, Executor, Pool, sqlite::SqlitePoolOptions};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_steady::{BoxError, Effect, IdempotencyKey, Policy};
use tower_steady_dedupe::{
    Dedupe, Operation, TransactionalStore,
    journal::Journal,
    once::{RunOnce, RunOnceLayer, Task},
};
use tower_steady_store::classify_sqlx;

use crate::{
    Table,
    harness::{CHARGE, ROUNDS, median, per_second, verdict},
    sql::{commit_counter, new_postgres, new_sqlite},
};

const DAY: Duration = Duration::from_secs(86_400);
const OPERATIONS: u32 = 300;
const INSERT: &str = "INSERT INTO charges VALUES ($1, 1200, 'eur')";

type Write<C> = fn(&mut C) -> BoxFuture<'_, sqlx::Result<()>>;

macro_rules! write_charge {
    () => {
        |connection| {
            let insert = sqlx::query(INSERT).bind(uuid::Uuid::now_v7().to_string());
            insert.execute(connection).map(|done| done.map(drop)).boxed()
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bare,
    Closure,
    Message,
    Layer,
    Step,
    Slot,
    LeasedStep,
    Journal,
}

const KINDS: [(Kind, &str); 8] = [
    (Kind::Bare, "bare write"),
    (Kind::Closure, "retried closure"),
    (Kind::Message, "message, as a call"),
    (Kind::Layer, "message, as a layer"),
    (Kind::Step, "step"),
    (Kind::Slot, "slot"),
    (Kind::LeasedStep, "step, leased"),
    (Kind::Journal, "journal"),
];

pub(crate) async fn all(table: &mut Table, postgres: &str) {
    table.row("\nRun-once on SQLite, 1 client: operations a second");
    let folder = tempfile::tempdir().unwrap();
    let (pool, store) = new_sqlite(SqlitePoolOptions::new().max_connections(1), &folder).await;
    let commits = commit_counter(&folder);
    let recount = async || commits();
    compare(table, &pool, store, write_charge!(), recount).await;

    table.row("\nRun-once on PostgreSQL, 1 client: operations a second");
    let (pool, store) = new_postgres(postgres, "once").await;
    // Triggers note each transaction that writes. They are added only once the timing is over.
    const NOTE_COMMITS: &str = "CREATE TABLE IF NOT EXISTS commits (id xid8);
        CREATE OR REPLACE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO commits VALUES (pg_current_xact_id()); RETURN NULL; END';
        CREATE OR REPLACE TRIGGER note AFTER INSERT ON charges EXECUTE FUNCTION note();
        CREATE OR REPLACE TRIGGER note AFTER INSERT OR UPDATE ON steady_records
            FOR EACH ROW EXECUTE FUNCTION note()";
    const RECOUNT: &str = "WITH noted AS (DELETE FROM commits RETURNING id) \
        SELECT count(DISTINCT id::text) FROM noted";
    let recount = async || {
        pool.execute(NOTE_COMMITS).await.unwrap();
        sqlx::query_scalar::<_, i64>(RECOUNT).fetch_one(&pool).await.unwrap() as u64
    };
    compare(table, &pool, store, write_charge!(), recount).await;
}

/// `recount` gives the commits that have written anything since it was last called.
async fn compare<Db: Database>(
    table: &mut Table,
    pool: &Pool<Db>,
    store: impl TransactionalStore<Connection = Db::Connection> + Clone,
    write: Write<Db::Connection>,
    recount: impl AsyncFn() -> u64,
) {
    let once = RunOnce::new(Dedupe::transactional(store.clone()), "once", DAY).unwrap();
    let leased = RunOnce::new(Dedupe::leased(store.clone()), "leased", DAY).unwrap();
    let journal = Journal::new(store, "journal", DAY).unwrap();
    let retrier = Policy::new("database").retrier(classify_sqlx).unwrap();
    let bare = async || Ok::<_, BoxError>(write(&mut *pool.acquire().await?).await?);
    let work = move |operation: Operation<Db::Connection>| -> BoxFuture<Result<(), BoxError>> {
        Box::pin(async move { Ok(write(&mut *operation.transaction().await?).await?) })
    };
    let message = |key: &IdempotencyKey| Task::new("acct", key.clone()).payload(CHARGE);
    let layer = RunOnceLayer::new(once.clone(), move |key| Ok(message(key)));
    let service = layer.layer(service_fn(move |(_, operation)| work(operation)));

    let operate = async |kind| -> Result<(), BoxError> {
        let (key, now) = (IdempotencyKey::random(), SystemTime::now());
        let step = || message(&key).issued_at(now).step("charge");
        let handled = match kind {
            Kind::Bare => return bare().await,
            Kind::Closure => return Ok(retrier.run(|_| bare()).await?),
            Kind::Message => once.run(&message(&key), work).await,
            Kind::Layer => service.clone().oneshot(key.clone()).await?,
            Kind::Step => once.run(&step(), work).await,
            Kind::Slot => once.run(&Task::slot(key.as_str(), now), work).await,
            Kind::LeasedStep => leased.run(&step(), |_| bare()).await,
            Kind::Journal => {
                let send = async || (Effect::Succeeded, bare().await);
                return journal.send(&key, &CHARGE, send).await?.response.ok_or("not sent")?;
            }
        };
        Ok(handled.into_result()?)
    };
    let round = async |kind| {
        let start = Instant::now();
        for _ in 0..OPERATIONS {
            operate(kind).await.unwrap();
        }
        start.elapsed().as_nanos() as f64 / f64::from(OPERATIONS)
    };

    let mut times = KINDS.map(|_| Vec::new());
    for _ in 0..=ROUNDS {
        for ((kind, _), times) in KINDS.iter().zip(&mut times) {
            times.push(round(*kind).await);
        }
    }
    let rates = times.map(median).map(per_second);
    recount().await;
    for ((kind, name), rate) in KINDS.into_iter().zip(rates) {
        round(kind).await;
        let commits = recount().await as f64 / f64::from(OPERATIONS);
        let no_target = matches!(kind, Kind::Bare | Kind::LeasedStep | Kind::Journal);
        table.row(format!(
            "  {name:<20} {rate:>6.0}: {:>3.0}% of bare, commits an operation: {commits} {}",
            100.0 * rate / rates[0],
            if no_target { "" } else { verdict(commits == 1.0) },
        ));
    }
}
