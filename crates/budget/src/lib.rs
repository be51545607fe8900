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
pub use tower_steady_core::layer::{
    Admission, AttemptEnd, PendingRetry, Permit, RetryBudget, Signal, Timestamp,
};
