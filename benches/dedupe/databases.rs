//! PostgreSQL and SQLite behind one trait, and the handlers that write to them.

use std::{cell::Cell, convert::Infallible, fs::File, os::unix::fs::FileExt, time::Duration};

use axum::{
    Router,
    body::Bytes,
    http::{Request, Response},
    routing::post,
};
use futures_util::future::BoxFuture;
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgPool, Pool, SqlitePool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};
use tempfile::TempDir;
use tower::{Layer, service_fn};
use tower_steady::{Policy, http::Body};
use tower_steady_dedupe::{Dedupe, TransactionalStore};
use tower_steady_load::{CHARGE, charged, deduped};
use tower_steady_outbox::store::OutboxWriter;
use tower_steady_server::dedupe::Operation;
use tower_steady_store::{PgStore, SqliteStore};

pub(crate) const DAY: Duration = Duration::from_secs(86_400);
pub(crate) const CHARGES: &str =
    "CREATE TABLE charges (id TEXT PRIMARY KEY, amount BIGINT, currency TEXT)";

pub(crate) type Conn<D> = <<D as Database>::Driver as sqlx::Database>::Connection;

/// A new schema or file, with a store and a table of charges.
pub(crate) trait Database: Sized + 'static {
    type Driver: sqlx::Database;
    type Store: TransactionalStore<Connection = Conn<Self>>
        + OutboxWriter<Connection = Conn<Self>>
        + Clone;
    /// The share of a bare write's rate that transactional mode must reach with 16 clients.
    const TARGET: Option<f64>;

    /// `server` is PostgreSQL's URL.
    async fn new(server: &str) -> Self;

    /// A pool for work without the store, as fast as its settings can make it.
    fn pool(&self) -> Pool<Self::Driver>;

    fn store(&self) -> Self::Store;

    /// The handler's one write.
    fn write(connection: &mut Conn<Self>) -> BoxFuture<'_, ()>;

    /// That write, in a transaction of its own.
    fn write_in_transaction(connection: &mut Conn<Self>) -> BoxFuture<'_, ()>;

    /// How many commits `work` makes. Time nothing on the database afterwards.
    async fn commits(&self, work: impl Future) -> u64;

    /// Adds finished records, of which a tenth have expired.
    async fn fill(&self, records: u32);

    /// The handler of [`Self::with_calls`], in transactional mode, with a dependency that is quick.
    fn app(&self, calls: u32) -> Router {
        deduped(Self::with_calls(calls, Duration::ZERO), Dedupe::transactional(self.store()))
    }

    /// A handler that makes so many calls to a dependency, and then its write. On SQLite, handlers
    /// that took their transactions first would run one at a time.
    fn with_calls(calls: u32, latency: Duration) -> Router {
        let answer = move |_| async move {
            if !latency.is_zero() {
                tokio::time::sleep(latency).await;
            }
            Ok::<_, Infallible>(Response::new(Body::empty()))
        };
        let bank = Policy::new("bank").dedupe_window(DAY).build().unwrap();
        let bank = bank.layer(service_fn(answer));
        let charge = async move |operation: Operation<Conn<Self>>, _: Bytes| {
            for call in 0..calls {
                let request = Request::post(format!("http://bank.test/charges/{call}"));
                bank.send(request.body(Body::from(CHARGE)).unwrap()).await.unwrap();
            }
            Self::write(&mut operation.transaction().await.unwrap()).await;
            charged()
        };
        Router::new().route("/charges", post(charge))
    }

    /// A handler that runs so many steps, of the kind that costs most, and then makes its write.
    fn with_steps(steps: u32) -> Router {
        let charge = async move |operation: Operation<Conn<Self>>, _: Bytes| {
            for number in 0..steps {
                operation.step(&format!("step {number}"), async { Ok(number) }).await.unwrap();
            }
            Self::write(&mut operation.transaction().await.unwrap()).await;
            charged()
        };
        Router::new().route("/charges", post(charge))
    }
}

/// A macro, since sqlx's generic bounds would be longer than the code.
macro_rules! write_charge {
    ($connection:expr) => {
        Box::pin(async move {
            let insert = sqlx::query("INSERT INTO charges VALUES ($1, $2, $3)");
            let id = uuid::Uuid::now_v7().to_string();
            insert.bind(id).bind(1200_i64).bind("eur").execute($connection).await.unwrap();
        })
    };
}

fn fill(records: u32, id: &str, fingerprint: &str) -> String {
    let (expired, key) = (records / 10, "k".repeat(36));
    format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < {records})
        INSERT INTO steady_records
            (id, version, state, token, created_at, expires_at, fingerprint, namespace, scope, key, data)
        SELECT {id}, 1, 1, n, n, n + CASE WHEN n < {expired} THEN 0 ELSE 9000000000000 END,
            {fingerprint}, 'requests', 'acct', '{key}', '{CHARGE}{CHARGE}'
        FROM numbers WHERE n < {records}"
    )
}

pub(crate) struct Postgres(PgPool, PgStore);

impl Database for Postgres {
    type Driver = sqlx::Postgres;
    type Store = PgStore;
    const TARGET: Option<f64> = Some(0.55);

    async fn new(server: &str) -> Self {
        let schema = format!("bench_{:x}", rand::random::<u64>());
        let url = format!("{server}?options=-c%20search_path%3D{schema}");
        let options = PgPoolOptions::new().max_connections(20).test_before_acquire(false);
        let pool = options.connect(&url).await.unwrap();
        pool.execute(AssertSqlSafe(format!("CREATE SCHEMA {schema}; {CHARGES}"))).await.unwrap();
        Self(pool.clone(), PgStore::new(pool).await.unwrap())
    }

    fn pool(&self) -> PgPool {
        self.0.clone()
    }

    fn store(&self) -> PgStore {
        self.1.clone()
    }

    fn write(connection: &mut Conn<Self>) -> BoxFuture<'_, ()> {
        write_charge!(connection)
    }

    fn write_in_transaction(connection: &mut Conn<Self>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let mut transaction = connection.begin().await.unwrap();
            Self::write(&mut transaction).await;
            transaction.commit().await.unwrap();
        })
    }

    async fn commits(&self, work: impl Future) -> u64 {
        const NOTE_COMMITS: &str = "DROP TABLE IF EXISTS commits; CREATE TABLE commits (id text);
            CREATE OR REPLACE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
                'BEGIN INSERT INTO commits VALUES (pg_current_xact_id()); RETURN NULL; END';
            CREATE OR REPLACE TRIGGER note AFTER INSERT ON charges EXECUTE FUNCTION note();
            CREATE OR REPLACE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON steady_records
                FOR EACH ROW EXECUTE FUNCTION note()";
        self.0.execute(NOTE_COMMITS).await.unwrap();
        work.await;
        let count = sqlx::query_scalar::<_, i64>("SELECT count(DISTINCT id) FROM commits");
        count.fetch_one(&self.0).await.unwrap() as u64
    }

    async fn fill(&self, records: u32) {
        let fill = fill(records, "uuid_send(gen_random_uuid())", "'0123456789abcdef'");
        for step in [&fill, "VACUUM ANALYZE steady_records", "CHECKPOINT"] {
            self.0.execute(AssertSqlSafe(step)).await.unwrap();
        }
    }
}

pub(crate) struct Sqlite {
    writer: SqlitePool,
    store: SqliteStore,
    /// The WAL indexes of the database and of its call logs, once opened. They stay open, since
    /// closing any handle on a file drops this process's locks on it.
    indexes: [Cell<Option<File>>; 2],
    folder: TempDir,
}

impl Sqlite {
    /// Reads the counter at byte 8 of each index. A commit hook would be replaced by the store's.
    fn commits_so_far(&self) -> u64 {
        let count = |(index, name): (&Cell<Option<File>>, _)| {
            let file = index.take().or_else(|| File::open(self.folder.path().join(name)).ok())?;
            let mut count = [0; 4];
            file.read_exact_at(&mut count, 8).unwrap();
            index.set(Some(file));
            Some(u64::from(u32::from_ne_bytes(count)))
        };
        self.indexes.iter().zip(["db-shm", "db-calls-shm"]).filter_map(count).sum()
    }
}

impl Database for Sqlite {
    type Driver = sqlx::Sqlite;
    type Store = SqliteStore;
    const TARGET: Option<f64> = None;

    async fn new(_: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let file = SqliteConnectOptions::new().filename(folder.path().join("db"));
        let file = file.create_if_missing(true).busy_timeout(Duration::from_secs(60));
        let pool = SqlitePool::connect_with(file.clone()).await.unwrap();
        pool.execute(CHARGES).await.unwrap();
        let store = SqliteStore::new(pool).await.unwrap();
        // One connection is SQLite's best for writers, which otherwise sleep on each other's lock.
        let writer = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
        Self { writer: writer.connect_lazy_with(file), store, indexes: <_>::default(), folder }
    }

    fn pool(&self) -> SqlitePool {
        self.writer.clone()
    }

    fn store(&self) -> SqliteStore {
        self.store.clone()
    }

    fn write(connection: &mut Conn<Self>) -> BoxFuture<'_, ()> {
        write_charge!(connection)
    }

    /// A lone statement is a transaction, and SQLite's fastest.
    fn write_in_transaction(connection: &mut Conn<Self>) -> BoxFuture<'_, ()> {
        Self::write(connection)
    }

    async fn commits(&self, work: impl Future) -> u64 {
        let before = self.commits_so_far();
        work.await;
        self.commits_so_far() - before
    }

    async fn fill(&self, records: u32) {
        let fill = fill(records, "randomblob(16)", "zeroblob(16)");
        let fill = format!("PRAGMA cache_size = -500000; {fill}; PRAGMA wal_checkpoint(TRUNCATE)");
        self.writer.acquire().await.unwrap().detach().execute(AssertSqlSafe(fill)).await.unwrap();
    }
}
