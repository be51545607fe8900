//! An entry's state machine: each way in which its row changes.
//!
//! ```text
//! added ──► Ready ──claim──► Scheduled ──► deleted, or SetAside ──redrive──► Ready
//!   │       ▲ ▲ │ ▲              │
//!   ▼       │ │ ▼ └──────────────┘ a backoff or a lease has ended
//! Delayed ──┘ Behind
//! ```

use std::time::Duration;

use tower_steady_dedupe::StoreError;

use crate::{
    SetAsideReason,
    send::time_to_resend,
    store::{OutboxTransaction, Row, State},
};

/// What to do with a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Remove,
    /// Claims the row under a token, for a lease.
    Claim(i64, Duration),
    /// Makes the row's claim last for this long from now.
    Renew(Duration),
    /// Undoes a claim under which nothing was sent.
    Release,
    /// Ends the row's claim. If an earlier send may have applied, the row stays in doubt, whatever
    /// this send led to.
    Retry {
        after: Duration,
        in_doubt: bool,
    },
    SetAside(SetAsideReason),
    /// Puts a row that was set aside back in its queue, with this long to live.
    Redrive(Duration),
    /// Puts the row in its queue. A lapsed claim keeps its token, so its owner may still store its
    /// result.
    MakeReady,
    /// Keeps the row out of its queue for this long.
    Postpone(Duration),
    PutBehind,
}

impl Row {
    /// The row after `action`, or `None` if it is to be deleted.
    fn after(mut self, action: Action, now: i64) -> Option<Self> {
        match action {
            Action::Remove => return None,
            Action::Claim(token, lease) => {
                self.was_abandoned |= self.claimed_at.is_some();
                (self.doubted_at, self.claimed_at) = (self.doubt(), Some(now));
                (self.token, self.attempts) = (token, self.attempts.saturating_add(1));
                (self.state, self.due_at) = (State::Scheduled, later(now, lease));
            }
            Action::Renew(time) | Action::Postpone(time) => {
                (self.state, self.due_at) = (State::Scheduled, later(now, time));
            }
            Action::Release => {
                self.attempts -= 1;
                self.end_claim(State::Ready, now);
            }
            Action::Retry { after, in_doubt } => {
                self.doubted_at = if in_doubt { self.doubt() } else { self.doubted_at };
                let due_at = later(now, after).min(self.expires_at.unwrap_or(i64::MAX));
                self.end_claim(State::Scheduled, due_at);
            }
            Action::SetAside(reason) => {
                // From here on, the reason says whether the entry is in doubt.
                (self.reason, self.doubted_at, self.was_abandoned) = (Some(reason), None, false);
                self.end_claim(State::SetAside, 0);
            }
            Action::Redrive(max_age) => {
                // A refused entry gets a new key, since the dependency would replay its refusal of
                // the old one.
                if self.reason.take() == Some(SetAsideReason::Refused) {
                    self.key = self.key.child("redrive");
                }
                self.expires_at = Some(later(now, max_age));
                self.end_claim(State::Ready, now);
            }
            Action::MakeReady => self.state = State::Ready,
            Action::PutBehind => self.state = State::Behind,
        }
        Some(self)
    }

    fn end_claim(&mut self, state: State, due_at: i64) {
        (self.state, self.due_at, self.claimed_at) = (state, due_at, None);
        self.token += 1;
    }

    /// When the entry may first have applied. A claim that ended in a crash counts.
    fn doubt(&self) -> Option<i64> {
        self.doubted_at.or(self.claimed_at)
    }

    pub(crate) fn is_being_sent(&self, now: i64) -> bool {
        self.claimed_at.is_some() && self.due_at > now
    }

    /// The action that sets the row aside, if it is too late to send. That is so if it is past its
    /// age limit, or if it may have applied and the dependency may have forgotten its key. Call
    /// this only for a row that no relay is sending.
    pub(crate) fn expiry(&self, now: i64, window: Duration) -> Option<Action> {
        let is_too_old = self.expires_at.is_some_and(|at| at <= now);
        let Some(doubted_at) = self.doubt() else {
            return is_too_old.then_some(Action::SetAside(SetAsideReason::Expired));
        };
        let is_past_window = time_to_resend(window, between(doubted_at, now)).is_zero();
        (is_too_old || is_past_window).then_some(Action::SetAside(SetAsideReason::Unknown))
    }
}

/// Applies each action to its row, and returns the rows that remain, as they were written.
///
/// A row whose token has changed since it was read is left alone, unless it is to be removed: a
/// success counts however late it is reported.
pub(crate) async fn apply(
    transaction: &mut dyn OutboxTransaction,
    changes: &[(Row, Action)],
) -> Result<Vec<Row>, StoreError> {
    let now = transaction.now();
    let (mut updated, mut removed) = (Vec::new(), Vec::new());
    for (row, action) in changes {
        match row.clone().after(*action, now) {
            Some(next) => updated.push((row.token, next)),
            None => removed.push(row),
        }
    }
    transaction.update(&updated).await?;
    transaction.delete(&removed).await?;
    // The entry that is now the first of its ordering key no longer waits.
    let firsts = transaction.firsts(&orderings(removed)).await?.into_iter();
    let next = firsts.filter(|row| row.state == State::Behind);
    let next = next.filter_map(|row| Some((row.token, row.after(Action::MakeReady, now)?)));
    transaction.update(&Vec::from_iter(next)).await?;
    Ok(updated.into_iter().map(|(_, row)| row).collect())
}

/// The ordering keys of `rows`, each once.
pub(crate) fn orderings<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a str> {
    let mut keys = Vec::from_iter(rows.into_iter().filter_map(|row| row.ordering.as_deref()));
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// The store's time `after` its `now`.
pub(crate) fn later(now: i64, after: Duration) -> i64 {
    now.saturating_add(after.as_millis().try_into().unwrap_or(i64::MAX))
}

/// The time between two of the store's times, or zero if `to` is earlier.
pub(crate) fn between(from: i64, to: i64) -> Duration {
    Duration::from_millis(to.saturating_sub(from).try_into().unwrap_or(0))
}
