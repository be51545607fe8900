use std::task::{Context, Poll, ready};

use tower::Service;
use tower_steady_core::{
    BoxError, Stop,
    layer::{Admission, Ask, Deadline, Moment, Permit, Timer},
};

use crate::{Judge, Replay, call::Call, flight::Flight};

/// A retry or hedge on its way out: first the budget must admit it, then the service be ready.
pub(crate) struct Launch<S> {
    admission: Admission,
    /// Once it is admitted. The first attempt went to the instance that the caller polled ready.
    admitted: Option<(Box<dyn Permit>, S)>,
    not_after: Moment,
    timer: Timer,
}

impl<S, P, Req> Call<S, P, Req>
where
    P: Replay<Req> + Judge<Req, S::Response>,
    S: Service<<P as Replay<Req>>::Request, Error: Into<BoxError>> + Clone,
{
    pub(crate) fn ask(&self, ask: Ask) -> Launch<S> {
        let (admission, not_after) = (self.budget().clone().admit(ask), ask.not_after.into());
        Launch { admission, admitted: None, not_after, timer: Timer::default() }
    }

    #[expect(clippy::type_complexity, reason = "an alias would need the same parameters")]
    pub(crate) fn poll_launch(
        &mut self,
        launch: &mut Launch<S>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Flight<S::Future, P::Held>, Stop>> {
        if Deadline::has_expired() {
            return Poll::Ready(Err(Stop::Deadline));
        }
        let (permit, mut service) = match launch.admitted.take() {
            Some(admitted) => admitted,
            None => (ready!(launch.admission.as_mut().poll(cx))?, self.origin.service()),
        };
        match self.ledger.enclosure.enter(|| service.poll_ready(cx)) {
            Poll::Ready(Ok(())) => {}
            // The earlier attempt's result says more than the end of the service does.
            Poll::Ready(Err(_)) => return Poll::Ready(Err(Stop::NotRetryable)),
            Poll::Pending => {
                launch.admitted = Some((permit, service));
                return launch.timer.poll_until(launch.not_after, cx).map(|()| Err(Stop::Deadline));
            }
        }
        // A starved task can wake long after the moment that it asked for.
        let now = Moment::now();
        self.ledger.course.check_in_time(now)?;
        Poll::Ready(self.send(&mut service, now, Some(permit)).ok_or(Stop::BodyNotReplayable))
    }
}
