//! A retry budget for one dependency: retries ride out a restart, and never feed an overload.
//!
//! A [`BudgetLayer`] goes outside a retry layer, which then asks its [`Budget`] before each retry.
//! Two things answer.
//!
//! - The *allowance* says how many retries may go: in any ten seconds, 20% of calls plus 10.
//! - The *gate* says when, from the dependency's [`Health`]. Retries wait out a short outage and
//!   are then released at the pace of real traffic. They are refused in a long outage or an
//!   overload.
//!
//! First attempts go unless the dependency has a standing queue, which engages the
//! [limit](BudgetBuilder::adaptive_limit), or the [breaker](BudgetBuilder::breaker) is open. In an incident, a
//! [`Dial`] turns retries down or off, and a [`Snapshot`] shows what the budget sees.
//!
//! # The gate
//!
//! - Failing ends when the share of failures falls from about 42% to 37%. A quiet client takes three
//!   throttled or timed-out attempts in a row for overload. Twenty seconds with no attempt reset the
//!   health.
//! - A timeout is overload only if no attempt that was sent later has been answered. Otherwise it
//!   points to a bad replica or request. A caller's stalled upload does not count at all.
//! - A retry holds its room in the allowance from the start of its backoff. It waits until its call's
//!   last useful moment, and at most 10 s past the backoff. Under overload it waits only beside an
//!   attempt that may yet be answered.
//! - With no traffic, one waiter probes after 0.2 s, slowing to every 2 s. Each success releases two.
//! - A call that was never sent goes unless the dependency is down.
//! - Hedges never wait. They are refused unless the gate is open, and after eight with no success.
//!
//! # The limit on attempts
//!
//! It starts at 2, and grows while replies queue for under half of the time that a call can spare. A
//! slower reply cuts it by a fifth, and a timeout by half. Retries may fill three quarters of it, and
//! one refused call in 100 goes as a probe. It is lifted once it has refused nothing for twice a
//! call's time.

mod budget;
mod dial;
mod gate;
mod health;
#[cfg(test)]
mod interleavings;
mod layer;
mod limit;
mod log;
mod metrics;
mod release;
mod settings;
mod snapshot;
mod state;
mod unretried;
mod waiters;

pub use budget::{Budget, BudgetBuilder};
pub use dial::Dial;
pub use layer::{BudgetLayer, BudgetService, ResponseFuture};
pub use metrics::Totals;
pub use snapshot::{Health, Snapshot};
pub use state::{AtLimit, BreakerOpen};
pub use tower_steady_core::budget::{
    Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Signal, Timestamp,
};
