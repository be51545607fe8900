//! Timers and counters that the tower-steady crates share.
//!
//! **This crate has no stable API.** Any release may change it, and the other crates pin its exact
//! version. Depend on `tower-steady` instead.

mod allowance;
mod sync;
mod time;
mod timer;

pub use allowance::{Allowance, Balance};
pub use sync::{ShardedCounter, ShardedLatest, lock};
pub use time::{Activity, Deadline, DeadlineKind, TimedOut, Timestamp, later, usable_window};
pub use timer::Timer;
