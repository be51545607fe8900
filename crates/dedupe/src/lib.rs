//! Running an operation once.
//!
//! [`Dedupe`] holds every rule, and knows no protocol: given an [`Intent`] and the work that
//! carries it out, it runs the work, or replays what an earlier run recorded, or says why it can
//! do neither. A [`Store`] gives it a few atomic primitives. [`MemoryStore`] is here; SQLite,
//! PostgreSQL and Redis are in `tower-steady-store`.

mod answer;
mod call_log;
mod engine;
mod fingerprint;
pub mod journal;
mod memory;
pub mod once;
mod operation;
pub mod outbox;
mod record;
pub mod store;
mod typed;

pub use answer::{Answer, Ending, Finished, Intent, Ran, Status};
pub use call_log::LoggedCall;
pub use engine::{Dedupe, ReceiveError, Unresolved};
pub use fingerprint::{Fingerprint, Fingerprinter};
pub use memory::MemoryStore;
pub use operation::{Operation, Tx, TxError};
pub use record::{Record, RecordId, State};
pub use store::{Listing, Store, StoreError, TransactionalStore};
pub use typed::Unreadable;
pub use uuid::Uuid;
