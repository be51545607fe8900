//! The words that every tower-steady crate shares.
//!
//! An *operation* is one intent, named by an [`IdempotencyKey`]. A *call* is one trip through a
//! client stack, and an *attempt* is one send. Each attempt gets a [`Verdict`]; the call gets an
//! [`Outcome`], inside a [`Report`]. A [`Context`] carries a deadline and child keys from a
//! handler to the calls that it makes.

mod context;
mod error;
mod key;
pub mod layer;
mod outcome;
mod verdict;

pub use context::{ChildEffects, Context, Scoped, spawn, spawn_blocking};
pub use error::{BoxError, ConfigError, Error, TimedOut};
pub use key::{IdempotencyKey, InvalidKey, OperationId};
pub use outcome::{Outcome, Report, Reported, Stop, with_report};
pub use verdict::{Advice, Effect, Safety, Verdict};
