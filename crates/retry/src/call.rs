//! One call's state, and those who hear of it: the budget, the enclosing work and the trace.

use tower_steady_core::{
    Outcome, Report, Safety, Stop, TimedOut, Verdict,
    layer::{
        Activity, AttemptEnd, BudgetHandle, CallScope, ChildCall, Permit, RetryBudget, Signal,
        Timestamp, {AttachedKey, Timing},
    },
};

use crate::{
    decision::{CallState, FailedAttempt},
    trace::OptionalSpan,
};

/// The part of a call that does not depend on its request's type. The default one is closed.
#[derive(Debug, Default)]
pub(crate) struct Call {
    pub(crate) state: CallState,
    /// The first attempt's, in which the effects of every attempt's own calls add up.
    pub(crate) scope: CallScope,
    pub(crate) span: OptionalSpan,
    upload: Option<Activity>,
    /// `None` once the call is closed.
    budget: Option<BudgetHandle>,
    child: ChildCall,
}

impl Call {
    #[inline]
    pub(crate) fn open(
        safety: Safety,
        scope: CallScope,
        timing: Option<Timing>,
        key: Option<AttachedKey>,
        budget: BudgetHandle,
    ) -> Self {
        let (started, own, upload) = match timing {
            Some(timing) => (timing.started, Some(timing.deadline), timing.upload),
            None => (Timestamp::now(), None, None),
        };
        let deadline = match (own, scope.deadline()) {
            (Some(own), Some(inherited)) if !own.is_idle() => Some(own.soonest(Some(inherited))),
            (own, inherited) => inherited.or(own),
        };
        let (key, window) = key.map_or((None, None), |key| (Some(key.key), key.window));
        let state = CallState { safety, key, window, started, deadline, ..CallState::default() };
        let (child, scope) =
            scope.with_deadline(deadline).begin_call(safety, state.is_repeatable());
        let span = OptionalSpan::call(|| budget.name(), state.key.as_ref());
        Self { state, scope, span, upload, budget: Some(budget), child }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.budget.is_some()
    }

    #[inline]
    pub(crate) fn budget(&self) -> &dyn RetryBudget {
        &***self.budget.as_ref().expect("polled after completion")
    }

    /// The error for the deadline, if that had passed by `now`.
    #[inline]
    pub(crate) fn passed_deadline(&mut self, now: Timestamp) -> Option<TimedOut> {
        let deadline = self.state.deadline.as_mut().filter(|deadline| now >= deadline.at)?;
        deadline.follow(self.upload.as_ref());
        (now >= deadline.at).then(|| deadline.timed_out())
    }

    /// Gives an attempt's permit back to the budget.
    #[inline]
    pub(crate) fn return_permit(&self, permit: Permit, signal: Signal, sent_at: Timestamp) {
        self.budget().attempt_ended(permit, &AttemptEnd::new(signal, sent_at));
    }

    /// Takes in an attempt that did not succeed, and says what it means for health.
    pub(crate) fn record_failure(
        &mut self,
        verdict: Verdict,
        sent_at: Timestamp,
        answered: bool,
    ) -> (FailedAttempt, Signal) {
        let (now, children) = (Timestamp::now(), self.scope.child_effects());
        let failed = FailedAttempt { verdict, sent_at, answered, children };
        if let Some(deadline) = &mut self.state.deadline {
            deadline.follow(self.upload.as_ref());
        }
        self.state.record_failure(&failed, now);
        (failed, self.state.signal(&failed, now))
    }

    /// Tells the enclosing work whether this call is retrying.
    pub(crate) fn set_retrying(&mut self, retrying: bool) {
        self.child.set_retrying(retrying);
    }

    /// Ends the call. `stop` is `None` for a success.
    #[inline]
    pub(crate) fn close(&mut self, stop: Option<Stop>, replayed: bool) -> Report {
        let report = match stop {
            None => Report::new(Outcome::Succeeded, self.state.history.attempts, None),
            Some(stop) => self.state.report(stop, self.scope.child_effects()),
        };
        if stop.is_some() {
            self.child.failed(&report.outcome);
        }
        // Work that gave up on a call in the middle of its retries has still had them.
        if stop != Some(Stop::Cancelled) {
            self.child.set_retrying(stop.is_some() && report.retries_spent());
        }
        if self.span.is_on() {
            self.span.close_call(&report);
        }
        if let Some(budget) = self.budget.take() {
            budget.call_ended(&report, replayed);
        }
        report
    }
}
