//! Counting a call that has no retry layer to do so.

use std::sync::Arc;

use tower_steady_core::{
    Error, Outcome, Report, Stop,
    budget::{AttemptEnd, Permit, RetryBudget, Signal},
    internal::{CallScope, CallSettings},
};
use tower_steady_internal::{Deadline, DeadlineKind, Timestamp};

/// A call of one attempt. Dropping it unfinished counts it as timed out or cancelled.
#[derive(Debug)]
pub(crate) struct UnretriedCall {
    budget: Arc<dyn RetryBudget>,
    permit: Option<Permit>,
    started: Timestamp,
    deadline: Option<Deadline>,
}

impl UnretriedCall {
    #[inline]
    pub(crate) fn new(budget: Arc<dyn RetryBudget>, permit: Option<Permit>) -> Self {
        let (started, deadline) = match CallSettings::provided_timing() {
            Some(timing) => (timing.started, Some(timing.deadline)),
            None => (Timestamp::now(), CallScope::current().deadline()),
        };
        Self { budget, permit, started, deadline }
    }

    #[inline]
    pub(crate) fn succeeded(&mut self) {
        self.end(Signal::Healthy, &Report::PLAIN_SUCCESS);
    }

    pub(crate) fn failed(&mut self, error: &Error) {
        let report = error.report();
        // A deadline layer inside may have refused it.
        let signal = if report.attempts == 0 { Signal::Neutral } else { Signal::Failed };
        self.end(signal, &report);
    }

    #[inline]
    fn end(&mut self, signal: Signal, report: &Report) {
        if let Some(permit) = self.permit.take() {
            self.budget
                .attempt_ended(permit, &AttemptEnd::new(signal, self.started, self.deadline));
            self.budget.call_ended(report, Some(self.started), false);
        }
    }

    #[cold]
    fn dropped(&mut self) {
        let (signal, stop) = match self.deadline.filter(|it| Timestamp::now() >= it.at) {
            Some(passed) if passed.kind() == DeadlineKind::Caller => {
                (Signal::Neutral, Stop::Deadline)
            }
            Some(_) => (Signal::TimedOut, Stop::Deadline),
            None => (Signal::Neutral, Stop::Cancelled),
        };
        self.end(signal, &Report::new(Outcome::Unknown { key: None }, 1, Some(stop)));
    }
}

impl Drop for UnretriedCall {
    #[inline]
    fn drop(&mut self) {
        if self.permit.is_some() {
            self.dropped();
        }
    }
}
