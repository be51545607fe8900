use std::{
    cell::RefCell,
    ops::{Deref, DerefMut},
    thread::LocalKey,
};

/// The most spare values that a thread keeps of one type.
const POOL_SIZE: usize = 1024;

/// A thread's spare values of one type.
pub type Pool<T> = RefCell<Vec<Box<T>>>;

#[inline(always)]
pub(super) fn take_spare<T>(pool: &'static LocalKey<Pool<T>>) -> Option<Box<T>> {
    pool.try_with(|pool| pool.borrow_mut().pop()).ok()?
}

/// Drops `value` instead if the pool is full, or if the thread is ending and has none.
#[inline(always)]
pub(super) fn keep_spare<T>(pool: &'static LocalKey<Pool<T>>, value: Box<T>) {
    let _ = pool.try_with(|pool| {
        let mut pool = pool.borrow_mut();
        if pool.len() < POOL_SIZE {
            pool.push(value);
        }
    });
}

/// A type whose boxes are reused, so that a call keeps it behind one word and allocates nothing.
pub trait Recycle: Default + 'static {
    /// Where spare ones are kept.
    const POOL: &'static LocalKey<Pool<Self>>;

    /// Lets go of what the last user put in, keeping any spare capacity.
    fn clear(&mut self);
}

/// A cleared `T`, which goes back to the thread's pool when dropped.
#[derive(Debug)]
pub struct Pooled<T: Recycle>(Option<Box<T>>);

impl<T: Recycle> Default for Pooled<T> {
    #[inline]
    fn default() -> Self {
        Self(Some(take_spare(T::POOL).unwrap_or_default()))
    }
}

impl<T: Recycle> Deref for Pooled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().expect("present until dropped")
    }
}

impl<T: Recycle> DerefMut for Pooled<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_deref_mut().expect("present until dropped")
    }
}

impl<T: Recycle> Drop for Pooled<T> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut value) = self.0.take() else { return };
        value.clear();
        keep_spare(T::POOL, value);
    }
}
