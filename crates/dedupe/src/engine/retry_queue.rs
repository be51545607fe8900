//! Writes that failed, and are repeated in the background until the store takes them.
//!
//! One task repeats them all. While the store fails it tries one write at a time, with backoff and
//! jitter, so an outage adds a few calls a second however many writes are pending.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::{Instant, sleep, sleep_until},
};
use tower_steady_internal::lock;

use super::{
    metrics::{GaugeGuard, PENDING_WRITES},
    singleflight::Leader,
    time::{Backoff, from_now},
    write_queue::{MAX_BATCH, WriteQueue},
};
use crate::store::{Write, Written};

/// The most claims that wait to be withdrawn. A further claim is left in the store, and its key
/// reads as unknown.
const MAX_WITHDRAWALS: usize = 10_000;
/// How long a claim may still arrive after its withdrawal, as when a frozen store resumes.
const LATE_CLAIM: Duration = Duration::from_secs(1);

/// Why a write to the store is repeated. What each variant holds keeps the queue bounded: a running
/// operation, a waiting owner or a permit.
pub(super) enum Purpose {
    /// The write records how work ended. The work counts as running until the write is stored.
    Completion { _running: Leader },
    /// The write renews a lease. It is repeated for as long as the lease's owner waits for the
    /// result.
    Renewal(oneshot::Sender<Written>),
    /// The write undoes a claim that may have been stored. Left there, the claim would read as a
    /// crash.
    Withdrawal { _room: OwnedSemaphorePermit, repeated: bool },
}

struct Pending {
    write: Write,
    purpose: Purpose,
    timeout: Duration,
    expires: Instant,
    _counted: GaugeGuard,
}

pub(super) struct RetryQueue {
    writes: Arc<WriteQueue>,
    pending: Mutex<VecDeque<Pending>>,
    /// One permit, held by the task that repeats the writes, so that only one such task runs.
    task: Arc<Semaphore>,
    withdrawals: Arc<Semaphore>,
    created: Instant,
}

impl RetryQueue {
    pub(super) fn new(writes: Arc<WriteQueue>) -> Arc<Self> {
        let [task, withdrawals] = [1, MAX_WITHDRAWALS].map(|size| Arc::new(Semaphore::new(size)));
        Arc::new(Self {
            writes,
            pending: Mutex::default(),
            task,
            withdrawals,
            created: Instant::now(),
        })
    }

    /// `None` if too many withdrawals are pending.
    pub(super) fn withdrawal(&self) -> Option<Purpose> {
        let room = self.withdrawals.clone().try_acquire_owned().ok()?;
        Some(Purpose::Withdrawal { _room: room, repeated: false })
    }

    /// Repeats `write`, with `timeout` for each try, for at most `limit`.
    pub(super) fn push(
        self: &Arc<Self>,
        write: Write,
        purpose: Purpose,
        timeout: Duration,
        limit: Duration,
    ) {
        let (expires, _counted) = (from_now(limit), PENDING_WRITES.add());
        let pending = Pending { write, purpose, timeout, expires, _counted };
        match pending.purpose {
            Purpose::Withdrawal { .. } => lock(&self.pending).push_back(pending),
            // Completions and renewals go first. They are more urgent than withdrawals, of which a
            // shard that is down can leave thousands.
            _ => lock(&self.pending).push_front(pending),
        }
        self.start_task();
    }

    pub(super) async fn drain(self: &Arc<Self>) {
        loop {
            drop(self.task.acquire().await);
            if lock(&self.pending).is_empty() {
                return;
            }
            self.start_task();
        }
    }

    fn start_task(self: &Arc<Self>) {
        if let Ok(permit) = self.task.clone().try_acquire_owned() {
            tokio::spawn(self.clone().run(permit));
        }
    }

    async fn run(self: Arc<Self>, permit: OwnedSemaphorePermit) {
        // This seed differs between replicas, and is the same in each run of a simulation.
        let mut jitter = SmallRng::seed_from_u64(self.created.elapsed().as_nanos() as u64);
        let (mut backoff, mut size) = (Backoff::default(), 1);
        let (mut to_repeat, mut repeat_at) = (Vec::new(), Instant::now());
        loop {
            if Instant::now() >= repeat_at {
                lock(&self.pending).extend(to_repeat.drain(..));
            }
            let batch = self.take(size);
            if batch.is_empty() && to_repeat.is_empty() {
                break;
            } else if batch.is_empty() {
                sleep_until(repeat_at.min(from_now(backoff.next_pause()))).await;
                continue;
            }
            let tries = batch.iter().map(|it| self.writes.write(&it.write, it.timeout));
            let results = join_all(tries).await;
            let progressed = results.iter().any(Result::is_ok);
            for (mut pending, result) in batch.into_iter().zip(results) {
                match (result, &mut pending.purpose) {
                    (Err(_), _) => lock(&self.pending).push_back(pending),
                    (Ok(Written::Fenced), Purpose::Withdrawal { repeated: it @ false, .. }) => {
                        (*it, repeat_at) = (true, from_now(LATE_CLAIM));
                        to_repeat.push(pending);
                    }
                    (Ok(written), _) => {
                        if let Purpose::Renewal(owner) = pending.purpose {
                            let _ = owner.send(written);
                        }
                    }
                }
            }
            if progressed {
                (backoff, size) = (Backoff::default(), MAX_BATCH);
            } else {
                size = 1;
                sleep(backoff.next_pause().mul_f64(jitter.random_range(1.0..2.0))).await;
            }
        }
        lock(&self.pending).shrink_to_fit();
        drop(permit);
        // A write that arrived just now may have seen the permit taken, and so started no task.
        // Look once more.
        if !lock(&self.pending).is_empty() {
            self.start_task();
        }
    }

    /// Takes the next writes that are still wanted.
    fn take(&self, size: usize) -> Vec<Pending> {
        let (mut pending, now) = (lock(&self.pending), Instant::now());
        let is_wanted = |it: &Pending| match &it.purpose {
            Purpose::Renewal(owner) => !owner.is_closed(),
            _ => it.expires > now,
        };
        std::iter::from_fn(|| pending.pop_front()).filter(is_wanted).take(size).collect()
    }
}
