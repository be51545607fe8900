//! One call's account: its course, and all who must hear of it. It does not depend on the
//! request's type, so its box is reused and the call's future stays small.

use std::thread::LocalKey;

use tower_steady_core::{
    Outcome, Report, Safety, Stop, Verdict,
    layer::{
        Child, Deadline, Enclosure, Moment, Permit, Pool, Pooled, Recycle, RetryBudget, Signal,
        handoff::{Keyed, Watch},
    },
};

use crate::{
    Attempt, RetryPolicy,
    course::{Course, Ended, History},
    flight::Plan,
    trace::Traced,
};

thread_local! {
    static SPARE: Pool<Ledger> = const { Pool::new(Vec::new()) };
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub(crate) course: Course,
    pub(crate) enclosure: Enclosure,
    pub(crate) span: Traced,
    /// Of the attempt that is being sent or polled.
    pub(crate) plan: Plan,
    /// Whether a budget layer outside gave the call its budget.
    pub(crate) budgeted: bool,
    child: Child,
    /// Attempts under way, which may apply if the call is cancelled.
    pub(crate) flying: u32,
    pub(crate) is_open: bool,
    /// Whether a deadline layer is timing this call, so that no timer is needed here.
    pub(crate) watched: bool,
    /// Whether the enclosing work has been told that this call is retrying.
    told_retrying: bool,
}

impl Ledger {
    /// Takes the deadline and key layers' offers.
    pub(crate) fn new(safety: Safety, budgeted: bool) -> Pooled<Self> {
        let mut pooled = Pooled::<Self>::default();
        let (ledger, watch) = (&mut *pooled, Watch::take());
        let course = &mut ledger.course;
        (course.safety, course.keyed, course.history) = (safety, Keyed::take(), History::default());
        course.started = watch.map_or_else(Moment::now, |watch| watch.now);
        course.deadline = Deadline::current();
        course.own_deadline = watch.is_some() && course.deadline.is_some_and(Deadline::is_own);
        (ledger.watched, ledger.budgeted) = (watch.is_some(), budgeted);
        (ledger.flying, ledger.told_retrying) = (0, false);
        (ledger.child, ledger.enclosure) = Child::begin();
        pooled
    }

    /// Tells the enclosing work of the call, once its key has been checked.
    #[inline]
    pub(crate) fn open<'a>(&mut self, dependency: impl FnOnce() -> Option<&'a str>) {
        self.is_open = true;
        if self.course.safety != Safety::Read {
            self.child.tell(|below| {
                below.writes += 1;
                below.unrepeatable += usize::from(!self.course.is_repeatable());
            });
        }
        self.span = Traced::call(dependency, self.course.key());
    }

    /// The deadline, if it falls to this layer to enforce it.
    #[inline]
    pub(crate) fn unwatched_deadline(&self) -> Option<Moment> {
        self.course.fixed_deadline().filter(|_| !self.watched)
    }

    /// Counts an attempt sent at `now`, and says when this layer must give up on it.
    #[inline]
    pub(crate) fn count_attempt(
        &mut self,
        policy: &RetryPolicy,
        now: Moment,
    ) -> (Attempt, Option<Moment>) {
        let earlier = self.course.history.attempts;
        self.course.history.attempts = earlier.saturating_add(1);
        self.flying += 1;
        let timeout = self.course.attempt_timeout(policy, now);
        let attempt =
            Attempt { earlier, sent_at: now, until: timeout.or(self.course.fixed_deadline()) };
        (attempt, timeout.or(self.unwatched_deadline()))
    }

    /// Takes back the count of an attempt that could not be built.
    #[inline]
    pub(crate) fn uncount_attempt(&mut self) {
        self.course.history.attempts -= 1;
        self.flying -= 1;
    }

    /// Tells the budget how an attempt ended. The first has no permit.
    pub(crate) fn record(
        &self,
        budget: &dyn RetryBudget,
        permit: Option<Box<dyn Permit>>,
        signal: Signal,
    ) {
        match permit {
            Some(permit) => permit.finish(signal),
            None => budget.record_call(self.course.started, signal),
        }
    }

    /// Takes in an attempt that did not succeed, and says what it means for health.
    pub(crate) fn absorb(
        &mut self,
        verdict: Verdict,
        sent_at: Moment,
        answered: bool,
    ) -> (Ended, Signal) {
        let ended = Ended { verdict, sent_at, answered, below: self.enclosure.below() };
        self.course.follow_idle_limit();
        let now = Moment::now();
        self.course.absorb(&ended, now);
        (ended, self.course.signal(&ended, now))
    }

    #[inline]
    pub(crate) fn tell_retrying(&mut self, retrying: bool) {
        if self.told_retrying != retrying {
            self.told_retrying = retrying;
            self.child
                .tell(|below| if retrying { below.retrying += 1 } else { below.retrying -= 1 });
        }
    }

    /// Records a first attempt's success and [closes](Self::close), in one step of the budget.
    #[inline(always)]
    pub(crate) fn close_at_once(&mut self, budget: &dyn RetryBudget, replayed: bool) -> Report {
        let report = || Report::new(Outcome::Succeeded, 1, None);
        self.is_open = false;
        if self.span.is_on() {
            self.span.finished(&report());
        }
        budget.record_success(self.course.started, replayed);
        report()
    }

    /// Ends the call. `stop` is `None` for a success.
    pub(crate) fn close(
        &mut self,
        budget: &dyn RetryBudget,
        stop: Option<Stop>,
        replayed: bool,
    ) -> Report {
        let report = match stop {
            None => Report::new(Outcome::Succeeded, self.course.history.attempts, None),
            Some(stop) => self.stopped(stop),
        };
        // Work that gave up on a call in the middle of its retries has still had them.
        if stop != Some(Stop::Cancelled) {
            self.tell_retrying(stop.is_some() && report.retries_spent());
        }
        self.is_open = false;
        self.span.finished(&report);
        budget.record_end(&report, replayed);
        report
    }

    #[cold]
    fn stopped(&mut self, stop: Stop) -> Report {
        // The call was dropped, or a hedge was.
        if self.flying > 0 {
            self.course.doubt();
        }
        let report = self.course.report(stop, self.enclosure.below());
        self.child.tell(|below| below.failures += 1);
        if self.course.safety != Safety::Read
            && matches!(report.outcome, Outcome::NotSent | Outcome::Failed)
        {
            self.child.tell(|below| {
                below.writes -= 1;
                below.unrepeatable -= usize::from(!self.course.is_repeatable());
            });
        }
        report
    }
}

impl Recycle for Ledger {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    #[inline]
    fn clear(&mut self) {
        self.course.keyed = None;
        self.plan.clear();
        (self.enclosure, self.child) = Default::default();
    }
}
