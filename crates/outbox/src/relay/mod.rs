//! The loop that claims entries, has them delivered, and settles them.
//!
//! Each round is one transaction. It settles whatever finished during the round before, and claims
//! only as many entries as can start at once, since a crash leaves each claim in doubt.

mod claim;
mod delivery;
mod shares;

use std::{
    collections::HashMap,
    future::pending,
    mem,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use tokio::{
    select,
    sync::{Notify, mpsc, watch},
    task::{self, JoinError, JoinHandle, JoinSet},
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tower_steady_dedupe::{
    StoreError,
    internal::{Backoff, call_store},
};

pub(crate) use self::delivery::Deliver;
pub use self::delivery::Delivery;
use self::{claim::Search, delivery::Sender, shares::Shares};
use crate::{
    Backlog, STORE_TIMEOUT,
    state::{Action, apply, later},
    store::{OutboxTransaction, Row},
};

const COUNT_EVERY: Duration = Duration::from_secs(5);
/// The most of a drain's time that is kept for storing what it cancelled.
const TIME_TO_SETTLE: Duration = Duration::from_secs(1);

/// A task that delivers an [`Outbox`](super::Outbox)'s entries. It goes on if this is dropped.
#[derive(Debug)]
pub struct Relay {
    task: JoinHandle<()>,
    signals: Arc<Signals>,
}

#[derive(Debug, Default)]
struct Signals {
    wake: Notify,
    /// Set by a drain: when to stop claiming.
    stop_at: OnceLock<Instant>,
    cancel: watch::Sender<bool>,
}

impl Relay {
    pub(crate) fn spawn(backlog: Backlog, deliver: Box<Deliver>) -> Self {
        let signals = Arc::<Signals>::default();
        let mut wakeups = backlog.store.wakeups(backlog.name());
        let cancelled = signals.cancel.subscribe();
        let (pauses, asked_pauses) = mpsc::unbounded_channel();
        let worker = Worker {
            sender: Arc::new(Sender { backlog: backlog.clone(), deliver, cancelled, pauses }),
            shares: Shares::new(&backlog.settings),
            search: Search::new(),
            tasks: JoinSet::new(),
            running: HashMap::new(),
            finished: Vec::new(),
            asked_pauses,
            pauses: HashMap::new(),
            renewed: Instant::now(),
        };
        let shared = signals.clone();
        let task = tokio::spawn(async move {
            let listen = async {
                while wakeups.next().await.is_some() {
                    shared.wake.notify_one();
                }
                pending().await
            };
            let count = async {
                loop {
                    let _logged = backlog.stats().await;
                    sleep(COUNT_EVERY).await;
                }
            };
            select! { biased; () = listen => {}, () = worker.run(&shared) => {}, () = count => {} }
        });
        Self { task, signals }
    }

    /// Stops the relay within `grace`. Call it at shutdown, once requests have stopped.
    ///
    /// The relay goes on claiming until nothing is due or half of `grace` has passed, and then waits
    /// for the deliveries that it has begun. Those that are still running shortly before the end are
    /// cancelled, which leaves them in doubt. All other entries wait for another relay.
    pub async fn drain(mut self, grace: Duration) {
        let start = Instant::now();
        let after = |time| tower_steady_internal::later(start, time);
        self.signals.stop_at.get_or_init(|| after(grace / 2));
        self.signals.wake.notify_one();
        let cancel_at = after(grace - TIME_TO_SETTLE.min(grace / 10));
        let mut ended = timeout_at(cancel_at, &mut self.task).await;
        if ended.is_err() {
            self.signals.cancel.send_replace(true);
            ended = timeout_at(after(grace), self.task).await;
        }
        match ended {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::error!(%error, "an outbox's relay had stopped"),
            Err(_) => tracing::warn!(?grace, "a relay's drain ended before its last round did"),
        }
    }
}

struct Worker {
    sender: Arc<Sender>,
    shares: Shares,
    search: Search,
    tasks: JoinSet<Action>,
    running: HashMap<task::Id, Row>,
    /// The results of deliveries, kept until the store has committed them. No delivery starts while
    /// a commit is failing, so the list cannot grow without limit.
    finished: Vec<(Row, Action)>,
    asked_pauses: mpsc::UnboundedReceiver<(String, Duration)>,
    /// The pauses that destinations have asked for, kept until the store has committed them.
    pauses: HashMap<String, Duration>,
    /// No running entry's lease began before this.
    renewed: Instant,
}

impl Worker {
    async fn run(mut self, signals: &Signals) {
        let lease = self.sender.backlog.settings.lease;
        let (mut backoff, mut answered) = (Backoff::default(), Instant::now());
        let (mut stop_at, mut has_failed) = (None, false);
        loop {
            self.collect_results();
            let was_draining = mem::replace(&mut stop_at, signals.stop_at.get()).is_some();
            if signals.wake.notified().now_or_never().is_some() || stop_at.is_some() != was_draining
            {
                self.search.hurry();
            }
            let claiming = stop_at.is_none_or(|&at| Instant::now() < at);
            let next_round = self.next_round(claiming);
            if next_round.is_some_and(|at| at <= Instant::now()) {
                // A failed round's claims are given back before any more are made.
                let round = self.round(claiming && !has_failed);
                has_failed = call_store(STORE_TIMEOUT, round).await.is_err();
                if !has_failed {
                    (backoff, answered) = (Backoff::default(), Instant::now());
                } else if !claiming && self.running.is_empty() && answered.elapsed() > lease {
                    // The leases have lapsed, so other relays will take over these entries.
                    return;
                } else {
                    self.search.hurry();
                    sleep(backoff.next_pause()).await;
                }
                continue;
            }
            let Some(next_round) = next_round else { return };
            if stop_at.is_some() && self.running.is_empty() && self.search.is_complete() {
                return;
            }
            select! {
                biased;
                Some(joined) = self.tasks.join_next_with_id() => self.finish(joined),
                Some(asked) = self.asked_pauses.recv() => self.note_pause(asked),
                () = signals.wake.notified() => self.search.hurry(),
                () = sleep_until(next_round) => {}
            }
            // Lets other deliveries that are about to finish share the round.
            task::yield_now().await;
        }
    }

    /// When there is next a reason for a round, if ever.
    fn next_round(&self, claiming: bool) -> Option<Instant> {
        let has_results = !self.finished.is_empty() || !self.pauses.is_empty();
        if has_results || claiming && !self.shares.plan().is_empty() {
            return Some(Instant::now());
        }
        let renewal = (!self.running.is_empty()).then(|| self.renewal_due());
        renewal.into_iter().chain(claiming.then_some(self.search.due)).min()
    }

    fn renewal_due(&self) -> Instant {
        self.renewed + self.sender.backlog.settings.lease / 3
    }

    async fn round(&mut self, claiming: bool) -> Result<(), StoreError> {
        let (settings, asked) = (self.sender.backlog.settings, Instant::now());
        let mut transaction = self.sender.backlog.lock().await?;
        self.collect_results();
        // The wait for the outbox's lock may have outlasted a lease. Renew first, or the search
        // would take this relay's own entries for abandoned.
        let renewing = self.running.is_empty() || Instant::now() >= self.renewal_due();
        if renewing {
            let renew = |row: &Row| (row.clone(), Action::Renew(settings.lease));
            apply(&mut *transaction, &Vec::from_iter(self.running.values().map(renew))).await?;
        }
        apply(&mut *transaction, &self.finished).await?;
        extend_pauses(&mut *transaction, &self.pauses).await?;

        let (mut searched, mut chosen) = (Vec::new(), Vec::new());
        if claiming {
            if Instant::now() >= self.search.due {
                searched =
                    self.search.run(&mut *transaction, &mut self.shares, settings.window).await?;
            }
            chosen = claim::choose(&mut *transaction, &mut self.shares, &settings).await?;
        }
        let rows = apply(&mut *transaction, &chosen).await?.into_iter().zip(&chosen);
        let claimed = rows.filter(|(_, (_, action))| matches!(action, Action::Claim(..)));
        let claimed = Vec::from_iter(claimed.map(|(row, _)| row));
        // If the commit gets no reply, the next round gives these claims back.
        self.finished.extend(claimed.iter().map(|row| (without_payload(row), Action::Release)));
        transaction.commit().await?;

        self.finished.clear();
        self.pauses.clear();
        if renewing {
            self.renewed = asked;
        }
        for (row, action) in searched.iter().chain(&chosen) {
            self.sender.backlog.report_set_aside(row, *action);
        }
        self.collect_results();
        claimed.into_iter().for_each(|row| self.start(row, asked));
        Ok(())
    }

    /// Starts a delivery, unless its destination asked for a pause while it was being claimed.
    fn start(&mut self, row: Row, asked: Instant) {
        let kept = without_payload(&row);
        if self.pauses.contains_key(&row.destination) {
            return self.finished.push((kept, Action::Release));
        }
        self.shares.start(&row);
        self.running.insert(self.tasks.spawn(self.sender.clone().run(row, asked)).id(), kept);
    }

    /// Pauses are read after results, so that no round stores a delivery's result without the pause
    /// that it asked for.
    fn collect_results(&mut self) {
        while let Some(joined) = self.tasks.try_join_next_with_id() {
            self.finish(joined);
        }
        while let Ok(asked) = self.asked_pauses.try_recv() {
            self.note_pause(asked);
        }
    }

    fn finish(&mut self, joined: Result<(task::Id, Action), JoinError>) {
        let in_doubt = Action::Retry { after: self.sender.backlog.settings.lease, in_doubt: true };
        let (task, action) = joined.unwrap_or_else(|error| (error.id(), in_doubt));
        let row = self.running.remove(&task).expect("each task has a row");
        self.shares.finish(&row, action);
        self.finished.push((row, action));
    }

    fn note_pause(&mut self, (destination, pause): (String, Duration)) {
        let longest = self.pauses.entry(destination).or_default();
        *longest = pause.max(*longest);
    }
}

/// Stores each pause, unless its destination already has one that ends later.
async fn extend_pauses(
    transaction: &mut dyn OutboxTransaction,
    pauses: &HashMap<String, Duration>,
) -> Result<(), StoreError> {
    let stored = transaction.pauses(&Vec::from_iter(pauses.keys().map(String::as_str))).await?;
    let ends = pauses.iter().map(|(name, &pause)| (name.as_str(), later(transaction.now(), pause)));
    let ends = Vec::from_iter(ends.filter(|(name, end)| stored.get(*name) < Some(end)));
    transaction.pause(&ends).await
}

fn without_payload(row: &Row) -> Row {
    Row { payload: Bytes::new(), ..row.clone() }
}
