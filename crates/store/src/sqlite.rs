use std::{
    fmt, mem,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use sqlx::{Connection, Executor, SqliteConnection, SqlitePool, sqlite::SqliteConnectOptions};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard, OwnedMutexGuard};
use tower_steady_dedupe::{
    Listing, Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Fence, Hold, Records, async_trait},
};

use crate::sql::{self, bind_record, columns, failed, impl_store, insert, live, select};

macro_rules! now {
    () => {
        "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)"
    };
}

/// Records in a SQLite database, which the processes of one host may share.
///
/// It puts the database in WAL mode, and takes two connections out of the pool for itself. It
/// writes through one, with `synchronous = FULL`. SQLite has one writer, so transactions queue, in
/// order, from the moment that their work asks for them.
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
    /// The pool would test a connection before and after each look-up, which triples its cost.
    reader: Arc<Mutex<Option<SqliteConnection>>>,
    /// Whether work has the writer, which may then commit nothing. Some errors end the whole
    /// transaction, and each later statement of the work would commit by itself, with no record.
    working: Arc<AtomicBool>,
}

impl SqliteStore {
    /// The schema, as one script for each version, for those who run migrations themselves.
    pub const MIGRATIONS: &[&str] = &[include_str!("../migrations/sqlite/0001_records.sql")];

    /// Opens the database at `path`, and creates it if it is absent.
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new).
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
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
        const EXISTS: &str = "SELECT count(*) > 0 FROM sqlite_schema WHERE name = 'steady_schema'";
        let mut connection = pool.acquire().await.map_err(failed)?;
        use_wal(&mut connection).await?;
        migrate(&mut connection, EXISTS, "BEGIN IMMEDIATE").await?;
        drop(connection);
        let store =
            Self { pool, writer: Arc::default(), reader: Arc::default(), working: Arc::default() };
        for place in [&store.writer, &store.reader] {
            let mut connection = store.lend(place.lock().await).await?;
            if !pending_migrations(&mut connection, EXISTS).await?.is_empty() {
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

    /// The writer if it is idle, since its cache is warm.
    async fn reader(&self) -> Result<MappedMutexGuard<'_, SqliteConnection>, StoreError> {
        match self.writer.try_lock().ok().filter(|writer| writer.is_some()) {
            Some(writer) => self.lend(writer).await,
            None => self.lend(self.reader.lock().await).await,
        }
    }

    async fn writer(&self) -> Result<MappedMutexGuard<'_, SqliteConnection>, StoreError> {
        let place = self.writer.lock().await;
        self.working.store(false, SeqCst);
        self.lend(place).await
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
            // Transactions begin and end below in batches of statements, which sqlx does not
            // count. Left believing that one is open, it nests the work's own as savepoints.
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
        let code = error.as_database_error().and_then(|error| error.code());
        if code.as_deref() != Some(BUSY) || tries.next().is_none() {
            return Err(failed(error));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

impl_store!(SqliteStore, SqliteConnection, "");

#[async_trait]
impl TransactionalStore for SqliteStore {
    type Connection = SqliteConnection;

    async fn begin(
        &self,
        id: &RecordId,
        _: Duration,
    ) -> Result<Begun<SqliteConnection>, StoreError> {
        let hold = || Box::new(SqliteHold { store: self.clone(), id: id.clone(), open: None });
        Ok(self.get(id).await?.map_or_else(|| Begun::Held(hold()), Begun::Found))
    }
}

#[derive(Debug)]
struct SqliteHold {
    store: SqliteStore,
    id: RecordId,
    open: Option<Open>,
}

#[derive(Debug)]
struct Open {
    connection: SqliteConnection,
    turn: OwnedMutexGuard<Option<SqliteConnection>>,
}

impl Open {
    fn give_back(mut self) {
        *self.turn = Some(self.connection);
    }

    async fn rollback(mut self) {
        // The work may have left sqlx's count of transactions wrong, if one failed under it.
        if self.connection.execute("ROLLBACK").await.is_ok() && self.connection.is_in_transaction()
        {
            self.give_back();
        }
    }
}

#[async_trait]
impl Hold<SqliteConnection> for SqliteHold {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        const OPEN: &str = concat!("BEGIN IMMEDIATE; SAVEPOINT steady; ", select!());
        if self.open.is_some() {
            return Ok(None);
        }
        let mut turn = self.store.writer.clone().lock_owned().await;
        let mut open = Open { connection: self.store.take_or_connect(&mut turn).await?, turn };
        self.store.working.store(true, SeqCst);
        let query = sqlx::query_as(OPEN).bind(&self.id.digest()[..]);
        let found =
            query.fetch_optional(&mut open.connection).await.map_err(StoreError::unwritten)?;
        match found {
            Some(_) => open.rollback().await,
            None => self.open = Some(open),
        }
        found.map(sql::record).transpose()
    }

    fn connection(&self) -> &SqliteConnection {
        &self.open.as_ref().expect("opened first").connection
    }

    fn connection_mut(&mut self) -> &mut SqliteConnection {
        &mut self.open.as_mut().expect("opened first").connection
    }

    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        // Both start at the savepoint, so both fail if SQLite has rolled back behind the work's
        // back, as it does on a full disk. The record must not be written alone.
        const KEEP: &str = concat!("RELEASE steady; ", insert!(unless live), "; COMMIT");
        const UNDO: &str = concat!("ROLLBACK TO steady; ", insert!(unless live), "; COMMIT");
        let mut open = self.open.expect("opened first");
        self.store.working.store(false, SeqCst);
        let commit = bind_record!(named if undo { UNDO } else { KEEP }, self.id, record);
        commit.execute(&mut open.connection).await.map_err(StoreError::new)?;
        open.give_back();
        Ok(())
    }

    async fn rollback(self: Box<Self>) {
        if let Some(open) = self.open {
            open.rollback().await;
        }
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore").finish_non_exhaustive()
    }
}
