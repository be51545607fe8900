//! Deduplication: each keyed request runs once, and its duplicates get the recorded reply.
//!
//! [`DedupeLayer`] wraps any HTTP service: an axum router, a tonic server, or one of your own
//! on hyper.

#[cfg(feature = "axum")]
mod axum;
mod binding;
mod classify;
mod content;
mod fingerprint;
mod inbox;
mod keyed;
mod keys;
mod layer;
mod messages;
mod operation;
mod proxying;
mod recorded;
mod redirect;
mod resolution;
mod respond;
mod service;
pub(crate) mod status;
mod stream;
mod transaction;

pub use crate::Scope;
pub use classify::NotApplied;
pub use inbox::EventId;
pub use keys::KeyRule;
pub use layer::DedupeLayer;
pub use operation::Operation;
pub use resolution::Resolution;
pub use service::{DedupeFuture, DedupeService};
pub use status::StatusRoute;
pub use transaction::{Tx, TxError};
