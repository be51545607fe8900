//! One call's account: its course, and all who must hear of it. It does not depend on the
//! request's type, so its box is reused and the call's future stays small.

use std::{sync::Arc, thread::LocalKey};

use tower_steady_core::{
    Outcome, Report, Safety, Stop, Verdict,
    layer::{
        Child, Deadline, Enclosure, Moment, Permit, Pool, Pooled, Recycle, RetryBudget, Shared,
        Signal,
        handoff::{self, Keyed},
    },
};

use crate::{
    Attempt, RetryPolicy,
    course::{Course, Ended, History},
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
    budget: Option<Shared<dyn RetryBudget>>,
    child: Child,
    /// Attempts under way, which may apply if the call is cancelled.
    pub(crate) flying: u32,
    is_open: bool,
    /// Whether a deadline layer is timing this call, so that no timer is needed here.
    watched: bool,
    /// Whether the enclosing work has been told that this call is retrying.
    told_retrying: bool,
}

impl Ledger {
    /// Takes the outer layers' offers, and joins the enclosing work. `carries` checks the key.
    #[inline]
    pub(crate) fn open(
        safety: Safety,
        carries: impl FnOnce(&Keyed) -> bool,
        fallback: &Shared<dyn RetryBudget>,
    ) -> Pooled<Self> {
        let mut pooled = Pooled::<Self>::default();
        let (ledger, offers) = (&mut *pooled, handoff::take());
        let course = &mut ledger.course;
        course.safety = safety;
        course.keyed = offers.keyed;
        course.keyed.take_if(|keyed| !carries(keyed));
        course.started = offers.watch.map_or_else(Moment::now, |watch| watch.now);
        course.deadline = Deadline::current();
        course.own_deadline = offers.watch.is_some_and(|watch| watch.own_deadline);
        ledger.watched = offers.watch.is_some();
        ledger.budget = offers.budget.or_else(|| Some(fallback.clone()));
        ledger.is_open = true;
        (ledger.child, ledger.enclosure) = Child::begin();
        if safety != Safety::Read {
            ledger.child.tell(|below| {
                below.writes += 1;
                below.unrepeatable += usize::from(!course.is_repeatable());
            });
        }
        ledger.span = Traced::call(|| ledger.budget.as_ref()?.name(), course.key());
        pooled
    }

    pub(crate) fn budget(&self) -> Arc<dyn RetryBudget> {
        self.budget.as_ref().expect("set when the ledger was opened").to_arc()
    }

    #[inline]
    fn fixed_deadline(&self) -> Option<Moment> {
        self.course.deadline.filter(|deadline| !deadline.is_idle()).map(|deadline| deadline.at)
    }

    /// The deadline, if it falls to this layer to enforce it.
    #[inline]
    pub(crate) fn unwatched_deadline(&self) -> Option<Moment> {
        self.fixed_deadline().filter(|_| !self.watched)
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
        let attempt = Attempt { earlier, sent_at: now, until: timeout.or(self.fixed_deadline()) };
        (attempt, timeout.or(self.unwatched_deadline()))
    }

    /// Tells the budget how an attempt ended. The first has no permit.
    #[inline]
    pub(crate) fn record(&self, permit: Option<Box<dyn Permit>>, signal: Signal) {
        match (permit, &self.budget) {
            (Some(permit), _) => permit.finish(signal),
            (None, Some(budget)) => budget.record_call(self.course.started, signal),
            (None, None) => {}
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
        self.course.absorb(&ended);
        (ended, self.course.signal(&ended, Moment::now()))
    }

    #[inline]
    pub(crate) fn tell_retrying(&mut self, retrying: bool) {
        if self.told_retrying != retrying {
            self.told_retrying = retrying;
            self.child
                .tell(|below| if retrying { below.retrying += 1 } else { below.retrying -= 1 });
        }
    }

    /// Ends the call. `stop` is `None` for a success.
    #[inline]
    pub(crate) fn close(&mut self, stop: Option<Stop>, replayed: bool) -> Report {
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
        self.budget.iter().for_each(|budget| budget.record_end(&report, replayed));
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
        if self.is_open {
            self.close(Some(Stop::Cancelled), false);
        }
        (self.course.keyed, self.course.history) = (None, History::default());
        (self.enclosure, self.child, self.budget) = Default::default();
        (self.flying, self.told_retrying) = (0, false);
    }
}
