//! Finding the destinations that have work, and claiming their entries.

use std::{
    collections::{HashMap, HashSet},
    mem,
    time::Duration,
};

use rand::seq::SliceRandom;
use tokio::time::Instant;
use tower_steady_dedupe::{StoreError, internal::Backoff};

use super::shares::Shares;
use crate::{
    Settings,
    state::{Action, apply, orderings},
    store::{OutboxTransaction, Queue, Row, State},
};

const QUEUES: [Queue; 2] = [Queue::New, Queue::Repeats];
/// The most due rows of a kind that one search takes, and the most destinations that it reads of a queue.
const MOST_DUE: u32 = 1000;
const MOST_DESTINATIONS: u32 = 4096;
/// After a search, the relay rests for four times as long as the search took, within this range.
const SHORTEST_REST: Duration = Duration::from_millis(10);
const LONGEST_REST: Duration = Duration::from_millis(250);
/// The most large payloads in one round, which must end within the store's time limit.
const MOST_LARGE: usize = 32;
/// How soon an ordered entry checks again whether an earlier entry is still uncommitted.
const COMMIT_POLL: Duration = Duration::from_millis(50);

/// The repeated search for destinations with ready entries. It takes one step in an index for each
/// such destination, however many entries that has.
pub(super) struct Search {
    /// When the next search is due.
    pub(super) due: Instant,
    earliest: Instant,
    polling: Backoff,
    /// Where to go on from, if the last search stopped short.
    cursor: Option<(Queue, String)>,
    /// Whether nothing has happened since the latest pass over the destinations began.
    is_quiet: bool,
}

impl Search {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self { due: now, earliest: now, polling: Backoff::default(), cursor: None, is_quiet: false }
    }

    /// Makes the next few searches come quickly, since a wake-up may stand for several commits.
    pub(super) fn hurry(&mut self) {
        (self.due, self.polling, self.is_quiet) = (self.earliest, Backoff::default(), false);
    }

    /// Whether a whole pass has been made since the last call of [`hurry`](Self::hurry).
    pub(super) fn is_complete(&self) -> bool {
        self.is_quiet && self.cursor.is_none()
    }

    /// Makes ready or sets aside the entries whose time has come, and tells `shares` which
    /// destinations have work. Returns the changes that it made.
    pub(super) async fn run(
        &mut self,
        transaction: &mut dyn OutboxTransaction,
        shares: &mut Shares,
        window: Duration,
    ) -> Result<Vec<(Row, Action)>, StoreError> {
        let (began, store_time) = (Instant::now(), transaction.now());
        let changes = transaction.due(MOST_DUE).await?.into_iter().map(|row| {
            let action = row.expiry(store_time, window).unwrap_or(Action::MakeReady);
            (row, action)
        });
        let changes = Vec::from_iter(changes);
        let more_are_due = changes.len() >= MOST_DUE as usize;
        apply(transaction, &changes).await?;

        let is_new_pass = self.cursor.is_none();
        let (first, mut from) = self.cursor.take().unwrap_or((Queue::New, String::new()));
        for &queue in &QUEUES[first as usize..] {
            let from = mem::take(&mut from);
            let mut names = transaction.destinations(queue, &from, MOST_DESTINATIONS).await?;
            names.iter().for_each(|name| shares.set_ready(name, queue, true));
            if names.len() == MOST_DESTINATIONS as usize {
                self.cursor = names.pop().map(|last| (queue, last));
                break;
            }
        }
        shares.forget_idle();

        let now = Instant::now();
        self.is_quiet = (self.is_quiet || is_new_pass) && !more_are_due;
        self.earliest = now + (4 * (now - began)).clamp(SHORTEST_REST, LONGEST_REST);
        self.due = match self.cursor.is_some() || more_are_due {
            true => self.earliest,
            false => self.earliest.max(now + self.polling.next_pause()),
        };
        Ok(changes)
    }
}

/// Takes entries from the front of the queues, as far as `shares` allow, and says what to do with
/// each: claim it, or take it out of its queue.
pub(super) async fn choose(
    transaction: &mut dyn OutboxTransaction,
    shares: &mut Shares,
    settings: &Settings,
) -> Result<Vec<(Row, Action)>, StoreError> {
    let rows = fronts(transaction, shares).await?;
    let mut rows = with_payloads(transaction, shares, rows).await?;
    rows.sort_by_key(|row| row.id);

    // In this order, an earlier entry that commits meanwhile is seen by one of the two reads.
    let unsent = rows.iter().filter(|row| row.ordering.is_some() && row.attempts == 0);
    let (unsent, keys) = (Vec::from_iter(unsent.map(|row| row.id)), orderings(&rows));
    let early = HashSet::<_>::from_iter(transaction.behind_uncommitted(&unsent).await?);
    let firsts = transaction.firsts(&keys).await?;
    let first_ids = HashSet::<_>::from_iter(firsts.iter().map(|row| row.id));

    let (now, token) = (transaction.now(), rand::random_range(1..1 << 62));
    let chosen = rows.into_iter().map(|row| {
        let action = row.expiry(now, settings.window).unwrap_or(match row.ordering {
            Some(_) if !first_ids.contains(&row.id) => Action::PutBehind,
            Some(_) if early.contains(&row.id) => Action::Postpone(COMMIT_POLL),
            _ => Action::Claim(token, settings.lease),
        });
        (row, action)
    });
    // If every entry of an ordering key waits behind another, none would ever go, so the first is
    // made ready.
    let stranded = firsts.into_iter().filter(|row| row.state == State::Behind);
    Ok(chosen.chain(stranded.map(|row| (row, Action::MakeReady))).collect())
}

/// Reads as many rows of each queue as `shares` allow, and tells `shares` which queues that empties.
async fn fronts(
    transaction: &mut dyn OutboxTransaction,
    shares: &mut Shares,
) -> Result<Vec<Row>, StoreError> {
    let (plan, mut rows) = (shares.plan(), Vec::new());
    shares.served(&plan);
    for queue in QUEUES {
        let asked = plan.iter().map(|(name, limits)| (name.as_str(), limits[queue as usize]));
        let asked = Vec::from_iter(asked.filter(|&(_, limit)| limit > 0));
        let found = transaction.ready(queue, &asked).await?;
        let mut counts = HashMap::<&str, u32>::new();
        found.iter().for_each(|row| *counts.entry(&row.destination).or_default() += 1);
        for (name, limit) in asked {
            shares.set_ready(name, queue, counts.get(name) == Some(&limit));
        }
        rows.extend(found);
    }
    Ok(rows)
}

/// Keeps the rows whose payloads are small, and reads the payloads of a few large ones. The rest
/// stay in their queues. The few are picked at random, so that no destination always loses.
async fn with_payloads(
    transaction: &mut dyn OutboxTransaction,
    shares: &mut Shares,
    rows: Vec<Row>,
) -> Result<Vec<Row>, StoreError> {
    let (mut large, mut kept): (Vec<_>, Vec<_>) =
        rows.into_iter().partition(|row| row.payload.is_empty());
    large.shuffle(&mut rand::rng());
    for row in large.split_off(large.len().min(MOST_LARGE)) {
        shares.set_ready(&row.destination, QUEUES[usize::from(row.attempts > 0)], true);
    }
    let mut payloads =
        transaction.payloads(&Vec::from_iter(large.iter().map(|row| row.id))).await?;
    kept.extend(
        large.into_iter().filter_map(|row| Some(Row { payload: payloads.remove(&row.id)?, ..row })),
    );
    Ok(kept)
}
