//! Holding each destination to `max_backlog`, by counts that are made now and then. To count in the
//! adding transaction would be slow, and under SERIALIZABLE would conflict with other transactions.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;
use tower_steady_dedupe::StoreError;
use tower_steady_internal::lock;

use super::{Backlog, BacklogStats};

/// A relay counts more often than this, so only a process without one counts as it adds.
const COUNT_LASTS: Duration = Duration::from_secs(15);
const FULL_COUNT_LASTS: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Sizes {
    known: Mutex<Known>,
    counting_all: tokio::sync::Mutex<()>,
    /// Apart from `counting_all`, so that a full destination keeps no other waiting.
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
    /// When `entries` was counted, unless it has been added to since. An addition may have been
    /// delivered, or rolled back.
    exact_at: Option<Instant>,
}

impl Size {
    fn counted(stats: BacklogStats) -> Self {
        Self { entries: stats.waiting + stats.set_aside, exact_at: Some(Instant::now()) }
    }
}

impl Sizes {
    pub(super) fn set_all(&self, counts: &[(String, BacklogStats)]) {
        let sizes = counts.iter().map(|(name, stats)| (name.clone(), Size::counted(*stats)));
        let destinations = sizes.collect();
        *lock(&self.known) = Known { counted_at: Some(Instant::now()), destinations };
    }

    fn is_current(&self) -> bool {
        lock(&self.known).counted_at.is_some_and(|at| at.elapsed() < COUNT_LASTS)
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
        if !sizes.is_current() {
            let _turn = sizes.counting_all.lock().await;
            // A backlog that is too large to count in time must not stop every destination.
            if !sizes.is_current() && self.stats().await.is_err() {
                lock(&sizes.known).counted_at = Some(Instant::now());
            }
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
