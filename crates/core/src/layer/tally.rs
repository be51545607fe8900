use std::{
    num::NonZero,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use super::lock;

/// Room for two runtimes' workers. Threads beyond that share the first shard.
static SHARDS: LazyLock<usize> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    (2 * cores + 1).clamp(8, 129)
});

static VACANT: LazyLock<Mutex<Vec<usize>>> =
    LazyLock::new(|| Mutex::new((1..*SHARDS).rev().collect()));

thread_local! {
    static SEAT: Seat = Seat(lock(&VACANT).pop());
}

/// The shard of every tally that this thread alone writes to.
struct Seat(Option<usize>);

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&VACANT).extend(self.0);
    }
}

/// A counter that many threads add to without contending, or even locking a cache line.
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
        match SEAT.try_with(|seat| seat.0) {
            Ok(Some(seat)) => self.0[seat].0.store(self.0[seat].0.load(Relaxed) + 1, Relaxed),
            _ => _ = self.0[0].0.fetch_add(1, Relaxed),
        }
    }

    /// Everything ever added.
    pub fn sum(&self) -> u64 {
        self.0.iter().map(|shard| shard.0.load(Relaxed)).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn nothing_is_lost_when_threads_outnumber_shards_or_inherit_them() {
        let (tally, threads) = (Tally::default(), *SHARDS * 2);
        for _ in 0..3 {
            let seated = Barrier::new(threads);
            thread::scope(|scope| {
                for _ in 0..threads {
                    scope.spawn(|| {
                        tally.add();
                        seated.wait();
                        (1..20_000).for_each(|_| tally.add());
                    });
                }
            });
        }
        assert_eq!(tally.sum(), 3 * 20_000 * threads as u64);
    }
}
