//! The [`Outbox`]: entries that commit with a transaction, and are delivered after it.
//!
//! The methods of [`Outbox`] state its limits, and the manual's page on the outbox its pace.
//!
//! Entries are rows of `steady_outbox`. On PostgreSQL a commit wakes every relay by `NOTIFY`, and
//! each relay has one more connection to listen on. On SQLite a commit wakes the relays that share
//! the outbox's store. A relay that hears nothing, as behind a transaction pooler, finds new entries
//! within 250 ms.

pub use tower_steady_outbox::{
    Backlog, BacklogStats, Delivery, Destination, EntryBuilder, Outbox, OutboxEntry, OutboxError,
    Relay, SetAsideReason, store,
};
#[cfg(feature = "http")]
pub use tower_steady_server::outbox::effect_of;
