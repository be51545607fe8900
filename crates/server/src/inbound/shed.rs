use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The requests being handled.
#[derive(Debug)]
pub(super) struct Load {
    limit: usize,
    running: AtomicUsize,
}

impl Load {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, running: AtomicUsize::new(0) }
    }

    /// The last quarter is kept for first attempts.
    pub(super) fn enter(self: &Arc<Self>, is_retry: impl Fn() -> bool) -> Option<Slot> {
        let for_retries = self.limit - self.limit.div_ceil(4).min(self.limit / 2);
        let entered = self.running.try_update(Relaxed, Relaxed, |running| {
            (running < for_retries || running < self.limit && !is_retry()).then_some(running + 1)
        });
        entered.ok().map(|_| Slot(self.clone()))
    }
}

/// One request's share of the [`Load`].
#[derive(Debug)]
pub(super) struct Slot(Arc<Load>);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Relaxed);
    }
}
