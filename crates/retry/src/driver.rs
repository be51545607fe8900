//! Drives one call: polls its attempts, sends the next, and sets one timer for all of them.

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower::Service;
use tower_steady_core::{
    BoxError, Effect, Error, Stop, Verdict,
    layer::{Signal, Timer, Timestamp},
};

use crate::{
    adapter::{Judge, Replay},
    attempt::{Clock, Exchange},
    call::InFlight,
    retries::Retries,
    sender::Sender,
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

impl<S, P, Req> ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the first attempt of a call that is open.
    #[inline]
    pub(crate) fn start(sender: Sender<S, P, Req>, ready: &mut S) -> Self {
        let mut driver = Driver { sender, retries: None };
        let Driver { sender, retries } = &mut driver;
        if sender.needs_logging() {
            retries.get_or_insert_default().logging = sender.start_logging(ready);
            return Self { first: None, driver };
        }
        let started = sender.call.state.started;
        let sent = sender.send_first(ready, started);
        Self { first: driver.first_sent(sent), driver }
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
        let (mut first, driver) = (this.first, this.driver);
        let call = &mut *driver.sender.call;
        assert!(call.is_open(), "polled after completion");
        // The clock is read at the first poll and when the timer fires.
        let needs_time = !mem::replace(&mut call.polled, true) && call.state.deadline.is_some();
        let mut now = if needs_time { Timestamp::now() } else { Timestamp::default() };
        loop {
            let mut slot = None;
            let call = &mut *driver.sender.call;
            let (passed_deadline, passed_silence) =
                (call.passed_deadline(now), call.passed_silence(now));
            let clock = Clock { now, passed_deadline, passed_silence };
            if let Some((mut attempt, verdict)) =
                driver.poll_attempts(first.as_mut(), clock, &mut slot, cx)
                && let Some(result) = slot
            {
                driver.close_span(&mut attempt, &result, verdict);
                if verdict.effect == Effect::Succeeded {
                    first.set(None);
                    return Poll::Ready(driver.succeed(attempt, result));
                }
                let Driver { sender, retries } = driver;
                retries.get_or_insert_default().fail(sender, attempt, result, verdict);
                continue;
            }
            let Driver { sender, retries } = &mut *driver;
            let first_limit = sender.call.first.as_ref().and_then(InFlight::wake_at);
            if retries.is_some() || first_limit.is_some_and(|limit| now >= limit) {
                let retries = retries.get_or_insert_default();
                if let Some(logging) = &mut retries.logging
                    && let Poll::Ready(sent) = sender.poll_logging(logging, clock, cx)
                {
                    retries.logging = None;
                    first.set(driver.first_sent(sent));
                    continue;
                }
                if retries.poll_next(sender, clock, cx) {
                    continue;
                }
                if let Some((last, stop)) = retries.take_last(&sender.call) {
                    first.set(None);
                    return Poll::Ready(driver.finish(last, Some(stop)));
                }
            }
            let Some(wake_at) = driver.wake_at() else { return Poll::Pending };
            ready!(driver.sender.call.timer.poll_until(wake_at, cx));
            now = Timestamp::now().max(wake_at);
        }
    }
}

impl<S, P, Req> Driver<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Takes in the first attempt, or why it could not go.
    #[inline]
    fn first_sent(
        &mut self,
        sent: Result<S::Future, Error>,
    ) -> Option<Exchange<S::Future, P::Held>> {
        let Self { sender, retries } = self;
        let future = sent.map_err(|it| *retries = Some(Retries::refused(it).into())).ok()?;
        let hedge = sender.policy().hedge.as_ref();
        if hedge.is_some_and(|hedge| hedge.covers(sender.call.state.safety)) {
            retries.get_or_insert_default().plan_hedge(sender, sender.call.state.started);
        }
        Some(Exchange::new(future))
    }

    /// Polls the attempts in flight, and returns the first that is over.
    #[inline]
    fn poll_attempts(
        &mut self,
        mut first: Pin<&mut Option<Exchange<S::Future, P::Held>>>,
        clock: Clock,
        result: &mut Option<Result<P::Held, Error>>,
        cx: &mut Context<'_>,
    ) -> Option<(InFlight, Verdict)> {
        let Sender { target, saved, call } = &mut self.sender;
        let call = &mut **call;
        if let (Some(attempt), Some(exchange)) = (&mut call.first, first.as_mut().as_pin_mut()) {
            let entered = call.scope.enter();
            let polled = exchange.poll(attempt, (&target.config.adapter, saved), clock, result, cx);
            drop(entered);
            if let Poll::Ready(verdict) = polled {
                return Some((call.first.take()?, verdict));
            }
        } else {
            first.set(None);
        }
        self.retries.as_mut()?.poll_attempts(&mut self.sender, clock, result, cx)
    }

    /// The soonest of the deadline, each attempt's limits and the next attempt's wake-up.
    #[inline]
    fn wake_at(&self) -> Option<Timestamp> {
        let call = &*self.sender.call;
        let first = call.first.as_ref().and_then(InFlight::wake_at);
        let later = self.retries.as_ref().and_then(|retries| retries.wake_at());
        let is_waiting =
            || self.retries.as_ref().is_none_or(|it| it.attempts(call).next().is_some());
        let silence = call.silence.filter(|_| is_waiting()).map(|it| it.at);
        let limit = Timestamp::sooner(call.state.deadline.map(|it| it.at), silence);
        Timestamp::sooner(Timestamp::sooner(limit, first), later)
    }

    /// Ends the call with an attempt's success.
    #[inline]
    fn succeed(
        &mut self,
        attempt: InFlight,
        result: Result<P::Held, Error>,
    ) -> Result<P::Response, Error> {
        let sender = &mut self.sender;
        if let Some(retries) = &mut self.retries {
            retries.cancel(&mut sender.call);
            // A late answer is no sign that the queue has gone.
            if attempt.is_overdue {
                sender.call.budget().attempt_overdue(attempt.sent_at);
            }
            // A hedge learns how long reads take, which a backoff is no part of.
            let state = &sender.call.state;
            if let Some(hedge) = sender.policy().hedge.as_ref().filter(|_| !state.has_backed_off())
            {
                hedge.observe(Timestamp::now() - state.started);
            }
        }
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
        call.timer = Timer::default();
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
            call.cancel_first();
            self.retries.iter_mut().for_each(|retries| retries.cancel(call));
            call.close(Some(Stop::Cancelled), false);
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
