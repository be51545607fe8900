//! Managing one destination's entries.

use std::time::Duration;

use futures_util::{TryStreamExt, stream::BoxStream};
use tower_steady_dedupe::{StoreError, internal::call_store};

use super::{Backlog, BacklogStats, Decide, total};
use crate::{
    OutboxEntry, STORE_TIMEOUT,
    state::{between, later},
    store::Filter,
};

/// One destination of an outbox. [`Backlog::destination`] gives it.
///
/// ```
/// # use std::time::Duration;
/// # use {tower_steady_dedupe::StoreError, tower_steady_outbox::{Backlog, SetAsideReason}};
/// # async fn example(backlog: &Backlog) -> Result<(), StoreError> {
/// let endpoint = backlog.destination("endpoint-17");
/// endpoint.pause(Duration::MAX).await?;
/// // Once its owner has mended it:
/// endpoint.redrive(|entry| entry.reason != Some(SetAsideReason::Unknown)).await?;
/// endpoint.resume().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Destination<'a> {
    pub(super) backlog: &'a Backlog,
    pub(super) name: String,
}

impl<'a> Destination<'a> {
    /// Counts its entries.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn stats(&self) -> Result<BacklogStats, StoreError> {
        let count = self.backlog.store.stats(self.backlog.name(), Some(&self.name));
        Ok(total(&call_store(STORE_TIMEOUT, count).await?))
    }

    /// Its entries that are still to be delivered, oldest first.
    pub fn waiting(&self) -> BoxStream<'a, Result<OutboxEntry, StoreError>> {
        self.backlog.entries(Some(self.name.clone()), Filter::Waiting)
    }

    /// Its entries that are set aside, oldest first.
    pub fn set_aside(&self) -> BoxStream<'a, Result<OutboxEntry, StoreError>> {
        self.backlog.entries(Some(self.name.clone()), Filter::SetAside)
    }

    /// [Redrives](Backlog::redrive) each entry that `chosen` picks, and returns how many that changed.
    ///
    /// # Errors
    ///
    /// If the store fails. Some entries may have been redriven.
    pub async fn redrive(&self, chosen: impl Fn(&OutboxEntry) -> bool) -> Result<u64, StoreError> {
        self.change_all(chosen, Backlog::redrive_action).await
    }

    /// [Discards](Backlog::discard) each entry that `chosen` picks, and returns how many that deleted.
    ///
    /// # Errors
    ///
    /// If the store fails. Some entries may have been discarded.
    pub async fn discard(&self, chosen: impl Fn(&OutboxEntry) -> bool) -> Result<u64, StoreError> {
        self.change_all(chosen, Backlog::discard_action).await
    }

    /// Pauses deliveries to this destination on every relay for `time`, replacing any earlier
    /// pause. `Duration::MAX` lasts until [`resume`](Self::resume). Entries can reach their
    /// `max_age` during the pause.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn pause(&self, time: Duration) -> Result<(), StoreError> {
        call_store(STORE_TIMEOUT, async {
            let mut transaction = self.backlog.lock().await?;
            let until = later(transaction.now(), time);
            transaction.pause(&[(&self.name, until)]).await?;
            transaction.commit().await
        })
        .await
    }

    /// Ends its pause, whether that came from [`pause`](Self::pause) or from a `Retry-After`.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn resume(&self) -> Result<(), StoreError> {
        self.pause(Duration::ZERO).await
    }

    /// The time left of its pause, or zero.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn paused_for(&self) -> Result<Duration, StoreError> {
        call_store(STORE_TIMEOUT, async {
            let mut transaction = self.backlog.lock().await?;
            let until = transaction.pauses(&[&self.name]).await?.remove(&self.name).unwrap_or(0);
            let left = between(transaction.now(), until);
            transaction.commit().await.map(|()| left)
        })
        .await
    }

    /// Waiting entries are changed first. Otherwise an ordered entry would be sent as soon as the
    /// set-aside entry before it was discarded, and a redriven entry would be changed twice.
    async fn change_all(
        &self,
        chosen: impl Fn(&OutboxEntry) -> bool,
        decide: Decide,
    ) -> Result<u64, StoreError> {
        let mut changed = 0;
        for filter in [Filter::Waiting, Filter::SetAside] {
            let mut pages = self.backlog.pages(Some(self.name.clone()), filter);
            while let Some(mut page) = pages.try_next().await? {
                page.retain(&chosen);
                changed += self.backlog.change(&page, decide).await?;
            }
        }
        Ok(changed)
    }
}
