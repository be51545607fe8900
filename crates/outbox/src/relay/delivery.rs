//! Sending one claimed entry, and deciding what becomes of it.

use std::{
    fmt,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem,
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, timeout},
};
use tower_steady_core::{Context, Effect, IdempotencyKey};
use tower_steady_dedupe::{Ending, Unreadable};
use tracing::Instrument;

use crate::{
    Backlog, SetAsideReason, Settings,
    send::{Attempt, EarlierSend, SendResult},
    state::{Action, between},
    store::Row,
    trace,
};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The user's closure, wrapped so that it first decodes the entry's payload from JSON.
pub(crate) type Deliver =
    dyn Fn(Delivery, &[u8]) -> Result<BoxFuture<'static, Effect>, Unreadable> + Send + Sync;

/// One attempt to deliver an entry, as [`Outbox::relay_with`](crate::Outbox::relay_with) gives it
/// to its closure.
#[derive(Clone)]
#[non_exhaustive]
pub struct Delivery {
    /// The key to send. It is the same in each attempt.
    pub key: IdempotencyKey,
    /// The destination's name, which is empty if the entry was given none.
    pub destination: String,
    /// The label that the entry was added with.
    pub label: Option<String>,
    /// The attempt's number, from 1.
    pub attempt: u32,
    /// The time since the entry was first due.
    pub age: Duration,
    send: Attempt,
}

impl Delivery {
    /// Says that the destination asked for a pause. A write through a stack reports its
    /// `Retry-After` without this.
    pub fn retry_after(&self, wait: Duration) {
        self.send.note_retry_after(wait);
    }
}

impl fmt::Debug for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, Self { destination, attempt, .. }) = (self.key.operation_id(), self);
        write!(f, "Delivery(operation {operation}, to {destination:?}, attempt {attempt})")
    }
}

/// What all of a relay's deliveries share.
pub(super) struct Sender {
    pub(super) backlog: Backlog,
    pub(super) deliver: Box<Deliver>,
    /// True once a drain has run out of time.
    pub(super) cancelled: watch::Receiver<bool>,
    /// Tells the relay of each pause that a destination asks for.
    pub(super) pauses: mpsc::UnboundedSender<(String, Duration)>,
}

impl Sender {
    /// Delivers a row. Its claim was sent at `asked`, so its lease counts from then.
    pub(super) async fn run(self: Arc<Self>, mut row: Row, asked: Instant) -> Action {
        let span = tracing::info_span!(
            "steady.outbox",
            outbox = self.backlog.name(),
            destination = Some(&*row.destination).filter(|name| !name.is_empty()),
            label = row.label.as_deref(),
            operation_id = %row.key.operation_id(),
            attempt = row.attempts,
        );
        row.trace.iter().for_each(|lines| trace::resume(&span, lines));
        let action = self.send(&mut row, asked).instrument(span.clone()).await;
        match action {
            Action::Remove => self.backlog.count_delivery("delivered"),
            Action::Retry { .. } => self.backlog.count_delivery("retried"),
            _ => span.in_scope(|| self.backlog.report_set_aside(&row, action)),
        }
        action
    }

    async fn send(&self, row: &mut Row, asked: Instant) -> Action {
        let Settings { window, work_limit, lease, .. } = self.backlog.settings;
        let mut cancelled = self.cancelled.clone();
        if asked.elapsed() >= lease {
            tracing::warn!(?lease, "a claim took longer than its lease, so nothing was sent");
            return Action::Release;
        } else if *cancelled.borrow() {
            return Action::Release;
        }

        let claimed_at = row.claimed_at.unwrap_or(row.added_at);
        let doubt = row.doubted_at.map(|doubted_at| EarlierSend {
            age: between(doubted_at, claimed_at),
            was_repeatable: !row.was_abandoned,
        });
        let (destination, pauses) = (row.destination.clone(), self.pauses.clone());
        let attempt = Attempt::new(&row.key, window, doubt, asked, move |wait| {
            // Entries that name no destination may be for different hosts, so one entry's
            // `Retry-After` pauses no other.
            if !destination.is_empty() {
                let _relay_has_ended = pauses.send((destination.clone(), wait));
            }
        });
        let delivery = Delivery {
            key: row.key.clone(),
            destination: row.destination.clone(),
            label: row.label.clone(),
            attempt: row.attempts,
            age: between(row.added_at, claimed_at),
            send: attempt.clone(),
        };
        let payload = mem::take(&mut row.payload);
        let send = async {
            let sending = (self.deliver)(delivery, &payload);
            drop(payload);
            match sending {
                Ok(sending) => (sending.await, None),
                Err(problem) => (Effect::Refused, Some(problem)),
            }
        };
        let context = Context::detached()
            .with_deadline(work_limit)
            .with_keys(self.backlog.namespace().as_bytes(), &row.key);
        let stop = timeout(work_limit, async { cancelled.wait_for(|&it| it).await.is_ok() });
        settle(row, attempt.run(context, send, stop).await)
    }
}

fn settle(row: &Row, judged: SendResult<Option<Unreadable>>) -> Action {
    let unreadable = judged.returned.and_then(|(_, problem)| problem);
    if let Some(problem) = unreadable {
        tracing::warn!(%problem, "an entry's payload cannot be read");
    }
    // A named destination's entry gets no wait of its own. The destination's pause holds it, so
    // that `resume` frees it too.
    let own_wait = judged.retry_after.filter(|_| row.destination.is_empty());
    let after = backoff(row).max(own_wait.unwrap_or_default());
    match judged.ending {
        Ending::Success => Action::Remove,
        Ending::Refusal if unreadable.is_some() => Action::SetAside(SetAsideReason::Unreadable),
        Ending::Refusal => Action::SetAside(SetAsideReason::Refused),
        Ending::NotApplied => Action::Retry { after, in_doubt: false },
        _ if judged.may_repeat => Action::Retry { after, in_doubt: true },
        _ => Action::SetAside(SetAsideReason::Unknown),
    }
}

/// A pause that doubles with each attempt. The row's key spreads it over the upper half of its range.
fn backoff(row: &Row) -> Duration {
    let doubled = FIRST_PAUSE * 2u32.pow(row.attempts.saturating_sub(1).min(16));
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((&row.key, row.attempts));
    doubled.min(LONGEST_PAUSE).mul_f64(0.5 + hash as f64 / u64::MAX as f64 / 2.0)
}
