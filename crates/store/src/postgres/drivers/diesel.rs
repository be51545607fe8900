//! diesel-async, on its deadpool.

use std::{sync::Arc, time::Duration};

use diesel::{
    QueryResult,
    pg::Pg,
    query_builder::{AstPass, Query, QueryFragment, QueryId},
    row::{Field, Row as DieselRow},
    sql_types::{BigInt, Binary, Nullable, Text, Untyped},
};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncConnectionCore, AsyncPgConnection,
    SimpleAsyncConnection, TransactionManager, pooled_connection,
};
use futures_util::TryStreamExt;
use tower_steady_dedupe::{StoreError, store::async_trait};

use super::{
    deadpool,
    idle::{Connect, IdleList},
};
use crate::{
    postgres::driver::{Driver, Error, Pool, PoolOptions, PostgresPool, Result, Row, Sealed},
    values::{Sql, Value},
};

type Application = pooled_connection::deadpool::Pool<AsyncPgConnection>;

impl PostgresPool for Application {
    type Connection = AsyncPgConnection;

    fn into_driver(self) -> Result<Sealed<AsyncPgConnection>, StoreError> {
        Ok(Sealed(Arc::new(self)))
    }
}

#[async_trait]
impl Driver<AsyncPgConnection> for Application {
    fn max_connections(&self) -> u32 {
        deadpool::max_connections(self)
    }

    fn is_closed(&self) -> bool {
        Self::is_closed(self)
    }

    fn pool(self: Arc<Self>, options: PoolOptions) -> Arc<dyn Pool<AsyncPgConnection>> {
        IdleList::new(self, options)
    }

    async fn query(
        &self,
        connection: &mut AsyncPgConnection,
        sql: &Sql,
        values: &[Value<'_>],
    ) -> Result<Vec<Row>> {
        let rows = AsyncConnectionCore::load(connection, Statement { sql, values }).await?;
        Ok(rows.map_ok(|found| row(&found)).try_collect().await?)
    }

    async fn script(&self, connection: &mut AsyncPgConnection, sql: &str) -> Result<()> {
        Ok(connection.batch_execute(sql).await?)
    }
}

#[async_trait]
impl Connect<AsyncPgConnection> for Application {
    async fn connect(&self, options: PoolOptions) -> Result<AsyncPgConnection> {
        let mut connection = deadpool::take(self).await?;
        if options.for_handlers {
            // If a pool's hook has left a transaction open, this returns an error, where
            // `begin_test_transaction` would panic.
            AnsiTransactionManager::begin_transaction_sql(&mut connection, "BEGIN").await?;
            AnsiTransactionManager::commit_transaction(&mut connection).await?;
            // Diesel must believe that a transaction is open, so that a handler's own nest as
            // savepoints. It must be a test transaction, since the pool recycles no connection that
            // is in any other kind.
            connection.begin_test_transaction().await?;
            connection.batch_execute("COMMIT").await?;
        }
        Ok(connection)
    }

    async fn recycle(&self, connection: &mut AsyncPgConnection, _: Duration, _: Duration) -> bool {
        deadpool::recycle(self, connection).await
    }
}

/// Unlike Diesel's `sql_query`, this is prepared only once for each connection.
struct Statement<'a> {
    sql: &'a str,
    values: &'a [Value<'a>],
}

impl Query for Statement<'_> {
    type SqlType = Untyped;
}

impl QueryId for Statement<'_> {
    type QueryId = ();
    const HAS_STATIC_QUERY_ID: bool = false;
}

impl QueryFragment<Pg> for Statement<'_> {
    fn walk_ast<'b>(&'b self, mut out: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        out.push_sql(self.sql);
        // Diesel writes a placeholder for each value. The statement already has its own, so
        // Diesel's go into a comment.
        out.push_sql(" -- ");
        self.values.iter().try_for_each(|value| match value {
            Value::Integer(integer) => out.push_bind_param::<BigInt, _>(integer),
            Value::NullInteger => out.push_bind_param::<Nullable<BigInt>, _>(&None::<i64>),
            Value::Text(text) => out.push_bind_param::<Nullable<Text>, _>(text),
            Value::Bytes(bytes) => out.push_bind_param::<Binary, _>(bytes),
        })
    }
}

fn row<'a>(row: &impl DieselRow<'a, Pg>) -> Row {
    let column = |index: usize| row.get(index)?.value().map(|value| value.as_bytes().into());
    Row((0..row.field_count()).map(column).collect())
}

impl From<diesel::result::Error> for Error {
    fn from(error: diesel::result::Error) -> Self {
        let diesel::result::Error::DatabaseError(_, sent) = &error else {
            return Self::other(error);
        };
        let code = sent.sqlstate().map(|code| code.to_string());
        Self { code, constraint: sent.constraint_name().map(String::from), cause: error.into() }
    }
}
