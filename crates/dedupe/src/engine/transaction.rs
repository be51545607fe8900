//! An operation's transaction, as the engine and the work share it.
//!
//! A run starts with its key held by a transaction. If the work waits for anything else before it
//! asks for that, a lease takes the hold's place, and a new transaction begins when it is wanted.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tower_steady_core::Context;

use super::{
    metrics::WAITING_FOR_CONNECTION,
    time::{Backoff, call_store, queue_limit},
};
use crate::{
    Fingerprint, Record, RecordId, StoreError, TransactionalStore,
    call_log::{Halt, IdleHold, RunLog, SaveError},
    store::{Begun, Hold, HoldOptions, Reservation},
};

pub(crate) struct Held<C> {
    pub(crate) hold: Box<dyn Hold<C>>,
    pub(super) _reservation: Reservation,
}

pub(crate) struct Transaction<C> {
    /// `None` while a lease holds the key, and once the work has ended.
    pub(crate) held: Option<Held<C>>,
    pub(crate) keep_writes: bool,
    /// Whether the work has asked for its transaction.
    pub(super) taken: bool,
    pub(super) is_over: bool,
    /// Why the work could not have its transaction.
    pub(super) refused: Option<Uncommitted>,
    pub(super) source: TransactionSource<C>,
    /// How long the work may queue for a connection or the database's write lock.
    pub(super) lock_wait: Duration,
    pub(super) caller_deadline: Option<Instant>,
    pub(super) context: Context,
    pub(super) log: RunLog,
}

/// What it takes to begin a transaction for the operation.
pub(super) struct TransactionSource<C> {
    pub(super) store: Arc<dyn TransactionalStore<Connection = C>>,
    pub(super) id: RecordId,
    pub(super) fingerprint: Fingerprint,
    pub(super) hold_limit: Duration,
    pub(super) timeout: Duration,
}

/// Why a record was not committed, or is not known to have been.
pub(super) enum Uncommitted {
    /// Another process committed this record first.
    Superseded(Record),
    /// Other work held the write lock or every connection for too long.
    Busy,
    Failed(StoreError),
    InDoubt(StoreError),
    Halted(Halt),
}

impl From<SaveError> for Uncommitted {
    fn from(error: SaveError) -> Self {
        match error {
            SaveError::Store(error) => Self::Failed(error),
            SaveError::Superseded => Self::Halted(error.into()),
        }
    }
}

impl<C: Send + 'static> TransactionSource<C> {
    pub(super) async fn resume(&self) -> Result<Begun<C>, StoreError> {
        let options =
            HoldOptions { fingerprint: self.fingerprint, limit: self.hold_limit, has_lease: true };
        call_store(self.timeout, self.store.begin(&self.id, options)).await
    }
}

impl<C: Send + 'static> Transaction<C> {
    /// Makes the transaction ready for the work's writes, or says why it cannot be.
    pub(crate) async fn take(&mut self) -> Result<(), &'static str> {
        if self.is_over {
            return Err("the operation is over");
        } else if self.refused.is_none() {
            self.taken = true;
            self.refused = self.open().await.err();
        }
        match self.refused {
            None => Ok(()),
            Some(Uncommitted::Superseded(_)) => Err("another process has finished the operation"),
            Some(Uncommitted::Busy) => Err("other work holds the write lock or every connection"),
            Some(Uncommitted::Halted(_)) => Err("the call log has stopped this run"),
            Some(_) => Err("the store is unavailable"),
        }
    }

    pub(super) async fn open(&mut self) -> Result<(), Uncommitted> {
        // Work that has done nothing yet can still be turned away, so it gets only its share of the
        // caller's time. Work that has made a call, or has already outlived its caller, should be
        // finished, so it may wait longer.
        let has_started = self.held.is_none() || self.context.may_have_applied();
        let (lock_wait, deadline) = (self.lock_wait, self.caller_deadline.filter(|_| !has_started));
        let mut opening = pin!(self.open_without_limit());
        if let Some(opened) = opening.as_mut().now_or_never() {
            return opened;
        }
        let _counted = WAITING_FOR_CONNECTION.add();
        let limit = queue_limit(lock_wait, deadline.filter(|&at| at > Instant::now()));
        timeout(limit, opening).await.unwrap_or_else(|_| {
            tracing::warn!("other work holds the write lock or every connection");
            Err(Uncommitted::Busy)
        })
    }

    async fn open_without_limit(&mut self) -> Result<(), Uncommitted> {
        let held = match &mut self.held {
            Some(held) => held,
            none => none.insert(Box::pin(resume(&self.source, &self.log)).await?),
        };
        let first = held.hold.open().await.map_err(|error| {
            tracing::warn!(%error, "a call to the store failed");
            Uncommitted::Failed(error)
        })?;
        first.map_or(Ok(()), |first| Err(Uncommitted::Superseded(first)))
    }
}

async fn resume<C: Send + 'static>(
    source: &TransactionSource<C>,
    log: &RunLog,
) -> Result<Held<C>, Uncommitted> {
    log.halt().map_or(Ok(()), |halt| Err(Uncommitted::Halted(halt)))?;
    let mut backoff = Backoff::default();
    loop {
        let _reservation = source.store.reserve().await;
        log.prepare_transaction().await?;
        match source.resume().await.map_err(Uncommitted::Failed)? {
            Begun::Held(hold) => return Ok(Held { hold, _reservation }),
            Begun::Found(first) => return Err(Uncommitted::Superseded(first)),
            // A duplicate holds the key for a moment, until it sees the lease.
            Begun::Busy | Begun::Logged => drop(_reservation),
        }
        sleep(backoff.next_pause()).await;
    }
}

impl<C: Send + 'static> IdleHold for Mutex<Transaction<C>> {
    fn suspend<'a>(&'a self, head: &'a Record) -> BoxFuture<'a, Result<bool, StoreError>> {
        Box::pin(async move {
            let idle = self.try_lock().ok().filter(|it| !it.taken && !it.is_over);
            let Some(mut transaction) = idle else { return Ok(false) };
            let Some(mut held) = transaction.held.take() else { return Ok(false) };
            let suspended = call_store(transaction.source.timeout, held.hold.suspend(head)).await?;
            transaction.held = (!suspended).then_some(held);
            Ok(suspended)
        })
    }
}
