//! The steps of one call: sending an attempt, judging it, asking for another, and finishing.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use tower::{Service, load_shed::error::Overloaded};
use tower_steady_core::{
    BoxError, Error, Outcome, Report, Safety, Stop, TimedOut, Verdict,
    layer::{
        Ask, Child, Deadline, Enclosure, Moment, Permit, RetryBudget, Shared, Signal, handoff,
    },
};

use crate::{
    Attempt, Judge, Replay, RetryPolicy, Sequel,
    course::{Course, Ended, History},
    flight::Flight,
    launch::Launch,
    service::Config,
    trace::Traced,
};

pub(crate) struct Call<S, P: Replay<Req>, Req> {
    /// A clone for later attempts. The first goes to the instance that was polled ready.
    pub(crate) service: S,
    pub(crate) config: Shared<Config<P>>,
    pub(crate) saved: P::Saved,
    pub(crate) course: Course,
    pub(crate) enclosure: Enclosure,
    budget: Option<Shared<dyn RetryBudget>>,
    child: Child,
    /// Whether a deadline layer is timing this call, so that no timer is needed here.
    watched: bool,
    /// Whether the enclosing work has been told that this call is retrying.
    told_retrying: bool,
    /// Attempts under way, which may apply if the call is cancelled; `None` once it is over.
    flying: Option<u32>,
    span: Traced,
}

/// An attempt that is over.
pub(crate) struct Judged<H> {
    pub(crate) result: Result<H, Error>,
    pub(crate) verdict: Verdict,
    pub(crate) sent_at: Moment,
    pub(crate) permit: Option<Box<dyn Permit>>,
}

impl<S, P, Req> Call<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>>,
{
    /// Takes the outer layers' offers and splits off the first attempt's request.
    #[inline]
    pub(crate) fn begin(service: S, config: Shared<Config<P>>, request: Req) -> (Self, P::Request) {
        let handoff::Offers { watch, keyed, budget } = handoff::take();
        let (request, saved, safety) = config.protocol.save(request);
        let course = Course {
            safety,
            keyed: keyed.filter(|keyed| {
                keyed.key.as_ref().is_some_and(|key| config.protocol.carries(&request, key))
            }),
            started: watch.map_or_else(Moment::now, |watch| watch.now),
            deadline: Deadline::current(),
            own_deadline: watch.is_some_and(|watch| watch.own_deadline),
            history: History::default(),
        };
        let (child, enclosure) = Child::begin();
        if safety != Safety::Read {
            child.tell(|below| {
                below.writes += 1;
                below.unrepeatable += usize::from(!course.is_repeatable());
            });
        }
        let watched = watch.is_some();
        let span = Traced::call(|| budget.as_ref()?.name(), course.key());
        let call = Self {
            service,
            config,
            saved,
            course,
            enclosure,
            budget,
            child,
            watched,
            told_retrying: false,
            flying: Some(0),
            span,
        };
        (call, request)
    }

    #[inline]
    pub(crate) fn policy(&self) -> &RetryPolicy {
        self.config.protocol.policy(&self.saved).unwrap_or(&self.config.policy)
    }

    #[inline]
    pub(crate) fn budget(&self) -> &Shared<dyn RetryBudget> {
        self.budget.as_ref().unwrap_or(&self.config.fallback)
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

    /// Hands one attempt to the service that is ready: `first`, or else this call's own clone.
    #[inline]
    pub(crate) fn send(
        &mut self,
        first: Option<&mut S>,
        mut request: P::Request,
        now: Moment,
        permit: Option<Box<dyn Permit>>,
    ) -> Flight<S::Future, P::Held> {
        let earlier = self.course.history.attempts;
        self.course.history.attempts = earlier.saturating_add(1);
        let timeout = self.course.attempt_timeout(self.policy(), now);
        let attempt = Attempt { earlier, sent_at: now, until: timeout.or(self.fixed_deadline()) };
        self.config.protocol.stamp(&mut self.saved, &mut request, attempt);
        self.flying = self.flying.map(|flying| flying + 1);
        let span = self
            .span
            .attempt(self.course.key(), || self.config.protocol.span(&self.saved, earlier));
        let service = first.unwrap_or(&mut self.service);
        let future = span.enter(|| self.enclosure.enter(|| service.call(request)));
        Flight::new(future, now, timeout.or(self.unwatched_deadline()), permit, span)
    }

    #[inline]
    pub(crate) fn poll_flight(
        &mut self,
        mut flight: Pin<&mut Flight<S::Future, P::Held>>,
        cx: &mut Context<'_>,
    ) -> Poll<Judged<P::Held>> {
        let (result, verdict) = loop {
            let (protocol, saved) = (&self.config.protocol, &self.saved);
            let landing = ready!(self.enclosure.enter(|| flight.as_mut().poll(
                cx,
                Deadline::has_expired,
                |response| protocol.hold(saved, response),
                |held, cx| protocol.poll_read(held, cx),
            )));
            match landing {
                Some(Ok(held)) => {
                    let verdict = protocol.classify(saved, Ok(&held));
                    break (Ok(held), verdict);
                }
                Some(Err(error)) => {
                    let verdict = self.classify_error(&error);
                    break (Err(error), verdict);
                }
                None => {
                    if let Some(cause) = self.time_out(flight.as_mut()) {
                        break (Err(Error::new(cause)), Verdict::unknown().throttled());
                    }
                }
            }
        };
        self.flying = self.flying.map(|flying| flying - 1);
        let sent_at = flight.sent_at;
        let permit = flight.land(&verdict, |span| {
            result.iter().for_each(|held| self.config.protocol.describe(held, span))
        });
        Poll::Ready(Judged { result, verdict, sent_at, permit })
    }

    #[cold]
    fn classify_error(&self, error: &Error) -> Verdict {
        if !error.has_report() && error.find::<Overloaded>().is_some() {
            return Verdict::not_sent();
        }
        let verdict = self.config.protocol.classify(&self.saved, Err(error));
        if error.report().retries_spent() { verdict.veto() } else { verdict }
    }

    /// Names the limit that a flight has reached, or gives it the rest of the deadline if its
    /// body has outgrown what is kept for another attempt.
    #[cold]
    fn time_out(&mut self, flight: Pin<&mut Flight<S::Future, P::Held>>) -> Option<TimedOut> {
        self.course.follow_idle_limit();
        match self.course.deadline {
            Some(deadline) if Deadline::has_expired() || Moment::now() >= deadline.at => {
                Some(deadline.timed_out())
            }
            Some(_) if !self.config.protocol.can_rebuild(&self.saved) => {
                flight.set_until(self.unwatched_deadline());
                None
            }
            _ => Some(TimedOut::Attempt(flight.until.unwrap_or_else(Moment::now) - flight.sent_at)),
        }
    }

    /// Tells the budget how an attempt ended.
    #[inline]
    pub(crate) fn record(&self, permit: Option<Box<dyn Permit>>, signal: Signal) {
        match permit {
            None => self.budget().record_call(self.course.started, signal),
            Some(permit) => permit.finish(signal),
        }
    }

    /// Takes in an attempt that did not succeed.
    #[cold]
    pub(crate) fn absorb(&mut self, judged: Judged<P::Held>) -> (Result<P::Held, Error>, Ended) {
        let Judged { result, verdict, sent_at, permit } = judged;
        let ended =
            Ended { verdict, sent_at, answered: result.is_ok(), below: self.enclosure.below() };
        self.course.follow_idle_limit();
        self.course.absorb(&ended);
        self.record(permit, self.course.signal(&ended, Moment::now()));
        (result, ended)
    }

    /// Asks for a retry, if the rules allow one.
    #[cold]
    pub(crate) fn retry(&mut self, ended: &Ended) -> Result<Launch, Stop> {
        let protocol = &self.config.protocol;
        let policy = protocol.policy(&self.saved).unwrap_or(&self.config.policy);
        let ask = self.course.next(policy, ended, Moment::now(), self.config.draw())?;
        if !protocol.can_rebuild(&self.saved) {
            return Err(Stop::BodyNotReplayable);
        }
        self.tell_retrying(true);
        self.enclosure.rewind();
        Ok(self.ask(ask))
    }

    pub(crate) fn ask(&self, ask: Ask) -> Launch {
        Launch::new(self.budget().to_arc().admit(ask), ask.not_after.into())
    }

    #[inline]
    fn tell_retrying(&mut self, retrying: bool) {
        if self.told_retrying != retrying {
            self.told_retrying = retrying;
            self.child
                .tell(|below| if retrying { below.retrying += 1 } else { below.retrying -= 1 });
        }
    }

    /// Hands over a response whose verdict is still to come.
    pub(crate) fn leave_open(
        &mut self,
        held: P::Held,
        sent_at: Instant,
        permit: Option<Box<dyn Permit>>,
    ) -> P::Response {
        self.tell_retrying(false);
        self.flying = None;
        let sequel = Sequel {
            course: self.course.clone(),
            child: self.child.clone(),
            enclosure: std::mem::take(&mut self.enclosure),
            budget: self.budget().to_arc(),
            span: std::mem::take(&mut self.span),
            sent_at,
            replayed: self.course.keyed.is_some() && self.config.protocol.is_replay(&held),
            // A stream must not keep a retry's place for as long as it lives.
            unrecorded: permit.map(|permit| permit.finish(Signal::Healthy)).is_none(),
            ended: None,
        };
        self.config.protocol.follow(&self.saved, held, sequel)
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    #[inline]
    pub(crate) fn finish(
        &mut self,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        let report = match stop {
            None => Report::new(Outcome::Succeeded, self.course.history.attempts, None),
            Some(stop) => self.course.report(stop, self.enclosure.below()),
        };
        self.tell_retrying(report.retries_spent());
        self.course.withdraw_unapplied(&self.child, &report);
        let replayed = self.course.keyed.is_some()
            && result.as_ref().is_ok_and(|held| self.config.protocol.is_replay(held));
        self.announce(&report, replayed);
        match result {
            Ok(held) => Ok(self.config.protocol.finish(held, report)),
            Err(error) => Err(error.with_report(report)),
        }
    }
}

impl<S, P: Replay<Req>, Req> Call<S, P, Req> {
    #[inline]
    fn announce(&mut self, report: &Report, replayed: bool) {
        self.flying = None;
        self.span.finished(report);
        if let Some(budget) = &self.budget {
            budget.record_end(report, replayed);
        }
    }
}

impl<S, P: Replay<Req>, Req> Drop for Call<S, P, Req> {
    #[inline]
    fn drop(&mut self) {
        if let Some(flying) = self.flying {
            let report = self.course.cancel(flying > 0, self.enclosure.below());
            self.announce(&report, false);
        }
    }
}
