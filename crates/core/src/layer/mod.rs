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
#[inline(always)]
fn lend<T, R>(slot: &'static LocalKey<Cell<T>>, value: &mut T, work: impl FnOnce() -> R) -> R {
    struct Loan<'a, T: 'static>(&'static LocalKey<Cell<T>>, &'a mut T);
    impl<T> Loan<'_, T> {
        #[inline(always)]
        fn swap(&mut self) {
            self.0.with(|slot| slot.swap(Cell::from_mut(self.1)));
        }
    }
    impl<T> Drop for Loan<'_, T> {
        #[inline(always)]
        fn drop(&mut self) {
            self.swap();
        }
    }
    let mut loan = Loan(slot, value);
    loan.swap();
    work()
}
