use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower::Service;
use tower_steady_core::{
    Advice, BoxError, Error, Stop, Verdict,
    layer::{Moment, Permit, Signal},
};

use crate::{
    Judge, Replay,
    call::Call,
    flight::{Flight, Judged},
    launch::Launch,
    race::Race,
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
        flight: Option<Flight<S::Future, P::Held>>,
        call: Call<S, P, Req>,
        // Boxed, since nearly every call succeeds at once.
        waiting: Option<Box<Waiting<S, P::Held>>>,
        race: Option<Box<Race<S, S::Future, P::Held>>>,
    }
}

/// A retry that has not gone yet, and the result to return if it never does.
struct Waiting<S, H> {
    launch: Launch<S>,
    last: Result<H, Error>,
}

impl<S, P, Req> ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    /// Sends the first attempt to `ready`, unless the deadline has already passed.
    #[inline(always)]
    pub(crate) fn start(mut call: Call<S, P, Req>, ready: &mut S) -> Self {
        let now = call.ledger.course.started;
        let in_time = call.ledger.unwatched_deadline().is_none_or(|deadline| now < deadline);
        if !in_time {
            return Self { flight: None, call, waiting: None, race: None };
        }
        let race = call.start_race();
        Self { flight: call.send(ready, now, None), call, waiting: None, race }
    }

    /// Cancels any attempt that lost a race.
    fn end_race(self: Pin<&mut Self>, stop: Option<Stop>) {
        let mut this = self.project();
        if this.race.take().is_some() {
            if this.flight.is_some() && this.call.ledger.plan.permit.is_none() {
                this.call.record(None, Signal::Neutral);
            }
            this.flight.set(None);
            if let (None, Some(hedge)) = (stop, &this.call.policy().hedge) {
                hedge.observe(Moment::now() - this.call.ledger.course.started);
            }
        }
    }

    fn finish(
        mut self: Pin<&mut Self>,
        result: Result<P::Held, Error>,
        stop: Option<Stop>,
    ) -> Result<P::Response, Error> {
        self.as_mut().end_race(stop);
        self.project().call.finish(result, stop)
    }

    /// Deals with an attempt that is over, and returns the call's result if there will be no other.
    #[inline(never)]
    fn land(
        mut self: Pin<&mut Self>,
        result: Result<P::Held, Error>,
        Judged { failure, sent_at, permit }: Judged,
    ) -> Option<Result<P::Response, Error>> {
        if let Some(verdict) = failure {
            return self.fail(result, verdict, sent_at, permit);
        }
        self.as_mut().end_race(None);
        let call = self.project().call;
        Some(match result {
            Ok(held) if call.protocol().is_open(&call.saved, &held) => {
                Ok(call.leave_open(held, sent_at, permit))
            }
            result => {
                call.record(permit, Signal::Healthy);
                call.finish(result, None)
            }
        })
    }

    /// Drives all but the attempt in `flight`, until there is a result or something has changed.
    #[inline(never)]
    fn poll_others(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<P::Response, Error>>> {
        let this = self.as_mut().project();
        let Some(race) = this.race else { return self.poll_waiting(cx) };
        let (result, judged) = ready!(this.call.poll_race(race, cx));
        Poll::Ready(self.land(result, judged))
    }

    /// Deals with a failed attempt, and returns the call's result if there will be no other.
    #[cold]
    fn fail(
        mut self: Pin<&mut Self>,
        last: Result<P::Held, Error>,
        verdict: Verdict,
        sent_at: Moment,
        permit: Option<Box<dyn Permit>>,
    ) -> Option<Result<P::Response, Error>> {
        let this = self.as_mut().project();
        let (ended, signal) = this.call.ledger.absorb(verdict, sent_at, last.is_ok());
        this.call.record(permit, signal);
        let racing =
            this.flight.is_some() || this.race.as_ref().is_some_and(|race| race.has_flights());
        if racing && ended.verdict.advice != Advice::Final {
            // The others may still answer, but a struggling dependency gets no more copies.
            this.race.as_mut()?.stop_hedging();
            return None;
        }
        match this.call.retry(&ended) {
            Ok(launch) => {
                *this.race = None;
                *this.waiting = Some(Box::new(Waiting { launch, last }));
                None
            }
            Err(stop) => Some(self.finish(last, Some(stop))),
        }
    }

    /// Sends the retry when it may go, or returns the call's result if it may not.
    #[cold]
    fn poll_waiting(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<P::Response, Error>>> {
        let mut this = self.as_mut().project();
        let Some(waiting) = this.waiting else {
            let deadline = this
                .call
                .ledger
                .course
                .deadline
                .filter(|_| this.call.ledger.course.history.attempts == 0);
            let cause = Error::new(deadline.expect("polled after completion").timed_out());
            return Poll::Ready(Some(self.finish(Err(cause), Some(Stop::Deadline))));
        };
        let Poll::Ready(launched) = this.call.poll_launch(&mut waiting.launch, cx) else {
            if let Ok(held) = &mut waiting.last {
                // Only the launch decides when this wait ends.
                let _ = this.call.protocol().poll_read(held, cx);
            }
            return Poll::Pending;
        };
        let last = this.waiting.take().map(|waiting| waiting.last);
        Poll::Ready(match launched {
            Ok(flight) => {
                this.flight.set(Some(flight));
                None
            }
            Err(stop) => last.map(|last| self.finish(last, Some(stop))),
        })
    }
}

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    type Output = Result<P::Response, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let mut this = self.as_mut().project();
            let (call, alone) = (this.call, this.race.is_none());
            let mut landing = None;
            if let Some(flight) = this.flight.as_mut().as_pin_mut()
                && call.poll_flight(flight, cx, &mut landing).is_pending()
                && alone
            {
                return Poll::Pending;
            }
            let result = match landing {
                Some(Ok(held)) if alone && call.is_plain_success(&held) => {
                    this.flight.set(None);
                    return Poll::Ready(Ok(call.finish_at_once(held)));
                }
                Some(result) => {
                    this.flight.set(None);
                    let judged = call.ledger.plan.judged();
                    self.as_mut().land(result, judged)
                }
                None => ready!(self.as_mut().poll_others(cx)),
            };
            if let Some(result) = result {
                return Poll::Ready(result);
            }
        }
    }
}

impl<S, P, Req> fmt::Debug for ResponseFuture<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request>,
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture")
            .field("course", &self.call.ledger.course)
            .finish_non_exhaustive()
    }
}
