use std::{fmt, ops::Deref, sync::Arc};

/// An `Arc` for values that every call's future holds.
///
/// When threads clone one `Arc` on every call, its count bounces between their caches and costs
/// more than the rest of the stack. A service that is called more than once therefore moves to a
/// count of its own.
pub struct Shared<T: ?Sized> {
    home: Arc<Home<T>>,
    lent: u8,
}

#[repr(align(128))]
struct Home<T: ?Sized>(Arc<T>);

impl<T: ?Sized> Shared<T> {
    /// Shares `value`.
    pub fn new(value: Arc<T>) -> Self {
        Self { home: Arc::new(Home(value)), lent: 0 }
    }

    /// A handle for one call.
    #[inline]
    pub fn lend(&mut self) -> Self {
        if self.lent < 2 {
            self.lent += 1;
            if self.lent == 2 {
                self.home = Arc::new(Home(self.to_arc()));
            }
        }
        self.clone()
    }

    /// The `Arc` that all handles share.
    pub fn to_arc(&self) -> Arc<T> {
        self.home.0.clone()
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self { home: self.home.clone(), lent: 0 }
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.home.0
    }
}

impl<T: ?Sized + fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
