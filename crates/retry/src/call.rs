//! The steps of one call: sending an attempt, judging it, asking for another, and finishing.

use std::{
    iter, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tower::{Service, load_shed::error::Overloaded};
use tower_steady_core::{
    BoxError, Effect, Error, Stop, TimedOut, Verdict,
    layer::{Deadline, Moment, Permit, Pooled, RetryBudget, Signal, carry},
};

use crate::{
    Judge, Replay, RetryPolicy, Sequel,
    course::Ended,
    flight::{Flight, Landing},
    launch::Launch,
    ledger::Ledger,
    origin::Origin,
};

pub(crate) struct Call<S, P: Replay<Req>, Req> {
    pub(crate) origin: Arc<Origin<S, P>>,
    pub(crate) saved: P::Saved,
    pub(crate) ledger: Pooled<Ledger>,
}

impl<S, P: Replay<Req>, Req> Drop for Call<S, P, Req> {
    #[inline]
    fn drop(&mut self) {
        if self.ledger.is_open {
            let budget = self.origin.budget(self.ledger.budgeted);
            self.ledger.close(&**budget, Some(Stop::Cancelled), false);
        }
    }
}

impl<S, P, Req> Call<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    #[inline(always)]
    pub(crate) fn begin(origin: Arc<Origin<S, P>>, budgeted: bool, request: Req) -> Self {
        let protocol = &origin.config.protocol;
        let (saved, safety) = protocol.save(request);
        let mut ledger = Ledger::new(safety, budgeted);
        if ledger.course.key().is_some_and(|key| !protocol.carries(&saved, key)) {
            ledger.course.keyed = None;
        }
        if protocol.is_resend(&saved) {
            ledger.course.doubt();
        }
        ledger.open(|| origin.budget(budgeted).name());
        Self { origin, saved, ledger }
    }

    #[inline]
    pub(crate) fn protocol(&self) -> &P {
        &self.origin.config.protocol
    }

    #[inline]
    pub(crate) fn policy(&self) -> &RetryPolicy {
        self.origin.config.policy_for(&self.saved)
    }

    #[inline]
    pub(crate) fn budget(&self) -> &Arc<dyn RetryBudget> {
        self.origin.budget(self.ledger.budgeted)
    }

    /// Tells the budget how an attempt ended.
    pub(crate) fn record(&self, permit: Option<Box<dyn Permit>>, signal: Signal) {
        self.ledger.record(&**self.budget(), permit, signal);
    }

    /// Hands one attempt to `service`, which is ready, unless the request was not kept whole.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        service: &mut S,
        now: Moment,
        permit: Option<Box<dyn Permit>>,
    ) -> Option<Flight<S::Future, P::Held>> {
        let (ledger, config) = (&mut *self.ledger, &*self.origin.config);
        let (attempt, until) = ledger.count_attempt(config.policy_for(&self.saved), now);
        let Ledger { plan, span, course, enclosure, .. } = ledger;
        (plan.sent_at, plan.until, plan.permit, plan.polled) = (now, until, permit, false);
        if span.is_on() {
            let attempt = || config.protocol.span(&self.saved, attempt.earlier);
            plan.span = span.attempt(course.key(), attempt);
        }
        let entered = plan.span.enter();
        let future = enclosure.enter(|| {
            Some(Flight::new(service.call(config.protocol.build(&mut self.saved, attempt)?)))
        });
        let (future, built) = carry(future, |future| {
            drop(entered);
            future.is_some()
        });
        if !built {
            ledger.uncount_attempt();
        }
        future
    }

    /// Drives the attempt whose plan is in the ledger, and leaves its verdict there.
    #[inline(always)]
    pub(crate) fn poll_flight(
        &mut self,
        mut flight: Pin<&mut Flight<S::Future, P::Held>>,
        cx: &mut Context<'_>,
        landing: &mut Landing<P::Held>,
    ) -> Poll<()> {
        loop {
            let (protocol, saved) = (&self.origin.config.protocol, &self.saved);
            let Ledger { plan, enclosure, course, watched, .. } = &mut *self.ledger;
            ready!(enclosure.enter(|| flight.as_mut().poll(
                cx,
                plan,
                || course.fixed_deadline().filter(|_| !*watched),
                |response| protocol.hold(saved, response),
                |held, cx| protocol.poll_read(held, cx),
                landing,
            )));
            match landing {
                Some(Ok(held)) => self.judge(protocol.classify(saved, Ok(held)), Some(held)),
                Some(Err(error)) => self.judge(self.classify_error(error), None),
                None => {
                    let Some(cause) = self.time_out() else { continue };
                    self.judge(Verdict::unknown().throttled(), None);
                    *landing = Some(Err(Error::new(cause)));
                }
            }
            return Poll::Ready(());
        }
    }

    #[inline(always)]
    fn judge(&mut self, verdict: Verdict, held: Option<&P::Held>) {
        let (ledger, protocol) = (&mut *self.ledger, &self.origin.config.protocol);
        ledger.flying -= 1;
        if ledger.plan.span.is_on() {
            let describe = |span: &_| held.is_some_and(|held| protocol.describe(held, span));
            ledger.plan.span.judged(verdict, describe);
        }
        ledger.plan.failure = (verdict.effect != Effect::Succeeded).then_some(verdict);
    }

    #[cold]
    fn classify_error(&self, error: &Error) -> Verdict {
        // A layer further in knows of attempts that no classifier can see in its last error.
        let wrapped = error.causes().filter_map(|cause| cause.downcast_ref::<Error>());
        let inner = iter::once(error).chain(wrapped).find(|error| error.has_report());
        if inner.is_none() && error.find::<Overloaded>().is_some() {
            return Verdict::not_sent();
        }
        let verdict = self.protocol().classify(&self.saved, Err(error));
        inner.map_or(verdict, |inner| verdict.heeding(&inner.report()))
    }

    /// Names the limit that a flight has reached, or gives it the rest of the deadline if its
    /// body has outgrown what is kept for another attempt.
    #[cold]
    fn time_out(&mut self) -> Option<TimedOut> {
        self.ledger.course.follow_idle_limit();
        match self.ledger.course.deadline {
            Some(deadline) if Deadline::has_expired() || Moment::now() >= deadline.at => {
                Some(deadline.timed_out())
            }
            Some(_) if !self.protocol().can_rebuild(&self.saved) => {
                self.ledger.plan.until = self.ledger.unwatched_deadline();
                None
            }
            _ => {
                let plan = &self.ledger.plan;
                Some(TimedOut::Attempt(plan.until.unwrap_or_else(Moment::now) - plan.sent_at))
            }
        }
    }

    /// Asks for a retry, if the rules allow one.
    #[cold]
    pub(crate) fn retry(&mut self, ended: &Ended) -> Result<Launch<S>, Stop> {
        let policy = self.origin.config.policy_for(&self.saved);
        let ask =
            self.ledger.course.next(policy, ended, Moment::now(), self.origin.config.draw())?;
        if !self.protocol().can_rebuild(&self.saved) {
            return Err(Stop::BodyNotReplayable);
        }
        self.ledger.tell_retrying(true);
        self.ledger.enclosure.rewind();
        Ok(self.ask(ask))
    }

    #[inline]
    fn is_replay(&self, held: &P::Held) -> bool {
        self.ledger.course.keyed.is_some() && self.protocol().is_replay(held)
    }

    /// Hands over a response whose verdict is still to come.
    pub(crate) fn leave_open(
        &mut self,
        held: P::Held,
        sent_at: Moment,
        permit: Option<Box<dyn Permit>>,
    ) -> P::Response {
        let (replayed, budget) = (self.is_replay(&held), self.budget().clone());
        let sequel = Sequel::new(mem::take(&mut self.ledger), budget, sent_at, permit, replayed);
        self.protocol().follow(&self.saved, held, sequel)
    }

    /// Whether the attempt just judged was the call's only one, and is the end of it.
    #[inline(always)]
    pub(crate) fn is_plain_success(&self, held: &P::Held) -> bool {
        self.ledger.plan.failure.is_none()
            && self.ledger.course.history.attempts == 1
            && !self.protocol().is_open(&self.saved, held)
    }

    /// Ends the call, whose only attempt succeeded.
    #[inline(always)]
    pub(crate) fn finish_at_once(&mut self, held: P::Held) -> P::Response {
        let (replayed, budget) = (self.is_replay(&held), self.origin.budget(self.ledger.budgeted));
        let report = self.ledger.close_at_once(&**budget, replayed);
        self.protocol().finish(held, report)
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    pub(crate) fn finish(
        &mut self,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        let replayed = result.as_ref().is_ok_and(|held| self.is_replay(held));
        let budget = self.origin.budget(self.ledger.budgeted);
        let report = self.ledger.close(&**budget, stop, replayed);
        match result {
            Ok(held) => Ok(self.protocol().finish(held, report)),
            Err(error) => Err(error.with_report(report)),
        }
    }
}
