//! Holding a key in a transaction, and committing its record with the work's writes.

use std::{fmt, pin::pin, time::Duration};

use sqlx::{
    AssertSqlSafe, Executor, PgConnection, Row, SqlSafeStr, postgres::PgTransactionManager,
};
use sqlx_core::transaction::TransactionManager;
use tokio::time::timeout;
use tower_steady_dedupe::{
    Fingerprint, Record, RecordId, Store, StoreError, TransactionalStore,
    store::{Begun, Hold, Reservation, async_trait},
};

use super::{
    PgStore,
    connections::{Connection, READ_ONLY, TIMEOUT, Use, spawn},
};
use crate::{
    format::damaged,
    sql::{bind_record, code, failed, is_going_away},
};

/// How long a rollback waits before the query ahead of it is cancelled.
const CANCEL_AFTER: Duration = Duration::from_millis(250);

/// One of PostgreSQL's transaction isolation levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// `READ COMMITTED`.
    ReadCommitted,
    /// `REPEATABLE READ`.
    RepeatableRead,
    /// `SERIALIZABLE`.
    Serializable,
}

impl Isolation {
    pub(super) fn begin(self) -> &'static str {
        match self {
            Self::ReadCommitted => "BEGIN ISOLATION LEVEL READ COMMITTED",
            Self::RepeatableRead => "BEGIN ISOLATION LEVEL REPEATABLE READ",
            Self::Serializable => "BEGIN ISOLATION LEVEL SERIALIZABLE",
        }
    }
}

pub(super) fn lock_key(id: &RecordId) -> i64 {
    i64::from_be_bytes(*id.digest().first_chunk().expect("a digest has 16 bytes"))
}

#[async_trait]
impl TransactionalStore for PgStore {
    type Connection = PgConnection;

    async fn begin(
        &self,
        id: &RecordId,
        limit: Duration,
    ) -> Result<Begun<PgConnection>, StoreError> {
        self.begin_for(id, Fingerprint::default(), limit).await
    }

    async fn begin_for(
        &self,
        id: &RecordId,
        fingerprint: Fingerprint,
        limit: Duration,
    ) -> Result<Begun<PgConnection>, StoreError> {
        // At a stricter level, the snapshot is older than the hold, and a read can conflict.
        let reads_committed =
            self.isolation.map_or(self.schema.reads_committed, |it| it == Isolation::ReadCommitted);
        self.begun(id, self.hold(id, fingerprint, limit, reads_committed).await).await
    }

    async fn resume(
        &self,
        id: &RecordId,
        fingerprint: Fingerprint,
        limit: Duration,
    ) -> Result<Begun<PgConnection>, StoreError> {
        self.begun(id, self.hold(id, fingerprint, limit, false).await).await
    }

    async fn write_in(
        &self,
        connection: &mut PgConnection,
        id: &RecordId,
        record: &Record,
        replacing: Option<u64>,
    ) -> Result<bool, StoreError> {
        let put = bind_record!(self.statements().put_fenced.clone(), id, record);
        let written = put.bind(replacing.map(u64::cast_signed)).execute(connection).await;
        Ok(written.map_err(failed)?.rows_affected() == 1)
    }

    async fn reserve(&self) -> Reservation {
        Box::new(self.reservations.clone().acquire_owned().await)
    }

    async fn is_held(&self, id: &RecordId) -> Result<bool, StoreError> {
        let rows = self.read(sqlx::query(self.schema.is_held.clone()).bind(lock_key(id))).await?;
        rows.first().ok_or_else(damaged)?.try_get(0).map_err(StoreError::unwritten)
    }
}

impl PgStore {
    /// Reads why a key could not be `held`.
    async fn begun(
        &self,
        id: &RecordId,
        held: sqlx::Result<Box<PgHold>>,
    ) -> Result<Begun<PgConnection>, StoreError> {
        let error = match held {
            Ok(hold) => return Ok(Begun::Held(hold)),
            Err(error) => error,
        };
        let found = match &*code(&error).unwrap_or_default().into_owned() {
            // The second is for a record that was committed after the transaction's snapshot.
            "ST001" | "40001" => return Ok(self.get(id).await?.map_or(Begun::Busy, Begun::Found)),
            "ST002" => return Ok(Begun::Logged),
            READ_ONLY => self.get(id).await?,
            _ => None,
        };
        found.map(Begun::Found).ok_or_else(|| StoreError::unwritten(error))
    }

    /// Calls `function`, in the background, on the session whose transaction has this `token`.
    fn signal_holder(&self, function: &'static str, token: i64) {
        let signal = AssertSqlSafe(format!(
            "SELECT {function}(pid) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 \
             AND classid::bigint = $1 >> 32 AND objid::bigint = $1 & 4294967295"
        ));
        let (store, query) = (self.clone(), sqlx::query(signal).bind(token));
        spawn(async move { timeout(TIMEOUT, store.read(query)).await });
    }

    /// With `expect_no_log`, it fails if the key has a call log.
    async fn hold(
        &self,
        id: &RecordId,
        fingerprint: Fingerprint,
        limit: Duration,
        expect_no_log: bool,
    ) -> sqlx::Result<Box<PgHold>> {
        let [digest, asked] = [*id.digest(), fingerprint.0].map(u128::from_be_bytes);
        let (begin, schema) = (self.isolation.map_or("BEGIN", Isolation::begin), &self.schema.name);
        let (lock, idle) = (lock_key(id), limit.as_millis().clamp(1, i32::MAX as u128));
        let log = expect_no_log.then(|| u128::from_be_bytes(*id.call_log().digest()));
        let log = log.map_or("NULL".into(), |log| format!("E'\\\\x{log:032x}'"));
        let mut may_repeat = true;
        loop {
            let connection = self.connections.acquire(Use::Transaction).await?;
            let (store, token) = (self.clone(), rand::random_range(1..i64::MAX));
            let mut hold = Box::new(PgHold {
                store,
                id: id.clone(),
                token,
                connection,
                committing: false,
                may_have_log: !expect_no_log,
            });
            // One round trip, with only numbers written into it. sqlx gives no rows back from the
            // start of a transaction, so a duplicate can only be told by an error. It is no `CALL`,
            // which `pg_stat_statements` would take for a new statement each time.
            let statements = AssertSqlSafe(format!(
                "{begin}; SELECT {schema}.steady_begin(E'\\\\x{digest:032x}', '{lock}', '{token}', \
                 E'\\\\x{asked:032x}', '{idle}', {log}); SAVEPOINT steady"
            ));
            let statements = Some(statements.into_sql_str());
            match hold.connection.call(|raw| PgTransactionManager::begin(raw, statements)).await {
                Ok(()) => return Ok(hold),
                Err(_) if may_repeat && hold.connection.was_stale() => may_repeat = false,
                Err(error) => return Err(error),
            }
        }
    }
}

struct PgHold {
    store: PgStore,
    id: RecordId,
    /// The transaction holds an advisory lock on this number, by which its session can be found.
    token: i64,
    connection: Connection,
    committing: bool,
    may_have_log: bool,
}

impl PgHold {
    /// Undoes the work's writes, and keeps the key. Fails if the work has ended the transaction.
    async fn undo_work(&mut self) -> Result<(), StoreError> {
        const CANCELLED: &str = "57014";
        const NO_SAVEPOINT: [&str; 2] = ["25P01", "3B001"];
        let Self { store, token, connection, .. } = self;
        let undo = || store.schema.undo_work.clone();
        let mut undone = {
            let mut undoing = pin!(connection.call(|raw| raw.execute(undo())));
            match timeout(CANCEL_AFTER, &mut undoing).await {
                Ok(undone) => undone,
                // Work that was cancelled may have left a query running.
                Err(_) => {
                    store.signal_holder("pg_cancel_backend", *token);
                    undoing.await
                }
            }
        };
        if undone.as_ref().is_err_and(|error| code(error).as_deref() == Some(CANCELLED)) {
            undone = connection.call(|raw| raw.execute(undo())).await;
        }
        undone.map(drop).map_err(|error| match code(&error) {
            Some(code) if NO_SAVEPOINT.contains(&&*code) => StoreError::transaction_ended(),
            _ => StoreError::unwritten(error),
        })
    }

    /// If it fails, the connection is closed, which rolls back too.
    async fn roll_back(&mut self) -> Result<(), StoreError> {
        self.undo_work().await?;
        self.connection.call(PgTransactionManager::rollback).await.map_err(failed)
    }
}

/// Tells a deferred constraint's failure from one that a retry may cure. The server's own message
/// is left out, since a trigger may quote data in it.
fn work_failed(error: sqlx::Error) -> StoreError {
    const TRANSIENT: [&str; 6] = ["25", "3B", "40", "53", "55", "57"];
    let is_final =
        |code: &str| !is_going_away(code) && !TRANSIENT.iter().any(|it| code.starts_with(it));
    let Some(code) = code(&error).filter(|code| is_final(code)) else {
        return StoreError::unwritten(error);
    };
    let name = error.as_database_error().and_then(|error| error.constraint());
    let name = name.map_or("a deferred trigger".into(), |name| format!("constraint {name}"));
    StoreError::rejection(format!("the writes were refused at commit by {name} (SQLSTATE {code})"))
}

#[async_trait]
impl Hold<PgConnection> for PgHold {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        Ok(None)
    }

    fn may_have_call_log(&self) -> bool {
        self.may_have_log
    }

    async fn suspend(&mut self, head: &Record) -> Result<bool, StoreError> {
        let (id, log) = (&self.id, self.id.call_log());
        let put = bind_record!(self.store.schema.statements.put_instead.clone(), log, head);
        let put = put.bind(&id.digest()[..]);
        self.connection.call(|raw| put.execute(raw)).await.map_err(StoreError::unwritten)?;
        self.committing = true;
        self.connection.call(PgTransactionManager::commit).await.map_err(failed)?;
        Ok(true)
    }

    fn connection(&self) -> &PgConnection {
        self.connection.raw()
    }

    fn connection_mut(&mut self) -> &mut PgConnection {
        self.connection.raw_mut()
    }

    async fn commit(mut self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        let keep_work = self.store.schema.keep_work.clone();
        // Not sent with the commit: only literals could be, and drivers and servers log those.
        let put = bind_record!(self.store.schema.statements.put.clone(), self.id, record);
        if undo {
            self.undo_work().await?;
        } else if let Err(error) = self.connection.call(|raw| raw.execute(keep_work)).await {
            let ended = self.roll_back().await.err().filter(StoreError::is_transaction_ended);
            return Err(ended.unwrap_or_else(|| work_failed(error)));
        }
        let mut result = self
            .connection
            .call(|raw| put.execute(raw))
            .await
            .map(drop)
            .map_err(StoreError::unwritten);
        if result.is_ok() {
            self.committing = true;
            result = self.connection.call(PgTransactionManager::commit).await.map_err(failed);
        }
        if result.as_ref().is_err_and(|error| !error.may_have_written()) {
            // A failure to serialize is routine, and must not cost a connection.
            let _ = self.connection.call(PgTransactionManager::rollback).await;
        }
        result
    }

    async fn rollback(self: Box<Self>) {
        let _ = self.try_rollback().await;
    }

    async fn try_rollback(mut self: Box<Self>) -> Result<(), StoreError> {
        self.roll_back().await
    }
}

/// The server does not notice a closed connection while it runs a query, or if the connection has
/// gone silent. So the session is ended from outside, which frees its key and its locks. One that
/// is committing is left alone, since it may be waiting for a synchronous standby.
impl Drop for PgHold {
    fn drop(&mut self) {
        if self.connection.is_unfinished() && !self.committing {
            self.store.signal_holder("pg_terminate_backend", self.token);
        }
    }
}

impl fmt::Debug for PgHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PgHold").field(&self.id).finish()
    }
}
