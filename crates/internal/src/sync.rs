//! State that many threads share without contending for a cache line.

use std::sync::{
    Mutex, MutexGuard, PoisonError,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crossbeam_utils::CachePadded;
use thread_local::ThreadLocal;

use crate::time::Timestamp;

/// Locks `mutex` even after a panic elsewhere; no state here is left half-written by one.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number for each thread. Only its own thread writes to it, and any thread may read it.
type Shards = ThreadLocal<CachePadded<AtomicU64>>;

/// A counter that many threads add to.
#[derive(Debug, Default)]
pub struct ShardedCounter(Box<Shards>);

impl ShardedCounter {
    /// Adds one.
    #[inline]
    pub fn add(&self) {
        let count = self.0.get_or_default();
        count.store(count.load(Relaxed) + 1, Relaxed);
    }

    /// Everything ever added.
    pub fn sum(&self) -> u64 {
        self.0.iter().map(|count| count.load(Relaxed)).sum()
    }
}

/// The latest of the times that many threads report.
#[derive(Debug, Default)]
pub struct ShardedLatest(Box<Shards>);

impl ShardedLatest {
    /// Reports `time`.
    #[inline]
    pub fn raise(&self, time: Timestamp) {
        let latest = self.0.get_or_default();
        latest.store(latest.load(Relaxed).max(time.ticks()), Relaxed);
    }

    /// Whether a time after `time` has been reported.
    pub fn is_after(&self, time: Timestamp) -> bool {
        self.0.iter().any(|latest| latest.load(Relaxed) > time.ticks())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn the_counts_of_threads_that_have_ended_are_kept() {
        let counter = ShardedCounter::default();
        for _ in 0..2 {
            thread::scope(|scope| {
                for _ in 0..16 {
                    scope.spawn(|| (0..20_000).for_each(|_| counter.add()));
                }
            });
        }
        assert_eq!(counter.sum(), 2 * 16 * 20_000);
    }
}
