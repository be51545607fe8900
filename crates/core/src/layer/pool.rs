//! Boxes that a thread reuses.
//!
//! A call's state is a few hundred bytes. Inside its future it would be copied at every layer, and
//! in a new box it would be allocated for every call. Either costs more than the call's own work.

use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
    thread::LocalKey,
};

/// The most spare boxes of one type that a thread keeps.
const POOL_SIZE: usize = 1024;

/// A thread's spare boxes of one type.
pub type Pool<T> = RefCell<Vec<Box<T>>>;

/// A type whose boxes are reused.
pub trait Reusable: Default + 'static {
    /// Where spare ones are kept.
    const POOL: &'static LocalKey<Pool<Self>>;

    /// Lets go of what the last user put in.
    fn clear(&mut self);
}

/// A cleared `T`, which goes back to the thread's pool when dropped.
#[derive(Debug)]
pub struct Pooled<T: Reusable>(Option<Box<T>>);

impl<T: Reusable> Default for Pooled<T> {
    #[inline]
    fn default() -> Self {
        let spare = T::POOL.try_with(|pool| pool.borrow_mut().pop()).ok().flatten();
        Self(Some(spare.unwrap_or_default()))
    }
}

impl<T: Reusable> Deref for Pooled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().expect("present until dropped")
    }
}

impl<T: Reusable> DerefMut for Pooled<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_deref_mut().expect("present until dropped")
    }
}

impl<T: Reusable> Drop for Pooled<T> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut value) = self.0.take() else { return };
        value.clear();
        // A thread that is ending has no pool.
        _ = T::POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.len() < POOL_SIZE {
                pool.push(value);
            }
        });
    }
}
