//! Counting, listing and settling an outbox's entries.

mod destination;
mod sizes;

use std::{collections::BTreeMap, fmt, slice, sync::Arc, time::Duration};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use metrics::{Label, counter, gauge};
use tower_steady_dedupe::{StoreError, internal::call_store};

pub use self::destination::Destination;
use self::sizes::BacklogSizes;
use crate::{
    OutboxEntry, STORE_TIMEOUT, Settings,
    state::{Action, apply},
    store::{Filter, OutboxStore, OutboxTransaction, Page, Row, State},
};

/// What to do with a listed entry, given its row as it is now, and the store's time.
type Decide = fn(&Backlog, &OutboxEntry, &Row, i64) -> Option<Action>;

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
    pub(crate) store: Arc<dyn OutboxStore>,
    pub(crate) settings: Settings,
    name: Arc<str>,
    namespace: Arc<str>,
    sizes: Arc<BacklogSizes>,
}

/// How far behind an outbox or a destination is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BacklogStats {
    /// How many entries are still to be delivered.
    pub waiting: u64,
    /// The age of the oldest of those, or zero. A delay does not count as age.
    pub lag: Duration,
    /// How many entries are set aside.
    pub set_aside: u64,
    /// The age of the oldest of those, or zero.
    pub set_aside_age: Duration,
}

impl Backlog {
    pub(crate) fn new(store: Arc<dyn OutboxStore>, name: &str, settings: Settings) -> Self {
        let namespace = format!("outbox/{name}").into();
        Self { store, settings, name: name.into(), namespace, sizes: Arc::default() }
    }

    /// The outbox's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// `outbox/` and the name, which is what metrics and the admin service call it.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// The destination of this name. Entries that were given none have the empty name.
    pub fn destination(&self, name: impl fmt::Display) -> Destination<'_> {
        Destination { backlog: self, name: name.to_string() }
    }

    /// Counts the entries of each destination that has any.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn destinations(&self) -> Result<BTreeMap<String, BacklogStats>, StoreError> {
        Ok(self.count().await?.into_iter().collect())
    }

    /// Counts the entries, and sets the gauges. A relay does so every 5 s.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn stats(&self) -> Result<BacklogStats, StoreError> {
        let stats = total(&self.count().await?);
        gauge!("steady_outbox_backlog", self.labels()).set(stats.waiting as f64);
        gauge!("steady_outbox_lag_seconds", self.labels()).set(stats.lag);
        gauge!("steady_unresolved", self.labels()).set(stats.set_aside as f64);
        gauge!("steady_unresolved_age_seconds", self.labels()).set(stats.set_aside_age);
        Ok(stats)
    }

    /// The entries that are still to be delivered, oldest first.
    pub fn waiting(&self) -> BoxStream<'_, Result<OutboxEntry, StoreError>> {
        self.entries(None, Filter::Waiting)
    }

    /// The entries that are set aside, oldest first. The reader may settle them as it goes.
    pub fn set_aside(&self) -> BoxStream<'_, Result<OutboxEntry, StoreError>> {
        self.entries(None, Filter::SetAside)
    }

    /// The entry with this [`id`](OutboxEntry::id), if it is set aside.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn find(&self, id: i64) -> Result<Option<OutboxEntry>, StoreError> {
        let page = self.page(None, Filter::SetAside, id.saturating_sub(1)).await?;
        Ok(page.into_iter().find(|entry| entry.id == id))
    }

    /// Sends a set-aside entry again, or ends the pause of one that has failed. Nothing is done
    /// to an entry that has been sent or redriven since it was listed.
    ///
    /// If its reason is `Unknown`, first make sure that it had no effect. One that was refused
    /// gets a new key, since the dependency would replay its refusal. Any other keeps its key.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn redrive(&self, entry: &OutboxEntry) -> Result<(), StoreError> {
        self.change(slice::from_ref(entry), Self::redrive_action).await.map(drop)
    }

    /// Deletes an entry that did take effect, or is no longer wanted, unless a relay is sending it.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn discard(&self, entry: &OutboxEntry) -> Result<(), StoreError> {
        self.change(slice::from_ref(entry), Self::discard_action).await.map(drop)
    }

    fn redrive_action(&self, listed: &OutboxEntry, row: &Row, _: i64) -> Option<Action> {
        match row.state {
            _ if row.token != listed.token => None,
            State::SetAside => Some(Action::Redrive(self.settings.max_age)),
            State::Scheduled if row.attempts > 0 && row.claimed_at.is_none() => {
                Some(Action::MakeReady)
            }
            _ => None,
        }
    }

    fn discard_action(&self, listed: &OutboxEntry, row: &Row, now: i64) -> Option<Action> {
        (row.key == listed.key && !row.is_being_sent(now)).then_some(Action::Remove)
    }

    /// Applies what `decide` makes of each entry, and returns how many it changed.
    async fn change(&self, entries: &[OutboxEntry], decide: Decide) -> Result<u64, StoreError> {
        if entries.is_empty() {
            return Ok(0);
        }
        let change = async {
            let mut transaction = self.lock().await?;
            let ids = Vec::from_iter(entries.iter().map(|entry| entry.id));
            let (now, mut changes) = (transaction.now(), Vec::new());
            for row in transaction.rows(&ids).await? {
                let listed = entries.iter().find(|entry| entry.id == row.id);
                let action = listed.and_then(|listed| decide(self, listed, &row, now));
                changes.extend(action.map(|action| (row, action)));
            }
            apply(&mut *transaction, &changes).await?;
            transaction.commit().await.map(|()| changes.len() as u64)
        };
        call_store(STORE_TIMEOUT, change).await
    }

    pub(crate) async fn lock(&self) -> Result<Box<dyn OutboxTransaction>, StoreError> {
        self.store.lock(&self.name).await
    }

    async fn count(&self) -> Result<Vec<(String, BacklogStats)>, StoreError> {
        let counts = call_store(STORE_TIMEOUT, self.store.stats(&self.name, None)).await?;
        self.sizes.set_all(&counts);
        Ok(counts)
    }

    fn entries(
        &self,
        destination: Option<String>,
        filter: Filter,
    ) -> BoxStream<'_, Result<OutboxEntry, StoreError>> {
        let pages = self.pages(destination, filter);
        pages.map_ok(|page| stream::iter(page).map(Ok)).try_flatten().boxed()
    }

    fn pages(
        &self,
        destination: Option<String>,
        filter: Filter,
    ) -> BoxStream<'_, Result<Vec<OutboxEntry>, StoreError>> {
        let pages = stream::try_unfold((destination, 0), move |(destination, after)| async move {
            let page = self.page(destination.as_deref(), filter, after).await?;
            let last = page.last().map(|entry| entry.id);
            Ok(last.map(|last| (page, (destination, last))))
        });
        pages.boxed()
    }

    async fn page(
        &self,
        destination: Option<&str>,
        filter: Filter,
        after: i64,
    ) -> Result<Vec<OutboxEntry>, StoreError> {
        let list = self.store.list(&self.name, destination, filter, after);
        let Page { now, rows } = call_store(STORE_TIMEOUT, list).await?;
        Ok(rows.into_iter().map(|row| OutboxEntry::new(row, now)).collect())
    }

    /// Logs and counts the `action`, if it sets the row aside.
    pub(crate) fn report_set_aside(&self, row: &Row, action: Action) {
        let Action::SetAside(reason) = action else { return };
        let (operation_id, reason) = (row.key.operation_id(), reason.as_str());
        let (outbox, destination, label) = (self.name(), &*row.destination, row.label.as_deref());
        tracing::error!(outbox, destination, label, %operation_id, reason, "an entry is set aside");
        self.count_delivery(reason);
    }

    pub(crate) fn count_delivery(&self, result: &'static str) {
        let mut labels = self.labels();
        labels.push(Label::new("result", result));
        counter!("steady_outbox_deliveries_total", labels).increment(1);
    }

    fn labels(&self) -> Vec<Label> {
        vec![Label::new("dependency", "self"), Label::new("layer", self.namespace.clone())]
    }
}

fn total(counts: &[(String, BacklogStats)]) -> BacklogStats {
    counts.iter().fold(BacklogStats::default(), |sum, (_, one)| BacklogStats {
        waiting: sum.waiting + one.waiting,
        lag: sum.lag.max(one.lag),
        set_aside: sum.set_aside + one.set_aside,
        set_aside_age: sum.set_aside_age.max(one.set_aside_age),
    })
}
