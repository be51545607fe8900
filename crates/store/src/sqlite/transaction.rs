//! An operation's transaction, which begins only when its work asks for it.

use std::{
    sync::{Arc, LazyLock, atomic::Ordering::SeqCst},
    time::Duration,
};

use sqlx::{Connection, Executor, SqlStr, SqliteConnection};
use tokio::sync::OwnedMutexGuard;
use tower_steady_dedupe::{
    Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Hold, SideStore, async_trait},
};

use super::{STATEMENTS, SqliteStore};
use crate::sql::{self, bind_record, statement};

static OPEN: LazyLock<SqlStr> = LazyLock::new(|| {
    statement(format!("BEGIN IMMEDIATE; SAVEPOINT steady; {}", STATEMENTS.get.as_str()))
});

/// To keep the work's writes, and to undo them. Both start at the savepoint, so both fail if SQLite
/// has rolled back by itself, as it does on a full disk. The record must not be written alone.
static COMMIT: LazyLock<[SqlStr; 2]> = LazyLock::new(|| {
    let put = STATEMENTS.put.as_str();
    ["RELEASE", "ROLLBACK TO"].map(|verb| statement(format!("{verb} steady; {put}; COMMIT")))
});

#[async_trait]
impl TransactionalStore for SqliteStore {
    type Connection = SqliteConnection;

    async fn begin(
        &self,
        id: &RecordId,
        _: Duration,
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
        let put = bind_record!(self.statements().put_fenced.clone(), id, record);
        let written = put.bind(replacing.map(u64::cast_signed)).execute(connection).await;
        Ok(written.map_err(sql::failed)?.rows_affected() == 1)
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
        let query = sqlx::query(OPEN.clone()).bind(&self.id.digest()[..]);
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
        let commit = bind_record!(COMMIT[usize::from(undo)].clone(), self.id, record);
        commit.execute(&mut open.connection).await.map_err(commit_failed)?;
        open.give_back();
        Ok(())
    }

    async fn rollback(self: Box<Self>) {
        if let Some(open) = self.open {
            open.rollback().await;
        }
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
