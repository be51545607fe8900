//! Time limits and pauses. Work that is ready at once reads no clock and sets no timer.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tower_steady_core::internal::CallScope;
use tower_steady_internal::{Timer, later};

use crate::StoreError;

/// Left for the reply to reach a caller whose deadline ends a wait.
const REPLY_MARGIN: Duration = Duration::from_millis(25);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Polls `future` until it is ready, or until the time that `limit` gives when first asked.
pub(super) fn poll_until<F: Future>(
    limit: impl Fn() -> Instant,
    mut future: Pin<&mut F>,
) -> impl Future<Output = Option<F::Output>> {
    let (mut timer, mut at) = (Timer::default(), None);
    poll_fn(move |cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => timer.poll_until(*at.get_or_insert_with(&limit), cx).map(|()| None),
    })
}

#[inline]
pub(super) fn from_now(wait: Duration) -> Instant {
    later(Instant::now(), wait)
}

/// The deadline in scope.
#[inline]
pub(super) fn caller_deadline() -> Option<Instant> {
    CallScope::current().deadline().map(|deadline| deadline.at.into())
}

/// How long work may queue for a connection or a lock. Half of the caller's time is kept for the
/// work itself: under overload it would otherwise all start just too late to be of use.
pub(super) fn queue_limit(longest: Duration, deadline: Option<Instant>) -> Duration {
    deadline.map_or(longest, |deadline| longest.min((deadline - Instant::now()) / 2))
}

/// Gives a call to the store its time limit, and logs its failure.
pub async fn call_store<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let answered = poll_until(|| from_now(limit), pin!(call)).await;
    answered
        .unwrap_or_else(|| Err(no_answer(limit)))
        .inspect_err(|error| tracing::warn!(%error, "a call to the store failed"))
}

#[cold]
pub(super) fn no_answer(limit: Duration) -> StoreError {
    StoreError::new(format!("no answer within {limit:?}"))
}

/// Pauses that double.
#[derive(Debug, Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    /// From 5 ms up to 250 ms.
    pub fn next_pause(&mut self) -> Duration {
        self.last = (self.last * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.last
    }
}

/// A bounded wait for something that must be polled. The time starts at the first pause.
pub(super) struct Polling {
    wait: Duration,
    deadline: Option<Instant>,
    end: Option<Instant>,
    backoff: Backoff,
}

impl Polling {
    /// Lasts for `wait`, or until just before the caller's `deadline`.
    #[inline]
    pub(super) fn new(wait: Duration, deadline: Option<Instant>) -> Self {
        Self { wait, deadline, end: None, backoff: Backoff::default() }
    }

    pub(super) fn end(&mut self) -> Instant {
        *self.end.get_or_insert_with(|| {
            let left = self.deadline.map(|at| (at - Instant::now()).saturating_sub(REPLY_MARGIN));
            from_now(left.map_or(self.wait, |left| self.wait.min(left)))
        })
    }

    /// Pauses before another try, or returns false if there is no time for one.
    pub(super) async fn pause(&mut self) -> bool {
        let end = self.end();
        if Instant::now() >= end {
            return false;
        }
        Box::pin(sleep_until(end.min(from_now(self.backoff.next_pause())))).await;
        true
    }
}
