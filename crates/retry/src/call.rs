//! One call's facts, and those who hear of it: the budget, the enclosing work and the trace.

use std::sync::Arc;

use tower_steady_core::{
    Effect, IdempotencyKey, Report, Safety, Stop, TimedOut, Verdict,
    budget::{AttemptEnd, Permit, RetryBudget, Signal},
    internal::{CallScope, CallSettings, ChildCall, LogEntry},
};
use tower_steady_internal::{Activity, Deadline, Timestamp};

use crate::{
    adapter::RequestInfo,
    balancer::Lease,
    decision::{CallFacts, FailedAttempt},
    trace::OptionalSpan,
};

/// The part of a call that does not depend on its request's type. The default one is closed.
#[derive(Debug, Default)]
pub(crate) struct Call {
    /// All that the rules in `decision.rs` read.
    pub(crate) facts: CallFacts,
    /// The call's own scope, in which the effects of every attempt's own calls add up.
    pub(crate) scope: CallScope,
    pub(crate) span: OptionalSpan,
    /// The permit of an attempt that has yet to be sent.
    pub(crate) unused_permit: Option<Permit>,
    /// The leases of the attempts that have failed, which name the endpoints to avoid.
    pub(crate) ended_leases: Vec<Box<dyn Lease>>,
    /// The call's entry in its operation's call log.
    pub(crate) log_entry: Option<Box<dyn LogEntry>>,
    /// Whether the call log has replaced the request's own key.
    pub(crate) has_logged_key: bool,
    /// Whether the call log supplied a recorded success, so that no attempt was sent.
    pub(crate) has_logged_success: bool,
    /// Whether the last response came from the dependency's record of the key.
    pub(crate) is_replay: bool,
    /// The limit on the latest attempt's silence, if one is set beside a fixed deadline.
    pub(crate) silence: Option<Deadline>,
    /// When the call was opened, if that was in the same poll that first drives it. This saves a
    /// reading of the clock.
    pub(crate) opened_in_this_poll: Option<Timestamp>,
    upload: Option<Activity>,
    /// `None` once the call is closed.
    budget: Option<Arc<dyn RetryBudget>>,
    pub(crate) child: ChildCall,
}

/// What an attempt holds from when it is sent until its end is reported to the budget.
#[derive(Debug)]
pub(crate) struct SentAttempt {
    pub(crate) permit: Permit,
    pub(crate) at: Timestamp,
    pub(crate) lease: Option<Box<dyn Lease>>,
    pub(crate) span: OptionalSpan,
}

impl Call {
    /// Opens a call that is made in `scope`, whose deadline binds it too. It keeps to the
    /// `fallback` budget if the `settings` have none.
    #[inline]
    pub(crate) fn open(
        &mut self,
        request: &RequestInfo,
        settings: CallSettings,
        fallback: &Arc<dyn RetryBudget>,
        scope: CallScope,
    ) {
        let facts = &mut self.facts;
        facts.safety = request.safety;
        if let Some(key) = settings.key {
            (facts.key, facts.window) = (Some(key.key), key.window);
        }
        if request.is_resend {
            facts.record_doubt();
        }
        match settings.timing {
            Some(timing) => {
                (facts.started, facts.deadline) = (timing.started, Some(timing.deadline));
                (self.silence, self.upload) = (timing.silence, timing.upload);
                self.opened_in_this_poll = timing.is_awaited.then_some(timing.started);
            }
            None => facts.started = Timestamp::now(),
        }
        if let Some(inherited) = scope.deadline() {
            let own = facts.deadline.filter(|own| !own.is_idle());
            facts.deadline = Some(own.map_or(inherited, |own| own.soonest(Some(inherited))));
        }
        let (budget, permit) = settings.budget.unwrap_or_else(|| (fallback.clone(), None));
        if facts.safety == Safety::Write {
            let is_own = |key| request.key_may_be_used.unwrap_or_else(|| !looks_random(key));
            scope.count_if_lost(budget.name(), || {
                facts.window.and(facts.key.as_ref()).is_some_and(is_own)
            });
        }
        self.scope = scope;
        self.scope.add_deadline(facts.deadline);
        self.child =
            self.scope.begin_call(facts.safety, request.is_harmless, || facts.is_repeatable());
        self.span = OptionalSpan::call(|| budget.name(), facts.key.as_ref());
        (self.budget, self.unused_permit) = (Some(budget), permit);
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.budget.is_some()
    }

    #[inline]
    pub(crate) fn budget(&self) -> &dyn RetryBudget {
        self.budget.as_deref().expect("the call is open")
    }

    /// The scope for work that is done for the call but is no part of an attempt, such as making a
    /// service ready.
    #[inline]
    pub(crate) fn scope_between_attempts(&self) -> CallScope {
        self.child.parent_scope(&self.scope)
    }

    /// The deadline, unless it is only an idle limit.
    #[inline]
    pub(crate) fn fixed_deadline(&self) -> Option<Timestamp> {
        self.facts.deadline.filter(|deadline| !deadline.is_idle()).map(|deadline| deadline.at)
    }

    /// The error for the deadline, if that had passed by `now`.
    #[inline]
    pub(crate) fn passed_deadline(&mut self, now: Timestamp) -> Option<TimedOut> {
        self.facts.deadline.as_mut()?.passed(now, self.upload.as_ref())
    }

    /// The error for the attempts in flight, if they had been silent too long by `now`.
    pub(crate) fn passed_silence(&mut self, now: Timestamp) -> Option<TimedOut> {
        self.silence.as_mut()?.passed(now, self.upload.as_ref())
    }

    /// Gives an attempt's permit back to the budget.
    #[inline]
    pub(crate) fn return_permit(&self, permit: Permit, signal: Signal, sent_at: Timestamp) {
        self.budget().attempt_ended(permit, &AttemptEnd::new(signal, sent_at, self.facts.deadline));
    }

    pub(crate) fn return_unused_permit(&mut self) {
        if let Some(permit) = self.unused_permit.take() {
            self.return_permit(permit, Signal::Neutral, Timestamp::now());
        }
    }

    /// Tells its endpoint and the budget that an attempt is over.
    #[inline]
    pub(crate) fn end_attempt(&mut self, mut attempt: SentAttempt, signal: Signal, effect: Effect) {
        // A failure at one endpoint counts against the whole dependency only if the balancer says
        // so.
        let end =
            |lease: &mut Box<dyn Lease>| lease.end(signal, effect, Timestamp::now() - attempt.at);
        let counts = attempt.lease.as_mut().is_none_or(end);
        self.ended_leases.extend(attempt.lease);
        let signal = if counts || signal == Signal::Healthy { signal } else { Signal::Neutral };
        self.return_permit(attempt.permit, signal, attempt.at);
    }

    /// Gives up an attempt, which may still apply.
    pub(crate) fn cancel_attempt(&mut self, attempt: SentAttempt) {
        self.facts.record_doubt();
        self.end_attempt(attempt, Signal::Neutral, Effect::Unknown);
    }

    /// Records an attempt that did not succeed, and returns what it says of the dependency's
    /// health.
    pub(crate) fn record_failure(
        &mut self,
        verdict: Verdict,
        sent_at: Timestamp,
        answered: bool,
    ) -> (FailedAttempt, Signal) {
        let (now, children) = (Timestamp::now(), self.scope.child_effects());
        let failed = FailedAttempt { verdict, sent_at, answered, children };
        if let Some(deadline) = &mut self.facts.deadline {
            deadline.follow(self.upload.as_ref());
        }
        self.facts.record_failure(&failed, now);
        (failed, self.facts.signal(&failed, now))
    }

    /// Tells the enclosing work whether this call is retrying.
    pub(crate) fn set_retrying(&mut self, retrying: bool) {
        self.child.set_retrying(retrying);
    }

    /// Ends the call. `stop` is `None` for a success.
    #[inline]
    pub(crate) fn close(&mut self, stop: Option<Stop>) -> Report {
        let report = match stop.filter(|_| !self.has_logged_success) {
            None => {
                self.child.set_retrying(false);
                self.facts.success_report()
            }
            Some(stop) => self.record_stop(stop),
        };
        if let Some(entry) = self.log_entry.take() {
            entry.end(&report.outcome);
        }
        self.span.close_call(&report);
        if let Some(budget) = self.budget.take() {
            report.announce(self.facts.safety);
            let replayed = self.is_replay && self.facts.key.is_some();
            budget.call_ended(&report, Some(self.facts.started), replayed);
        }
        report
    }

    #[cold]
    fn record_stop(&mut self, stop: Stop) -> Report {
        let report = self.facts.report(stop, self.scope.child_effects());
        self.return_unused_permit();
        self.child.failed(&report.outcome);
        // A call that is dropped in the middle of its retries stays marked as retrying, so that its
        // work's caller is still told not to retry.
        if stop != Stop::Cancelled {
            self.child.set_retrying(report.retries_spent());
        }
        report
    }
}

/// Whether `key` has the form of a version 4 UUID, as a key made for one call does.
fn looks_random(key: &IdempotencyKey) -> bool {
    matches!(key.as_bytes(), text if text.len() == 36 && text[14] == b'4')
}
