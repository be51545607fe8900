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
mod shared;
mod tally;
mod timer;

use std::{
    cell::Cell,
    mem,
    sync::{Mutex, MutexGuard, PoisonError},
    thread::LocalKey,
};

pub use allowance::{Allowance, Balance};
pub use budget::{Admission, Ask, Permit, RetryBudget, Signal};
pub use deadline::{Deadline, later};
pub use frame::{Below, Child, Enclosure, Frame, next_key};
pub use shared::Shared;
pub use tally::Tally;
pub use timer::Timer;

/// Locks `mutex` even after a panic elsewhere; no state here is left half-written by one.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lends `value` to `slot` while `work` runs, and takes back what is left, even on a panic.
#[inline]
fn lend<T: Default, R>(
    slot: &'static LocalKey<Cell<T>>,
    value: &mut T,
    work: impl FnOnce() -> R,
) -> R {
    struct Loan<'a, T: Default> {
        slot: &'a Cell<T>,
        lender: &'a mut T,
        outer: T,
    }
    impl<T: Default> Drop for Loan<'_, T> {
        #[inline]
        fn drop(&mut self) {
            *self.lender = self.slot.replace(mem::take(&mut self.outer));
        }
    }
    slot.with(|slot| {
        let _loan = Loan { outer: slot.replace(mem::take(value)), slot, lender: value };
        work()
    })
}
