//! HTTP and gRPC for tower-steady's client stack.
//!
//! [`Http`] adapts the four layers to HTTP, and a [`Stack`] is all four as one. Most programs use
//! this crate through `tower-steady`.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
mod client;
mod credentials;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod stack;
#[cfg(feature = "tonic")]
pub mod tonic;

pub use body::{Body, Buffered, Timed};
pub use client::{CallOptions, Classifier, Http, OutcomeExt, Preset, Reply, Route, Rules};
pub use credentials::{Authorized, AuthorizedFuture, Credentials};
pub use stack::{Reloadable, ResponseBody, Stack, Steady, SteadyFuture};
pub use tower_steady_wire::Problem;

/// The headers that carry keys, deadlines and outcomes between services.
pub mod headers {
    pub use tower_steady_wire::headers::{
        IDEMPOTENCY_KEY, IDEMPOTENT_REPLAYED, MalformedKey, REQUEST_OUTCOME, REQUEST_TIMEOUT_MS,
        RETRY_ATTEMPT, SHOULD_RETRY, key_value, read_key,
    };
}

/// What the other tower-steady crates use. **This module has no stable API.**
pub mod internal {
    pub use crate::client::{is_timeout, reported};
}
