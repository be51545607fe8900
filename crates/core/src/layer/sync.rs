//! State that many threads share without contending for a cache line.

use std::{
    fmt, iter,
    num::NonZero,
    sync::{
        Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use super::time::Timestamp;

/// Locks `mutex` even after a panic elsewhere; no state here is left half-written by one.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Room for two runtimes' workers. Threads beyond that share shards, which only costs time.
static SHARDS: LazyLock<usize> =
    LazyLock::new(|| (2 * thread::available_parallelism().map_or(1, NonZero::get)).clamp(8, 128));

static THREADS_SEEN: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SHARD: usize = THREADS_SEEN.fetch_add(1, Relaxed) % *SHARDS;
}

#[inline]
fn shard() -> usize {
    SHARD.try_with(|shard| *shard).unwrap_or_default()
}

/// A value for each thread, made at first use. Threads may share one, so it must be `Sync`.
pub struct PerThread<T>(Box<[OnceLock<T>]>);

impl<T> PerThread<T> {
    /// This thread's value, which `make` makes if there is none yet.
    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.0[shard()].get_or_init(make)
    }

    /// Every value made so far.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(OnceLock::get)
    }
}

impl<T> Default for PerThread<T> {
    fn default() -> Self {
        Self(iter::repeat_with(OnceLock::new).take(*SHARDS).collect())
    }
}

impl<T> fmt::Debug for PerThread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PerThread").finish_non_exhaustive()
    }
}

/// An `Arc` with a reference count for each thread.
///
/// Each call must hold what it shares with others. One count that two threads write to would
/// cost more than all the rest of the call.
#[derive(Debug)]
pub struct ShardedArc<T: ?Sized>(Arc<Shards<T>>);

#[derive(Debug)]
struct Shards<T: ?Sized> {
    value: Arc<T>,
    handles: PerThread<Arc<Arc<T>>>,
}

impl<T: ?Sized> ShardedArc<T> {
    /// Shares `value`.
    pub fn new(value: Arc<T>) -> Self {
        Self(Arc::new(Shards { value, handles: PerThread::default() }))
    }

    /// The value.
    #[inline]
    pub fn get(&self) -> &T {
        &self.0.value
    }

    /// A hold on the value, counted by this thread.
    #[inline]
    pub fn handle(&self) -> Arc<Arc<T>> {
        let Shards { value, handles } = &*self.0;
        handles.get_or_init(|| Arc::new(value.clone())).clone()
    }
}

impl<T: ?Sized> Clone for ShardedArc<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A counter that many threads add to.
#[derive(Debug)]
pub struct ShardedCounter(Box<[PaddedCount]>);

#[derive(Debug, Default)]
#[repr(align(128))]
struct PaddedCount(AtomicU64);

impl ShardedCounter {
    /// Adds one.
    #[inline]
    pub fn add(&self) {
        self.0[shard()].0.fetch_add(1, Relaxed);
    }

    /// Everything ever added.
    pub fn sum(&self) -> u64 {
        self.0.iter().map(|shard| shard.0.load(Relaxed)).sum()
    }
}

impl Default for ShardedCounter {
    fn default() -> Self {
        Self(iter::repeat_with(PaddedCount::default).take(*SHARDS).collect())
    }
}

/// The latest of the times that many threads report.
#[derive(Debug, Default)]
pub struct ShardedLatest(ShardedCounter);

impl ShardedLatest {
    /// Reports `time`. Where threads share a shard, a report can be lost to an earlier one.
    #[inline]
    pub fn raise(&self, time: Timestamp) {
        let PaddedCount(latest) = &self.0.0[shard()];
        latest.store(latest.load(Relaxed).max(time.ticks()), Relaxed);
    }

    /// Whether a time after `time` has been reported.
    pub fn is_after(&self, time: Timestamp) -> bool {
        self.0.0.iter().any(|shard| shard.0.load(Relaxed) > time.ticks())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_lost_when_threads_outnumber_shards() {
        let (counter, threads) = (ShardedCounter::default(), *SHARDS * 2);
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| (0..20_000).for_each(|_| counter.add()));
            }
        });
        assert_eq!(counter.sum(), 20_000 * threads as u64);
    }
}
