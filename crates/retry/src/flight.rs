use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_steady_core::{
    BoxError, Error, Verdict,
    layer::{Deadline, Moment, Permit, Timer},
};

use crate::trace::Traced;

pin_project! {
    /// One attempt, from its sending until enough of its response is in hand to judge it.
    pub(crate) struct Flight<F, H> {
        #[pin]
        future: F,
        reading: Option<Box<H>>,
    }
}

/// The part of a flight that does not depend on the request's type.
#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) sent_at: Moment,
    pub(crate) until: Option<Moment>,
    /// `None` for a call's first attempt.
    pub(crate) permit: Option<Box<dyn Permit>>,
    pub(crate) span: Traced,
    /// Once it has been judged, unless it succeeded.
    pub(crate) failure: Option<Verdict>,
    timer: Timer,
    pub(crate) polled: bool,
}

impl Plan {
    #[inline]
    pub(crate) fn clear(&mut self) {
        (self.permit, self.span, self.timer) = Default::default();
    }

    /// How the attempt ended.
    pub(crate) fn judged(&mut self) -> Judged {
        Judged { failure: self.failure.take(), sent_at: self.sent_at, permit: self.permit.take() }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("until", &self.until).finish_non_exhaustive()
    }
}

/// An attempt that is over.
pub(crate) struct Judged {
    /// `None` for a success.
    pub(crate) failure: Option<Verdict>,
    pub(crate) sent_at: Moment,
    pub(crate) permit: Option<Box<dyn Permit>>,
}

/// Where a flight puts its result. Returning it would copy a response at each step on the way.
pub(crate) type Landing<H> = Option<Result<H, Error>>;

impl<F, H, Res, E> Flight<F, H>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    #[inline]
    pub(crate) fn new(future: F) -> Self {
        Self { future, reading: None }
    }

    /// `hold` and `read` are the protocol's. `unwatched` is a deadline that no layer outside checks.
    /// It is ready with nothing landed if its time ran out before any response.
    #[inline(always)]
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        plan: &mut Plan,
        unwatched: impl FnOnce() -> Option<Moment>,
        hold: impl FnOnce(Res) -> (H, Option<Duration>),
        read: impl FnOnce(&mut H, &mut Context<'_>) -> Poll<()>,
        landing: &mut Landing<H>,
    ) -> Poll<()> {
        let this = self.project();
        // A first poll would send it.
        if !mem::replace(&mut plan.polled, true)
            && (Deadline::has_expired() || unwatched().is_some_and(|at| Moment::now() >= at))
        {
            return Poll::Ready(());
        }
        let poll = || {
            let _entered = plan.span.enter();
            this.future.poll(cx)
        };
        if this.reading.is_none()
            && let Poll::Ready(result) = poll()
        {
            let patience = match result {
                Ok(response) => {
                    let (held, patience) = hold(response);
                    *landing = Some(Ok(held));
                    patience
                }
                Err(error) => {
                    *landing = Some(Err(Error::new(error)));
                    None
                }
            };
            let Some(patience) = patience else { return Poll::Ready(()) };
            let read_until = Moment::now() + patience;
            plan.until = Some(plan.until.map_or(read_until, |until| until.min(read_until)));
            *this.reading = landing.take().and_then(Result::ok).map(Box::new);
        }
        let is_read = this.reading.as_mut().is_some_and(|held| read(held, cx).is_ready());
        if !is_read && !Deadline::has_expired() {
            let Some(until) = plan.until else { return Poll::Pending };
            ready!(plan.timer.poll_until(until, cx));
        }
        *landing = this.reading.take().map(|held| Ok(*held));
        Poll::Ready(())
    }
}
