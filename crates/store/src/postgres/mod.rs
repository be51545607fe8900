mod batch;
mod connections;
mod driver;
mod drivers;
mod hold;
mod outbox;
mod schema;
mod transaction;

use std::{fmt, sync::Arc, time::Duration};

use tokio::sync::{Semaphore, broadcast};
use tower_steady_core::ConfigError;
use tower_steady_dedupe::StoreError;

#[cfg(feature = "tokio-postgres")]
pub use self::drivers::TokioPostgresClient;
use self::{
    batch::Writer,
    connections::{BEGIN, Connection, Connections, PoolSizes, Purpose, TIMEOUT},
    driver::{Error, Row},
    schema::Schema,
};
pub use self::{driver::PostgresPool, transaction::Isolation};
use crate::{
    sql::{Statements, impl_store},
    values::{Sql, Value},
};

/// Two for batches of writes, and two for reads.
const STORE_CONNECTIONS: u32 = 4;

/// Records in PostgreSQL 12 or later, through [any of four libraries](PostgresPool). `C` is that
/// library's connection, which handlers write through.
///
/// It opens connections of its own, with the settings of the pool that it is given:
/// [some for transactions](Self::transaction_connections), one for each open transaction, and
/// [four](Self::store_connections) for everything else. The store leaves nothing on a connection
/// after a transaction, so a transaction pooler may sit in front. Clones share their connections.
///
/// # Transactions
///
/// - A handler may set any role or `search_path`. Its deferred triggers run under its role, and the
///   record is written under the role that opened the store. To add to an outbox, its role needs
///   `INSERT` on `steady_outbox`.
/// - The store puts the role and the `search_path` back at the commit. As on any pool, another
///   setting or a session's advisory lock stays on the connection, so use `SET LOCAL`.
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
/// - after `work_limit` plus `store_timeout`, if its host vanishes or freezes.
///
/// # Example
///
/// ```no_run
/// # use {tower_steady_dedupe::Dedupe, tower_steady_store::{Isolation, PgStore, PostgresPool}};
/// # async fn example(pool: impl PostgresPool) -> Result<(), Box<dyn std::error::Error>> {
/// let store = PgStore::new(pool).await?.transaction_connections(20)?;
/// let orders = Dedupe::transactional(store.clone());
/// let transfers = Dedupe::transactional(store.isolation(Isolation::Serializable));
/// # Ok(()) }
/// ```
pub struct PgStore<
    #[cfg(feature = "postgres")] C = sqlx::PgConnection,
    #[cfg(not(feature = "postgres"))] C,
> {
    schema: Arc<Schema>,
    connections: Arc<Connections<C>>,
    /// One permit for each connection that transactions may use. A wait for a permit does not count
    /// against `store_timeout`.
    reservations: Arc<Semaphore>,
    isolation: Option<Isolation>,
    /// The name of the outbox of each entry that is added, for relays that cannot listen.
    additions: broadcast::Sender<String>,
}

// Defined for one `C` only, so that users can write `PgStore::MIGRATIONS` with no type argument.
impl PgStore<()> {
    /// The schema, as one script for each version, for those who run migrations themselves. Run
    /// them with the store's schema first on the `search_path`.
    pub const MIGRATIONS: &[&str] = &[
        include_str!("../../migrations/postgres/0001_records.sql"),
        include_str!("../../migrations/postgres/0002_isolation_and_batches.sql"),
        include_str!("../../migrations/postgres/0003_outbox.sql"),
        include_str!("../../migrations/postgres/0004_call_logs.sql"),
        include_str!("../../migrations/postgres/0005_destinations.sql"),
        include_str!("../../migrations/postgres/0006_commits.sql"),
    ];
}

impl<C: Send + 'static> PgStore<C> {
    /// Keeps records in the first schema of the pool's `search_path`, and creates or updates the
    /// tables there. Replicas may do so at the same time.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached or changed, or a later release has migrated it. Also if
    /// that schema has no records and a later one on the path has the first release's: then say
    /// which is meant with [`in_schema`](Self::in_schema).
    pub async fn new(pool: impl PostgresPool<Connection = C>) -> Result<Self, StoreError> {
        Self::open(pool, None).await
    }

    /// As [`new`](Self::new), but keeps records in the schema of exactly this name.
    ///
    /// # Errors
    ///
    /// If there is no such schema, the database cannot be reached or changed, or a later release
    /// has migrated it.
    pub async fn in_schema(
        pool: impl PostgresPool<Connection = C>,
        schema: &str,
    ) -> Result<Self, StoreError> {
        Self::open(pool, Some(schema)).await
    }

    async fn open(
        pool: impl PostgresPool<Connection = C>,
        schema: Option<&str>,
    ) -> Result<Self, StoreError> {
        let driver = pool.into_driver()?.0;
        let sizes = PoolSizes { transactions: driver.max_connections(), store: STORE_CONNECTIONS };
        // A database that is still starting gets as long as the application's pool would give it.
        let patient = Connections::new(driver.clone(), sizes, Duration::MAX);
        let mut connection = patient.acquire(Purpose::Store).await.map_err(Error::unwritten)?;
        Ok(Self {
            schema: Arc::new(Schema::open(&mut connection, schema).await?),
            connections: Connections::new(driver, sizes, TIMEOUT),
            reservations: Arc::new(Semaphore::new(sizes.transactions as usize)),
            isolation: None,
            additions: broadcast::Sender::new(64),
        })
    }

    fn resized(
        self,
        setting: &'static str,
        max: u32,
        sizes: PoolSizes,
    ) -> Result<Self, ConfigError> {
        ConfigError::check((1..=10_000).contains(&max), setting, "must be from 1 to 10,000")?;
        Ok(Self {
            connections: Connections::new(self.connections.driver.clone(), sizes, TIMEOUT),
            reservations: Arc::new(Semaphore::new(sizes.transactions as usize)),
            ..self
        })
    }

    /// The most connections for transactions: the pool's `max_connections` unless set. Work that is
    /// calling out holds none, unless it has taken its transaction. Leased mode opens none. The
    /// store that is returned shares no connections with earlier clones.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 10,000.
    pub fn transaction_connections(self, max: u32) -> Result<Self, ConfigError> {
        let sizes = PoolSizes { transactions: max, ..self.connections.sizes };
        self.resized("transaction_connections", max, sizes)
    }

    /// The most connections for replays, leases and sweeps, which no handler can hold: 4 unless
    /// set. The store that is returned shares no connections with earlier clones.
    ///
    /// # Errors
    ///
    /// If it is not from 1 to 10,000.
    pub fn store_connections(self, max: u32) -> Result<Self, ConfigError> {
        let sizes = PoolSizes { store: max, ..self.connections.sizes };
        self.resized("store_connections", max, sizes)
    }

    /// The isolation level of operations' transactions: the connection's default unless set.
    pub fn isolation(self, level: Isolation) -> Self {
        Self { isolation: Some(level), ..self }
    }

    fn statements(&self) -> &Statements {
        &self.schema.statements
    }

    async fn connection(&self) -> Result<Connection<C>, StoreError> {
        self.connections.acquire(Purpose::Store).await.map_err(Error::unwritten)
    }

    async fn writer(&self) -> Result<Writer<'_, C>, StoreError> {
        Ok(Writer { store: self, connection: self.connection().await? })
    }

    async fn read(&self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<Row>, StoreError> {
        self.fetch(&mut self.connection().await?, sql, values).await.map_err(Error::unwritten)
    }

    async fn change(&self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<Row>, StoreError> {
        Ok(self.fetch(&mut self.connection().await?, sql, values).await?)
    }

    /// Runs one of the store's own statements under READ COMMITTED. At a stricter level it could
    /// fail to serialize, or make a handler's transaction fail.
    async fn fetch(
        &self,
        connection: &mut Connection<C>,
        sql: &Sql,
        values: &[Value<'_>],
    ) -> Result<Vec<Row>, Error> {
        if self.schema.reads_committed {
            return connection.query(sql, values).await;
        }
        connection.begin(BEGIN).await?;
        let rows = connection.query(sql, values).await;
        match rows {
            Ok(_) => connection.end("COMMIT").await?,
            Err(ref error) if error.is_refusal() => _ = connection.end("ROLLBACK").await,
            Err(_) => {}
        }
        rows
    }
}

impl_store!(PgStore<C>, C);

impl<C> Clone for PgStore<C> {
    fn clone(&self) -> Self {
        Self {
            schema: self.schema.clone(),
            connections: self.connections.clone(),
            reservations: self.reservations.clone(),
            isolation: self.isolation,
            additions: self.additions.clone(),
        }
    }
}

impl<C> fmt::Debug for PgStore<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PgStore").field("isolation", &self.isolation).finish_non_exhaustive()
    }
}
