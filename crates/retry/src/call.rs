//! The steps of one call: sending an attempt, judging it, asking for another, and finishing.

use std::{
    iter, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tower::{Service, load_shed::error::Overloaded};
use tower_steady_core::{
    BoxError, Effect, Error, Stop, TimedOut, Verdict,
    layer::{Ask, Deadline, Moment, Permit, Pooled, Shared},
};

use crate::{
    Judge, Replay, RetryPolicy, Sequel,
    course::Ended,
    flight::{Flight, Plan},
    launch::Launch,
    ledger::Ledger,
    service::Config,
};

pub(crate) struct Call<S, P: Replay<Req>, Req> {
    /// A clone for later attempts. The first goes to the instance that was polled ready.
    pub(crate) service: S,
    pub(crate) config: Shared<Config<P>>,
    pub(crate) saved: P::Saved,
    pub(crate) ledger: Pooled<Ledger>,
}

/// An attempt that is over.
pub(crate) struct Judged<H> {
    pub(crate) result: Result<H, Error>,
    /// `None` for a success.
    pub(crate) failure: Option<Box<Verdict>>,
    pub(crate) sent_at: Moment,
    pub(crate) permit: Option<Box<dyn Permit>>,
}

impl<S, P, Req> Call<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>>,
{
    #[inline(always)]
    pub(crate) fn begin(service: S, config: Shared<Config<P>>, request: &mut P::Request) -> Self {
        let (saved, safety) = config.protocol.save(request);
        let ledger = Ledger::open(
            safety,
            |keyed| config.protocol.carries(&saved, &keyed.key),
            &config.fallback,
        );
        Self { service, config, saved, ledger }
    }

    #[inline]
    pub(crate) fn policy(&self) -> &RetryPolicy {
        self.config.policy_for(&self.saved)
    }

    /// Hands one attempt to the service that is ready: `first`, or else this call's own clone.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        first: Option<&mut S>,
        mut request: P::Request,
        now: Moment,
        permit: Option<Box<dyn Permit>>,
    ) -> Flight<S::Future, P::Held> {
        let (ledger, protocol) = (&mut *self.ledger, &self.config.protocol);
        let (attempt, until) = ledger.count_attempt(self.config.policy_for(&self.saved), now);
        protocol.stamp(&mut self.saved, &mut request, attempt);
        let mut plan = Pooled::<Plan>::default();
        (plan.sent_at, plan.until, plan.permit) = (now, until, permit);
        plan.span = ledger
            .span
            .attempt(ledger.course.key(), || protocol.span(&self.saved, attempt.earlier));
        let service = first.unwrap_or(&mut self.service);
        let future = plan.span.enter(|| ledger.enclosure.enter(|| service.call(request)));
        Flight::new(future, plan)
    }

    #[inline(always)]
    pub(crate) fn poll_flight(
        &mut self,
        mut flight: Pin<&mut Flight<S::Future, P::Held>>,
        cx: &mut Context<'_>,
    ) -> Poll<Judged<P::Held>> {
        let (result, verdict) = loop {
            let (protocol, saved) = (&self.config.protocol, &self.saved);
            let landing = ready!(self.ledger.enclosure.enter(|| flight.as_mut().poll(
                cx,
                Deadline::has_expired,
                |response| protocol.hold(saved, response),
                |held, cx| protocol.poll_read(held, cx),
            )));
            if let Some(result) = landing {
                let verdict = match &result {
                    Ok(held) => protocol.classify(saved, Ok(held)),
                    Err(error) => self.classify_error(error),
                };
                break (result, verdict);
            } else if let Some(cause) = self.time_out(flight.as_mut().plan()) {
                break (Err(Error::new(cause)), Verdict::unknown().throttled());
            }
        };
        self.ledger.flying -= 1;
        let plan = flight.plan();
        plan.span.judged(&verdict, |span| {
            result.as_ref().is_ok_and(|held| self.config.protocol.describe(held, span))
        });
        let failure = (verdict.effect != Effect::Succeeded).then(|| Box::new(verdict));
        Poll::Ready(Judged { result, failure, sent_at: plan.sent_at, permit: plan.permit.take() })
    }

    #[cold]
    fn classify_error(&self, error: &Error) -> Verdict {
        // A layer further in knows of attempts that no classifier can see in its last error.
        let wrapped = error.causes().filter_map(|cause| cause.downcast_ref::<Error>());
        let inner = iter::once(error).chain(wrapped).find(|error| error.has_report());
        if inner.is_none() && error.find::<Overloaded>().is_some() {
            return Verdict::not_sent();
        }
        let verdict = self.config.protocol.classify(&self.saved, Err(error));
        inner.map_or(verdict, |inner| verdict.heeding(&inner.report()))
    }

    /// Names the limit that a flight has reached, or gives it the rest of the deadline if its
    /// body has outgrown what is kept for another attempt.
    #[cold]
    fn time_out(&mut self, plan: &mut Plan) -> Option<TimedOut> {
        self.ledger.course.follow_idle_limit();
        match self.ledger.course.deadline {
            Some(deadline) if Deadline::has_expired() || Moment::now() >= deadline.at => {
                Some(deadline.timed_out())
            }
            Some(_) if !self.config.protocol.can_rebuild(&self.saved) => {
                plan.until = self.ledger.unwatched_deadline();
                None
            }
            _ => Some(TimedOut::Attempt(plan.until.unwrap_or_else(Moment::now) - plan.sent_at)),
        }
    }

    /// Asks for a retry, if the rules allow one.
    #[cold]
    pub(crate) fn retry(&mut self, ended: &Ended) -> Result<Launch, Stop> {
        let policy = self.config.policy_for(&self.saved);
        let ask = self.ledger.course.next(policy, ended, Moment::now(), self.config.draw())?;
        if !self.config.protocol.can_rebuild(&self.saved) {
            return Err(Stop::BodyNotReplayable);
        }
        self.ledger.tell_retrying(true);
        self.ledger.enclosure.rewind();
        Ok(self.ask(ask))
    }

    pub(crate) fn ask(&self, ask: Ask) -> Launch {
        Launch::new(self.ledger.budget().admit(ask), ask.not_after.into())
    }

    #[inline]
    fn is_replay(&self, held: &P::Held) -> bool {
        self.ledger.course.keyed.is_some() && self.config.protocol.is_replay(held)
    }

    /// Hands over a response whose verdict is still to come.
    pub(crate) fn leave_open(
        &mut self,
        held: P::Held,
        sent_at: Moment,
        permit: Option<Box<dyn Permit>>,
    ) -> P::Response {
        let replayed = self.is_replay(&held);
        let sequel = Sequel::new(mem::take(&mut self.ledger), sent_at, permit, replayed);
        self.config.protocol.follow(&self.saved, held, sequel)
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    #[inline(always)]
    pub(crate) fn finish(
        &mut self,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        let replayed = result.as_ref().is_ok_and(|held| self.is_replay(held));
        let report = self.ledger.close(stop, replayed);
        match result {
            Ok(held) => Ok(self.config.protocol.finish(held, report)),
            Err(error) => Err(error.with_report(report)),
        }
    }
}
