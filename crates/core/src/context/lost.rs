//! Noticing writes that have lost their context, as across a bare `spawn`.
//!
//! Nothing says which work such a write belongs to, so all work on its runtime must assume that
//! it is theirs.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    panic::Location,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::runtime::Handle;
use tower_steady_internal::lock;

/// How many operations are watching for writes with no context. While this is zero, a call reads it
/// and does no more.
pub(super) static WATCHERS: AtomicUsize = AtomicUsize::new(0);
/// The count of writes with no context, for each runtime. If two runtimes share a counter, more
/// operations are put in doubt, and none is missed.
static COUNTERS: [AtomicUsize; 1024] = [const { AtomicUsize::new(0) }; _];
/// For each counter, the latest write that it counted.
static LATEST: Mutex<BTreeMap<usize, LostWrite>> = Mutex::new(BTreeMap::new());

/// A write that had no context, and no key of its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LostWrite {
    /// The name of its dependency.
    pub dependency: Option<String>,
    /// The line that sent it, if its client can tell.
    pub sent_from: Option<&'static Location<'static>>,
}

/// Watches this runtime for writes that have no context, and no key of their own.
#[derive(Debug)]
pub struct LostWrites {
    counter: usize,
    before: usize,
}

impl LostWrites {
    /// Starts watching.
    pub fn watch() -> Self {
        WATCHERS.fetch_add(1, Relaxed);
        let counter = counter();
        Self { counter, before: COUNTERS[counter].load(Relaxed) }
    }

    /// The latest that has begun since, if any has.
    pub fn latest(&self) -> Option<LostWrite> {
        let has_any = COUNTERS[self.counter].load(Relaxed) != self.before;
        has_any.then(|| lock(&LATEST)[&self.counter].clone())
    }
}

impl Drop for LostWrites {
    fn drop(&mut self) {
        WATCHERS.fetch_sub(1, Relaxed);
    }
}

#[cold]
pub(super) fn count(write: LostWrite) {
    let (counter, mut latest) = (counter(), lock(&LATEST));
    latest.insert(counter, write);
    COUNTERS[counter].fetch_add(1, Relaxed);
}

/// The number of this runtime's counter.
fn counter() -> usize {
    let mut number = RuntimeNumber(0);
    if let Ok(runtime) = Handle::try_current() {
        runtime.id().hash(&mut number);
    }
    number.0 as usize % COUNTERS.len()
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
