//! Holding each destination to `max_backlog`, by counts that are made now and then. To count in the
//! adding transaction would be slow, and under SERIALIZABLE would conflict with other transactions.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;
use tower_steady_dedupe::StoreError;
use tower_steady_internal::lock;

use super::{Backlog, BacklogStats};

/// How long a count of the backlog is trusted. A relay counts more often than this, so only a
/// process with no relay counts as it adds.
const COUNT_LASTS: Duration = Duration::from_secs(15);
const FULL_COUNT_LASTS: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct BacklogSizes {
    known: Mutex<Known>,
    first_count: tokio::sync::OnceCell<()>,
    /// Held while a destination that may be full is counted, so that its adders share the count.
    counting_full: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct Known {
    counted_at: Option<Instant>,
    destinations: HashMap<String, Size>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Size {
    entries: u64,
    /// When `entries` was counted. `None` once an entry has been added, since that entry may have
    /// been delivered or rolled back.
    exact_at: Option<Instant>,
}

impl Size {
    fn counted(stats: BacklogStats) -> Self {
        Self { entries: stats.waiting + stats.set_aside, exact_at: Some(Instant::now()) }
    }
}

impl BacklogSizes {
    pub(super) fn set_all(&self, counts: &[(String, BacklogStats)]) {
        let sizes = counts.iter().map(|(name, stats)| (name.clone(), Size::counted(*stats)));
        let destinations = sizes.collect();
        *lock(&self.known) = Known { counted_at: Some(Instant::now()), destinations };
    }

    /// Whether it is the caller's turn to count every destination. A count that fails uses up its turn.
    fn take_turn_to_count(&self) -> bool {
        let counted_at = &mut lock(&self.known).counted_at;
        let is_due = counted_at.is_none_or(|at| at.elapsed() >= COUNT_LASTS);
        if is_due {
            *counted_at = Some(Instant::now());
        }
        is_due
    }

    /// Counts one more entry if there is room. `None` if only a new count can tell.
    fn take_place(&self, destination: &str, max: u64) -> Option<bool> {
        let known = &mut *lock(&self.known);
        let size = known.destinations.entry(destination.to_owned()).or_default();
        if size.entries < max {
            *size = Size { entries: size.entries + 1, exact_at: None };
            return Some(true);
        }
        size.exact_at.filter(|at| at.elapsed() < FULL_COUNT_LASTS).map(|_| false)
    }
}

impl Backlog {
    /// Counts one more entry for `destination`, unless it is full.
    pub(crate) async fn make_room(&self, destination: &str) -> Result<bool, StoreError> {
        let (sizes, max) = (&*self.sizes, self.settings.max_backlog);
        // Counting takes longer the larger the backlog is, so only a process's first count is
        // waited for.
        let count_first = async || {
            if sizes.take_turn_to_count() {
                let _logged = self.stats().await;
            }
        };
        sizes.first_count.get_or_init(count_first).await;
        if sizes.take_turn_to_count() {
            let backlog = self.clone();
            tokio::spawn(async move { backlog.stats().await });
        }
        if let Some(has_room) = sizes.take_place(destination, max) {
            return Ok(has_room);
        }
        let _turn = sizes.counting_full.lock().await;
        if let Some(has_room) = sizes.take_place(destination, max) {
            return Ok(has_room);
        }
        let size = Size::counted(self.destination(destination).stats().await?);
        lock(&sizes.known).destinations.insert(destination.to_owned(), size);
        Ok(sizes.take_place(destination, max) == Some(true))
    }
}
