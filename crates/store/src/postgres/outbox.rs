//! The outbox on PostgreSQL.

use std::time::Duration;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sqlx::{
    AssertSqlSafe, Executor, PgConnection, PgPool, SqlStr,
    postgres::{PgListener, PgRow},
};
use tokio::time::{sleep, timeout};
use tower_steady_dedupe::{StoreError, store::async_trait};
use tower_steady_outbox::{
    BacklogStats,
    store::{Filter, NewEntry, OutboxStore, OutboxTransaction, OutboxWriter, Page},
};

use super::{PgStore, connections::Connection};
use crate::{
    format::damaged,
    outbox::{self, Columns, Session, Transaction, Value, bind},
    sql::{failed, statement},
};

/// A listener that has heard nothing for this long is replaced, since it may have gone silent.
const LISTEN_FOR: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);

/// A connection in a transaction that sqlx does not know of. Unless that is committed, the
/// connection is closed, which rolls it back.
struct PgSession(Connection);

impl Session for PgSession {
    type Row = PgRow;

    async fn run(&mut self, sql: &SqlStr, values: &[Value<'_>]) -> Result<Vec<PgRow>, StoreError> {
        self.0.call(|raw| bind(sql, values).fetch_all(raw)).await.map_err(failed)
    }

    async fn finish(mut self) -> Result<(), StoreError> {
        self.0.call(|raw| raw.execute("COMMIT")).await.map_err(failed)?;
        self.0.in_own_transaction = false;
        Ok(())
    }
}

impl PgStore {
    /// Begins a transaction, takes the turn on `outbox` if one is given, and reads the time, all in
    /// one round trip. That allows no parameters, so the names are written in hexadecimal.
    async fn begin_outbox(&self, outbox: Option<&str>) -> Result<(PgSession, i64), StoreError> {
        let text =
            |text: &str| format!("convert_from(decode('{}', 'hex'), 'UTF8')", hex::encode(text));
        let schema = &self.schema.name;
        let begin = AssertSqlSafe(format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; \
             SELECT {schema}.steady_outbox_begin({}::regclass, {})",
            text(&format!("{schema}.steady_outbox")),
            outbox.map_or_else(|| "NULL".into(), text),
        ));
        let mut connection = self.connection().await?;
        connection.in_own_transaction = true;
        let rows =
            connection.call(|raw| raw.fetch_all(begin)).await.map_err(StoreError::unwritten)?;
        Ok((PgSession(connection), rows.first().ok_or_else(damaged)?.integer(0)?))
    }
}

#[async_trait]
impl OutboxStore for PgStore {
    async fn lock(&self, outbox: &str) -> Result<Box<dyn OutboxTransaction>, StoreError> {
        let (session, now) = self.begin_outbox(Some(outbox)).await?;
        let statements = self.schema.outbox.clone();
        Ok(Box::new(Transaction { session, statements, outbox: outbox.into(), now }))
    }

    async fn stats(
        &self,
        outbox: &str,
        destination: Option<&str>,
    ) -> Result<Vec<(String, BacklogStats)>, StoreError> {
        outbox::stats(self.begin_outbox(None).await?.0, &self.schema.outbox, outbox, destination)
            .await
    }

    async fn list(
        &self,
        outbox: &str,
        destination: Option<&str>,
        filter: Filter,
        after: i64,
    ) -> Result<Page, StoreError> {
        let session = self.begin_outbox(None).await?.0;
        outbox::list(session, &self.schema.outbox, outbox, destination, filter, after).await
    }

    fn wakeups(&self, outbox: &str) -> BoxStream<'static, ()> {
        let start = (self.connections.application.clone(), outbox.to_owned(), None);
        let wakeups = stream::unfold(start, |(pool, outbox, listener)| async {
            let heard = timeout(LISTEN_FOR, next_wakeup(&pool, &outbox, listener)).await;
            if let Ok(Err(_)) = heard {
                sleep(PAUSE_AFTER_ERROR).await;
            }
            Some(((), (pool, outbox, heard.ok().and_then(Result::ok))))
        });
        wakeups.boxed()
    }
}

/// Returns at once with a new listener, since commits may have been missed while there was none.
async fn next_wakeup(
    application: &PgPool,
    outbox: &str,
    listener: Option<PgListener>,
) -> sqlx::Result<PgListener> {
    if let Some(mut listener) = listener {
        while listener.try_recv().await?.is_some_and(|heard| heard.payload() != outbox) {}
        return Ok(listener);
    }
    let options = application.options().clone().min_connections(0).max_connections(1);
    let own = options.connect_lazy_with((*application.connect_options()).clone());
    let mut listener = PgListener::connect_with(&own).await?;
    listener.listen("steady_outbox").await?;
    Ok(listener)
}

#[async_trait]
impl OutboxWriter for PgStore {
    type Connection = PgConnection;

    async fn add(
        &self,
        transaction: &mut PgConnection,
        entry: NewEntry<'_>,
        limit: u32,
    ) -> Result<bool, StoreError> {
        // The count is a setting that ends with the transaction, so no table is read.
        let sql = statement(format!(
            "{} WHERE set_config('steady.outbox_added', (coalesce(nullif(current_setting(\
             'steady.outbox_added', true), ''), '0')::bigint + 1)::text, true)::bigint <= $11",
            self.schema.outbox.insert.as_str()
        ));
        let insert = bind(&sql, &outbox::new_entry(entry)).bind(i64::from(limit));
        let done = insert.execute(transaction).await.map_err(failed)?;
        Ok(done.rows_affected() == 1)
    }
}
