//! Counting an outbox's entries, and settling those that are set aside.

use std::{sync::Arc, time::Duration};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use metrics::{Label, gauge};
use tokio::{sync::Mutex, time::Instant};

use super::{
    STORE_TIMEOUT,
    store::{Action, ClaimRequest, OutboxEntry, OutboxStore, SetAsideReason, Settlement},
};
use tower_steady_dedupe::{StoreError, internal::call_store};

/// A relay counts more often than this, so only a process without one counts as it adds.
const COUNT_LASTS: Duration = Duration::from_secs(15);
const FULL_COUNT_LASTS: Duration = Duration::from_secs(1);

/// The entries of one outbox that are waiting or set aside.
///
/// ```
/// # use futures_util::TryStreamExt;
/// # use tower_steady_dedupe::StoreError;
/// # use tower_steady_outbox::{Backlog, SetAsideReason};
/// async fn redrive_refusals(backlog: &Backlog) -> Result<(), StoreError> {
///     let mut entries = backlog.set_aside();
///     while let Some(entry) = entries.try_next().await? {
///         if entry.reason == Some(SetAsideReason::Refused) {
///             backlog.redrive(&entry).await?;
///         }
///     }
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Backlog {
    pub(super) store: Arc<dyn OutboxStore>,
    pub(super) name: Arc<str>,
    namespace: Arc<str>,
    size: Arc<Mutex<Option<Size>>>,
}

/// Counting in the transaction would be slow, and under SERIALIZABLE would conflict with others.
#[derive(Debug)]
struct Size {
    counted: u64,
    at: Instant,
    added_since: u64,
}

/// How far behind an outbox is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BacklogStats {
    /// How many entries are still to be delivered.
    pub waiting: u64,
    /// The age of the oldest of those, or zero.
    pub lag: Duration,
    /// How many entries are set aside.
    pub set_aside: u64,
    /// The age of the oldest of those, or zero.
    pub set_aside_age: Duration,
}

impl Backlog {
    pub(super) fn new(store: Arc<dyn OutboxStore>, name: &str) -> Self {
        Self {
            store,
            name: name.into(),
            namespace: format!("outbox/{name}").into(),
            size: Arc::default(),
        }
    }

    /// The outbox's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `outbox/` and the name, which is what metrics and the admin service call it.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(super) fn labels(&self) -> Vec<Label> {
        vec![Label::new("dependency", "self"), Label::new("layer", self.namespace.clone())]
    }

    /// Counts the entries, and sets the gauges. A relay does so every 5 s.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn stats(&self) -> Result<BacklogStats, StoreError> {
        let (stats, size) = self.count().await?;
        *self.size.lock().await = Some(size);
        Ok(stats)
    }

    /// The entries that are set aside, oldest first. The reader may settle them as it goes.
    pub fn set_aside(&self) -> BoxStream<'_, Result<OutboxEntry, StoreError>> {
        let pages = stream::try_unfold(0, move |after| async move {
            let page = call_store(STORE_TIMEOUT, self.store.set_aside(&self.name, after)).await?;
            let last = page.last().map(|entry| entry.id);
            Ok::<_, StoreError>(last.map(|last| (stream::iter(page).map(Ok), last)))
        });
        pages.try_flatten().boxed()
    }

    /// The entry with this [`id`](OutboxEntry::id), if it is set aside.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn find(&self, id: i64) -> Result<Option<OutboxEntry>, StoreError> {
        let page = self.store.set_aside(&self.name, id.saturating_sub(1));
        Ok(call_store(STORE_TIMEOUT, page).await?.into_iter().find(|entry| entry.id == id))
    }

    /// Has a set-aside entry sent again, unless that was done since it was listed.
    ///
    /// If its reason is `Unknown`, first make sure that it had no effect. One that was refused
    /// gets a new key, since the dependency would replay its refusal. Any other keeps its key.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn redrive(&self, entry: &OutboxEntry) -> Result<(), StoreError> {
        let mut again = entry.settlement(Action::Retry { after: Duration::ZERO, in_doubt: false });
        if entry.reason == Some(SetAsideReason::Refused) {
            again.key = entry.key.child("redrive");
        }
        self.settle(again).await
    }

    /// Deletes a set-aside entry that did take effect, or is no longer wanted.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn discard(&self, entry: &OutboxEntry) -> Result<(), StoreError> {
        self.settle(entry.settlement(Action::Remove)).await
    }

    async fn settle(&self, settlement: Settlement) -> Result<(), StoreError> {
        let batch = [settlement];
        let settle = self.store.settle_and_claim(&self.name, &batch, ClaimRequest::default());
        call_store(STORE_TIMEOUT, settle).await.map(drop)
    }

    /// Counts one more entry, unless there are `max` already.
    pub(super) async fn make_room(&self, max: u64) -> Result<bool, StoreError> {
        let is_usable = |size: &Size| match size.counted + size.added_since < max {
            true => size.at.elapsed() < COUNT_LASTS,
            // What was added since may have been delivered, or rolled back.
            false => size.added_since == 0 && size.at.elapsed() < FULL_COUNT_LASTS,
        };
        let mut known = self.size.lock().await;
        let size = match &mut *known {
            Some(size) if is_usable(size) => size,
            known => known.insert(self.count().await?.1),
        };
        let has_room = size.counted + size.added_since < max;
        size.added_since += u64::from(has_room);
        Ok(has_room)
    }

    async fn count(&self) -> Result<(BacklogStats, Size), StoreError> {
        let stats = call_store(STORE_TIMEOUT, self.store.stats(&self.name)).await?;
        gauge!("steady_outbox_backlog", self.labels()).set(stats.waiting as f64);
        gauge!("steady_outbox_lag_seconds", self.labels()).set(stats.lag);
        gauge!("steady_unresolved", self.labels()).set(stats.set_aside as f64);
        gauge!("steady_unresolved_age_seconds", self.labels()).set(stats.set_aside_age);
        let counted = stats.waiting + stats.set_aside;
        Ok((stats, Size { counted, at: Instant::now(), added_since: 0 }))
    }
}
