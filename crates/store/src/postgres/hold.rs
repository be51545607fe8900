//! Ending a transaction that holds a key: committing its record with the work's writes, or not.

use std::{fmt, pin::pin, time::Duration};

use tokio::time::timeout;
use tower_steady_dedupe::{
    Record, RecordId, StoreError,
    store::{Hold, async_trait},
};

use super::{
    PgStore,
    connections::{Connection, TIMEOUT, UNKNOWN_SAVEPOINT, spawn},
    driver::{Error, FailedPart},
};
use crate::{
    sql::record_values,
    values::{Sql, Value},
};

/// How long a rollback waits before the query ahead of it is cancelled.
const CANCEL_AFTER: Duration = Duration::from_millis(250);
/// How a statement that needs the savepoint fails once the transaction has ended.
const NO_SAVEPOINT: [&str; 2] = ["25P01", UNKNOWN_SAVEPOINT];

pub(super) struct PgHold<C: Send + 'static> {
    pub(super) store: PgStore<C>,
    pub(super) id: RecordId,
    /// The transaction holds an advisory lock on this number, by which its session can be found.
    pub(super) token: i64,
    pub(super) connection: Connection<C>,
    pub(super) committing: bool,
    pub(super) may_have_log: bool,
}

impl<C: Send + 'static> PgHold<C> {
    /// Undoes the work's writes, and keeps the key. Fails if the work has ended the transaction.
    async fn undo_work(&mut self) -> Result<(), StoreError> {
        /// The work's own query, and the three statements of a nested `begin` that sqlx gave up.
        const MOST_QUEUED: usize = 4;
        const UNDO: &str = "ROLLBACK TO steady";
        let (store, token) = (&self.store, self.token);
        let mut undone = {
            let mut undoing = pin!(self.connection.script(UNDO));
            match timeout(CANCEL_AFTER, &mut undoing).await {
                Ok(undone) => undone,
                // Work that was cancelled may have left a query running.
                Err(_) => {
                    store.signal_holder("pg_cancel_backend", token, false);
                    undoing.await
                }
            }
        };
        // An error may belong to a statement that cancelled work left queued, and not to the undo.
        for _ in 0..MOST_QUEUED {
            if undone.as_ref().is_err_and(Error::is_refusal) {
                undone = self.connection.script(UNDO).await;
            }
        }
        undone.map_err(|error| match NO_SAVEPOINT.contains(&error.code()) {
            true => StoreError::transaction_ended(),
            false => error.unwritten(),
        })
    }

    /// Rolls back after a commit that the server refused. The error says whether the work's writes
    /// or the store were at fault.
    async fn refused(&mut self, failed: FailedPart) -> StoreError {
        let has_savepoint = match self.undo_work().await {
            Ok(()) => true,
            Err(error) if error.is_transaction_ended() => false,
            Err(_) if NO_SAVEPOINT.contains(&failed.as_ref().code()) => false,
            // A server that panics in a commit sends an error, and may still replay the commit.
            Err(_) => return StoreError::new(failed.into_error().cause),
        };
        let error = match failed {
            FailedPart::Script(error) if has_savepoint => work_failed(error),
            FailedPart::Query(error) if has_savepoint => error.unwritten(),
            // The script had released the savepoint by itself.
            FailedPart::Script(error) if !NO_SAVEPOINT.contains(&error.code()) => error.unwritten(),
            _ => return StoreError::transaction_ended(),
        };
        // A failure to serialize is routine, and must not cost a connection.
        _ = self.connection.end("ROLLBACK").await;
        error
    }
}

impl<C: Send + 'static> PgStore<C> {
    /// Calls `function`, in the background, on the session whose transaction has this `token`. With
    /// `only_if_idle`, a session that is running a statement is left alone.
    fn signal_holder(&self, function: &'static str, token: i64, only_if_idle: bool) {
        const IS_IDLE: &str =
            "AND pid IN (SELECT pid FROM pg_stat_activity WHERE state LIKE 'idle in transaction%')";
        // A role that the pool's hook has set may not signal the sessions of the user who logged in.
        let signal = Sql::from(format!(
            "SELECT {function}(pid) FROM pg_locks \
             WHERE (SELECT set_config('role', 'none', true)) IS NOT NULL \
             AND locktype = 'advisory' AND objsubid = 1 \
             AND classid::bigint = $1 >> 32 AND objid::bigint = $1 & 4294967295 {}",
            if only_if_idle { IS_IDLE } else { "" }
        ));
        let store = self.clone();
        spawn(async move { timeout(TIMEOUT, store.read(&signal, &[Value::Integer(token)])).await });
    }
}

/// Tells a deferred constraint's failure from one that a retry may cure. The server's own message
/// is left out, since a trigger may quote data in it.
fn work_failed(error: Error) -> StoreError {
    const TRANSIENT: [&str; 6] = ["25", "3B", "40", "53", "55", "57"];
    let code = error.code();
    if TRANSIENT.iter().any(|class| code.starts_with(class)) {
        return error.unwritten();
    }
    let name = error.constraint.as_ref();
    let name = name.map_or("a deferred trigger".into(), |name| format!("constraint {name}"));
    StoreError::rejection(format!("the writes were refused at commit by {name} (SQLSTATE {code})"))
}

#[async_trait]
impl<C: Send + 'static> Hold<C> for PgHold<C> {
    async fn open(&mut self) -> Result<Option<Record>, StoreError> {
        Ok(None)
    }

    fn may_have_call_log(&self) -> bool {
        self.may_have_log
    }

    async fn suspend(&mut self, head: &Record) -> Result<bool, StoreError> {
        let (schema, id) = (&self.store.schema, &self.id);
        let (log, key) = (id.call_log(), id.key());
        let values = [&record_values(&log, &key, head)[..], &[Value::Bytes(id.digest())]].concat();
        self.committing = true;
        let put = (&schema.statements.put_instead, &values[..]);
        self.connection.end_after(put, "COMMIT").await.map_err(FailedPart::into_error)?;
        Ok(true)
    }

    fn connection(&self) -> &C {
        self.connection.raw()
    }

    fn connection_mut(&mut self) -> &mut C {
        self.connection.raw_mut()
    }

    async fn commit(mut self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError> {
        if undo {
            self.undo_work().await?;
        }
        let (schema, id, key) = (&self.store.schema, &self.id, self.id.key());
        let values = record_values(id, &key, record);
        self.committing = true;
        match self.connection.end_after((&schema.stage, &values), &schema.commit).await {
            Ok(()) => Ok(()),
            Err(failed) if failed.as_ref().is_refusal() => Err(self.refused(failed).await),
            Err(failed) => Err(failed.into_error().into()),
        }
    }

    /// If it fails, the connection is closed, which rolls back too.
    async fn rollback(mut self: Box<Self>) -> Result<(), StoreError> {
        self.undo_work().await?;
        Ok(self.connection.end("ROLLBACK").await?)
    }
}

/// The server does not notice a closed connection while it runs a query, or if the connection has
/// gone silent. So the session is ended from outside, which frees its key and its locks. One that
/// is running its `COMMIT` is left alone, since it may be waiting for a synchronous standby.
impl<C: Send + 'static> Drop for PgHold<C> {
    fn drop(&mut self) {
        if self.connection.is_unfinished() {
            self.store.signal_holder("pg_terminate_backend", self.token, self.committing);
        }
    }
}

impl<C: Send + 'static> fmt::Debug for PgHold<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PgHold").field(&self.id).finish()
    }
}
