//! The way to the store for every write outside a transaction.
//!
//! If the store has batches, writes wait here while a writer task gets a connection. The task then
//! takes all that are waiting, so a lone write is not delayed and concurrent ones share a commit.
//! A write that no task has taken is known not to have been written.

use std::{
    collections::BTreeMap,
    future::pending,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use foldhash::HashSet;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, oneshot},
    time::sleep,
};
use tower_steady_internal::lock;

use super::time::{call_store, from_now, no_answer, poll_until};
use crate::{
    Store, StoreError,
    store::{Write, Written},
};

/// One batch is gathered and sent while another commits.
const WRITERS: usize = 2;
pub(super) const MAX_BATCH: usize = 128;
/// A batch takes no more writes once it has this much data.
const MAX_BATCH_BYTES: usize = 1 << 20;

/// After a batch fails, so that a store in trouble gets fewer and larger ones.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(150);

type Reply = oneshot::Sender<Result<Written, StoreError>>;

pub(crate) struct WriteQueue {
    pub(super) store: Arc<dyn Store>,
    pub(super) batches: bool,
    writers: Arc<Semaphore>,
    state: Mutex<QueueState>,
}

#[derive(Default)]
struct QueueState {
    /// The writes, in order of arrival. The queue needs no limit of its own, since every write
    /// comes from an operation that counts against `max_running` or `max_waiting`.
    waiting: BTreeMap<u64, (Write, Reply)>,
    arrivals: u64,
    batches_written: u64,
}

/// Takes its write out of the queue when its caller leaves.
struct Ticket<'a>(&'a WriteQueue, u64);

impl Ticket<'_> {
    /// Returns whether the write was still waiting.
    fn cancel(&self) -> bool {
        lock(&self.0.state).waiting.remove(&self.1).is_some()
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl WriteQueue {
    pub(super) fn new(store: Arc<dyn Store>) -> Arc<Self> {
        let batches = store.batch_writer().is_some();
        let writers = Arc::new(Semaphore::new(WRITERS));
        Arc::new(Self { store, batches, writers, state: Mutex::default() })
    }

    pub(crate) async fn write(
        self: &Arc<Self>,
        write: &Write,
        timeout: Duration,
    ) -> Result<Written, StoreError> {
        if self.batches {
            Box::pin(call_store(Duration::MAX, self.enqueue(write.clone(), timeout))).await
        } else {
            call_store(timeout, write.apply(&*self.store)).await
        }
    }

    /// Returns the write's place in the queue.
    fn push(&self, write: Write, reply: Reply) -> u64 {
        let state = &mut *lock(&self.state);
        state.arrivals += 1;
        state.waiting.insert(state.arrivals, (write, reply));
        state.arrivals
    }

    /// Returns once a whole `period` has passed in which no batch was written.
    pub(super) async fn stalled(&self, period: Duration) {
        loop {
            let before = lock(&self.state).batches_written;
            sleep(period).await;
            if lock(&self.state).batches_written == before {
                return;
            }
        }
    }

    async fn enqueue(
        self: &Arc<Self>,
        write: Write,
        timeout: Duration,
    ) -> Result<Written, StoreError> {
        let (reply, replied) = oneshot::channel();
        let ticket = Ticket(self, self.push(write, reply));
        self.start_writer(timeout);
        match poll_until(|| from_now(timeout), pin!(replied)).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(StoreError::new("a batch ended without a result for this write")),
            None if ticket.cancel() => {
                Err(StoreError::unwritten(format!("no connection within {timeout:?}")))
            }
            None => Err(no_answer(timeout)),
        }
    }

    fn is_empty(&self) -> bool {
        lock(&self.state).waiting.is_empty()
    }

    fn start_writer(self: &Arc<Self>, timeout: Duration) {
        if let Ok(permit) = self.writers.clone().try_acquire_owned() {
            tokio::spawn(self.clone().run_writer(permit, timeout));
        }
    }

    async fn run_writer(self: Arc<Self>, permit: OwnedSemaphorePermit, timeout: Duration) {
        while !self.is_empty() {
            self.write_batch(timeout).await;
        }
        drop(permit);
        // A write that arrived just now may have seen every permit taken, and so started no writer.
        // Look once more.
        if !self.is_empty() {
            self.start_writer(timeout);
        }
    }

    async fn write_batch(&self, timeout: Duration) {
        let connecting = self.store.batch_writer().unwrap_or_else(|| Box::pin(pending()));
        // If no connection comes, each write times out by its own clock.
        let Some(writer) = poll_until(|| from_now(timeout), pin!(connecting)).await else { return };
        let (writes, replies) = self.take_batch();
        if writes.is_empty() {
            return;
        }
        let writing = async { writer?.write(&writes).await };
        let results = poll_until(|| from_now(timeout), pin!(writing)).await;
        let results = results.unwrap_or_else(|| Err(no_answer(timeout)));
        let failed = results.is_err();
        lock(&self.state).batches_written += u64::from(!failed);
        let results = results.unwrap_or_else(|error| vec![Err(error); writes.len()]);
        for (reply, result) in replies.into_iter().zip(results) {
            let _ = reply.send(result);
        }
        if failed {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    fn take_batch(&self) -> (Vec<Write>, Vec<Reply>) {
        let waiting = &mut lock(&self.state).waiting;
        let (mut batch, mut ids, mut bytes) = (Vec::new(), HashSet::default(), 0);
        while let Some(first) = waiting.first_entry()
            && batch.len() < MAX_BATCH
            && bytes < MAX_BATCH_BYTES
            && ids.insert(*first.get().0.id.digest())
        {
            bytes += first.get().0.record().map_or(0, |record| record.data.len());
            batch.push(first.remove());
        }
        batch.into_iter().unzip()
    }
}
