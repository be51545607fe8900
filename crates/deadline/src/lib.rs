//! One deadline for a whole call: the wait for readiness, every attempt and backoff, and (through
//! a [`Cover`]) the response's body.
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

pub use cover::{Cover, CoverResponse, Plain};
pub use future::ResponseFuture;
pub use limits::{Expiry, IdleLimit, Terms};
pub use readiness::ReadinessWait;
pub use service::{DeadlineLayer, DeadlineService};
