//! The words that every tower-steady crate shares.
//!
//! An *operation* is one intent, named by an [`IdempotencyKey`]. A *call* is one trip through a
//! client stack, and an *attempt* is one send. Each attempt gets a [`Verdict`]; the call gets an
//! [`Outcome`], inside a [`Report`]. A [`Context`] carries a deadline and child keys from a
//! handler to the calls that it makes.

pub mod budget;
mod context;
mod error;
pub mod internal;
mod key;
mod outcome;
mod settings;
mod verdict;

pub use context::{ChildEffects, Context, Scoped, spawn, spawn_blocking};
pub use error::{BoxError, ConfigError, Error};
pub use key::{IdempotencyKey, InvalidKey, OperationId};
pub use outcome::{Outcome, Report, Reported, Stop, with_report};
pub use tower_steady_internal::TimedOut;
pub use verdict::{Advice, Effect, Safety, Verdict};
