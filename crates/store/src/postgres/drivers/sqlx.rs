//! sqlx. Its pools can be copied, hooks and all.

use std::{mem, sync::Arc};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Postgres, Row as _, ValueRef,
    pool::PoolConnection,
    postgres::{PgListener, PgPoolOptions, PgRow},
};
use tower_steady_dedupe::{StoreError, store::async_trait};

use crate::{
    postgres::driver::{
        Driver, Error, Pool, PoolOptions, Pooled, PostgresPool, Result, Row, Sealed,
    },
    values::{Sql, Value, bind},
};

impl PostgresPool for PgPool {
    type Connection = PgConnection;

    fn into_driver(self) -> Result<Sealed<PgConnection>, StoreError> {
        Ok(Sealed(Arc::new(self)))
    }
}

#[async_trait]
impl Driver<PgConnection> for PgPool {
    fn max_connections(&self) -> u32 {
        self.options().get_max_connections()
    }

    fn is_closed(&self) -> bool {
        Self::is_closed(self)
    }

    fn pool(self: Arc<Self>, options: PoolOptions) -> Arc<dyn Pool<PgConnection>> {
        let own = copy_options(&self, options).test_before_acquire(!options.for_handlers);
        let own = own.connect_lazy_with((*self.connect_options()).clone());
        Arc::new(OwnPool { application: self, own, for_handlers: options.for_handlers })
    }

    async fn query(
        &self,
        connection: &mut PgConnection,
        sql: &Sql,
        values: &[Value<'_>],
    ) -> Result<Vec<Row>> {
        bind(sql, values).fetch_all(connection).await?.iter().map(row).collect()
    }

    async fn script(&self, connection: &mut PgConnection, sql: &str) -> Result<()> {
        connection.execute(AssertSqlSafe(sql)).await?;
        Ok(())
    }

    async fn listen(
        &self,
        application_name: &str,
        check: &Sql,
        channel: &str,
    ) -> Result<Option<BoxStream<'static, String>>> {
        let connect = (*self.connect_options()).clone().application_name(application_name);
        let own = self.options().clone().min_connections(0).connect_lazy_with(connect);
        let mut listener = PgListener::connect_with(&own).await?;
        if bind(check, &[]).fetch_optional(&mut listener).await?.is_none() {
            return Ok(None);
        }
        // The listener must not reconnect by itself, since the new connection might lead to a
        // pooler.
        listener.eager_reconnect(false);
        listener.listen(channel).await?;
        let payloads = stream::unfold(listener, async |mut listener| {
            Some((listener.try_recv().await.ok()??.payload().to_owned(), listener))
        });
        Ok(Some(payloads.boxed()))
    }
}

pub(super) fn copy_options(application: &PgPool, options: PoolOptions) -> PgPoolOptions {
    let timeout = application.options().get_acquire_timeout().min(options.timeout);
    let copy = application.options().clone();
    copy.min_connections(0).max_connections(options.size).acquire_timeout(timeout)
}

struct OwnPool {
    application: Arc<PgPool>,
    own: PgPool,
    for_handlers: bool,
}

#[async_trait]
impl Pool<PgConnection> for OwnPool {
    fn would_reuse(&self) -> bool {
        // A connection that was given back counts as idle only once sqlx has pinged it.
        self.own.num_idle() > 0 || self.own.size() >= self.own.options().get_max_connections()
    }

    async fn acquire(self: Arc<Self>) -> Result<Box<dyn Pooled<PgConnection>>> {
        if self.own.num_idle() == 0 {
            // The application may have changed its password.
            self.own.set_connect_options((*self.application.connect_options()).clone());
        }
        let mut acquired = Box::new(Acquired(Some(self.own.acquire().await?)));
        let connection = acquired.get_mut();
        if self.for_handlers && !connection.is_in_transaction() {
            // Makes sqlx believe that a transaction is open, so that a handler's `begin` nests as a
            // savepoint. sqlx does not notice the plain `COMMIT` that ends it.
            let mut outer = connection.begin().await?;
            // If a nested `begin` fails or is dropped, sqlx rolls back two levels. The second level
            // here makes that an error, where it would be a `ROLLBACK` of the whole operation.
            mem::forget(outer.begin().await?);
            mem::forget(outer);
            connection.execute("COMMIT").await?;
        }
        Ok(acquired)
    }
}

/// `None` only once it is given back.
struct Acquired(Option<PoolConnection<Postgres>>);

impl Pooled<PgConnection> for Acquired {
    fn get(&self) -> &PgConnection {
        self.0.as_ref().expect("not yet given back")
    }

    fn get_mut(&mut self) -> &mut PgConnection {
        self.0.as_mut().expect("not yet given back")
    }

    fn give_back(mut self: Box<Self>) {
        self.0 = None;
    }
}

impl Drop for Acquired {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

pub(super) fn row(row: &PgRow) -> Result<Row> {
    let column = |index| {
        let value = row.try_get_raw(index)?;
        let bytes = (!value.is_null()).then(|| value.as_bytes().map(Vec::from));
        bytes.transpose().map_err(Error::other)
    };
    (0..row.len()).map(column).collect::<Result<_>>().map(Row)
}

/// The SQLSTATE and the constraint of an error that the server sent.
pub(super) fn details(error: &sqlx::Error) -> (Option<String>, Option<String>) {
    let Some(error) = error.as_database_error() else { return (None, None) };
    (error.code().map(String::from), error.constraint().map(String::from))
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let (code, constraint) = details(&error);
        Self { cause: error.into(), code, constraint }
    }
}
