//! Noticing writes that have lost their context, as across a bare `spawn`.
//!
//! Nothing says which work such a write belongs to, so all work on its runtime must assume that
//! it is theirs.

use std::{
    hash::{Hash, Hasher},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::runtime::Handle;

/// While this is zero, a call reads it and does no more.
pub(super) static WATCHERS: AtomicUsize = AtomicUsize::new(0);
/// The lost writes of each runtime. Runtimes that share a counter are only more careful.
static COUNTERS: [AtomicUsize; 1024] = [const { AtomicUsize::new(0) }; _];

/// Watches this runtime for writes that have no context, and no key of their own.
#[derive(Debug)]
pub struct LostWrites {
    counter: &'static AtomicUsize,
    before: usize,
}

impl LostWrites {
    /// Starts watching.
    pub fn watch() -> Self {
        WATCHERS.fetch_add(1, Relaxed);
        let counter = counter();
        Self { counter, before: counter.load(Relaxed) }
    }

    /// Whether one has begun since.
    pub fn any(&self) -> bool {
        self.counter.load(Relaxed) != self.before
    }
}

impl Drop for LostWrites {
    fn drop(&mut self) {
        WATCHERS.fetch_sub(1, Relaxed);
    }
}

/// Counts a write that has no context, and no key of its own.
pub(super) fn count_write() {
    counter().fetch_add(1, Relaxed);
}

fn counter() -> &'static AtomicUsize {
    let mut number = RuntimeNumber(0);
    if let Ok(runtime) = Handle::try_current() {
        runtime.id().hash(&mut number);
    }
    &COUNTERS[number.0 as usize % COUNTERS.len()]
}

/// Reads a runtime's id. Ids are consecutive, so they share a counter less often than their hashes
/// would.
struct RuntimeNumber(u64);

impl Hasher for RuntimeNumber {
    fn write(&mut self, bytes: &[u8]) {
        self.0 ^= bytes.first_chunk().map_or(0, |&number| u64::from_ne_bytes(number));
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
