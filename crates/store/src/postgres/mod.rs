mod batch;
mod connections;
mod outbox;
mod schema;
mod transaction;

use std::{fmt, sync::Arc};

use sqlx::{
    Connection as _, PgPool, Postgres,
    postgres::{PgArguments, PgRow},
};
use tokio::sync::Semaphore;
use tower_steady_core::ConfigError;
use tower_steady_dedupe::StoreError;

pub use self::transaction::Isolation;
use self::{
    batch::Writer,
    connections::{Connection, Connections, Sizes, Use},
    schema::Schema,
};
use crate::sql::{Statements, failed, impl_store};

type Query<'a> = sqlx::query::Query<'a, Postgres, PgArguments>;

/// Two for batches of writes, and two for reads.
const STORE_CONNECTIONS: u32 = 4;

/// Records in PostgreSQL 12 or later.
///
/// It opens connections of its own, with the settings and hooks of the pool that it is given:
/// [some for transactions](Self::transaction_connections), one for each open transaction, and
/// [four](Self::store_connections) for everything else. Nothing outlives a transaction on its
/// connection, so a transaction pooler may sit in front. Clones share their connections.
///
/// # Transactions
///
/// - A handler may set any role or `search_path`. Its deferred triggers run under its role, and the
///   record is written under the role that opened the store. To add to an outbox, its role needs
///   `INSERT` on `steady_outbox`.
/// - After a `COMMIT` or `ROLLBACK` in a handler's own SQL, the answer is `outcome-unknown` and the
///   key is not run again.
/// - A `COMMIT` that gets no reply is settled by reading the record. If the database stays out of
///   reach, the caller gets 503, and its retry finds out.
/// - A handler whose own query meets a silent connection keeps it until `work_limit`.
///
/// Work that calls out before it takes its transaction holds its key by a lease. Otherwise a key is
/// held until PostgreSQL ends its transaction. That is:
///
/// - at once, if its handler is cancelled;
/// - at once or when its query ends, if its process dies and its host closes the connection;
/// - when its process notices, if its connection goes silent;
/// - after `work_limit` plus `store_timeout`, if its host vanishes or freezes, or silence falls
///   during its `COMMIT`.
///
/// # Example
///
/// ```no_run
/// # async fn example(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
/// # use {tower_steady_dedupe::Dedupe, tower_steady_store::{Isolation, PgStore}};
/// let store = PgStore::new(pool).await?.transaction_connections(20)?;
/// let orders = Dedupe::transactional(store.clone());
/// let transfers = Dedupe::transactional(store.isolation(Isolation::Serializable));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PgStore {
    schema: Arc<Schema>,
    connections: Arc<Connections>,
    /// One permit for each connection for transactions. Waiting here is not a call to the store.
    reservations: Arc<Semaphore>,
    isolation: Option<Isolation>,
}

impl PgStore {
    /// The schema, as one script for each version, for those who run migrations themselves. Run
    /// them with the store's schema first on the `search_path`.
    pub const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/postgres/0001_records.sql"),
        include_str!("../../migrations/postgres/0002_isolation_and_batches.sql"),
        include_str!("../../migrations/postgres/0003_outbox.sql"),
        include_str!("../../migrations/postgres/0004_call_logs.sql"),
        include_str!("../../migrations/postgres/0005_destinations.sql"),
    ];

    /// Keeps records in the first schema of the pool's `search_path`, and creates or updates the
    /// tables there. Replicas may do so at the same time.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached or changed, or a later release has migrated it. Also if
    /// that schema has no records and a later one on the path has the first release's: then say
    /// which is meant with [`in_schema`](Self::in_schema).
    pub async fn new(pool: PgPool) -> Result<Self, StoreError> {
        Self::open(pool, None).await
    }

    /// As [`new`](Self::new), but keeps records in the schema of exactly this name.
    ///
    /// # Errors
    ///
    /// If there is no such schema, the database cannot be reached or changed, or a later release
    /// has migrated it.
    pub async fn in_schema(pool: PgPool, schema: &str) -> Result<Self, StoreError> {
        Self::open(pool, Some(schema)).await
    }

    async fn open(pool: PgPool, schema: Option<&str>) -> Result<Self, StoreError> {
        let mut connection = pool.acquire().await.map_err(StoreError::unwritten)?;
        let schema = Arc::new(Schema::open(&mut connection, schema).await?);
        let transactions = pool.options().get_max_connections();
        Ok(Self::with(schema, pool, Sizes { transactions, store: STORE_CONNECTIONS }, None))
    }

    fn with(schema: Arc<Schema>, pool: PgPool, sizes: Sizes, isolation: Option<Isolation>) -> Self {
        let reservations = Arc::new(Semaphore::new(sizes.transactions as usize));
        Self { schema, connections: Connections::new(pool, sizes), reservations, isolation }
    }

    fn resized(self, setting: &'static str, max: u32, sizes: Sizes) -> Result<Self, ConfigError> {
        ConfigError::check((1..=10_000).contains(&max), setting, "must be from 1 to 10,000")?;
        Ok(Self::with(self.schema, self.connections.application.clone(), sizes, self.isolation))
    }

    /// The most connections for transactions: the pool's `max_connections` unless set. Work that is
    /// calling out holds none, unless it has taken its transaction. Leased mode opens none. The
    /// store that is returned shares no connections with earlier clones.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 10,000.
    pub fn transaction_connections(self, max: u32) -> Result<Self, ConfigError> {
        let sizes = Sizes { transactions: max, ..self.connections.sizes };
        self.resized("transaction_connections", max, sizes)
    }

    /// The most connections for replays, leases and sweeps, which no handler can hold: 4 unless
    /// set. The store that is returned shares no connections with earlier clones.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 10,000.
    pub fn store_connections(self, max: u32) -> Result<Self, ConfigError> {
        let sizes = Sizes { store: max, ..self.connections.sizes };
        self.resized("store_connections", max, sizes)
    }

    /// The isolation level of operations' transactions: the connection's default unless set.
    pub fn isolation(self, level: Isolation) -> Self {
        Self { isolation: Some(level), ..self }
    }

    fn statements(&self) -> &Statements {
        &self.schema.statements
    }

    async fn connection(&self) -> Result<Connection, StoreError> {
        self.connections.acquire(Use::Store).await.map_err(StoreError::unwritten)
    }

    async fn writer(&self) -> Result<Writer<'_>, StoreError> {
        Ok(Writer { store: self, connection: self.connection().await? })
    }

    async fn read(&self, query: Query<'_>) -> Result<Vec<PgRow>, StoreError> {
        self.fetch(self.connection().await?, query).await.map_err(StoreError::unwritten)
    }

    async fn change(&self, query: Query<'_>) -> Result<Vec<PgRow>, StoreError> {
        self.fetch(self.connection().await?, query).await.map_err(failed)
    }

    /// Runs one of the store's own statements under READ COMMITTED. At a stricter level it could
    /// fail to serialize, or make a handler's transaction fail.
    async fn fetch(
        &self,
        mut connection: Connection,
        query: Query<'_>,
    ) -> sqlx::Result<Vec<PgRow>> {
        if self.schema.reads_committed {
            return connection.call(|raw| query.fetch_all(raw)).await;
        }
        let fetch = connection.call(|raw| async move {
            let mut transaction = raw.begin_with(Isolation::ReadCommitted.begin()).await?;
            let rows = query.fetch_all(&mut *transaction).await?;
            transaction.commit().await.map(|()| rows)
        });
        fetch.await
    }
}

impl_store!(PgStore);

impl fmt::Debug for PgStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgStore").field("isolation", &self.isolation).finish_non_exhaustive()
    }
}
