//! What a database library supplies: connections, and a way to run statements on them. Every
//! statement, rule and error code is above this.

use std::{sync::Arc, time::Duration};

use futures_util::stream::BoxStream;
use tower_steady_core::BoxError;
use tower_steady_dedupe::{StoreError, store::async_trait};

use crate::{
    format::damaged,
    sql::is_going_away,
    values::{Columns, Sql, Value},
};

/// A pool that a [`PgStore`](super::PgStore) can be opened on.
///
/// | Feature | Pool | A handler's `Tx` |
/// |---|---|---|
/// | `postgres` | `sqlx::PgPool` | `sqlx::PgConnection` |
/// | `tokio-postgres` | `deadpool_postgres::Pool` | `TokioPostgresClient` |
/// | `diesel-async` | Its `deadpool::Pool<AsyncPgConnection>` | `diesel_async::AsyncPgConnection` |
/// | `sea-orm` | `sea_orm::DatabaseConnection` | `sea_orm::DatabaseTransaction` |
///
/// Only this crate can implement it.
pub trait PostgresPool {
    /// What handlers write through.
    type Connection: Send + 'static;

    #[doc(hidden)]
    fn into_driver(self) -> Result<Sealed<Self::Connection>, StoreError>;
}

/// No other crate can name or make this.
#[expect(missing_debug_implementations, reason = "users never hold one")]
pub struct Sealed<C>(pub(super) Arc<dyn Driver<C>>);

/// The application's pool, whose library's connections are `C`.
#[async_trait]
pub(super) trait Driver<C: Send>: Send + Sync + 'static {
    fn max_connections(&self) -> u32;

    fn is_closed(&self) -> bool;

    /// Makes an empty pool whose connections have the settings of the application's.
    fn pool(self: Arc<Self>, options: PoolOptions) -> Arc<dyn Pool<C>>;

    /// Runs one statement, which is prepared once for each connection.
    async fn query(&self, connection: &mut C, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<Row>>;

    /// Runs any number of statements in one round trip, up to the first that fails.
    async fn script(&self, connection: &mut C, sql: &str) -> Result<()>;

    /// Runs a query and then a script. A library that can pipeline sends both at once, so the
    /// script must be harmless after a query that failed.
    async fn query_then_script(
        &self,
        connection: &mut C,
        (sql, values): (&Sql, &[Value<'_>]),
        script: &str,
    ) -> Result<(), FailedPart> {
        self.query(connection, sql, values).await.map_err(FailedPart::Query)?;
        self.script(connection, script).await.map_err(FailedPart::Script)
    }

    /// Opens a session under this `application_name`, and listens on `channel` if `check` returns a
    /// row there. Gives the payloads until the session fails.
    async fn listen(
        &self,
        _application_name: &str,
        _check: &Sql,
        _channel: &str,
    ) -> Result<Option<BoxStream<'static, String>>> {
        Ok(None)
    }
}

#[derive(Clone, Copy)]
pub(super) struct PoolOptions {
    #[cfg_attr(
        not(feature = "postgres"),
        expect(dead_code, reason = "only sqlx counts for itself")
    )]
    pub(super) size: u32,
    /// How long getting a connection may take, if the application's pool allows as long.
    pub(super) timeout: Duration,
    /// Whether handlers get this pool's connections. The library must then believe that a
    /// transaction is open, so that a handler's own transactions nest as savepoints. Other pools'
    /// connections are pinged before use.
    pub(super) for_handlers: bool,
}

#[async_trait]
pub(super) trait Pool<C>: Send + Sync {
    /// Whether `acquire` would give a connection that has been used before.
    fn would_reuse(&self) -> bool;

    async fn acquire(self: Arc<Self>) -> Result<Box<dyn Pooled<C>>>;
}

/// A connection that is out of its pool. Dropping this closes it.
pub(super) trait Pooled<C>: Send {
    fn get(&self) -> &C;

    fn get_mut(&mut self) -> &mut C;

    fn give_back(self: Box<Self>);
}

/// A row's columns, in PostgreSQL's binary format.
pub(super) struct Row(pub(super) Vec<Option<Vec<u8>>>);

impl Row {
    fn column(&self, column: usize) -> Result<Option<&[u8]>, StoreError> {
        self.0.get(column).map(Option::as_deref).ok_or_else(damaged)
    }
}

impl Columns for Row {
    fn optional_integer(&self, column: usize) -> Result<Option<i64>, StoreError> {
        let integer = |bytes: &[u8]| match *bytes {
            [high, low] => Ok(i16::from_be_bytes([high, low]).into()),
            _ => bytes.try_into().map(i64::from_be_bytes).map_err(|_| damaged()),
        };
        self.column(column)?.map(integer).transpose()
    }

    fn optional_text(&self, column: usize) -> Result<Option<String>, StoreError> {
        self.optional_bytes(column)?.map(String::from_utf8).transpose().map_err(|_| damaged())
    }

    fn optional_bytes(&self, column: usize) -> Result<Option<Vec<u8>>, StoreError> {
        Ok(self.column(column)?.map(Vec::from))
    }
}

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

/// A library's error.
pub(super) struct Error {
    /// The library's error. Its text must quote no row, since errors are logged.
    pub(super) cause: BoxError,
    /// The SQLSTATE, if the server sent this error.
    pub(super) code: Option<String>,
    pub(super) constraint: Option<String>,
}

impl Error {
    /// An error that the server did not send.
    pub(super) fn other(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into(), code: None, constraint: None }
    }

    pub(super) fn code(&self) -> &str {
        self.code.as_deref().unwrap_or_default()
    }

    /// Whether the server refused the statement, which was then not carried out. A server that is
    /// shutting down does not count, since it may have committed first.
    pub(super) fn is_refusal(&self) -> bool {
        self.code.as_deref().is_some_and(|code| !is_going_away(code))
    }

    /// Converts the error of a statement that commits nothing, so that nothing can have been
    /// written.
    pub(super) fn unwritten(self) -> StoreError {
        StoreError::unwritten(self.cause)
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        if error.is_refusal() { error.unwritten() } else { Self::new(error.cause) }
    }
}

impl AsRef<Self> for Error {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The first part of [`Driver::query_then_script`] that failed.
pub(super) enum FailedPart {
    Query(Error),
    Script(Error),
}

impl FailedPart {
    pub(super) fn into_error(self) -> Error {
        let (Self::Query(error) | Self::Script(error)) = self;
        error
    }
}

impl AsRef<Error> for FailedPart {
    fn as_ref(&self) -> &Error {
        let (Self::Query(error) | Self::Script(error)) = self;
        error
    }
}
