//! One call's state, and those who hear of it: the budget, the enclosing work and the trace.

use std::{
    mem,
    task::{Context, Poll},
    thread::LocalKey,
};

use tower_steady_core::{
    Outcome, Report, Safety, Stop, TimedOut, Verdict,
    layer::{
        Activity, AttemptEnd, BudgetHandle, CallScope, CallSettings, ChildCall, Deadline, LogEntry,
        Permit, Pool, Pooled, RetryBudget, Reusable, ShardedArc, Signal, Timer, Timestamp,
    },
};
use tower_steady_endpoints::{Endpoint, Lease};

use crate::{
    decision::{CallState, FailedAttempt, History},
    trace::OptionalSpan,
};

thread_local! {
    static POOL: Pool<Call> = const { Pool::new(Vec::new()) };
}

/// The part of a call that does not depend on its request's type. The default one is closed.
#[derive(Debug, Default)]
pub(crate) struct Call {
    pub(crate) state: CallState,
    /// Its own, in which the effects of every attempt's own calls add up.
    pub(crate) scope: CallScope,
    pub(crate) span: OptionalSpan,
    /// The first attempt, while it is in flight.
    pub(crate) first: Option<InFlight>,
    /// The first attempt's permit, if a budget layer has already taken it.
    pub(crate) first_permit: Option<Permit>,
    /// The endpoints that its attempts have gone to.
    pub(crate) tried: Vec<Endpoint>,
    /// Its entry in its operation's call log.
    pub(crate) log_entry: Option<Box<dyn LogEntry>>,
    pub(crate) timer: Timer,
    polled: bool,
    /// The limit on the latest attempt's silence, if one is set beside a fixed deadline.
    pub(crate) silence: Option<Deadline>,
    upload: Option<Activity>,
    /// `None` once the call is closed.
    budget: Option<BudgetHandle>,
    child: ChildCall,
}

/// An attempt under way.
#[derive(Debug)]
pub(crate) struct InFlight {
    pub(crate) permit: Permit,
    pub(crate) sent_at: Timestamp,
    /// When to ask for a retry, unless that has been done.
    pub(crate) overdue_at: Option<Timestamp>,
    /// When to stop waiting for it, if that is not the call's deadline.
    pub(crate) give_up_at: Option<Timestamp>,
    pub(crate) is_overdue: bool,
    pub(crate) lease: Option<Box<Lease>>,
    pub(crate) span: OptionalSpan,
    pub(crate) polled: bool,
}

impl InFlight {
    /// When it next needs the timer.
    #[inline]
    pub(crate) fn wake_at(&self) -> Option<Timestamp> {
        Timestamp::sooner(self.overdue_at, self.give_up_at)
    }
}

impl Reusable for Call {
    const POOL: &'static LocalKey<Pool<Self>> = &POOL;

    /// What holds nothing of the last call's is left for [`Call::new`] to set.
    #[inline]
    fn clear(&mut self) {
        self.tried.clear();
        self.timer.stop();
        self.scope = CallScope::default();
        self.child = ChildCall::default();
        self.upload = None;
        self.state.key = None;
        self.state.history = History::default();
    }
}

impl Call {
    /// A call with what it takes from `settings`, and with the `fallback` budget if they have none.
    #[inline]
    pub(crate) fn new(
        settings: &mut CallSettings,
        fallback: &ShardedArc<dyn RetryBudget>,
    ) -> Pooled<Self> {
        let mut pooled = Pooled::<Self>::default();
        let Self { state, silence, upload, budget, first_permit, .. } = &mut *pooled;
        match settings.timing.take() {
            Some(timing) => {
                (state.started, state.deadline) = (timing.started, Some(timing.deadline));
                (*silence, *upload) = (timing.silence, timing.upload);
            }
            None => (state.started, state.deadline, *silence) = (Timestamp::now(), None, None),
        }
        state.window = None;
        if let Some(attached) = &settings.key {
            (state.key, state.window) = (Some(attached.key.clone()), attached.window);
        }
        settings.key = None;
        let (handle, permit) = settings.budget.take().unwrap_or_else(|| (fallback.handle(), None));
        (*budget, *first_permit) = (Some(handle), permit);
        pooled.polled = settings.is_awaited;
        pooled
    }

    /// Joins the enclosing work, whose deadline binds it too, and starts the trace.
    #[inline]
    pub(crate) fn open(&mut self, safety: Safety, scope: CallScope) {
        let state = &mut self.state;
        state.safety = safety;
        if let Some(inherited) = scope.deadline() {
            let own = state.deadline.filter(|own| !own.is_idle());
            state.deadline = Some(own.map_or(inherited, |own| own.soonest(Some(inherited))));
        }
        self.scope = scope.with_deadline(state.deadline);
        self.child = self.scope.begin_call(safety, || state.is_repeatable());
        self.span = OptionalSpan::call(|| self.budget().name(), self.state.key.as_ref());
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.budget.is_some()
    }

    #[inline]
    pub(crate) fn budget(&self) -> &dyn RetryBudget {
        &***self.budget.as_ref().expect("polled after completion")
    }

    /// The time at its first poll. After that the clock is only read when the timer fires, so this
    /// is the distant past.
    #[inline]
    pub(crate) fn time_of_poll(&mut self) -> Timestamp {
        let is_needed = !mem::replace(&mut self.polled, true) && self.state.deadline.is_some();
        if is_needed { Timestamp::now() } else { Timestamp::default() }
    }

    /// The scope for work that is done for the call but is no part of an attempt, such as making a
    /// service ready.
    pub(crate) fn scope_between_attempts(&self) -> CallScope {
        self.child.parent_scope().with_deadline(self.scope.deadline())
    }

    /// The deadline, unless it is only an idle limit.
    #[inline]
    pub(crate) fn fixed_deadline(&self) -> Option<Timestamp> {
        self.state.deadline.filter(|deadline| !deadline.is_idle()).map(|deadline| deadline.at)
    }

    /// The soonest of the call's limits and its first attempt's.
    #[inline]
    pub(crate) fn first_limit(&self) -> Option<Timestamp> {
        let own =
            Timestamp::sooner(self.state.deadline.map(|it| it.at), self.silence.map(|it| it.at));
        Timestamp::sooner(own, self.first.as_ref().and_then(InFlight::wake_at))
    }

    /// Waits until `at`, if there is such a time, and then reads the clock.
    #[inline]
    pub(crate) fn poll_timer(
        &mut self,
        at: Option<Timestamp>,
        cx: &mut Context<'_>,
    ) -> Poll<Timestamp> {
        let Some(at) = at else { return Poll::Pending };
        self.timer.poll_until(at, cx).map(|()| Timestamp::now().max(at))
    }

    /// The error for the deadline, if that had passed by `now`.
    #[inline]
    pub(crate) fn passed_deadline(&mut self, now: Timestamp) -> Option<TimedOut> {
        self.state.deadline.as_mut()?.passed(now, self.upload.as_ref())
    }

    /// The error for the attempts in flight, if they had been silent too long by `now`.
    #[inline]
    pub(crate) fn passed_silence(&mut self, now: Timestamp) -> Option<TimedOut> {
        self.silence.as_mut()?.passed(now, self.upload.as_ref())
    }

    /// Gives an attempt's permit back to the budget.
    #[inline]
    pub(crate) fn return_permit(&self, permit: Permit, signal: Signal, sent_at: Timestamp) {
        self.budget().attempt_ended(permit, &AttemptEnd::new(signal, sent_at, self.state.deadline));
    }

    /// Tells its endpoint and the budget that an attempt is over. It was `refused` if it never
    /// arrived.
    #[inline]
    pub(crate) fn end_attempt(&self, attempt: InFlight, signal: Signal, refused: bool) {
        // The dependency is judged by the endpoints that are in use.
        let counts = attempt.lease.is_none_or(|lease| lease.end(signal, refused));
        let signal = if counts || signal == Signal::Healthy { signal } else { Signal::Neutral };
        self.return_permit(attempt.permit, signal, attempt.sent_at);
    }

    /// Gives up an attempt, which may still apply.
    pub(crate) fn cancel_attempt(&mut self, attempt: InFlight) {
        self.state.record_doubt();
        self.end_attempt(attempt, Signal::Neutral, false);
    }

    pub(crate) fn cancel_first(&mut self) {
        self.first.take().into_iter().for_each(|first| self.cancel_attempt(first));
    }

    /// Ends a call that was dropped.
    #[cold]
    pub(crate) fn cancel(&mut self) {
        self.cancel_first();
        self.close(Some(Stop::Cancelled), false);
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
        self.timer.stop();
        let report = match stop {
            None => {
                self.child.set_retrying(false);
                Report::new(Outcome::Succeeded, self.state.history.attempts, None)
            }
            Some(stop) => self.record_stop(stop),
        };
        if let Some(entry) = self.log_entry.take() {
            entry.end(&report.outcome);
        }
        if self.span.is_on() {
            self.span.close_call(&report);
        }
        if let Some(budget) = self.budget.take() {
            report.announce(self.state.safety);
            budget.call_ended(&report, Some(self.state.started), replayed);
        }
        report
    }

    #[cold]
    fn record_stop(&mut self, stop: Stop) -> Report {
        let report = self.state.report(stop, self.scope.child_effects());
        if let Some(unused) = self.first_permit.take() {
            self.return_permit(unused, Signal::Neutral, self.state.started);
        }
        self.child.failed(&report.outcome);
        // Work that gave up on a call in the middle of its retries has still had them.
        if stop != Stop::Cancelled {
            self.child.set_retrying(report.retries_spent());
        }
        report
    }
}
