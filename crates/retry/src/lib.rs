//! Retries what is both transient and safe to repeat, inside the deadline and the budget, and
//! reports truthfully what became of the call.
//!
//! ```
//! use std::io::{self, ErrorKind};
//! use tower::{Layer, ServiceExt, service_fn};
//! use tower_steady_core::{Outcome, Verdict};
//! use tower_steady_retry::{Cloned, RetryLayer};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let down = service_fn(async |_: u64| Err::<(), _>(io::Error::from(ErrorKind::ConnectionRefused)));
//! let adapter = Cloned::new().classifier(|result| {
//!     let refused = result.err()?.find::<io::Error>()?.kind() == ErrorKind::ConnectionRefused;
//!     refused.then_some(Verdict::not_sent().transient())
//! });
//!
//! let report = RetryLayer::new(adapter).layer(down).oneshot(7).await.unwrap_err().report();
//! assert_eq!((report.outcome, report.attempts), (Outcome::NotSent, 3));
//! # }
//! ```

mod adapter;
mod attempt;
mod backoff;
mod balancer;
mod call;
mod cloned;
mod decision;
mod driver;
mod fallback;
mod hedge;
mod layer;
mod logging;
mod policy;
mod rate_limit;
mod service;
mod stream;
mod trace;

pub use adapter::{Attempt, Judge, Judgement, Replay, RequestInfo, RequestProgress};
pub use backoff::{Backoff, Jitter};
pub use balancer::{Balancer, Lease, NextEndpoint};
pub use cloned::{Cloned, Finish};
pub use hedge::Hedge;
pub use layer::RetryLayer;
pub use policy::RetryPolicy;
pub use rate_limit::{RateLimit, RateLimitKey, RateLimited};
pub use service::{CloneService, ResponseFuture, RetryService};
pub use stream::StreamCompletion;
pub use tower_steady_core::{
    budget::{Signal, Timestamp},
    internal::{RecordedReply, RequestSummary},
};

/// What the other tower-steady crates use. **This module has no stable API.**
pub mod internal {
    pub use crate::service::start_call;
}
