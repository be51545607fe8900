//! Many writes with one commit.

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::{Fence, Store, StoreError};
use crate::{Record, RecordId};

/// One change to one record.
#[derive(Clone, Debug)]
pub struct Write {
    /// The record to change.
    pub id: RecordId,
    /// What to do to it.
    pub change: Change,
}

/// What a [`Write`] does.
#[derive(Clone, Debug)]
pub enum Change {
    /// As [`Store::claim`].
    Claim(Record),
    /// As [`Store::swap`].
    Swap(Fence, Option<Record>),
}

/// The result of a [`Write`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Written {
    /// The change was made.
    Applied,
    /// A claim found this record.
    Found(Record),
    /// A swap did not pass its fence.
    Fenced,
}

/// A [`BatchWriter`] that is waiting for its connection. Nothing is written until it has one.
pub type PendingWriter<'a> = BoxFuture<'a, Result<Box<dyn BatchWriter + 'a>, StoreError>>;

/// A connection that is ready for one batch of writes.
#[async_trait]
pub trait BatchWriter: Send {
    /// Makes the writes with one commit, and returns a result for each, in their order. No two
    /// have the same id.
    async fn write(
        self: Box<Self>,
        writes: &[Write],
    ) -> Result<Vec<Result<Written, StoreError>>, StoreError>;
}

impl Write {
    /// The record to be written, unless this is a deletion.
    pub fn record(&self) -> Option<&Record> {
        match &self.change {
            Change::Claim(record) => Some(record),
            Change::Swap(_, next) => next.as_ref(),
        }
    }

    /// The condition on a swap.
    pub fn fence(&self) -> Option<Fence> {
        match self.change {
            Change::Claim(_) => None,
            Change::Swap(fence, _) => Some(fence),
        }
    }

    /// Makes this write by itself, for a store that has no batches.
    pub(crate) async fn apply(&self, store: &dyn Store) -> Result<Written, StoreError> {
        Ok(match &self.change {
            Change::Claim(record) => {
                store.claim(&self.id, record).await?.map_or(Written::Applied, Written::Found)
            }
            Change::Swap(fence, next) => {
                let passed = store.swap(&self.id, *fence, next.as_ref()).await?;
                if passed { Written::Applied } else { Written::Fenced }
            }
        })
    }
}
