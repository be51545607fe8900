//! One attempt, from its sending until enough of its response is in hand to judge it.

use std::{
    iter, mem,
    pin::Pin,
    task::{Context, Poll},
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

    /// Drives the attempt to its verdict, and leaves its `result`, which is a timeout if it outlasts
    /// a limit. A response is large, and would be copied by each function that returned it.
    #[inline]
    pub(crate) fn poll<P, Req, Res, E: Into<BoxError>>(
        self: Pin<&mut Self>,
        attempt: &mut InFlight,
        (adapter, saved): (&P, &P::Saved),
        clock: Clock,
        result: &mut Option<Result<H, Error>>,
        cx: &mut Context<'_>,
    ) -> Poll<Verdict>
    where
        F: Future<Output = Result<Res, E>>,
        P: Judge<Req, Res, Held = H>,
    {
        let this = self.project();
        let judged = |result: &_| Poll::Ready(classify(adapter, saved, result));
        // Most transports send on the first poll, which a caller can put off past the deadline.
        let may_poll = mem::replace(&mut attempt.polled, true) || clock.passed_deadline.is_none();
        if may_poll && this.reading.is_none() {
            let _entered = attempt.span.enter();
            match this.future.poll(cx) {
                Poll::Ready(Ok(response)) => {
                    let (held, read_time) = adapter.hold(saved, response);
                    let Some(read_time) = read_time else { return judged(result.insert(Ok(held))) };
                    let read_until = Timestamp::now() + read_time;
                    attempt.give_up_at =
                        Some(attempt.give_up_at.map_or(read_until, |limit| limit.min(read_until)));
                    *this.reading = Some(Box::new(held));
                }
                Poll::Ready(Err(error)) => return judged(result.insert(Err(Error::new(error)))),
                Poll::Pending => {}
            }
        }

        let passed_limit = attempt.give_up_at.filter(|&limit| clock.now >= limit);
        let timed_out = passed_limit.map(|limit| TimedOut::Attempt(limit - attempt.sent_at));
        let timed_out = clock.passed_deadline.or(clock.passed_silence).or(timed_out);
        let is_read =
            |held: &mut Box<H>| adapter.poll_read(held, cx).is_ready() || timed_out.is_some();
        match (this.reading.take_if(is_read), timed_out) {
            (Some(held), _) => judged(result.insert(Ok(*held))),
            (None, Some(cause)) => {
                let mut verdict = Verdict::unknown().throttled();
                verdict.blameless = adapter.awaits_caller(saved);
                *result = Some(Err(Error::new(cause)));
                Poll::Ready(verdict)
            }
            (None, None) => Poll::Pending,
        }
    }
}

#[inline]
fn classify<P: Judge<Req, Res>, Req, Res>(
    adapter: &P,
    saved: &P::Saved,
    result: &Result<P::Held, Error>,
) -> Verdict {
    let error = match result {
        Ok(held) => return adapter.classify(saved, Ok(held)),
        Err(error) => error,
    };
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
