//! Work that goes on after its caller has left.

use std::{
    pin::Pin,
    sync::Weak,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{
    runtime::Handle,
    time::{Instant, sleep},
};
use tracing::Instrument;

use super::{Shared, time::call_store};

const SWEEP_EVERY: Duration = Duration::from_secs(10);
const SWEEP_BATCH: usize = 500;
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_millis(250);

/// A future that is polled in place, and moves to a task of its own only if it is dropped early.
#[derive(Debug)]
pub struct Shielded<F: Future<Output: Send> + Send + 'static>(pub Option<Pin<Box<F>>>);

impl<F: Future<Output: Send> + Send + 'static> Future for Shielded<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // Taken out, so that a future that panics is not resumed.
        let mut future = self.0.take().expect("polled after it finished");
        let polled = future.as_mut().poll(cx);
        self.0 = polled.is_pending().then_some(future);
        polled
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Shielded<F> {
    fn drop(&mut self) {
        if let Some(future) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(future.in_current_span());
        }
    }
}

/// Deletes expired records for as long as the engine lives, and keeps its series registered.
pub(super) async fn sweep(shared: Weak<Shared>, limit: Duration) {
    while let Some(shared) = shared.upgrade() {
        shared.totals.refresh();
        let (store, cleanup) = (shared.store.clone(), shared.cleanup.clone());
        drop(shared);
        cleanup.flush(limit).await;
        drop(cleanup);
        let start = Instant::now();
        let more = matches!(call_store(limit, store.sweep(SWEEP_BATCH)).await, Ok(SWEEP_BATCH));
        drop(store);
        // While expired records remain, sweeping takes a tenth of the store's time. It takes more
        // if the store is so busy that a tenth would not keep up.
        sleep(if more { LONGEST_SWEEP_PAUSE.min(start.elapsed() * 9) } else { SWEEP_EVERY }).await;
    }
}
