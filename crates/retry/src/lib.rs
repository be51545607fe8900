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
//! let protocol = Cloned::new().classifier(|result| {
//!     let refused = result.err()?.find::<io::Error>()?.kind() == ErrorKind::ConnectionRefused;
//!     refused.then_some(Verdict::not_sent().transient())
//! });
//!
//! let report = RetryLayer::new(protocol).layer(down).oneshot(7).await.unwrap_err().report();
//! assert_eq!((report.outcome, report.attempts), (Outcome::NotSent, 3));
//! # }
//! ```

mod backoff;
mod call;
mod cloned;
mod course;
mod fallback;
mod flight;
mod future;
mod hedge;
mod launch;
mod ledger;
mod origin;
mod policy;
mod protocol;
mod race;
mod sequel;
mod service;
mod trace;

pub use backoff::{Backoff, Jitter};
pub use cloned::Cloned;
pub use future::ResponseFuture;
pub use hedge::Hedge;
pub use policy::RetryPolicy;
pub use protocol::{Attempt, Judge, Replay};
#[doc(hidden)]
pub use sequel::Sequel;
pub use service::{RetryLayer, RetryService};
