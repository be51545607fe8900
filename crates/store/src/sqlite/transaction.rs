//! An operation's transaction, which begins only when its work asks for it.

use std::sync::{Arc, LazyLock, atomic::Ordering::SeqCst};

use sqlx::{Connection, Executor, SqliteConnection};
use tokio::sync::OwnedMutexGuard;
use tower_steady_dedupe::{
    Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Hold, HoldOptions, SideStore, async_trait},
};

use super::{STATEMENTS, SqliteStore, values::failed};
use crate::{
    sql::{self, record_values, statement},
    values::{Sql, Value, bind},
};

static OPEN: LazyLock<Sql> =
    LazyLock::new(|| statement(format!("BEGIN IMMEDIATE; SAVEPOINT steady; {}", STATEMENTS.get)));

/// Two scripts: one commits the work's writes with the record, and the other undoes them first.
/// Both start at the savepoint, so both fail if SQLite has rolled back by itself, as it does on a
/// full disk. The record must not be written alone.
static COMMIT: LazyLock<[Sql; 2]> = LazyLock::new(|| {
    let put = &STATEMENTS.put;
    ["RELEASE", "ROLLBACK TO"].map(|verb| statement(format!("{verb} steady; {put}; COMMIT")))
});

#[async_trait]
impl TransactionalStore for SqliteStore {
    type Connection = SqliteConnection;

    async fn begin(
        &self,
        id: &RecordId,
        _: HoldOptions,
    ) -> Result<Begun<SqliteConnection>, StoreError> {
        let hold = || Box::new(SqliteHold { store: self.clone(), id: id.clone(), open: None });
        Ok(self.get(id).await?.map_or_else(|| Begun::Held(hold()), Begun::Found))
    }

    async fn write_in(
        &self,
        connection: &mut SqliteConnection,
        id: &RecordId,
        record: &Record,
        replacing: Option<u64>,
    ) -> Result<bool, StoreError> {
        let key = id.key();
        let put = bind::<sqlx::Sqlite>(&STATEMENTS.put_fenced, &record_values(id, &key, record));
        let written = put.bind(replacing.map(u64::cast_signed)).fetch_all(connection).await;
        Ok(!written.map_err(failed)?.is_empty())
    }

    fn side_store(&self) -> Option<Arc<dyn SideStore>> {
        Some(self.side.clone())
    }
}

#[derive(Debug)]
struct SqliteHold {
    store: SqliteStore,
    id: RecordId,
    open: Option<Open>,
}

#[derive(Debug)]
struct Open {
    connection: SqliteConnection,
    turn: OwnedMutexGuard<Option<SqliteConnection>>,
}

impl Open {
    fn give_back(mut self) {
        *self.turn = Some(self.connection);
    }

    async fn rollback(mut self) {
        // The work may have left sqlx's count of transactions wrong, if one failed under it.
        if self.connection.execute("ROLLBACK").await.is_ok() && self.connection.is_in_transaction()
        {
            self.give_back();
        }
    }
}

#[async_trait]
impl Hold<SqliteConnection> for SqliteHold {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        if self.open.is_some() {
            return Ok(None);
        }
        let mut turn = self.store.writer.clone().lock_owned().await;
        let mut open = Open { connection: self.store.take_or_connect(&mut turn).await?, turn };
        self.store.working.store(true, SeqCst);
        let query = bind(&OPEN, &[Value::Bytes(self.id.digest())]);
        let found =
            query.fetch_optional(&mut open.connection).await.map_err(StoreError::unwritten)?;
        match found {
            Some(_) => open.rollback().await,
            None => self.open = Some(open),
        }
        found.as_ref().map(sql::record).transpose()
    }

    fn connection(&self) -> &SqliteConnection {
        &self.open.as_ref().expect("opened first").connection
    }

    fn connection_mut(&mut self) -> &mut SqliteConnection {
        &mut self.open.as_mut().expect("opened first").connection
    }

    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        let mut open = self.open.expect("opened first");
        self.store.working.store(false, SeqCst);
        let key = self.id.key();
        let commit = bind(&COMMIT[usize::from(undo)], &record_values(&self.id, &key, record));
        commit.execute(&mut open.connection).await.map_err(commit_failed)?;
        open.give_back();
        Ok(())
    }

    async fn rollback(self: Box<Self>) -> Result<(), StoreError> {
        if let Some(open) = self.open {
            open.rollback().await;
        }
        Ok(())
    }
}

fn commit_failed(error: sqlx::Error) -> StoreError {
    if error.as_database_error().is_some_and(|error| error.is_foreign_key_violation()) {
        return StoreError::rejection(
            "the writes were refused at commit by a deferred foreign key",
        );
    }
    StoreError::new(error)
}
