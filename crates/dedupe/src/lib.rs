//! Running an operation once.
//!
//! [`Dedupe`] holds every rule, and knows no protocol: given an [`Intent`] and the work that
//! carries it out, it runs the work, or replays what an earlier run recorded, or says why it can
//! do neither. A [`Store`] gives it a few atomic primitives. [`MemoryStore`] is here; SQLite,
//! PostgreSQL and Redis are in `tower-steady-store`. `tower-steady-once` runs messages and jobs
//! on this engine, `tower-steady-server` requests, and `tower-steady-outbox` a client's sends.

mod answer;
mod call_log;
mod engine;
mod failure;
mod fingerprint;
mod memory;
mod operation;
mod record;
mod resolution;
pub mod store;
mod typed;

pub use answer::{Answer, Ending, Finished, Intent, Ran, Status};
pub use call_log::{LoggedCall, StepError};
pub use engine::{Dedupe, ReceiveError, Unresolved};
pub use failure::Failure;
pub use fingerprint::{Fingerprint, Fingerprinter};
pub use memory::MemoryStore;
pub use operation::{Operation, Tx, TxError};
pub use record::{Record, RecordId, State};
pub use resolution::Resolution;
pub use store::{Listing, Store, StoreError, TransactionalStore};
pub use typed::Unreadable;
pub use uuid::Uuid;

/// What the crates that are built on the engine share with it. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::engine::{Backoff, Shielded, call_store};

    pub mod typed {
        pub use crate::typed::{decode, encode, or_omitted};
    }
}
