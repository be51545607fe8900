//! The outbox on SQLite.

use std::sync::{
    Arc, LazyLock,
    atomic::{
        AtomicI64,
        Ordering::{Relaxed, SeqCst},
    },
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sqlx::{Executor, Row, SqliteConnection, query, sqlite::SqliteRow};
use tokio::sync::{OwnedMutexGuard, watch};
use tower_steady_dedupe::{StoreError, store::async_trait};
use tower_steady_outbox::{
    BacklogStats,
    store::{Filter, NewEntry, OutboxStore, OutboxTransaction, OutboxWriter, Page},
};

use super::{NOW, Query, SqliteStore, values::failed};
use crate::{
    format::damaged,
    outbox::{self, Dialect, Session, Statements, Transaction},
    sql::statement,
    values::{Columns, Sql, Value, bind},
};

static STATEMENTS: LazyLock<Arc<Statements>> =
    LazyLock::new(|| Arc::new(Statements::new(Dialect::Sqlite, NOW)));
static BEGIN: LazyLock<Sql> = LazyLock::new(|| statement(format!("BEGIN IMMEDIATE; SELECT {NOW}")));

/// What a store's clones know of the entries that they add.
#[derive(Default)]
pub(super) struct Additions {
    /// Sent before the commit. The relay's round needs the write lock, and so waits for that.
    wakeups: watch::Sender<()>,
    /// An id that was committed. Those above the last such id belong to the one open transaction.
    committed: AtomicI64,
}

/// The store's writer, in a transaction. Unless that is committed, the connection is closed, which
/// rolls it back.
struct WriteSession {
    connection: SqliteConnection,
    place: OwnedMutexGuard<Option<SqliteConnection>>,
}

impl Session for WriteSession {
    type Row = SqliteRow;

    async fn run(&mut self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<SqliteRow>, StoreError> {
        bind(sql, values).fetch_all(&mut self.connection).await.map_err(failed)
    }

    async fn finish(mut self) -> Result<(), StoreError> {
        self.connection.execute("COMMIT").await.map_err(failed)?;
        *self.place = Some(self.connection);
        Ok(())
    }
}

/// The store's reader.
struct ReadSession<'a>(&'a SqliteStore);

impl Session for ReadSession<'_> {
    type Row = SqliteRow;

    async fn run(&mut self, sql: &Sql, values: &[Value<'_>]) -> Result<Vec<SqliteRow>, StoreError> {
        self.0.read_committed(bind(sql, values)).await
    }

    async fn finish(self) -> Result<(), StoreError> {
        Ok(())
    }
}

impl SqliteStore {
    /// Never uses the writer, which a long count would keep from handlers.
    async fn read_committed(&self, query: Query<'_>) -> Result<Vec<SqliteRow>, StoreError> {
        let mut reader = self.lend(self.reader.lock().await).await?;
        query.fetch_all(&mut *reader).await.map_err(StoreError::unwritten)
    }

    /// Whether the open transaction, whose latest entry has this `id`, has added at most `limit`.
    async fn is_within(&self, limit: u32, id: i64) -> Result<bool, StoreError> {
        const LAST_ID: &str = "SELECT seq FROM sqlite_sequence WHERE name = 'steady_outbox'";
        let is_within = || id - self.additions.committed.load(Relaxed) <= limit.into();
        if !is_within()
            && let Some(row) = self.read_committed(query(LAST_ID)).await?.first()
        {
            self.additions.committed.fetch_max(row.try_get(0).map_err(failed)?, Relaxed);
        }
        Ok(is_within())
    }
}

#[async_trait]
impl OutboxStore for SqliteStore {
    async fn lock(&self, outbox: &str) -> Result<Box<dyn OutboxTransaction>, StoreError> {
        let mut place = self.writer.clone().lock_owned().await;
        let connection = self.take_or_connect(&mut place).await?;
        self.working.store(false, SeqCst);
        let mut session = WriteSession { connection, place };
        let now = session.run(&BEGIN, &[]).await?.first().ok_or_else(damaged)?.integer(0)?;
        let statements = STATEMENTS.clone();
        Ok(Box::new(Transaction { session, statements, outbox: outbox.into(), now }))
    }

    async fn stats(
        &self,
        outbox: &str,
        destination: Option<&str>,
    ) -> Result<Vec<(String, BacklogStats)>, StoreError> {
        outbox::stats(ReadSession(self), &STATEMENTS, outbox, destination).await
    }

    async fn list(
        &self,
        outbox: &str,
        destination: Option<&str>,
        filter: Filter,
        after: i64,
    ) -> Result<Page, StoreError> {
        let session = ReadSession(self);
        outbox::list(session, &STATEMENTS, outbox, destination, filter, after).await
    }

    fn wakeups(&self, _: &str) -> BoxStream<'static, ()> {
        let wakeups = stream::unfold(self.additions.wakeups.subscribe(), |mut added| async {
            added.changed().await.ok().map(|()| ((), added))
        });
        wakeups.boxed()
    }
}

#[async_trait]
impl OutboxWriter for SqliteStore {
    type Connection = SqliteConnection;

    async fn add(
        &self,
        transaction: &mut SqliteConnection,
        entry: NewEntry<'_>,
        limit: u32,
    ) -> Result<bool, StoreError> {
        let insert = bind(&STATEMENTS.insert, &outbox::new_entry(entry));
        // The insert comes first, since it takes the write lock that keeps the count still.
        let id = insert.execute(&mut *transaction).await.map_err(failed)?.last_insert_rowid();
        let within = self.is_within(limit, id).await;
        if let Ok(true) = within {
            self.additions.wakeups.send_replace(());
        } else {
            let delete = query("DELETE FROM steady_outbox WHERE id = $1").bind(id);
            delete.execute(transaction).await.map_err(failed)?;
        }
        within
    }
}
