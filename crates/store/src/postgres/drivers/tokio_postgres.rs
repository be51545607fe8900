//! tokio-postgres, on deadpool-postgres. It can pipeline.

use std::{error::Error as StdError, ops::Deref, sync::Arc, time::Duration};

use deadpool_postgres::{
    ClientWrapper, Pool as Application,
    tokio_postgres::{
        self, Statement,
        types::{FromSql, ToSql, Type},
    },
};
use futures_util::future::join;
use tower_steady_core::BoxError;
use tower_steady_dedupe::{StoreError, store::async_trait};

use super::{
    deadpool,
    idle::{Connect, IdleList},
};
use crate::{
    postgres::driver::{
        Driver, Error, FailedPart, Pool, PoolOptions, PostgresPool, Result, Row, Sealed,
    },
    values::{Sql, Value},
};

/// The connection that a handler is given on tokio-postgres. It derefs to the library's client, so
/// queries run on it as usual.
///
/// It lends the client only by shared reference, so `transaction` cannot be called. tokio-postgres
/// would not nest that transaction. Its end would also end the operation's, and a retry could then
/// repeat the handler's later writes. Write `SAVEPOINT` instead.
///
/// ```compile_fail,E0596
/// async fn nest(client: &mut tower_steady_store::TokioPostgresClient) {
///     let nested = client.transaction().await;
/// }
/// ```
#[derive(Debug)]
pub struct TokioPostgresClient(ClientWrapper);

impl Deref for TokioPostgresClient {
    type Target = ClientWrapper;

    fn deref(&self) -> &ClientWrapper {
        &self.0
    }
}

impl PostgresPool for Application {
    type Connection = TokioPostgresClient;

    fn into_driver(self) -> Result<Sealed<TokioPostgresClient>, StoreError> {
        Ok(Sealed(Arc::new(self)))
    }
}

#[async_trait]
impl Driver<TokioPostgresClient> for Application {
    fn max_connections(&self) -> u32 {
        deadpool::max_connections(self)
    }

    fn is_closed(&self) -> bool {
        Self::is_closed(self)
    }

    fn pool(self: Arc<Self>, options: PoolOptions) -> Arc<dyn Pool<TokioPostgresClient>> {
        IdleList::new(self, options)
    }

    async fn query(
        &self,
        client: &mut TokioPostgresClient,
        sql: &Sql,
        values: &[Value<'_>],
    ) -> Result<Vec<Row>> {
        let (statement, parameters) = prepare(client, sql, values).await?;
        client.query(&statement, &parameters).await?.iter().map(row).collect()
    }

    async fn script(&self, client: &mut TokioPostgresClient, sql: &str) -> Result<()> {
        Ok(client.batch_execute(sql).await?)
    }

    async fn query_then_script(
        &self,
        client: &mut TokioPostgresClient,
        (sql, values): (&Sql, &[Value<'_>]),
        script: &str,
    ) -> Result<(), FailedPart> {
        let (statement, parameters) =
            prepare(client, sql, values).await.map_err(FailedPart::Query)?;
        // Requests are sent in the order in which they are first polled.
        let both = join(client.execute(&statement, &parameters), client.batch_execute(script));
        let (query, script) = both.await;
        query.map_err(|error| FailedPart::Query(error.into()))?;
        script.map_err(|error| FailedPart::Script(error.into()))
    }
}

#[async_trait]
impl Connect<TokioPostgresClient> for Application {
    /// tokio-postgres keeps no count of transactions, so there is nothing to set up.
    async fn connect(&self, _: PoolOptions) -> Result<TokioPostgresClient> {
        deadpool::take(self).await.map(TokioPostgresClient)
    }

    async fn recycle(&self, client: &mut TokioPostgresClient, _: Duration, _: Duration) -> bool {
        deadpool::recycle(self, &mut client.0).await
    }
}

async fn prepare<'a>(
    client: &ClientWrapper,
    sql: &str,
    values: &'a [Value<'_>],
) -> Result<(Statement, Vec<&'a (dyn ToSql + Sync)>)> {
    let typed = values.iter().map(|value| -> (Type, &(dyn ToSql + Sync)) {
        match value {
            Value::Integer(integer) => (Type::INT8, integer),
            Value::NullInteger => (Type::INT8, &None::<i64>),
            Value::Text(text) => (Type::TEXT, text),
            Value::Bytes(bytes) => (Type::BYTEA, bytes),
        }
    });
    let (types, parameters): (Vec<_>, _) = typed.unzip();
    Ok((client.prepare_typed_cached(sql, &types).await?, parameters))
}

/// A column of any type.
struct Binary(Vec<u8>);

impl FromSql<'_> for Binary {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(raw.into()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

fn row(row: &tokio_postgres::Row) -> Result<Row> {
    let column = |index| Ok(row.try_get::<_, Option<Binary>>(index)?.map(|binary| binary.0));
    (0..row.len()).map(column).collect::<Result<_>>().map(Row)
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        // The library's own text leaves out the cause, and the server's whole text may quote a row.
        match (error.as_db_error(), error.source()) {
            (Some(sent), _) => Self {
                cause: sent.message().into(),
                code: Some(sent.code().code().into()),
                constraint: sent.constraint().map(String::from),
            },
            (None, Some(cause)) => Self::other(format!("{error}: {cause}")),
            (None, None) => Self::other(error),
        }
    }
}
