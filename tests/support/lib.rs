//! What the integration tests share.

#![allow(missing_docs, missing_debug_implementations, async_fn_in_trait, reason = "only for tests")]

pub mod client;
pub mod databases;
pub mod libraries;
#[cfg(doctest)]
mod manual;
pub mod mock;
pub mod process;
pub mod server;
pub use tower_steady_services as services;

/// A duration in milliseconds.
pub const fn ms(millis: u64) -> std::time::Duration {
    std::time::Duration::from_millis(millis)
}
