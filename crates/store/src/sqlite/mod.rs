mod batch;
mod files;
mod outbox;
mod side;
mod transaction;
mod values;

use std::{
    fmt, mem,
    path::Path,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use sqlx::{
    Connection, Executor, Sqlite, SqliteConnection, SqlitePool, query_scalar,
    sqlite::{SqliteArguments, SqliteConnectOptions, SqliteRow},
};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tower_steady_dedupe::StoreError;

use self::{
    side::SideFile,
    values::{code, failed},
};
use crate::{
    sql::{Statements, impl_store, pending},
    values::{Sql, Value, bind},
};

type Query<'a> = sqlx::query::Query<'a, Sqlite, SqliteArguments>;

const NOW: &str = "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)";
static STATEMENTS: LazyLock<Statements> =
    LazyLock::new(|| Statements::new("steady_records", NOW, ""));

/// Records in a SQLite database, which the processes of one host may share.
///
/// It puts the database in WAL mode, and takes two connections out of the pool for itself. It
/// writes through one, with `synchronous = FULL`. SQLite has one writer, so transactions queue, in
/// order, from the moment that their work asks for them. Call logs are kept in a second file, whose
/// name is the database's followed by `-calls`.
///
/// Work waits for the write lock for up to half of `work_limit` or of its caller's remaining time.
/// Another process waits for SQLite's busy timeout. The work's own `COMMIT` fails, and so does each
/// write after an error that ended its transaction.
///
/// ```
/// # use {tower_steady_dedupe::Dedupe, tower_steady_store::SqliteStore};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// let store = SqliteStore::open(folder.path().join("app.db")).await?;
/// sqlx::query("CREATE TABLE charges (amount INTEGER)").execute(store.pool()).await?;
/// let dedupe = Dedupe::transactional(store);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqliteStore {
    pool: SqlitePool,
    /// A transaction takes the connection out, and puts it back only if it ends cleanly.
    /// Otherwise the connection is closed, which rolls back, and the next writer opens another.
    writer: Arc<Mutex<Option<SqliteConnection>>>,
    /// A connection for reads, kept outside the pool. The pool would test it before and after each
    /// look-up, which triples the cost.
    reader: Arc<Mutex<Option<SqliteConnection>>>,
    /// Whether work holds the writer. While it does, a commit hook refuses every commit. Some
    /// errors end the whole transaction, and each later statement of the work would otherwise
    /// commit by itself, with no record.
    working: Arc<AtomicBool>,
    additions: Arc<outbox::Additions>,
    side: Arc<SideFile>,
}

impl SqliteStore {
    /// The schema, as one script for each version, for those who run migrations themselves.
    pub const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/sqlite/0001_records.sql"),
        include_str!("../../migrations/sqlite/0002_outbox.sql"),
        include_str!("../../migrations/sqlite/0003_call_logs.sql"),
        include_str!("../../migrations/sqlite/0004_destinations.sql"),
    ];

    /// Opens the database at `path`, and creates it for its owner alone if it is absent.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        files::create_private(path.as_ref(), None);
        let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
        Self::new(SqlitePool::connect_with(options).await.map_err(failed)?).await
    }

    /// Keeps records in the pool's database, and creates or updates the tables there. Several
    /// processes may do so at the same time.
    ///
    /// # Errors
    ///
    /// If the database cannot be opened or changed, is private to each connection as `:memory:`
    /// is, or a later release has migrated it.
    pub async fn new(pool: SqlitePool) -> Result<Self, StoreError> {
        let mut connection = pool.acquire().await.map_err(failed)?;
        use_wal(&mut connection).await?;
        migrate(&mut connection).await?;
        drop(connection);
        let side = Arc::new(SideFile::beside(&pool).await?);
        let store = Self {
            pool,
            writer: Arc::default(),
            reader: Arc::default(),
            working: Arc::default(),
            additions: Arc::default(),
            side,
        };
        for place in [&store.writer, &store.reader] {
            let mut connection = store.lend(place.lock().await).await?;
            if !pending_migrations(&mut connection).await?.is_empty() {
                return Err(StoreError::unwritten(
                    "each connection has its own temporary database, so use a file",
                ));
            }
        }
        Ok(store)
    }

    /// The pool, for the application's other queries.
    pub fn pool(&self) -> &SqlitePool {
        &self.pool
    }

    fn statements(&self) -> &Statements {
        &STATEMENTS
    }

    /// Uses the writer if it is idle, since its cache is warm.
    async fn read(&self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<SqliteRow>, StoreError> {
        let mut connection = match self.writer.try_lock().ok().filter(|writer| writer.is_some()) {
            Some(writer) => self.lend(writer).await?,
            None => self.lend(self.reader.lock().await).await?,
        };
        bind(sql, values).fetch_all(&mut *connection).await.map_err(StoreError::unwritten)
    }

    async fn change(&self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<SqliteRow>, StoreError> {
        self.writer().await?.fetch(bind(sql, values)).await
    }

    async fn writer(&self) -> Result<Writer<'_>, StoreError> {
        Ok(Writer { store: self, place: self.writer.lock().await })
    }

    async fn lend<'a>(
        &self,
        mut place: MutexGuard<'a, Option<SqliteConnection>>,
    ) -> Result<MappedMutexGuard<'a, SqliteConnection>, StoreError> {
        let connection = self.take_or_connect(&mut place).await?;
        Ok(MutexGuard::map(place, |place| place.insert(connection)))
    }

    async fn take_or_connect(
        &self,
        place: &mut Option<SqliteConnection>,
    ) -> Result<SqliteConnection, StoreError> {
        let connect = async {
            let mut connection = self.pool.acquire().await?.detach();
            // Keys are random, so each commit dirties another page for a checkpoint to write.
            connection
                .execute("PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 4000")
                .await?;
            // The store begins and ends transactions with plain statements, which sqlx does not
            // notice. This leaves sqlx believing that a transaction is open, so that it nests the
            // work's own as savepoints.
            mem::forget(connection.begin().await?);
            connection.execute("COMMIT").await?;
            let working = self.working.clone();
            connection.lock_handle().await?.set_commit_hook(move || !working.load(SeqCst));
            Ok::<_, sqlx::Error>(connection)
        };
        match place.take() {
            Some(connection) => Ok(connection),
            None => Box::pin(connect).await.map_err(StoreError::unwritten),
        }
    }
}

/// Changing the journal mode takes a lock that SQLite's busy timeout does not wait for.
async fn use_wal(connection: &mut SqliteConnection) -> Result<(), StoreError> {
    const BUSY: &str = "5";
    let mut tries = 0..250;
    while let Err(error) = connection.execute("PRAGMA journal_mode = WAL").await {
        if code(&error).as_deref() != Some(BUSY) || tries.next().is_none() {
            return Err(failed(error));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn pending_migrations(
    connection: &mut SqliteConnection,
) -> Result<&'static [&'static str], StoreError> {
    const VERSION: &str = "SELECT version FROM steady_schema";
    const EXISTS: &str = "SELECT count(*) > 0 FROM sqlite_schema WHERE name = 'steady_schema'";
    let mut version = 0;
    if query_scalar(EXISTS).fetch_one(&mut *connection).await.map_err(failed)? {
        version = query_scalar(VERSION).fetch_one(connection).await.map_err(failed)?;
    }
    pending(SqliteStore::MIGRATIONS, version)
}

/// A current schema is only read, which needs no write lock.
async fn migrate(connection: &mut SqliteConnection) -> Result<(), StoreError> {
    if pending_migrations(connection).await?.is_empty() {
        return Ok(());
    }
    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await.map_err(failed)?;
    for &migration in pending_migrations(&mut transaction).await? {
        transaction.execute(migration).await.map_err(failed)?;
    }
    transaction.commit().await.map_err(failed)
}

/// The turn to write, outside an operation's transaction.
struct Writer<'a> {
    store: &'a SqliteStore,
    place: MutexGuard<'a, Option<SqliteConnection>>,
}

impl Writer<'_> {
    /// If the query fails or is cancelled, the connection is closed, which rolls back.
    async fn fetch(mut self, query: Query<'_>) -> Result<Vec<SqliteRow>, StoreError> {
        let mut connection = self.store.take_or_connect(&mut self.place).await?;
        self.store.working.store(false, SeqCst);
        let rows = query.fetch_all(&mut connection).await.map_err(failed)?;
        *self.place = Some(connection);
        Ok(rows)
    }
}

impl_store!(SqliteStore);

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore").finish_non_exhaustive()
    }
}
