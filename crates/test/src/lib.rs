//! Rehearse the failures that make retries dangerous.
//!
//! - A [`Fault`] is one thing that can go wrong with one request. Any iterator of faults is a
//!   script: an array, `iter::repeat`, or [`seeded`]. Once it ends, requests pass untouched.
//! - [`Proxy`] plays a script on real sockets, [`Mock`] in place of an HTTP client, and
//!   [`FaultLayer`] on any tower service. All tell what they have [`Seen`].
//! - [`check_idempotency`] tests an endpoint of your own, and names what it gets wrong.
//! - [`serve`] puts a tower service on a loopback port.
//! - `rehearsal`, behind the feature of that name, crashes a handler or a task of your own at every
//!   call, and reports each effect that was doubled, lost or left unlisted.
//! - `conformance`, behind the feature of that name, checks a dedupe store of your own.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod check;
#[cfg(feature = "conformance")]
pub mod conformance;
mod fault;
mod layer;
mod mock;
mod proxy;
#[cfg(feature = "rehearsal")]
pub mod rehearsal;
mod script;
mod server;

pub use check::{Failures, Point, Probe, check_idempotency};
pub use fault::{Fault, Injected, Reply, seeded};
pub use layer::{FaultLayer, FaultService};
pub use mock::Mock;
pub use proxy::Proxy;
pub use script::Seen;
pub use server::{Server, serve};
