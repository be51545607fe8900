//! One attempt, from its sending until enough of its response is in hand to judge it.

use std::{
    iter,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower::load_shed::error::Overloaded;
use tower_steady_core::{BoxError, ChildEffects, Error, TimedOut, Verdict, layer::Timestamp};

use crate::{adapter::Judge, call::InFlight};

pin_project! {
    /// An attempt's future, and then its response while more of that is read for the verdict.
    pub(crate) struct Exchange<F, H> {
        #[pin]
        future: F,
        reading: Option<Box<H>>,
    }
}

/// An attempt that is over.
pub(crate) struct Ended<H> {
    pub(crate) attempt: InFlight,
    pub(crate) result: Result<H, Error>,
    pub(crate) verdict: Verdict,
}

/// The time, as far as it matters to an attempt.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    /// The last reading. Between timers the clock is not read, so this may be the distant past.
    pub(crate) now: Timestamp,
    pub(crate) passed_deadline: Option<TimedOut>,
    pub(crate) passed_silence: Option<TimedOut>,
}

impl<F, H> Exchange<F, H> {
    #[inline]
    pub(crate) fn new(future: F) -> Self {
        Self { future, reading: None }
    }

    /// Whether its response has come, and more of that is being read.
    #[inline]
    pub(crate) fn is_reading(&self) -> bool {
        self.reading.is_some()
    }

    /// Polls the attempt's future, which must not be over. A response that cannot be judged until
    /// more of it is read is kept for [`poll`](Self::poll).
    #[inline]
    pub(crate) fn poll_future<P, Req, Res, E: Into<BoxError>>(
        self: Pin<&mut Self>,
        attempt: &mut InFlight,
        (adapter, saved): (&P, &P::Saved),
        cx: &mut Context<'_>,
    ) -> Poll<Result<H, Error>>
    where
        F: Future<Output = Result<Res, E>>,
        P: Judge<Req, Res, Held = H>,
    {
        let this = self.project();
        attempt.polled = true;
        let _entered = attempt.span.enter();
        let response = ready!(this.future.poll(cx)).map_err(Error::new)?;
        let (held, read_time) = adapter.hold(saved, response);
        let Some(read_time) = read_time else { return Poll::Ready(Ok(held)) };
        attempt.give_up_at =
            Timestamp::sooner(attempt.give_up_at, Some(Timestamp::now() + read_time));
        *this.reading = Some(Box::new(held));
        Poll::Pending
    }

    /// Drives the attempt to its result and verdict. One that outlasts a limit is a timeout.
    pub(crate) fn poll<P, Req, Res, E: Into<BoxError>>(
        mut self: Pin<&mut Self>,
        attempt: &mut InFlight,
        (adapter, saved): (&P, &P::Saved),
        clock: Clock,
        cx: &mut Context<'_>,
    ) -> Poll<(Result<H, Error>, Verdict)>
    where
        F: Future<Output = Result<Res, E>>,
        P: Judge<Req, Res, Held = H>,
    {
        let judged = |result| {
            let verdict = classify(adapter, saved, &result);
            Poll::Ready((result, verdict))
        };
        // Most transports send on the first poll, which a caller can put off past the deadline.
        let may_poll = attempt.polled || clock.passed_deadline.is_none();
        if may_poll
            && !self.is_reading()
            && let Poll::Ready(result) = self.as_mut().poll_future(attempt, (adapter, saved), cx)
        {
            return judged(result);
        }

        let passed_limit = attempt.give_up_at.filter(|&limit| clock.now >= limit);
        let timed_out = passed_limit.map(|limit| TimedOut::Attempt(limit - attempt.sent_at));
        let timed_out = clock.passed_deadline.or(clock.passed_silence).or(timed_out);
        let is_read =
            |held: &mut Box<H>| adapter.poll_read(held, cx).is_ready() || timed_out.is_some();
        match (self.project().reading.take_if(is_read), timed_out) {
            (Some(held), _) => judged(Ok(*held)),
            (None, Some(cause)) => {
                let mut verdict = Verdict::unknown().throttled();
                verdict.blameless = adapter.awaits_caller(saved);
                Poll::Ready((Err(Error::new(cause)), verdict))
            }
            (None, None) => Poll::Pending,
        }
    }
}

#[inline]
pub(crate) fn classify<P: Judge<Req, Res>, Req, Res>(
    adapter: &P,
    saved: &P::Saved,
    result: &Result<P::Held, Error>,
) -> Verdict {
    match result {
        Ok(held) => adapter.classify(saved, Ok(held)),
        Err(error) => classify_error(adapter, saved, error),
    }
}

#[cold]
fn classify_error<P: Judge<Req, Res>, Req, Res>(
    adapter: &P,
    saved: &P::Saved,
    error: &Error,
) -> Verdict {
    // A layer further in knows of attempts that no classifier can see in its last error.
    let wrapped = error.causes().filter_map(|cause| cause.downcast_ref::<Error>());
    match iter::once(error).chain(wrapped).find(|error| error.has_report()) {
        Some(inner) => ChildEffects::default()
            .including(&inner.report())
            .merge(adapter.classify(saved, Err(error))),
        None if error.find::<Overloaded>().is_some() => Verdict::not_sent().blameless(),
        None => adapter.classify(saved, Err(error)),
    }
}
