//! How the retry layer asks where each attempt should go.

use std::{
    any::Any,
    fmt::Debug,
    task::{Context, Poll},
    time::Duration,
};

use tower_steady_core::{
    BoxError, Effect,
    budget::{Signal, Timestamp},
};

/// Chooses among a dependency's replicas. `Endpoints` is the one that tower-steady provides.
///
/// An endpoint can be of any type. The adapter gets it in [`Attempt::endpoint`](crate::Attempt).
pub trait Balancer: Debug + Send + Sync + 'static {
    /// Holds an attempt back while the list is known to be out of date.
    fn poll_ready(&self, _cx: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// Chooses the endpoint of an attempt that is sent `now`, whose call has `tried` some already.
    /// `can_retry` says that the call would survive a failure or a stall there.
    ///
    /// # Errors
    ///
    /// If there is no endpoint. The attempt is not sent.
    fn choose(
        &self,
        tried: &[&dyn Any],
        can_retry: bool,
        now: Timestamp,
    ) -> Result<Box<dyn Lease>, BoxError>;

    /// Where a call that has `tried` these would go next.
    fn next_after(&self, tried: &[&dyn Any]) -> NextEndpoint;
}

/// Where a call's next attempt would go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NextEndpoint {
    /// To an endpoint that the call has tried.
    #[default]
    Tried,
    /// To one that it has not.
    Untried,
    /// From the main endpoints to a backup. A wait that a main endpoint asked for does not apply
    /// there.
    Backup,
}

/// One attempt's use of an endpoint.
pub trait Lease: Debug + Send + Sync {
    /// Where the attempt goes.
    fn endpoint(&self) -> &dyn Any;

    /// If the attempt probes an endpoint that has been failing, how long its call should wait
    /// before it also tries another.
    fn probe_timeout(&self) -> Option<Duration>;

    /// Called when the attempt has timed out, though it keeps running. Returns the same as
    /// [`end`](Self::end).
    fn overdue(&mut self) -> bool;

    /// Called when a successful response has begun, and its body is still to come.
    fn head_arrived(&mut self) {}

    /// Called when the attempt is over, after waiting `latency` for the endpoint. Its `effect` is
    /// `NotSent` only if it never reached the endpoint. Returns whether a failure counts against
    /// the whole dependency, and not just this endpoint.
    fn end(&mut self, signal: Signal, effect: Effect, latency: Duration) -> bool;
}
