use std::task::{Context, Poll, ready};

use tower::Service;
use tower_steady_core::{
    BoxError, Stop,
    layer::{Admission, Deadline, Moment, Permit, Timer},
};

use crate::{Judge, Replay, call::Call, flight::Flight};

/// A retry or hedge on its way out: first the budget must admit it, then the service be ready.
pub(crate) struct Launch {
    admission: Admission,
    permit: Option<Box<dyn Permit>>,
    not_after: Moment,
    timer: Timer,
}

impl Launch {
    pub(crate) fn new(admission: Admission, not_after: Moment) -> Self {
        Self { admission, permit: None, not_after, timer: Timer::default() }
    }
}

impl<S, P, Req> Call<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>>,
{
    #[expect(clippy::type_complexity, reason = "an alias would need the same parameters")]
    pub(crate) fn poll_launch(
        &mut self,
        launch: &mut Launch,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Flight<S::Future, P::Held>, Stop>> {
        if Deadline::has_expired() {
            return Poll::Ready(Err(Stop::Deadline));
        }
        if launch.permit.is_none() {
            launch.permit = Some(ready!(launch.admission.as_mut().poll(cx))?);
        }
        match self.ledger.enclosure.enter(|| self.service.poll_ready(cx)) {
            Poll::Ready(Ok(())) => {}
            // The earlier attempt's result says more than the end of the service does.
            Poll::Ready(Err(_)) => return Poll::Ready(Err(Stop::NotRetryable)),
            Poll::Pending => {
                return launch.timer.poll_until(launch.not_after, cx).map(|()| Err(Stop::Deadline));
            }
        }
        // A starved task can wake long after the moment that it asked for.
        let now = Moment::now();
        self.ledger.course.check_in_time(now)?;
        let request =
            self.config.protocol.rebuild(&mut self.saved).ok_or(Stop::BodyNotReplayable)?;
        Poll::Ready(Ok(self.send(None, request, now, launch.permit.take())))
    }
}
