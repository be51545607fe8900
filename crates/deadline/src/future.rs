use std::{
    marker::PhantomData,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, Error, Outcome, Report, Stop, layer::Deadline};

use crate::{CoverResponse, Expiry};

pin_project! {
    /// The future of a [`DeadlineService`](crate::DeadlineService).
    #[derive(Debug)]
    pub struct ResponseFuture<F, C> {
        // `None` if the deadline passed before the call could start.
        #[pin]
        pub(crate) inner: Option<F>,
        pub(crate) expiry: Option<Expiry>,
        pub(crate) head_only: bool,
        pub(crate) polled: bool,
        // Whether a retry layer inside knows of the deadline, and will report on its last poll.
        pub(crate) judged: bool,
        pub(crate) cover: PhantomData<fn(C)>,
    }
}

impl<F, C, Res, E> Future for ResponseFuture<F, C>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError>,
    C: CoverResponse<Res>,
{
    type Output = Result<C::Response, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let expiry = this.expiry.as_mut().expect("polled after completion");
        let Some(mut inner) = this.inner.as_mut().as_pin_mut() else {
            return Poll::Ready(Err(Error::not_sent(expiry.deadline.timed_out(), Stop::Deadline)));
        };
        expiry.follow_upload();
        // Most transports send on the first poll, which a caller can put off past the deadline.
        let mut expired = !mem::replace(this.polled, true) && expiry.has_passed();
        let may_poll = !expired || *this.judged;
        let result = loop {
            let deadline = if expired { expiry.deadline.expired() } else { expiry.deadline };
            let mut poll = || if may_poll { inner.as_mut().poll(cx) } else { Poll::Pending };
            match Deadline::scope(Some(deadline), &mut poll) {
                Poll::Ready(result) => break result.map_err(Error::new),
                Poll::Pending if expired => {
                    this.inner.set(None);
                    let report =
                        Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::Deadline));
                    break Err(Error::new(expiry.deadline.timed_out()).with_report(report));
                }
                Poll::Pending => {
                    ready!(expiry.poll_expired(cx));
                    expired = true;
                }
            }
        };
        let expiry = this.expiry.take().filter(|_| !*this.head_only);
        Poll::Ready(result.map(|response| C::cover(response, expiry)))
    }
}
