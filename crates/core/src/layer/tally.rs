use std::{
    num::NonZero,
    sync::{
        LazyLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

/// A power of two, with room for threads whose numbers are not consecutive.
static SHARDS: LazyLock<usize> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    (2 * cores).next_power_of_two().clamp(8, 64)
});

thread_local! {
    static THREAD: usize = {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        NEXT.fetch_add(1, Relaxed)
    };
}

/// A counter that many threads add to without contending.
#[derive(Debug)]
pub struct Tally(Box<[Shard]>);

#[derive(Debug, Default)]
#[repr(align(128))]
struct Shard(AtomicU64);

impl Default for Tally {
    fn default() -> Self {
        Self((0..*SHARDS).map(|_| Shard::default()).collect())
    }
}

impl Tally {
    /// Adds one.
    #[inline]
    pub fn add(&self) {
        self.0[THREAD.with(|thread| thread & (self.0.len() - 1))].0.fetch_add(1, Relaxed);
    }

    /// Everything ever added.
    pub fn sum(&self) -> u64 {
        self.0.iter().map(|shard| shard.0.load(Relaxed)).sum()
    }
}
