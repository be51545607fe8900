use std::{fmt, time::Duration};

use sqlx::{
    AssertSqlSafe, Connection, Executor, FromRow, PgConnection, PgPool, Postgres, Row, Transaction,
    pool::PoolConnection,
};
use tower_steady_dedupe::{
    Listing, Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Fence, Hold, Records, async_trait},
};

use crate::sql::{self, bind_record, columns, failed, impl_store, insert, live, select};

/// Unlike `now()` this moves on within a transaction, and unlike `clock_timestamp()` it can be
/// compared against an index.
macro_rules! now {
    () => {
        "(date_part('epoch', statement_timestamp()) * 1000)::bigint"
    };
}

/// Records in PostgreSQL 12 or later, on the application's own pool.
///
/// In transactional mode a key is held by an advisory lock that ends with the transaction, and
/// nothing is written until the one commit. Each running operation has one connection. Nothing
/// outlives a transaction on its connection, so a transaction pooler may sit in front.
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
        let store = Self { pool };
        migrate(&mut *store.writer().await?, EXISTS, LOCK).await?;
        Ok(store)
    }

    async fn reader(&self) -> Result<PoolConnection<Postgres>, StoreError> {
        self.writer().await
    }

    async fn writer(&self) -> Result<PoolConnection<Postgres>, StoreError> {
        self.pool.acquire().await.map_err(StoreError::unwritten)
    }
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
        // A statement of its own, so that it sees whatever the lock's last holder committed.
        const LOOK: &str = concat!(
            "SELECT found.*, current_setting('steady.held')::bool AS held, ",
            "current_setting('transaction_read_only')::bool AS read_only ",
            "FROM (SELECT) AS one LEFT JOIN (",
            select!(),
            ") AS found ON true"
        );
        let lock = i64::from_be_bytes(*id.digest().first_chunk().expect("16 bytes"));
        let idle = limit.as_millis().clamp(1, i32::MAX as u128);
        // One round trip, and only numbers are written into it. The table's id keeps the locks of
        // two schemas apart. The timeout frees the key of a host that vanished without a word.
        let begin = format!(
            "BEGIN; SET LOCAL idle_in_transaction_session_timeout = {idle}; \
             SELECT set_config('steady.held', pg_try_advisory_xact_lock(\
                '{lock}'::bigint # 'steady_records'::regclass::oid::bigint)::text, true); \
             SAVEPOINT steady"
        );
        let mut transaction =
            self.pool.begin_with(AssertSqlSafe(begin)).await.map_err(StoreError::unwritten)?;
        let look = sqlx::query(LOOK).bind(&id.digest()[..]).fetch_one(&mut *transaction);
        let row = look.await.map_err(failed)?;
        if row.try_get::<Option<i16>, _>("version").map_err(failed)?.is_some() {
            return sql::record(FromRow::from_row(&row).map_err(failed)?).map(Begun::Found);
        }
        if row.try_get("read_only").map_err(failed)? {
            return Err(StoreError::unwritten("the database is read-only"));
        }
        if !row.try_get::<bool, _>("held").map_err(failed)? {
            return Ok(Begun::Busy);
        }
        Ok(Begun::Held(Box::new(PgHold { id: id.clone(), transaction })))
    }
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
        if insert.await.map_err(StoreError::unwritten)?.rows_affected() == 0 {
            return Err(StoreError::unwritten("the key was recorded by one who did not hold it"));
        }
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
