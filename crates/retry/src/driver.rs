//! Drives one call: polls its attempts, sends the next, and sets one timer for all of them.

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower::Service;
use tower_steady_core::{
    BoxError, Effect, Error, Safety, Stop, Verdict,
    layer::{CallScope, CallSettings, Signal, Timestamp},
};

use crate::{
    adapter::{Judge, Replay},
    attempt::{self, Clock, Ended, Exchange},
    call::InFlight,
    retries::Retries,
    sender::{RetryClient, Sender},
    stream::StreamCompletion,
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
        first: Option<Exchange<S::Future, P::Held>>,
        driver: Driver<S, P, Req>,
    }
}

struct Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    sender: Sender<S, P, Req>,
    retries: BoxedRetries<S, S::Future, P::Held>,
}

/// Nearly every call succeeds at its first attempt, and has none.
type BoxedRetries<S, F, H> = Option<Box<Retries<S, F, H>>>;

/// The first attempt's future, while that is in flight.
type First<S, P, Req> = Option<
    Exchange<
        <S as Service<<P as Replay<Req>>::Request>>::Future,
        <P as Judge<Req, <S as Service<<P as Replay<Req>>::Request>>::Response>>::Held,
    >,
>;

impl<S, P> RetryClient<S, P> {
    /// Starts a call for a `request` as [`Replay::save`] gives it, made in `scope`. Its first
    /// attempt goes to `ready`, unless the call has no time left or the budget refuses it.
    #[inline]
    pub fn start<Req>(
        self,
        ready: &mut S,
        request: (P::Saved, Safety),
        settings: &mut CallSettings,
        scope: CallScope,
    ) -> ResponseFuture<S, P, Req>
    where
        P: Replay<Req> + Judge<Req, S::Response>,
        S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
    {
        let call = self.new_call(settings);
        ResponseFuture::start(self.open(request, call, scope), ready)
    }
}

impl<S, P, Req> ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the first attempt of a call that is open, unless it is a write to be logged first.
    #[inline]
    pub(crate) fn start(sender: Sender<S, P, Req>, ready: &mut S) -> Self {
        let mut driver = Driver { sender, retries: None };
        let Driver { sender, retries } = &mut driver;
        if sender.call.scope.call_log().is_some()
            && !matches!(sender.call.state.safety, Safety::Read)
        {
            retries.get_or_insert_default().logging = sender.start_logging(ready);
            return Self { first: None, driver };
        }
        let started = sender.call.state.started;
        Self { first: driver.send_first(ready, started), driver }
    }
}

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    type Output = Result<P::Response, Error>;

    /// Nearly every call is one attempt that succeeds within its limits, and that is all here.
    /// Whatever else happens goes on to `poll_retrying`.
    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (mut first, driver) = (this.first, this.driver);
        let Sender { target, saved, call } = &mut driver.sender;
        let (adapter, call) = (&target.config.adapter, &mut **call);
        let (mut now, limit) = (call.time_of_poll(), call.first_limit());
        if driver.retries.is_none()
            && limit.is_none_or(|limit| now < limit)
            && let Some(attempt) = &mut call.first
            && let Some(mut exchange) = first.as_mut().as_pin_mut().filter(|it| !it.is_reading())
        {
            let entered = call.scope.enter();
            if let Poll::Ready(result) =
                exchange.as_mut().poll_future(attempt, (adapter, saved), cx)
            {
                let verdict = attempt::classify(adapter, saved, &result);
                drop(entered);
                first.set(None);
                let attempt = call.first.take().expect("it was just polled");
                if matches!(verdict.effect, Effect::Succeeded) {
                    return Poll::Ready(driver.succeed(attempt, result, verdict));
                }
                driver.fail(Ended { attempt, result, verdict });
            } else if !exchange.is_reading() {
                drop(entered);
                now = ready!(call.poll_timer(limit, cx));
            }
        }
        driver.poll_retrying(first, now, cx)
    }
}

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the first attempt to `ready`, or keeps why it could not go.
    #[inline]
    fn send_first(&mut self, ready: &mut S, now: Timestamp) -> First<S, P, Req> {
        let attempt = self.sender.admit_first(now).map_err(|refusal| self.refuse(refusal)).ok()?;
        let Some(future) = self.sender.send(ready, &attempt, None) else {
            self.sender.call.end_attempt(attempt, Signal::Neutral, false);
            self.refuse(Error::not_sent("the request was not kept whole", Stop::BodyNotReplayable));
            return None;
        };
        let Self { sender, retries } = self;
        sender.call.first = Some(attempt);
        if sender.policy().hedge.as_ref().is_some_and(|it| it.covers(sender.call.state.safety)) {
            retries.get_or_insert_default().plan_hedge(sender, sender.call.state.started);
        }
        Some(Exchange::new(future))
    }

    #[cold]
    fn refuse(&mut self, refusal: Error) {
        self.retries = Some(Retries::refused(refusal).into());
    }

    /// Drives a call that has failed, passed a limit, or has more to do than wait for one attempt.
    #[cold]
    fn poll_retrying(
        &mut self,
        mut first: Pin<&mut First<S, P, Req>>,
        mut now: Timestamp,
        cx: &mut Context<'_>,
    ) -> Poll<Result<P::Response, Error>> {
        assert!(self.sender.call.is_open(), "polled after completion");
        loop {
            let call = &mut *self.sender.call;
            let (passed_deadline, passed_silence) =
                (call.passed_deadline(now), call.passed_silence(now));
            let clock = Clock { now, passed_deadline, passed_silence };
            match self.poll_attempts(first.as_mut(), clock, cx) {
                Some(Ended { attempt, result, verdict }) if verdict.effect == Effect::Succeeded => {
                    first.set(None);
                    return Poll::Ready(self.succeed(attempt, result, verdict));
                }
                Some(failed) => {
                    self.fail(failed);
                    continue;
                }
                None => {}
            }
            let Self { sender, retries } = self;
            let first_limit = sender.call.first.as_ref().and_then(InFlight::wake_at);
            if retries.is_some() || first_limit.is_some_and(|limit| now >= limit) {
                let retries = retries.get_or_insert_default();
                if let Some(logging) = &mut retries.logging
                    && let Poll::Ready(logged) = sender.poll_logging(logging, clock, cx)
                    && let Some(mut logging) = retries.logging.take()
                {
                    match logged {
                        Ok(()) => first.set(self.send_first(&mut logging.ready, Timestamp::now())),
                        Err(refusal) => self.refuse(refusal),
                    }
                    continue;
                }
                if retries.poll_next(sender, clock, cx) {
                    continue;
                }
                if let Some((last, stop)) = retries.take_last(&sender.call) {
                    first.set(None);
                    return Poll::Ready(self.finish(last, Some(stop)));
                }
            }
            let wake_at = self.wake_at();
            now = ready!(self.sender.call.poll_timer(wake_at, cx));
        }
    }

    /// Polls the attempts in flight, and returns the first that is over.
    fn poll_attempts(
        &mut self,
        mut first: Pin<&mut First<S, P, Req>>,
        clock: Clock,
        cx: &mut Context<'_>,
    ) -> Option<Ended<P::Held>> {
        let Sender { target, saved, call } = &mut self.sender;
        let call = &mut **call;
        if let (Some(attempt), Some(exchange)) = (&mut call.first, first.as_mut().as_pin_mut()) {
            let entered = call.scope.enter();
            let polled = exchange.poll(attempt, (&target.config.adapter, saved), clock, cx);
            drop(entered);
            if let Poll::Ready((result, verdict)) = polled {
                return Some(Ended { attempt: call.first.take()?, result, verdict });
            }
        } else {
            first.set(None);
        }
        self.retries.as_mut()?.poll_attempts(&mut self.sender, clock, cx)
    }

    /// Takes in an attempt's failure, and decides what follows.
    #[cold]
    fn fail(&mut self, mut failed: Ended<P::Held>) {
        self.close_span(&mut failed.attempt, &failed.result, failed.verdict);
        self.retries.get_or_insert_default().fail(&mut self.sender, failed);
    }

    /// The soonest of the deadline, each attempt's limits and the next attempt's wake-up.
    fn wake_at(&self) -> Option<Timestamp> {
        let call = &*self.sender.call;
        match &self.retries {
            Some(retries) if retries.attempts(call).next().is_none() => {
                Timestamp::sooner(call.state.deadline.map(|it| it.at), retries.wake_at())
            }
            Some(retries) => Timestamp::sooner(call.first_limit(), retries.wake_at()),
            None => call.first_limit(),
        }
    }

    /// Ends the call with an attempt's success.
    #[inline]
    fn succeed(
        &mut self,
        mut attempt: InFlight,
        result: Result<P::Held, Error>,
        verdict: Verdict,
    ) -> Result<P::Response, Error> {
        self.close_span(&mut attempt, &result, verdict);
        if let Some(retries) = &mut self.retries {
            retries.succeed(&mut self.sender, &attempt);
        }
        let sender = &mut self.sender;
        match result {
            Ok(held) if sender.adapter().is_open(&sender.saved, &held) => {
                let replayed = self.is_replay(&held);
                let rest =
                    StreamCompletion::new(mem::take(&mut self.sender.call), attempt, replayed);
                Ok(self.sender.adapter().follow(&self.sender.saved, held, rest))
            }
            result => {
                sender.call.end_attempt(attempt, Signal::Healthy, false);
                self.finish(result, None)
            }
        }
    }

    /// Ends the call with its last result. `stop` is `None` for a success.
    #[inline]
    fn finish(
        &mut self,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        let replayed = result.as_ref().is_ok_and(|held| self.is_replay(held));
        let call = &mut *self.sender.call;
        match result {
            Ok(held) => {
                let report = call.close(stop, replayed);
                Ok(self.sender.adapter().finish(held, report))
            }
            Err(error) => {
                let error = error.with_origin(call.budget().name(), call.state.key.as_ref());
                Err(error.with_report(call.close(stop, replayed)))
            }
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
            let adapter = self.sender.adapter();
            let describe = |span: &_| result.as_ref().is_ok_and(|it| adapter.describe(it, span));
            attempt.span.close_attempt(verdict, describe);
        }
    }

    #[inline]
    fn is_replay(&self, held: &P::Held) -> bool {
        self.sender.call.state.key.is_some() && self.sender.adapter().is_replay(held)
    }
}

impl<S, P, Req> Drop for Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    #[inline]
    fn drop(&mut self) {
        let call = &mut *self.sender.call;
        if call.is_open() {
            self.retries.iter_mut().for_each(|retries| retries.cancel(call));
            call.cancel();
        }
    }
}

impl<S, P, Req> fmt::Debug for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = &self.driver.sender.call.state;
        f.debug_struct("ResponseFuture").field("state", state).finish_non_exhaustive()
    }
}
