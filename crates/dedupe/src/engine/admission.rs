//! What may start, and what may wait.
//!
//! An operation counts against a limit from its first byte until its record is written. Whenever it
//! would have to wait for other work, its record is looked up meanwhile, so a replay never waits for a
//! handler. No wait outlasts the caller's deadline.

use std::{
    pin::pin,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::FutureExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Dedupe, Engine,
    metrics::WAITING_FOR_CONNECTION,
    rules::{self, NextStep},
    singleflight::{Joined, Leader},
    time::{Polling, from_now, poll_until, queue_limit},
};
use crate::{Answer, Intent, TransactionalStore, store::Reservation};

/// How many waiting operations look for their records at once. A burst of new keys would otherwise
/// queue a read for each, ahead of the writes that running work needs.
pub(super) const MAX_LOOKUPS: usize = 4;

/// Why [`Dedupe::receive`] gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReceiveError {
    /// `max_running` inputs are being received, so this one was not started.
    #[error("too many requests are being received")]
    Overloaded,
    /// The input took longer than `work_limit` to arrive.
    #[error("the request did not arrive within the work limit")]
    TimedOut,
}

/// Counts as one input being received.
struct Receiving<'a>(&'a AtomicUsize);

impl Drop for Receiving<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<C> Dedupe<C> {
    /// Awaits an operation's input, such as a request's body, under the engine's limits. Call
    /// [`run`](Self::run) straight after, so that the input is never held uncounted. A refusal is
    /// counted in the metrics of `namespace`.
    ///
    /// ```
    /// # use tower_steady_dedupe::{Dedupe, MemoryStore, ReceiveError};
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let dedupe = Dedupe::leased(MemoryStore::new());
    /// assert_eq!(dedupe.receive("orders", async { "body" }).await, Ok("body"));
    /// let stalled = std::future::pending::<()>();
    /// assert_eq!(dedupe.receive("orders", stalled).await, Err(ReceiveError::TimedOut));
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// If `max_running` inputs are being received, or this one takes longer than `work_limit`.
    pub async fn receive<F: Future>(
        &self,
        namespace: &str,
        input: F,
    ) -> Result<F::Output, ReceiveError> {
        let Engine { shared, settings, .. } = &*self.0;
        let _receiving = Receiving(&shared.receiving);
        if shared.receiving.fetch_add(1, Relaxed) >= settings.max_running {
            shared.totals.count(namespace, &Answer::<()>::Overloaded);
            return Err(ReceiveError::Overloaded);
        }
        let received = poll_until(|| from_now(settings.work_limit), pin!(input)).await;
        received.ok_or(ReceiveError::TimedOut)
    }
}

impl<C: Send + 'static> Engine<C> {
    /// Becomes the one caller in this process that goes to the store for the key, or gets that
    /// caller's answer.
    pub(super) async fn lead<T>(
        &self,
        intent: &Intent,
        polling: &mut Polling,
    ) -> Result<Leader, Answer<T>> {
        loop {
            let follower = match self.shared.singleflight.join(&intent.id, &self.settings) {
                Joined::Leader(leader) => return Ok(leader),
                Joined::Follower(follower) => follower,
                Joined::TooManyRunning(Some(_waiting)) => {
                    Box::pin(self.answer_if_recorded(intent)).await?;
                    return Err(Answer::Overloaded);
                }
                Joined::TooManyRunning(None) => return Err(Answer::Overloaded),
                Joined::TooManyWaiting => return Err(Answer::InProgress),
            };
            match Box::pin(timeout_at(polling.end(), follower.wait())).await {
                Ok(Some(record)) => return Err(rules::answer_from(&record, intent.fingerprint)),
                Ok(None) => {}
                Err(_) => return Err(Answer::InProgress),
            }
        }
    }

    /// Waits for a free transaction connection. If the key turns out to have a record, returns that
    /// answer instead.
    pub(super) async fn reserve<T>(
        &self,
        store: &dyn TransactionalStore<Connection = C>,
        intent: &Intent,
        deadline: Option<Instant>,
    ) -> Result<Reservation, Answer<T>> {
        if let Some(reservation) = store.reserve().now_or_never() {
            return Ok(reservation);
        }
        let limit = queue_limit(self.settings.store_timeout, deadline);
        let _counted = WAITING_FOR_CONNECTION.add();
        let mut reserving = pin!(timeout(limit, store.reserve()));
        let reserved = tokio::select! {
            biased;
            reserved = &mut reserving => reserved,
            turn = self.shared.lookups.acquire() => {
                self.answer_if_recorded(intent).await?;
                drop(turn);
                reserving.await
            }
        };
        reserved.map_err(|_| {
            tracing::warn!(
                waited = ?limit,
                "running handlers hold every connection for transactions, so a request was refused"
            );
            Answer::Overloaded
        })
    }

    async fn answer_if_recorded<T>(&self, intent: &Intent) -> Result<(), Answer<T>> {
        let Some(record) = self.get(&intent.id).await? else { return Ok(()) };
        match rules::on_found(&record, intent.fingerprint, self.settings.rerun_abandoned) {
            NextStep::Answer(answer) => Err(answer),
            NextStep::Wait | NextStep::TakeOver => Ok(()),
        }
    }
}
