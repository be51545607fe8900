//! The [`Outbox`]: entries that commit with a transaction, and are delivered after it.

pub use tower_steady_dedupe::outbox::*;
#[cfg(feature = "http")]
pub use tower_steady_server::outbox::effect_of;
