//! Drives one call: polls its attempts, sends the next, and sets one timer for all of them.

use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use rand::RngExt;
use tower::Service;
use tower_steady_core::{
    Advice, BoxError, Effect, Error, Stop, Verdict,
    layer::{CallScope, PendingRetry, Permit, Pooled, Signal, Timer, Timestamp, lock},
};

use crate::{
    adapter::{Attempt, Judge, Replay},
    attempt::{Clock, Exchange},
    call::{Call, InFlight},
    config::Target,
    next::Next,
    policy::RetryPolicy,
    stream::StreamCompletion,
    trace::OptionalSpan,
};

pin_project! {
    /// The future of a [`RetryService`](crate::RetryService). Dropping it cancels the call.
    pub struct ResponseFuture<S, P, Req>
    where
        P: Replay<Req>,
        P: Judge<Req, S::Response>,
        S: Service<<P as Replay<Req>>::Request>,
    {
        #[pin]
        first_exchange: Option<Exchange<S::Future, P::Held>>,
        driver: Driver<S, P, Req>,
    }
}

struct Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    target: Arc<Target<S, P>>,
    saved: P::Saved,
    call: Pooled<Call>,
    /// Boxed, since nearly every call succeeds at its first attempt.
    retries: BoxedRetries<S, S::Future, P::Held>,
}

type BoxedRetries<S, F, H> = Option<Box<Retries<S, F, H>>>;

/// All of a call that comes after its first attempt.
struct Retries<S, F, H> {
    in_flight: Vec<LaterAttempt<F, H>>,
    next: Next<S>,
    /// What the caller gets if no further attempt ends.
    last: Option<Result<H, Error>>,
}

type LaterAttempt<F, H> = (InFlight, Pin<Box<Exchange<F, H>>>, CallScope);

/// An attempt that is over, with its result and verdict.
type Finished<H> = (InFlight, Result<H, Error>, Verdict);

impl<S, P, Req> ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the first attempt of a call that is open.
    #[inline]
    pub(crate) fn start(
        target: Arc<Target<S, P>>,
        call: Pooled<Call>,
        saved: P::Saved,
        ready: &mut S,
    ) -> Self {
        let mut driver = Driver { target, saved, call, retries: None };
        Self { first_exchange: driver.send_first(ready), driver }
    }
}

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    type Output = Result<P::Response, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (mut first_exchange, driver) = (this.first_exchange, this.driver);
        assert!(driver.call.is_open(), "polled after completion");
        // The clock is read at the first poll and when the timer fires.
        let is_first_poll = !mem::replace(&mut driver.call.polled, true);
        let needs_time = is_first_poll && driver.call.state.deadline.is_some();
        let mut now = if needs_time { Timestamp::now() } else { Timestamp::default() };
        let output = loop {
            if let Some((attempt, result, verdict)) =
                driver.poll_attempts(first_exchange.as_mut(), now, cx)
            {
                if verdict.effect == Effect::Succeeded {
                    break driver.succeed(attempt, result);
                }
                driver.fail(attempt, result, verdict);
                continue;
            }
            if driver.retries.is_some() {
                if driver.poll_next(now, cx) {
                    continue;
                }
                if let Some((last, stop)) = driver.take_last() {
                    break driver.finish(last, Some(stop));
                }
            }
            let Some(wake_at) = driver.wake_at() else { return Poll::Pending };
            ready!(driver.call.timer.poll_until(wake_at, cx));
            now = Timestamp::now().max(wake_at);
        };
        first_exchange.set(None);
        driver.call.timer = Timer::default();
        Poll::Ready(output)
    }
}

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the first attempt, unless the deadline has passed or the budget refuses it.
    #[inline]
    fn send_first(&mut self, ready: &mut S) -> Option<Exchange<S::Future, P::Held>> {
        let now = self.call.state.started;
        if self.adapter().is_resend(&self.saved) {
            self.call.state.record_doubt();
        }
        let admitted = match (self.call.passed_deadline(now), self.call.first_permit.take()) {
            (None, permit) => permit.map_or_else(|| self.call.budget().admit_call(), Ok),
            (Some(timed_out), permit) => {
                permit.into_iter().for_each(|it| self.call.return_permit(it, Signal::Neutral, now));
                Err(Error::not_sent(timed_out, Stop::Deadline))
            }
        };
        let permit = admitted.map_err(|refusal| self.refuse(refusal)).ok()?;
        let (attempt, future) =
            self.send(ready, permit, now, None).expect("a first is always built");
        self.call.first = Some(attempt);
        if self.policy().hedge.is_some() {
            self.plan_hedge(now);
        }
        Some(future)
    }

    #[cold]
    fn refuse(&mut self, refusal: Error) {
        let retries = self.retries();
        retries.next = Next::Stopped(refusal.report().stop.unwrap_or(Stop::Budget));
        retries.last = Some(Err(refusal));
    }

    /// Hands one attempt to `service`, which is ready, unless the request was not kept whole.
    /// `scope` is `None` for the first attempt, which uses the call's.
    #[inline]
    fn send(
        &mut self,
        service: &mut S,
        permit: Permit,
        now: Timestamp,
        scope: Option<&mut CallScope>,
    ) -> Option<(InFlight, Exchange<S::Future, P::Held>)> {
        let (adapter, call) = (&self.target.config.adapter, &mut *self.call);
        let state = &mut call.state;
        let policy = adapter.policy(&self.saved).unwrap_or(&self.target.config.policy);
        let earlier = state.history.attempts;
        state.history.attempts += 1;
        let limit = state.attempt_timeout(policy, now);
        let attempt = Attempt { earlier, sent_at: now, until: limit.or(state.fixed_deadline()) };
        let Some(request) = adapter.build(&mut self.saved, attempt) else {
            state.history.attempts = earlier;
            call.return_permit(permit, Signal::Neutral, now);
            return None;
        };
        let mut span = OptionalSpan::default();
        if call.span.is_on() {
            span = call.span.attempt(state.key.as_ref(), || adapter.span(&self.saved, earlier));
        }
        let future = {
            let _entered = (span.enter(), scope.unwrap_or(&mut call.scope).enter());
            service.call(request)
        };
        Some((InFlight { permit, sent_at: now, limit, span, polled: false }, Exchange::new(future)))
    }

    /// Polls the attempts in flight, and returns the first that is over.
    #[inline]
    fn poll_attempts(
        &mut self,
        mut first_exchange: Pin<&mut Option<Exchange<S::Future, P::Held>>>,
        now: Timestamp,
        cx: &mut Context<'_>,
    ) -> Option<Finished<P::Held>> {
        let has_deadline = self.call.state.deadline.is_some();
        let clock = Clock { now, passed_deadline: self.call.passed_deadline(now), has_deadline };
        let request = (&self.target.config.adapter, &self.saved);
        let call = &mut *self.call;
        if let (Some(first), Some(future)) = (&mut call.first, first_exchange.as_mut().as_pin_mut())
        {
            let entered = call.scope.enter();
            if let Poll::Ready((result, verdict)) = future.poll(first, request, clock, cx) {
                drop(entered);
                first_exchange.set(None);
                return Some((call.first.take()?, result, verdict));
            }
        }
        let in_flight = &mut self.retries.as_mut()?.in_flight;
        for (index, (attempt, future, scope)) in in_flight.iter_mut().enumerate() {
            let entered = scope.enter();
            if let Poll::Ready((result, verdict)) =
                future.as_mut().poll(attempt, request, clock, cx)
            {
                drop(entered);
                return Some((in_flight.remove(index).0, result, verdict));
            }
        }
        None
    }

    /// Ends the call with an attempt's success.
    #[inline]
    fn succeed(
        &mut self,
        mut attempt: InFlight,
        result: Result<P::Held, Error>,
    ) -> Result<P::Response, Error> {
        self.close_span(&mut attempt, &result, Verdict::succeeded());
        if self.retries.is_some() {
            self.observe_latency();
            self.cancel_attempts();
        }
        match result {
            Ok(held) if self.adapter().is_open(&self.saved, &held) => {
                let (replayed, call) = (self.is_replay(&held), mem::take(&mut self.call));
                let rest = StreamCompletion::new(call, attempt.permit, attempt.sent_at, replayed);
                Ok(self.adapter().follow(&self.saved, held, rest))
            }
            result => {
                self.call.return_permit(attempt.permit, Signal::Healthy, attempt.sent_at);
                self.finish(result, None)
            }
        }
    }

    /// Takes in an attempt's failure, and decides what follows.
    #[cold]
    fn fail(&mut self, mut attempt: InFlight, result: Result<P::Held, Error>, verdict: Verdict) {
        self.close_span(&mut attempt, &result, verdict);
        let (failed, signal) = self.call.record_failure(verdict, attempt.sent_at, result.is_ok());
        self.call.return_permit(attempt.permit, signal, attempt.sent_at);
        self.retries().last = Some(result);
        // Other attempts may still answer, but a struggling dependency gets no more hedges.
        if self.has_attempts() && verdict.advice != Advice::Final {
            return self.set_next(Next::Undecided);
        }
        self.cancel_attempts();
        let config = &self.target.config;
        let policy = config.adapter.policy(&self.saved).unwrap_or(&config.policy);
        let draws = lock(&config.jitter).random();
        let next = match self.call.state.plan_retry(policy, &failed, Timestamp::now(), draws) {
            Ok(_) if !self.adapter().can_rebuild(&self.saved) => {
                Next::Stopped(Stop::BodyNotReplayable)
            }
            Ok(retry) => {
                self.call.set_retrying(true);
                Next::retry(retry)
            }
            Err(stop) => Next::Stopped(stop),
        };
        self.set_next(next);
    }

    /// Moves the next attempt along, and says whether it was sent.
    fn poll_next(&mut self, now: Timestamp, cx: &mut Context<'_>) -> bool {
        let is_late = self.call.passed_deadline(now).is_some();
        match self.retries().next {
            Next::Stopped(_) => return false,
            _ if is_late => self.set_next(Next::Stopped(Stop::Deadline)),
            Next::Hedge { due } if now >= due => self.start_hedge(now),
            _ => {}
        }
        let Self { target, call, retries: Some(retries), .. } = self else { return false };
        let clone_service = || lock(&target.spare).clone();
        let poll_ready = |service: &mut S, cx: &mut Context<'_>| {
            service.poll_ready(cx).map(|ready| ready.is_ok())
        };
        let Some((retry, permit, mut service)) =
            retries.next.poll_sendable(call, clone_service, poll_ready, cx)
        else {
            if let (Some(Ok(held)), Next::Admission { .. } | Next::Readiness { .. }) =
                (&mut retries.last, &retries.next)
            {
                // Reading the last response frees its connection for the retry.
                _ = target.config.adapter.poll_read(held, cx);
            }
            return false;
        };

        let (now, mut scope) = (Timestamp::now(), call.scope.for_later_attempt());
        let Some((attempt, future)) = self.send(&mut service, permit, now, Some(&mut scope)) else {
            self.set_next(Next::refused(&retry, Stop::BodyNotReplayable));
            return false;
        };
        let retries = self.retries();
        retries.in_flight.push((attempt, Box::pin(future), scope));
        retries.last = None;
        if retry.is_hedge {
            self.plan_hedge(now);
        }
        true
    }

    /// Sets the time of a hedge for the attempt that was sent at `sent_at`, if one may follow it.
    fn plan_hedge(&mut self, sent_at: Timestamp) {
        let (policy, state) = (self.policy(), &self.call.state);
        let Some(hedge) = policy.hedge.as_ref().filter(|hedge| hedge.covers(state.safety)) else {
            return;
        };
        let due = hedge.delay().filter(|_| state.has_attempts_left(policy));
        self.set_next(due.map_or(Next::Undecided, |delay| Next::Hedge { due: sent_at + delay }));
    }

    fn start_hedge(&mut self, now: Timestamp) {
        let next = if self.adapter().can_hedge(&self.saved) {
            Next::retry(PendingRetry::hedge(now))
        } else if self.adapter().can_rebuild(&self.saved) {
            // The first attempt may yet send the rest of the body: look again, ever less often.
            Next::Hedge { due: now + (now - self.call.state.started).max(Duration::from_millis(1)) }
        } else {
            Next::Undecided
        };
        self.set_next(next);
    }

    /// Teaches a hedge how long a read takes, unless this one's time includes a backoff.
    fn observe_latency(&self) {
        let state = &self.call.state;
        if let Some(hedge) = &self.policy().hedge
            && hedge.covers(state.safety)
            && !state.has_backed_off()
        {
            hedge.observe(Timestamp::now() - state.started);
        }
    }

    /// The call's result and why it stopped, once no attempt is in flight and none will follow.
    fn take_last(&mut self) -> Option<(Result<P::Held, Error>, Stop)> {
        let Next::Stopped(stop) = self.retries().next else { return None };
        if self.has_attempts() { None } else { Some((self.retries().last.take()?, stop)) }
    }

    /// The soonest of the deadline, each attempt's limit and the next attempt's wake-up.
    #[inline]
    fn wake_at(&self) -> Option<Timestamp> {
        let sooner = |a: Option<Timestamp>, b: Option<Timestamp>| {
            a.zip(b).map(|(a, b)| a.min(b)).or(a).or(b)
        };
        let deadline = self.call.state.deadline.map(|deadline| deadline.at);
        let soonest = sooner(deadline, self.call.first.as_ref().and_then(|first| first.limit));
        let Some(retries) = &self.retries else { return soonest };
        let limits = retries.in_flight.iter().map(|(attempt, ..)| attempt.limit);
        limits.fold(sooner(soonest, retries.next.wake_at()), sooner)
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    #[inline]
    fn finish(
        &mut self,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        let replayed = result.as_ref().is_ok_and(|held| self.is_replay(held));
        let report = self.call.close(stop, replayed);
        match result {
            Ok(held) => Ok(self.adapter().finish(held, report)),
            Err(error) => Err(error.with_report(report)),
        }
    }

    #[inline]
    fn close_span(
        &self,
        attempt: &mut InFlight,
        result: &Result<P::Held, Error>,
        verdict: Verdict,
    ) {
        if attempt.span.is_on() {
            let describe =
                |span: &_| result.as_ref().is_ok_and(|it| self.adapter().describe(it, span));
            attempt.span.close_attempt(verdict, describe);
        }
    }

    #[inline]
    fn is_replay(&self, held: &P::Held) -> bool {
        self.call.state.key.is_some() && self.adapter().is_replay(held)
    }

    #[inline]
    fn adapter(&self) -> &P {
        &self.target.config.adapter
    }

    #[inline]
    fn policy(&self) -> &RetryPolicy {
        self.adapter().policy(&self.saved).unwrap_or(&self.target.config.policy)
    }

    fn has_attempts(&self) -> bool {
        self.call.first.is_some()
            || self.retries.as_ref().is_some_and(|it| !it.in_flight.is_empty())
    }

    fn retries(&mut self) -> &mut Retries<S, S::Future, P::Held> {
        self.retries.get_or_insert_with(Box::default)
    }

    fn set_next(&mut self, next: Next<S>) {
        self.retries.get_or_insert_with(Box::default).next.replace(next, &self.call);
    }
}

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    /// Gives up the attempts in flight, which may still apply, and the one that would follow.
    fn cancel_attempts(&mut self) {
        let later = self.retries.as_mut().map(|retries| {
            retries.next.replace(Next::Undecided, &self.call);
            retries.in_flight.drain(..).map(|(attempt, ..)| attempt)
        });
        for attempt in self.call.first.take().into_iter().chain(later.into_iter().flatten()) {
            self.call.state.record_doubt();
            self.call.return_permit(attempt.permit, Signal::Neutral, attempt.sent_at);
        }
    }
}

impl<S, P, Req> Drop for Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    #[inline]
    fn drop(&mut self) {
        if self.call.is_open() {
            self.cancel_attempts();
            self.call.close(Some(Stop::Cancelled), false);
        }
    }
}

impl<S, F, H> Default for Retries<S, F, H> {
    fn default() -> Self {
        Self { in_flight: Vec::new(), next: Next::Undecided, last: None }
    }
}

impl<S, P, Req> fmt::Debug for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = &self.driver.call.state;
        f.debug_struct("ResponseFuture").field("state", state).finish_non_exhaustive()
    }
}
