use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Counts the requests being handled, and refuses those over the limit.
#[derive(Debug)]
pub(super) struct LoadShedder {
    limit: usize,
    running: AtomicUsize,
}

impl LoadShedder {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, running: AtomicUsize::new(0) }
    }

    /// Admits a request if there is room. The last quarter of the places is kept for first
    /// attempts.
    pub(super) fn enter(self: &Arc<Self>, is_retry: impl Fn() -> bool) -> Option<Permit> {
        let for_retries = self.limit - self.limit.div_ceil(4).min(self.limit / 2);
        let entered = self.running.fetch_update(Relaxed, Relaxed, |running| {
            (running < for_retries || running < self.limit && !is_retry()).then_some(running + 1)
        });
        entered.ok().map(|_| Permit(self.clone()))
    }
}

/// Counts one request as running until it is dropped.
#[derive(Debug)]
pub(crate) struct Permit(Arc<LoadShedder>);

#[cfg(feature = "dedupe")]
impl Permit {
    /// The request's permit, for work that outlives the inbound layer's future.
    pub(crate) fn of(request: &http::request::Parts) -> Option<Arc<Self>> {
        request.extensions.get::<std::sync::Weak<Self>>()?.upgrade()
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Relaxed);
    }
}
