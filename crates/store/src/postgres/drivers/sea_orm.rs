//! SeaORM, on sqlx. It lends a connection only as a `DatabaseTransaction`, so the store keeps those
//! as its connections.

use std::{sync::Arc, time::Duration};

use futures_util::stream::BoxStream;
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseConnectionType, DatabaseTransaction, DbBackend,
    DbErr, QueryResult, RuntimeErr, Statement, TransactionTrait,
};
use sqlx::{PgConnection, PgPool};
use tower_steady_dedupe::{StoreError, store::async_trait};

use super::{
    idle::{Connect, IdleList},
    sqlx::{copy_options, details, row},
};
use crate::{
    postgres::driver::{Driver, Error, Pool, PoolOptions, PostgresPool, Result, Row, Sealed},
    values::{Sql, Value},
};

impl PostgresPool for DatabaseConnection {
    type Connection = DatabaseTransaction;

    fn into_driver(self) -> Result<Sealed<DatabaseTransaction>, StoreError> {
        if !matches!(self.inner, DatabaseConnectionType::SqlxPostgresPoolConnection(_)) {
            return Err(StoreError::unwritten("the SeaORM connection is not to PostgreSQL"));
        }
        Ok(Sealed(Arc::new(SeaOrm(self.get_postgres_connection_pool().clone()))))
    }
}

struct SeaOrm(PgPool);

#[async_trait]
impl Driver<DatabaseTransaction> for SeaOrm {
    fn max_connections(&self) -> u32 {
        self.0.options().get_max_connections()
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    fn pool(self: Arc<Self>, options: PoolOptions) -> Arc<dyn Pool<DatabaseTransaction>> {
        IdleList::new(self, options)
    }

    async fn query(
        &self,
        connection: &mut DatabaseTransaction,
        sql: &Sql,
        values: &[Value<'_>],
    ) -> Result<Vec<Row>> {
        let values = values.iter().map(|&value| match value {
            Value::Integer(integer) => sea_orm::Value::from(integer),
            Value::NullInteger => None::<i64>.into(),
            Value::Text(text) => text.map(String::from).into(),
            Value::Bytes(bytes) => bytes.to_vec().into(),
        });
        let statement = Statement::from_sql_and_values(DbBackend::Postgres, &**sql, values);
        let read = |found: &QueryResult| row(found.try_as_pg_row().expect("checked when opened"));
        connection.query_all_raw(statement).await?.iter().map(read).collect()
    }

    async fn script(&self, connection: &mut DatabaseTransaction, sql: &str) -> Result<()> {
        connection.execute_unprepared(sql).await?;
        Ok(())
    }

    async fn listen(
        &self,
        application_name: &str,
        check: &Sql,
        channel: &str,
    ) -> Result<Option<BoxStream<'static, String>>> {
        Driver::<PgConnection>::listen(&self.0, application_name, check, channel).await
    }
}

#[async_trait]
impl Connect<DatabaseTransaction> for SeaOrm {
    async fn connect(&self, options: PoolOptions) -> Result<DatabaseTransaction> {
        // A pool for this one connection, which closes it when it is dropped. Otherwise sqlx would
        // first wait for a ping, which a silent connection never answers.
        let single = copy_options(&self.0, PoolOptions { size: 1, ..options })
            .max_lifetime(None)
            .idle_timeout(None)
            .after_release(|_, _| Box::pin(async { Ok(false) }))
            .connect_lazy_with((*self.0.connect_options()).clone());
        let connection = DatabaseConnection::from(single).begin().await?;
        connection.execute_unprepared("COMMIT").await?;
        Ok(connection)
    }

    async fn recycle(&self, _: &mut DatabaseTransaction, age: Duration, idle: Duration) -> bool {
        let options = self.0.options();
        options.get_max_lifetime().is_none_or(|limit| age < limit)
            && options.get_idle_timeout().is_none_or(|limit| idle < limit)
    }
}

impl From<DbErr> for Error {
    fn from(error: DbErr) -> Self {
        let (code, constraint) = match &error {
            DbErr::Exec(RuntimeErr::SqlxError(cause))
            | DbErr::Query(RuntimeErr::SqlxError(cause)) => details(cause),
            _ => (None, None),
        };
        Self { cause: error.into(), code, constraint }
    }
}
