use std::{fmt, time::Duration};

use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Postgres, SqlSafeStr, SqlStr,
    Transaction, pool::PoolConnection,
};
use tower_steady_dedupe::{
    Listing, Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Fence, Hold, Records, async_trait},
};

use crate::sql::{bind_record, columns, failed, impl_store, insert, is_going_away, live, select};

/// Unlike `now()` this moves on within a transaction, and unlike `clock_timestamp()` it can be
/// compared against an index.
macro_rules! now {
    () => {
        "(date_part('epoch', statement_timestamp()) * 1000)::bigint"
    };
}

/// Records in PostgreSQL 12 or later.
///
/// In transactional mode a key is held by an advisory lock that ends with the transaction, and
/// nothing is written until the one commit. Each running operation has one connection, from a
/// second pool with the size, settings and hooks of the one given. Nothing outlives a transaction
/// on its connection, so a transaction pooler may sit in front.
///
/// ```no_run
/// # async fn example(pool: sqlx::PgPool) -> Result<(), tower_steady_dedupe::StoreError> {
/// # use {tower_steady_dedupe::Dedupe, tower_steady_store::PgStore};
/// let dedupe = Dedupe::transactional(PgStore::new(pool).await?);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PgStore {
    pool: PgPool,
    /// On one pool, work that holds a connection and asks for another could wait for itself. This
    /// one is also spared the ping before each use, since `BEGIN` is as good a test.
    transactions: PgPool,
}

impl PgStore {
    /// The schema, as one script for each version, for those who run migrations themselves.
    pub const MIGRATIONS: &[&str] = &[include_str!("../migrations/postgres/0001_records.sql")];

    /// Keeps records in the first schema of the pool's `search_path`, and creates or updates the
    /// tables there. Replicas may do so at the same time.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached or changed, or a later release has migrated it.
    pub async fn new(pool: PgPool) -> Result<Self, StoreError> {
        const EXISTS: &str = "SELECT EXISTS (SELECT FROM pg_tables \
            WHERE tablename = 'steady_schema' AND schemaname = ANY (current_schemas(false)))";
        const LOCK: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
            SELECT pg_advisory_xact_lock(hashtext('steady_schema'))";
        let options = pool.options().clone().min_connections(0).test_before_acquire(false);
        let transactions = options.connect_lazy_with((*pool.connect_options()).clone());
        let store = Self { pool, transactions };
        migrate(&mut *store.writer().await?, EXISTS, LOCK).await?;
        Ok(store)
    }

    async fn reader(&self) -> Result<PoolConnection<Postgres>, StoreError> {
        self.writer().await
    }

    async fn writer(&self) -> Result<PoolConnection<Postgres>, StoreError> {
        self.pool.acquire().await.map_err(StoreError::unwritten)
    }

    /// Runs `statements`, which must write nothing, on the first connection that is still alive.
    async fn start(&self, statements: SqlStr) -> sqlx::Result<Transaction<'static, Postgres>> {
        let mut idle = self.transactions.num_idle();
        loop {
            if self.pool.is_closed() {
                return Err(sqlx::Error::PoolClosed);
            }
            if idle == 0 {
                // The application may have changed its password.
                self.transactions.set_connect_options((*self.pool.connect_options()).clone());
            }
            match self.transactions.begin_with(statements.clone()).await {
                Err(error) if idle > 0 && is_lost_connection(&error) => idle -= 1,
                begun => return begun,
            }
        }
    }
}

fn is_lost_connection(error: &sqlx::Error) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    matches!(error, sqlx::Error::Io(_)) || code.is_some_and(|code| is_going_away(&code))
}

impl_store!(PgStore, PgConnection, "FOR UPDATE SKIP LOCKED");

#[async_trait]
impl TransactionalStore for PgStore {
    type Connection = PgConnection;

    async fn begin(
        &self,
        id: &RecordId,
        limit: Duration,
    ) -> Result<Begun<PgConnection>, StoreError> {
        const DUPLICATE: &str = "ST001";
        let (digest, lock) = (u128::from_be_bytes(*id.digest()), lock_key(id));
        let idle = limit.as_millis().clamp(1, i32::MAX as u128);
        // One round trip, with only numbers written into it. sqlx gives no rows back from the
        // start of a transaction, so a duplicate can only be told by an error. It is no `CALL`,
        // which `pg_stat_statements` would take for a new statement each time.
        let begin = format!(
            r"BEGIN; SELECT steady_hold(E'\\x{digest:032x}', '{lock}', '{idle}'); SAVEPOINT steady"
        );
        match self.start(AssertSqlSafe(begin).into_sql_str()).await {
            Ok(transaction) => Ok(Begun::Held(Box::new(PgHold { id: id.clone(), transaction }))),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(DUPLICATE) => {
                Ok(self.get(id).await?.map_or(Begun::Busy, Begun::Found))
            }
            Err(error) => Err(StoreError::unwritten(error)),
        }
    }

    async fn is_held(&self, id: &RecordId) -> Result<bool, StoreError> {
        const PROBE: &str = "SELECT NOT pg_try_advisory_xact_lock_shared(\
            $1 # 'steady_records'::regclass::oid::bigint)";
        let probe = sqlx::query_scalar(PROBE).bind(lock_key(id));
        probe.fetch_one(&self.pool).await.map_err(StoreError::unwritten)
    }
}

fn lock_key(id: &RecordId) -> i64 {
    i64::from_be_bytes(*id.digest().first_chunk().expect("a digest has 16 bytes"))
}

#[derive(Debug)]
struct PgHold {
    id: RecordId,
    transaction: Transaction<'static, Postgres>,
}

#[async_trait]
impl Hold<PgConnection> for PgHold {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        Ok(None)
    }

    fn connection(&self) -> &PgConnection {
        &self.transaction
    }

    fn connection_mut(&mut self) -> &mut PgConnection {
        &mut self.transaction
    }

    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        let Self { id, mut transaction } = *self;
        if undo {
            transaction.execute("ROLLBACK TO steady").await.map_err(StoreError::unwritten)?;
        }
        // Not sent with the commit: only literals could be, and drivers and servers log those.
        let insert = bind_record!(named insert!(), id, record).execute(&mut *transaction);
        insert.await.map_err(StoreError::unwritten)?;
        transaction.commit().await.map_err(failed)
    }

    async fn rollback(self: Box<Self>) {
        // A connection that fails is closed, which rolls back too.
        let _ = self.transaction.rollback().await;
    }
}

impl fmt::Debug for PgStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgStore").finish_non_exhaustive()
    }
}
