//! What the engine needs of a store. `tower_steady_test::conformance` checks an implementation.

mod batch;
mod error;
mod transactional;

use std::{fmt, time::SystemTime};

pub use async_trait::async_trait;
use futures_util::stream::BoxStream;

pub use self::{
    batch::{BatchWriter, Change, PendingWriter, Write, Written},
    error::StoreError,
    transactional::{Begun, Hold, HoldOptions, Reservation, SideStore, TransactionalStore},
};
use crate::{Record, RecordId};

/// Atomic primitives over records, with time judged by the store's own clock.
///
/// A finished record whose `ttl` has run out counts as absent, swept or not. A running record
/// stays until it is replaced. No other record is ever dropped: a full store refuses claims.
///
/// The engine drops a call that outlasts its `store_timeout`. Do not use that call's connection
/// again, since it may have gone silent.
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

    /// Reads a record at once, if the store is in this process's memory. The engine asks this
    /// first, and `None` sends it on to the other methods.
    fn peek(&self, _id: &RecordId) -> Option<Record> {
        None
    }

    /// Gets a connection for many writes with one commit, if the store can make such a commit.
    /// The engine then makes its claims and swaps through it. The future must be lazy.
    fn batch_writer(&self) -> Option<PendingWriter<'_>> {
        None
    }
}

/// The records that [`Store::list`] finds.
pub type Records<'a> = BoxStream<'a, Result<(RecordId, Record), StoreError>>;

/// Which records to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// Every record that has not expired.
    All,
    /// The records that are running, were abandoned, failed or panicked.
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
