//! For authors of layers and budgets: how the four layers work together.
//!
//! The retry layer drives a call by its [`CallSettings`]. A `Stack` passes those as an argument.
//! Stacked by hand, the deadline, key and budget layers each fill in a field on the way to it.

mod allowance;
mod budget;
mod pool;
mod settings;
mod sync;
mod time;
mod timer;

pub use allowance::{Allowance, Balance};
pub use budget::{Admission, AttemptEnd, BudgetHandle, PendingRetry, Permit, RetryBudget, Signal};
pub use pool::{Pool, Pooled, Reusable};
pub use settings::{AttachedKey, CallSettings, KeyField, Offer, Timing};
pub use sync::{PerThread, ShardedArc, ShardedCounter, ShardedLatest, lock};
pub use time::{Activity, Deadline, DeadlineKind, Timestamp, later};
pub use timer::Timer;

pub use crate::context::{
    call_log::{CallLog, LogEntry, LoggedWrite, OutboundWrite, PendingEntry, RequestSummary},
    lost::LostWrites,
    scope::{CallScope, ChildCall, EnteredScope, next_key},
};
