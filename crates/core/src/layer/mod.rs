//! How the layers work together. Programs that only use the layers need none of this.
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
mod shared;
mod slot;
mod tally;
mod timer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allowance::{Allowance, Balance};
pub use budget::{Admission, Ask, Permit, RetryBudget, Signal};
pub use deadline::Deadline;
pub use frame::{Below, Child, Enclosure, Frame, next_key};
pub use moment::{Moment, later};
pub use pooled::{Pool, Pooled, Recycle};
pub use shared::Shared;
pub use slot::Loan;
pub use tally::Tally;
pub use timer::Timer;

/// Locks `mutex` even after a panic elsewhere; no state here is left half-written by one.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
