//! The [`Outbox`]: entries that commit with a transaction, and are delivered after it.
//!
//! The methods of [`Outbox`] state its limits. Ordered entries from transactions that overlap may go
//! in either order, unless those lock a common row first.
//!
//! The pause between an entry's sends doubles from half a second to a minute. A relay makes 10
//! repeats a second, and two more for each that succeeds, so a backlog does not storm a dependency
//! that is down. A relay that is killed leaves the entries that it had begun in doubt until their
//! lease lapses.
//!
//! Entries are rows of `steady_outbox`. On PostgreSQL a commit wakes every relay by `NOTIFY`, and
//! each relay has one more connection to listen on. On SQLite a commit wakes the relays that share
//! the outbox's store. A relay that hears nothing, as behind a transaction pooler, finds new entries
//! within 250 ms.

pub use tower_steady_outbox::{
    Backlog, BacklogStats, Outbox, OutboxEntry, OutboxError, Relay, SetAsideReason, store,
};
#[cfg(feature = "http")]
pub use tower_steady_server::outbox::effect_of;
