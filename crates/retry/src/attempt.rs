//! One attempt, from its sending until enough of its response is in hand to judge it.

use std::{
    iter, mem,
    pin::Pin,
    task::{Context, Poll},
};

use tower::load_shed::error::Overloaded;
use tower_steady_core::{
    BoxError, ChildEffects, Error, TimedOut, Verdict,
    layer::{Permit, Timestamp},
};

use crate::{adapter::Judge, trace::OptionalSpan};

/// An attempt under way. Its future is kept apart, since a first attempt's is pinned in place.
pub(crate) struct InFlight<H> {
    pub(crate) permit: Permit,
    pub(crate) sent_at: Timestamp,
    /// When to stop waiting for it, if that is before the call's deadline.
    pub(crate) limit: Option<Timestamp>,
    pub(crate) span: OptionalSpan,
    /// Its response, while more of that is read for the verdict.
    reading: Option<Box<H>>,
    polled: bool,
}

/// The time, as far as it matters to an attempt.
#[derive(Clone, Copy)]
pub(crate) struct Clock {
    /// The last reading. Between timers the clock is not read, so this may be the distant past.
    pub(crate) now: Timestamp,
    pub(crate) passed_deadline: Option<TimedOut>,
    pub(crate) has_deadline: bool,
}

impl<H> InFlight<H> {
    #[inline]
    pub(crate) fn new(
        permit: Permit,
        sent_at: Timestamp,
        limit: Option<Timestamp>,
        span: OptionalSpan,
    ) -> Self {
        Self { permit, sent_at, limit, span, reading: None, polled: false }
    }

    /// Drives the attempt to its result, which is a timeout if it outlasts a limit.
    #[inline]
    pub(crate) fn poll<P, Req, Res, E: Into<BoxError>>(
        &mut self,
        future: Pin<&mut impl Future<Output = Result<Res, E>>>,
        (adapter, saved): (&P, &P::Saved),
        clock: Clock,
        cx: &mut Context<'_>,
    ) -> Poll<(Result<H, Error>, Verdict)>
    where
        P: Judge<Req, Res, Held = H>,
    {
        let judged = |result| {
            let verdict = classify(adapter, saved, &result);
            Poll::Ready((result, verdict))
        };
        // Most transports send on the first poll, which a caller can put off past the deadline.
        let may_poll = mem::replace(&mut self.polled, true) || clock.passed_deadline.is_none();
        if may_poll && self.reading.is_none() {
            let _entered = self.span.enter();
            match future.poll(cx) {
                Poll::Ready(Ok(response)) => {
                    let (held, read_time) = adapter.hold(saved, response);
                    let Some(read_time) = read_time else { return judged(Ok(held)) };
                    let read_until = Timestamp::now() + read_time;
                    self.limit = Some(self.limit.map_or(read_until, |limit| limit.min(read_until)));
                    self.reading = Some(Box::new(held));
                }
                Poll::Ready(Err(error)) => return judged(Err(Error::new(error))),
                Poll::Pending => {}
            }
        }

        let passed_limit = self.limit.filter(|&limit| clock.now >= limit);
        let timed_out = passed_limit.map(|limit| TimedOut::Attempt(limit - self.sent_at));
        let timed_out = clock.passed_deadline.or(timed_out);
        let is_read =
            |held: &mut Box<H>| adapter.poll_read(held, cx).is_ready() || timed_out.is_some();
        match (self.reading.take_if(is_read), timed_out) {
            (Some(held), _) => judged(Ok(*held)),
            // No retry could follow a body that has outgrown what is kept, so it gets more time.
            (None, Some(TimedOut::Attempt(_)))
                if !adapter.can_rebuild(saved) && clock.has_deadline =>
            {
                self.limit = None;
                Poll::Pending
            }
            (None, Some(cause)) => {
                Poll::Ready((Err(Error::new(cause)), Verdict::unknown().throttled()))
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
        None if error.find::<Overloaded>().is_some() => Verdict::not_sent(),
        None => adapter.classify(saved, Err(error)),
    }
}
