use std::{
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    thread::LocalKey,
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_steady_core::{
    BoxError, Error,
    layer::{Moment, Permit, Pool, Pooled, Recycle, Timer},
};

use crate::trace::Traced;

thread_local! {
    static SPARE: Pool<Plan> = const { Pool::new(Vec::new()) };
}

pin_project! {
    /// One attempt, from its sending until enough of its response is in hand to judge it.
    pub(crate) struct Flight<F, H> {
        #[pin]
        future: F,
        reading: Option<Box<H>>,
        plan: Pooled<Plan>,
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
    timer: Timer,
    polled: bool,
}

impl Recycle for Plan {
    const POOL: &'static LocalKey<Pool<Self>> = &SPARE;

    #[inline]
    fn clear(&mut self) {
        (self.permit, self.span, self.timer, self.polled) = Default::default();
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
    pub(crate) fn new(future: F, plan: Pooled<Plan>) -> Self {
        Self { future, reading: None, plan }
    }

    #[inline]
    pub(crate) fn plan(self: Pin<&mut Self>) -> &mut Plan {
        self.project().plan
    }

    /// `hold` and `read` are the protocol's. `expired` says that the call's deadline has passed.
    #[inline]
    pub(crate) fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        expired: impl Fn() -> bool,
        hold: impl FnOnce(Res) -> (H, Option<Duration>),
        read: impl FnOnce(&mut H, &mut Context<'_>) -> Poll<()>,
    ) -> Poll<Landing<H>> {
        let this = self.project();
        let plan = &mut **this.plan;
        // A first poll would send it.
        if !mem::replace(&mut plan.polled, true) && expired() {
            return Poll::Ready(None);
        }
        if this.reading.is_none()
            && let Poll::Ready(result) = plan.span.enter(|| this.future.poll(cx))
        {
            match result.map(hold) {
                Ok((held, None)) => return Poll::Ready(Some(Ok(held))),
                Err(error) => return Poll::Ready(Some(Err(Error::new(error)))),
                Ok((held, Some(patience))) => {
                    let read_until = Moment::now() + patience;
                    plan.until = Some(plan.until.map_or(read_until, |until| until.min(read_until)));
                    *this.reading = Some(Box::new(held));
                }
            }
        }
        let is_read = this.reading.as_mut().is_some_and(|held| read(held, cx).is_ready());
        if !is_read && !expired() {
            let Some(until) = plan.until else { return Poll::Pending };
            ready!(plan.timer.poll_until(until, cx));
        }
        Poll::Ready(this.reading.take().map(|held| Ok(*held)))
    }
}
