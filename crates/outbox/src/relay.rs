//! The loop that claims entries, has them delivered, and settles them.
//!
//! Each round is one call to the store. It settles whatever finished during the round before, and
//! claims only as many entries as can start at once, since a crash leaves each claim in doubt.

use std::{
    collections::HashMap,
    future::pending,
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::StreamExt;
use tokio::{
    select,
    sync::Notify,
    task::{self, JoinError, JoinHandle, JoinSet},
    time::{Instant, sleep},
};
use tower_steady_internal::later;

use super::{
    Backlog, STORE_TIMEOUT, Settings,
    delivery::{Deliver, Delivery},
    retries::RepeatBudget,
    store::{Action, ClaimRequest, Claimed, OutboxEntry, Settlement},
};
use tower_steady_dedupe::{
    StoreError,
    internal::{Backoff, call_store},
};

const COUNT_EVERY: Duration = Duration::from_secs(5);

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
}

impl Relay {
    pub(super) fn spawn(backlog: Backlog, settings: Settings, deliver: Arc<Deliver>) -> Self {
        let signals = Arc::<Signals>::default();
        let mut wakeups = backlog.store.wakeups(&backlog.name);
        let worker = Worker {
            backlog: backlog.clone(),
            settings,
            deliver,
            tasks: JoinSet::new(),
            running: HashMap::new(),
            finished: Vec::new(),
            repeats: RepeatBudget::new(settings.concurrency),
            renewed: Instant::now(),
            lost: None,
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

    /// Stops the relay. Call it at shutdown, once requests have stopped.
    ///
    /// The relay goes on claiming until nothing is due or `grace` has passed. It then finishes the
    /// deliveries that it has begun, so that none is left in doubt. The rest wait for another relay.
    pub async fn drain(self, grace: Duration) {
        self.signals.stop_at.get_or_init(|| later(Instant::now(), grace));
        self.signals.wake.notify_one();
        if let Err(error) = self.task.await {
            tracing::error!(%error, "an outbox's relay had stopped");
        }
    }
}

struct Worker {
    backlog: Backlog,
    settings: Settings,
    deliver: Arc<Deliver>,
    tasks: JoinSet<Action>,
    running: HashMap<task::Id, OutboxEntry>,
    /// Kept until the store has answered. Nothing is claimed meanwhile, which bounds them.
    finished: Vec<Settlement>,
    repeats: RepeatBudget,
    /// No running entry's lease began before this.
    renewed: Instant,
    /// The token of a claim that got no reply.
    lost: Option<i64>,
}

impl Worker {
    async fn run(mut self, signals: &Signals) {
        let (mut backoff, mut answered) = (Backoff::default(), Instant::now());
        loop {
            while let Some(joined) = self.tasks.try_join_next_with_id() {
                self.finish(joined);
            }
            let stop_at = signals.stop_at.get();
            let stopped = stop_at.is_some_and(|&at| Instant::now() >= at);
            let claiming = !stopped && self.lost.is_none();
            let Ok(more) = self.round(claiming).await else {
                // After a lease, other relays have taken these entries for abandoned.
                let is_over = self.finished.is_empty() || answered.elapsed() > self.settings.lease;
                if stopped && self.running.is_empty() && is_over {
                    return;
                }
                sleep(backoff.next_pause()).await;
                continue;
            };
            answered = Instant::now();
            if more || !claiming && !stopped {
                continue;
            } else if stop_at.is_some() && self.running.is_empty() {
                return;
            }
            // Polls come quickly after a wake-up, which may stand for several commits.
            select! {
                biased;
                Some(joined) = self.tasks.join_next_with_id() => self.finish(joined),
                () = signals.wake.notified() => {}
                () = sleep(backoff.next_pause().min(self.settings.lease / 3)) => continue,
            }
            backoff = Backoff::default();
            // Lets other deliveries that are about to finish share the round.
            task::yield_now().await;
        }
    }

    /// Returns whether another round would find more at once.
    async fn round(&mut self, claiming: bool) -> Result<bool, StoreError> {
        let (Settings { lease, concurrency, .. }, asked) = (self.settings, Instant::now());
        let limit = if claiming { concurrency - self.running.len() as u32 } else { 0 };
        let mut settlements = self.finished.clone();
        let renewing = self.running.is_empty() || asked - self.renewed >= lease / 3;
        if renewing {
            let renewals = self.running.values().map(|it| it.settlement(Action::Renew(lease)));
            settlements.extend(renewals);
        }
        if limit == 0 && settlements.is_empty() && self.lost.is_none() {
            return Ok(false);
        }

        let (token, retries) =
            (rand::random_range(1..1 << 62), self.repeats.available().min(limit));
        let claim = ClaimRequest { token, lease, limit, retries, lost: self.lost };
        let Backlog { store, name, .. } = &self.backlog;
        self.lost.get_or_insert(token);
        let Claimed { entries, more } =
            call_store(STORE_TIMEOUT, store.settle_and_claim(name, &settlements, claim)).await?;
        self.lost = None;
        self.finished.clear();
        if renewing {
            self.renewed = asked;
        }
        entries.into_iter().for_each(|entry| self.start(entry, asked));
        Ok(more)
    }

    fn start(&mut self, entry: OutboxEntry, asked: Instant) {
        if entry.attempts > 1 {
            self.repeats.start();
        }
        let (backlog, settings) = (self.backlog.clone(), self.settings);
        let delivery = Delivery { backlog, settings, entry: entry.clone(), asked };
        self.running.insert(self.tasks.spawn(delivery.run(self.deliver.clone())).id(), entry);
    }

    fn finish(&mut self, joined: Result<(task::Id, Action), JoinError>) {
        let in_doubt = Action::Retry { after: self.settings.lease, in_doubt: true };
        let (task, action) = joined.unwrap_or_else(|error| (error.id(), in_doubt));
        let entry = self.running.remove(&task).expect("each task has an entry");
        if entry.attempts > 1 {
            self.repeats.finish(action == Action::Remove);
        }
        self.finished.push(entry.settlement(action));
    }
}
