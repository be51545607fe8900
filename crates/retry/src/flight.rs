use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_steady_core::{
    BoxError, Error, Verdict,
    layer::{Moment, Permit, Timer},
};
use tracing::Span;

use crate::trace::Traced;

pin_project! {
    /// One attempt, from its sending until enough of its response is in hand to judge it.
    pub(crate) struct Flight<F, H> {
        #[pin]
        future: F,
        reading: Option<Box<H>>,
        timer: Timer,
        span: Traced,
        pub(crate) sent_at: Moment,
        pub(crate) until: Option<Moment>,
        // `None` for a call's first attempt.
        pub(crate) permit: Option<Box<dyn Permit>>,
    }
}

/// How a flight ended; `None` if its time ran out before any response.
pub(crate) type Landing<H> = Option<Result<H, Error>>;

impl<F, H, Res, E> Flight<F, H>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
{
    #[inline]
    pub(crate) fn new(
        future: F,
        sent_at: Moment,
        until: Option<Moment>,
        permit: Option<Box<dyn Permit>>,
        span: Traced,
    ) -> Self {
        Self { future, reading: None, timer: Timer::default(), span, sent_at, until, permit }
    }

    /// `hold` and `read` are the protocol's. `expired` says that the call's deadline has passed.
    #[inline]
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        expired: impl FnOnce() -> bool,
        hold: impl FnOnce(Res) -> (H, Option<Duration>),
        read: impl FnOnce(&mut H, &mut Context<'_>) -> Poll<()>,
    ) -> Poll<Landing<H>> {
        let this = self.project();
        if this.reading.is_none()
            && let Poll::Ready(result) = this.span.enter(|| this.future.poll(cx))
        {
            match result.map(hold) {
                Ok((held, None)) => return Poll::Ready(Some(Ok(held))),
                Err(error) => return Poll::Ready(Some(Err(Error::new(error)))),
                Ok((held, Some(patience))) => {
                    let read_until = Moment::now() + patience;
                    *this.until =
                        Some(this.until.map_or(read_until, |until| until.min(read_until)));
                    *this.reading = Some(Box::new(held));
                }
            }
        }
        let is_read = this.reading.as_mut().is_some_and(|held| read(held, cx).is_ready());
        if !is_read && !expired() {
            let Some(until) = *this.until else { return Poll::Pending };
            ready!(this.timer.poll_until(until, cx));
        }
        Poll::Ready(this.reading.take().map(|held| Ok(*held)))
    }

    pub(crate) fn set_until(self: Pin<&mut Self>, until: Option<Moment>) {
        *self.project().until = until;
    }

    /// Closes the flight's span, and gives up its permit.
    #[inline]
    pub(crate) fn land(
        self: Pin<&mut Self>,
        verdict: &Verdict,
        describe: impl FnOnce(&Span),
    ) -> Option<Box<dyn Permit>> {
        let this = self.project();
        this.span.judged(verdict, describe);
        this.permit.take()
    }
}
