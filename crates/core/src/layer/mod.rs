//! How the layers work together. It is public only for the other tower-steady crates.
//!
//! Only HTTP requests have extensions, so the layers talk through thread-local values that are
//! set for the length of a `call` or a `poll`. Where such a value does not arrive, as behind a
//! `Buffer`, each layer falls back on its most careful behaviour.

mod allowance;
mod budget;
mod deadline;
mod frame;
pub mod handoff;
mod moment;
mod pooled;
mod slot;
mod tally;
mod timer;

use std::{
    mem::ManuallyDrop,
    sync::{Mutex, MutexGuard, PoisonError},
};

pub use allowance::{Allowance, Balance};
pub use budget::{Admission, Ask, Permit, RetryBudget, Signal};
pub use deadline::Deadline;
pub use frame::{Below, Child, Enclosure, Frame, next_key};
pub use moment::{Moment, later};
pub use pooled::{Pool, Pooled, Recycle};
pub use slot::Loan;
pub use tally::Tally;
pub use timer::Timer;

/// Locks `mutex` even after a panic elsewhere; no state here is left half-written by one.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Shows `value` to `work`, which is not expected to panic, and passes both results on.
///
/// A value that a panic would have to drop is kept in memory, and so is copied at each layer. For a
/// future or a response, those copies cost more than the layers' work. Here a panic leaks it.
#[inline(always)]
pub fn carry<T, R>(value: T, work: impl FnOnce(&T) -> R) -> (T, R) {
    let value = ManuallyDrop::new(value);
    let result = work(&value);
    (ManuallyDrop::into_inner(value), result)
}
