//! What the engine needs of a store. `tower_steady_test::conformance` checks an implementation.

use std::{
    error::Error,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

pub use async_trait::async_trait;
use futures_util::stream::BoxStream;
use tower_steady_core::BoxError;

use crate::{Record, RecordId};

/// Atomic primitives over records, with time judged by the store's own clock.
///
/// A finished record whose `ttl` has run out counts as absent, swept or not. A running record
/// stays until it is replaced. No other record is ever dropped: a full store refuses claims.
#[async_trait]
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// Writes `record` if `id` has none. Otherwise returns the one that it has, whose `ttl` and
    /// `age` matter only if it is running.
    async fn claim(&self, id: &RecordId, record: &Record) -> Result<Option<Record>, StoreError>;

    /// Replaces the record with `next`, or deletes it, if it passes `fence`. Its age is kept.
    /// Returns whether it passed.
    async fn swap(
        &self,
        id: &RecordId,
        fence: Fence,
        next: Option<&Record>,
    ) -> Result<bool, StoreError>;

    /// Reads a record.
    async fn get(&self, id: &RecordId) -> Result<Option<Record>, StoreError>;

    /// Reads a namespace's records in no particular order, a page at a time. It holds nothing
    /// between pages, so the reader may change records as it goes. A record may come twice.
    fn list<'a>(&'a self, namespace: &'a str, listing: Listing) -> Records<'a>;

    /// Deletes at most `limit` expired records, and returns how many.
    async fn sweep(&self, limit: usize) -> Result<usize, StoreError>;

    /// The time by the store's clock.
    async fn now(&self) -> Result<SystemTime, StoreError>;
}

/// The records that [`Store::list`] finds.
pub type Records<'a> = BoxStream<'a, Result<(RecordId, Record), StoreError>>;

/// Which records to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// Every one that has not expired.
    All,
    /// Those that are running or abandoned.
    Unresolved,
}

/// The condition on which a record may be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    /// The record has this token.
    pub token: u64,
    /// If set, its `ttl` has also run out.
    pub lapsed: bool,
}

/// A store that can commit a record together with the work's own writes.
#[async_trait]
pub trait TransactionalStore: Store {
    /// What the work writes through.
    type Connection: Send + 'static;

    /// Looks for the record and, if there is none, holds the key without writing anything. The
    /// hold must end by itself if its process dies, and may end once it is `limit` old.
    async fn begin(
        &self,
        id: &RecordId,
        limit: Duration,
    ) -> Result<Begun<Self::Connection>, StoreError>;

    /// Whether `begin` would find the key busy. This is what a waiting duplicate keeps asking.
    async fn is_held(&self, _id: &RecordId) -> Result<bool, StoreError> {
        Ok(false)
    }
}

/// What [`TransactionalStore::begin`] came to.
#[derive(Debug)]
pub enum Begun<C> {
    /// The key is free, and now held.
    Held(Box<dyn Hold<C>>),
    /// Another transaction holds the key.
    Busy,
    /// The key has a record.
    Found(Record),
}

/// A held key and its transaction. Dropping it rolls back.
#[async_trait]
pub trait Hold<C>: fmt::Debug + Send {
    /// Makes the hold exclusive and the transaction ready for writes, if `begin` put that off.
    /// Returns the record if another was committed meanwhile. It may be cancelled and repeated.
    async fn open(&mut self) -> Result<Option<Record>, StoreError>;

    /// The connection, once open.
    fn connection(&self) -> &C;

    /// The connection, once open.
    fn connection_mut(&mut self) -> &mut C;

    /// Writes `record` and commits, once open. With `undo`, the work's writes are undone first,
    /// while the key stays held.
    async fn commit(self: Box<Self>, record: &Record, undo: bool) -> Result<(), StoreError>;

    /// Undoes everything, and frees the key.
    async fn rollback(self: Box<Self>);
}

/// A store could not do what was asked.
#[derive(Clone)]
pub struct StoreError {
    cause: Arc<dyn Error + Send + Sync>,
    may_have_written: bool,
}

impl StoreError {
    /// A failure after which the write, if it was one, may have happened.
    #[cold]
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self { cause: cause.into().into(), may_have_written: true }
    }

    /// A failure that certainly wrote nothing.
    #[cold]
    pub fn unwritten(cause: impl Into<BoxError>) -> Self {
        Self { may_have_written: false, ..Self::new(cause) }
    }

    /// Whether the write may have happened after all.
    pub fn may_have_written(&self) -> bool {
        self.may_have_written
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "dedupe store: {}", self.cause)
    }
}

/// A driver's own `Debug` may quote the row that failed.
impl fmt::Debug for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.cause)
    }
}
