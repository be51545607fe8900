//! Thread-local slots that hold a value for the length of a `call` or a `poll`.

/// A type with a slot of its own.
pub(super) trait Slot: Default {
    /// Puts `self` in the slot, and returns what was there.
    fn exchange(self) -> Self;

    /// Lends `self` to the slot while `work` runs, and takes back what is left, even on a panic.
    #[inline(always)]
    fn lend<R>(&mut self, work: impl FnOnce() -> R) -> R {
        /// While it lives, the lender's place holds what was in the slot before.
        struct Loan<'a, T: Slot>(&'a mut T);
        impl<T: Slot> Loan<'_, T> {
            #[inline(always)]
            fn swap(&mut self) {
                let outgoing = std::mem::take(self.0);
                // What this replaces is the empty default, so there is nothing to drop.
                std::mem::forget(std::mem::replace(self.0, outgoing.exchange()));
            }
        }
        impl<T: Slot> Drop for Loan<'_, T> {
            #[inline(always)]
            fn drop(&mut self) {
                self.swap();
            }
        }
        let mut loan = Loan(self);
        loan.swap();
        work()
    }
}

/// Gives a type a slot, which starts as `$empty`.
///
/// Every loan ends before its thread does, so the slot needs no destructor, and reaching it is a
/// plain load.
macro_rules! slot {
    ($type:ty = $empty:expr) => {
        const _: () = {
            use std::{cell::Cell, mem::ManuallyDrop};
            thread_local! {
                static SLOT: Cell<ManuallyDrop<$type>> = const { Cell::new(ManuallyDrop::new($empty)) };
            }
            impl $crate::layer::slot::Slot for $type {
                #[inline(always)]
                fn exchange(self) -> Self {
                    let value = ManuallyDrop::new(self);
                    ManuallyDrop::into_inner(SLOT.with(|slot| slot.replace(value)))
                }
            }
        };
    };
}
pub(super) use slot;

/// Reads a slot without changing it.
#[inline(always)]
pub(super) fn peek<T: Slot + Copy>() -> T {
    let value = T::default().exchange();
    value.exchange();
    value
}
