//! What running work sees of the engine.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{Record, RecordId, engine::Transaction};

/// The operation that a piece of work is carrying out. `C` is the store's connection in
/// transactional mode, and `()` in leased mode.
pub struct Operation<C = ()> {
    id: RecordId,
    mode: Mode<C>,
}

enum Mode<C> {
    Leased { abandoned: Option<Arc<Record>> },
    Transactional(Arc<Mutex<Transaction<C>>>),
}

impl<C> Operation<C> {
    pub(crate) fn leased(id: RecordId, abandoned: Option<Arc<Record>>) -> Self {
        Self { id, mode: Mode::Leased { abandoned } }
    }

    pub(crate) fn transactional(id: RecordId, transaction: Arc<Mutex<Transaction<C>>>) -> Self {
        Self { id, mode: Mode::Transactional(transaction) }
    }

    /// Its scope and key.
    pub fn id(&self) -> &RecordId {
        &self.id
    }

    /// The record that an earlier run abandoned, if this is a rerun. That run may have taken
    /// effect.
    pub fn abandoned(&self) -> Option<&Record> {
        match &self.mode {
            Mode::Leased { abandoned } => abandoned.as_deref(),
            Mode::Transactional(_) => None,
        }
    }

    /// Takes the transaction that the operation's record will commit in. There is one: a second
    /// taker waits until the first has dropped it. On SQLite, this takes the write lock.
    ///
    /// # Errors
    ///
    /// If the store fails or stays busy, another process has just finished this operation, or the
    /// work has already returned. Give up: the engine knows, and answers in the work's place.
    pub async fn transaction(&self) -> Result<Tx<C>, TxError> {
        let Mode::Transactional(transaction) = &self.mode else {
            return Err(TxError("the operation runs in leased mode"));
        };
        let mut transaction = transaction.clone().lock_owned().await;
        transaction.open().await.map_err(TxError)?;
        Ok(Tx(transaction))
    }
}

impl<C> Clone for Operation<C> {
    fn clone(&self) -> Self {
        match &self.mode {
            Mode::Leased { abandoned } => Self::leased(self.id.clone(), abandoned.clone()),
            Mode::Transactional(transaction) => {
                Self::transactional(self.id.clone(), transaction.clone())
            }
        }
    }
}

impl<C> fmt::Debug for Operation<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operation").field(&self.id).finish()
    }
}

/// The transaction that an operation's record commits in. It dereferences to the connection, so
/// pass `&mut *tx` to a query. The engine commits or rolls back; the work never does.
pub struct Tx<C>(OwnedMutexGuard<Transaction<C>>);

impl<C> Tx<C> {
    /// Commits the writes even if the work refuses the operation, as for a declined payment that
    /// must be on file. A failure still rolls them back.
    pub fn keep_writes(&mut self) {
        self.0.keep_writes = true;
    }
}

impl<C> Deref for Tx<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0.hold.as_ref().expect("checked when locked").connection()
    }
}

impl<C> DerefMut for Tx<C> {
    fn deref_mut(&mut self) -> &mut C {
        self.0.hold.as_mut().expect("checked when locked").connection_mut()
    }
}

impl<C> fmt::Debug for Tx<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}

/// Why [`Operation::transaction`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no transaction to take: {0}")]
pub struct TxError(&'static str);
