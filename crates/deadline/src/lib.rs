//! One deadline for a whole call: the wait for readiness, every attempt and backoff, and (through
//! a [`ReadLimits`]) the response's body.
//!
//! ```
//! use std::{convert::Infallible, future::pending, time::Duration};
//! use tower::{Layer, ServiceExt, service_fn};
//! use tower_steady_deadline::DeadlineLayer;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let hangs = service_fn(|_: &str| pending::<Result<(), Infallible>>());
//! let service = DeadlineLayer::new(Duration::from_secs(5)).layer(hangs);
//!
//! let error = service.oneshot("charge").await.unwrap_err();
//! assert!(error.is_timeout() && error.outcome().is_unknown());
//! # }
//! ```

mod cover;
mod future;
mod limits;
mod readiness;
mod service;

pub use cover::{LimitResponse, Plain, ReadLimits};
pub use future::ResponseFuture;
pub use limits::{CallLimits, Expiry, IdleLimit};
pub use service::{DeadlineLayer, DeadlineService};

/// What the other tower-steady crates use. **This module has no stable API.**
pub mod internal {
    pub use crate::readiness::ReadinessWait;
}
