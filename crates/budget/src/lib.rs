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
//! Attempts are judged in the order that they were sent, by their mean latency with each answer
//! weighted by its own, so that quick replies hide no queue. The *spare* time is what a deadline
//! leaves beyond the dependency's usual latency.
//!
//! - It engages once answers use 40% of the spare time, on either of two signs. Latency has kept
//!   climbing while throughput has not, and more attempts are in flight than the dependency answers
//!   in a deadline. Or such late answers have become unusually common, and timeouts follow.
//! - Either way, the attempts in flight must be 85% of the latest ones, or 85% of a usual deadline's
//!   traffic. So a route that slows or hangs beside healthy ones engages nothing.
//! - It starts from the throughput that was seen, and is steered to keep answers at that 40%. While
//!   the queue is longer than the deadline, 12% of it is in force. Retries may fill three
//!   quarters of it.
//! - It must help. If it falls to a fifth of its start, or latency or timeouts stay high for 7
//!   deadlines, it lifts, and the way that the dependency now answers counts as usual.
//! - It lifts when no attempt sent for 3 deadlines has shown a queue. If the queue then comes
//!   back, so does the limit, and it waits 5 deadlines before it lifts again.
//!
//! Following attempts takes the budget's lock twice a call. A client that gets 1,000 answers in a
//! deadline, each within a 32nd of it, takes no lock.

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
