use std::{fmt::Debug, pin::Pin, sync::Arc};

use tokio::time::Instant;

use super::Moment;
use crate::{Report, Stop};

/// What an attempt says of the dependency's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    /// It answered: a success, or a refusal such as a 400.
    Healthy,
    /// A transient failure.
    Failed,
    /// It throttled the attempt, or let it time out.
    Throttled,
    /// Nothing: a permanent or local error, or a caller's short deadline.
    Neutral,
}

/// A request to send one more attempt.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ask {
    /// When the backoff ends. For a hedge, the present.
    pub not_before: Instant,
    /// The last moment at which the attempt would still be useful.
    pub not_after: Instant,
    /// No earlier attempt left this process, so this one adds no load.
    pub never_sent: bool,
    /// The server named a time to come back.
    pub invited: bool,
}

impl Ask {
    /// An ordinary retry, to be sent between these two moments.
    pub fn between(not_before: Instant, not_after: Instant) -> Self {
        Self { not_before, not_after, never_sent: false, invited: false }
    }
}

/// Resolves when a retry may be sent, or is refused. Dropping it gives back what it reserved.
pub type Admission = Pin<Box<dyn Future<Output = Result<Box<dyn Permit>, Stop>> + Send>>;

/// Decides whether and when a dependency's retries go.
pub trait RetryBudget: Debug + Send + Sync + 'static {
    /// Whether a first attempt may go. Only an open circuit breaker says no.
    fn admit_call(&self) -> bool {
        true
    }

    /// Counts a call that began at `started` and whose first attempt has just ended.
    fn record_call(&self, started: Moment, signal: Signal);

    /// Waits out the backoff and admits one retry. A hopeless one is refused at once.
    fn admit(self: Arc<Self>, ask: Ask) -> Admission;

    /// Counts a call that is over. `replayed` says that the dependency answered from its record.
    fn record_end(&self, _report: &Report, _replayed: bool) {}

    /// Counts a call that began at `started` and is over, its first attempt having succeeded.
    fn record_success(&self, started: Moment, replayed: bool) {
        self.record_call(started, Signal::Healthy);
        self.record_end(&Report::PLAIN_SUCCESS, replayed);
    }

    /// The dependency's name, for traces.
    fn name(&self) -> Option<&str> {
        None
    }
}

/// One admitted retry. Dropping it unfinished cancels it.
pub trait Permit: Send {
    /// Says how the retry ended.
    fn finish(self: Box<Self>, signal: Signal);
}

/// For budgets that do not follow a retry once it is admitted.
impl Permit for () {
    fn finish(self: Box<Self>, _: Signal) {}
}
