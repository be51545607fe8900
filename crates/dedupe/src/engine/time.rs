//! Time limits that read no clock and set no timer for work that is ready at once.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::Poll,
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tower_steady_core::layer::{CallScope, Timer, later};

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
fn from_now(wait: Duration) -> Instant {
    later(Instant::now(), wait)
}

/// Makes a call to the store.
pub(crate) async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    let answered = poll_until(|| from_now(limit), pin!(call)).await;
    answered
        .unwrap_or_else(|| Err(StoreError::new(format!("no answer within {limit:?}"))))
        .inspect_err(log_failure)
}

pub(super) fn log_failure(error: &StoreError) {
    tracing::warn!(%error, "a call to the store failed");
}

/// A bounded wait, with pauses that grow. It starts when it is first needed.
pub(super) struct Patience {
    wait: Duration,
    until: Option<Instant>,
    pause: Duration,
}

impl Patience {
    #[inline]
    pub(super) fn new(wait: Duration) -> Self {
        Self { wait, until: None, pause: FIRST_PAUSE }
    }

    /// When the wait ends: after its own time, or just before the caller's deadline.
    pub(super) fn until(&mut self) -> Instant {
        *self.until.get_or_insert_with(|| {
            let caller =
                CallScope::current().deadline().map(|due| Instant::from(due.at - REPLY_MARGIN));
            from_now(caller.map_or(self.wait, |at| self.wait.min(at - Instant::now())))
        })
    }

    /// Pauses before another try, or returns false if there is no time for one.
    pub(super) async fn pause(&mut self) -> bool {
        let until = self.until();
        if Instant::now() >= until {
            return false;
        }
        Box::pin(sleep_until(until.min(from_now(self.pause)))).await;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        true
    }
}
