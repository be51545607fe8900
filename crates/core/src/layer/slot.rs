//! Thread-local slots that hold a value for the length of a `call` or a `poll`.

use std::{
    marker::PhantomData,
    mem::{self, ManuallyDrop},
};

/// A type with a slot of its own. Each is one or two words, so that it moves in registers.
pub trait Slot: Default {
    /// Puts `self` in the slot, and returns what was there.
    fn exchange(self) -> Self;

    /// Shows `look` the value in the slot. It must not panic, or run code of a user's.
    #[inline(always)]
    fn with<R>(look: impl FnOnce(&mut Self) -> R) -> R {
        let mut value = ManuallyDrop::new(Self::default().exchange());
        let seen = look(&mut value);
        mem::forget(ManuallyDrop::into_inner(value).exchange());
        seen
    }
}

/// Keeps a value in its slot until it is ended, or dropped by a panic. It must not outlive the
/// `call` or `poll` that made it.
///
/// It is a guard, and not a function that takes a closure, because a request that passes through
/// a closure is copied on the way.
#[derive(Debug)]
#[must_use]
pub struct Loan<T: Slot> {
    outer: T,
    thread_bound: PhantomData<*const ()>,
}

impl<T: Slot> Loan<T> {
    /// Puts `value` in its slot.
    #[inline(always)]
    pub fn new(value: T) -> Self {
        Self { outer: value.exchange(), thread_bound: PhantomData }
    }

    /// Ends the loan, and returns what is left in the slot. Unlike a drop, this is always inlined.
    #[inline(always)]
    pub fn end(self) -> T {
        mem::take(&mut ManuallyDrop::new(self).outer).exchange()
    }
}

impl<T: Slot> Drop for Loan<T> {
    #[inline]
    fn drop(&mut self) {
        mem::take(&mut self.outer).exchange();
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
                static SLOT: Cell<ManuallyDrop<$type>> =
                    const { Cell::new(ManuallyDrop::new($empty)) };
            }
            impl $crate::layer::slot::Slot for $type {
                #[inline(always)]
                fn exchange(self) -> Self {
                    let value = ManuallyDrop::new(self);
                    // Unlike `with`, this is inlined across crates.
                    let old = SLOT.try_with(|slot| slot.replace(value));
                    ManuallyDrop::into_inner(old.expect("it has no destructor"))
                }
            }
        };
    };
}
pub(super) use slot;
