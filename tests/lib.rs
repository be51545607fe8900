//! What the integration tests share.

pub mod libraries;
#[cfg(doctest)]
mod manual;
pub mod services;

/// A duration in milliseconds.
pub const fn ms(millis: u64) -> std::time::Duration {
    std::time::Duration::from_millis(millis)
}
