use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{Store, StoreError};
use crate::{Fingerprint, Record, RecordId};

/// A store that can commit a record together with the work's own writes.
#[async_trait]
pub trait TransactionalStore: Store {
    /// What the work writes through.
    type Connection: Send + 'static;

    /// Looks for the record and, if there is none, holds the key without committing anything. The
    /// hold must end by itself if its process dies.
    async fn begin(
        &self,
        id: &RecordId,
        options: HoldOptions,
    ) -> Result<Begun<Self::Connection>, StoreError>;

    /// Writes `record` in the application's own transaction, if `id` has no record or one with the
    /// token `replacing`. Returns whether it did.
    async fn write_in(
        &self,
        _connection: &mut Self::Connection,
        _id: &RecordId,
        _record: &Record,
        _replacing: Option<u64>,
    ) -> Result<bool, StoreError> {
        Err(StoreError::rejection("this store cannot write in the application's transaction"))
    }

    /// Waits until there is room for one more hold, in a store that limits them. The engine calls
    /// this before `begin`, so that it can tell busy connections from a store that is down.
    async fn reserve(&self) -> Reservation {
        Box::new(())
    }

    /// Whether `begin` would find the key busy. This is what a waiting duplicate keeps asking.
    async fn is_held(&self, _id: &RecordId) -> Result<bool, StoreError> {
        Ok(false)
    }

    /// Where to keep call logs, if this store can take no write while a transaction is open.
    /// Otherwise they are records like any other.
    fn side_store(&self) -> Option<Arc<dyn SideStore>> {
        None
    }
}

/// What [`TransactionalStore::begin`] is told about a run.
#[derive(Clone, Copy, Debug)]
pub struct HoldOptions {
    /// The request's, for a store that marks the key within the transaction.
    pub fingerprint: Fingerprint,
    /// The hold may end by itself once it is this old.
    pub limit: Duration,
    /// Whether the run has the lease of the key's call log. If so, `begin` must not answer
    /// [`Begun::Logged`].
    pub has_lease: bool,
}

/// A second store for call logs, which is created when the first write is logged.
#[async_trait]
pub trait SideStore: Send + Sync {
    /// Whether any process has created it.
    fn exists(&self) -> bool;

    /// Opens it, and creates it if need be.
    async fn open(&self) -> Result<Arc<dyn Store>, StoreError>;
}

/// Room for one hold, until it is dropped.
pub type Reservation = Box<dyn Send + Sync>;

/// The result of [`TransactionalStore::begin`].
#[derive(Debug)]
pub enum Begun<C> {
    /// The key is free, and now held.
    Held(Box<dyn Hold<C>>),
    /// Another transaction holds the key.
    Busy,
    /// The key has a record.
    Found(Record),
    /// The key has a [call log](RecordId::call_log), and nothing is held. A store need never say
    /// so: it saves the engine a look-up while it holds a connection.
    Logged,
}

/// A held key and its transaction. Dropping it rolls back.
#[async_trait]
pub trait Hold<C>: fmt::Debug + Send {
    /// Makes the hold exclusive and the transaction ready for writes, if `begin` put that off.
    /// Returns the record if another was committed meanwhile. It may be cancelled and repeated.
    async fn open(&mut self) -> Result<Option<Record>, StoreError>;

    /// False if the key was seen to have no [call log](RecordId::call_log) once it was held, which
    /// saves the engine a look-up.
    fn may_have_call_log(&self) -> bool {
        true
    }

    /// If `begin` took a connection, commits `head` as the key's [call log](RecordId::call_log)
    /// and nothing else, and returns true. The key is then held by that record's lease, and the
    /// hold is dropped. It is called only before the work has used the transaction.
    async fn suspend(&mut self, _head: &Record) -> Result<bool, StoreError> {
        Ok(false)
    }

    /// The connection, once open.
    fn connection(&self) -> &C;

    /// The connection, once open.
    fn connection_mut(&mut self) -> &mut C;

    /// Writes `record` and commits, once open. With `undo`, the work's writes are undone first,
    /// while the key stays held.
    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError>;

    /// Undoes everything, and frees the key. The engine heeds only an error which says that the
    /// work [ended the transaction](StoreError::transaction_ended) by itself.
    async fn rollback(self: Box<Self>) -> Result<(), StoreError>;
}
