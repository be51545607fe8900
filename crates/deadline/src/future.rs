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
        pub(crate) cover: PhantomData<fn(C)>,
    }
}

impl<F, C> ResponseFuture<F, C> {
    /// The report of a call whose time ran out before it could start, which no layer inside saw.
    #[doc(hidden)]
    #[inline]
    pub fn unsent(&self) -> Option<Report> {
        self.inner.is_none().then_some(Report::new(Outcome::NotSent, 0, Some(Stop::Deadline)))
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
        let clock = &mut *this.expiry.as_mut().expect("polled after completion").0;
        let Some(mut inner) = this.inner.as_mut().as_pin_mut() else {
            return Poll::Ready(Err(Error::not_sent(clock.deadline.timed_out(), Stop::Deadline)));
        };
        clock.follow_upload();
        // Most transports send on the first poll, which a caller can put off past the deadline.
        if !mem::replace(&mut clock.polled, true) && clock.is_late() {
            clock.deadline = clock.deadline.expired();
        } else {
            clock.has_last_word = true;
        }
        while clock.has_last_word {
            let polled = Deadline::scope(Some(clock.deadline), || {
                clock.timer.share(cx, |cx| inner.as_mut().poll(cx))
            });
            match polled {
                Poll::Ready(Ok(response)) => {
                    let expiry = this.expiry.take_if(|expiry| !expiry.0.head_only);
                    return Poll::Ready(Ok(C::cover(response, expiry)));
                }
                Poll::Ready(Err(error)) => return Poll::Ready(Err(Error::new(error))),
                Poll::Pending if clock.deadline.is_expired() => break,
                Poll::Pending => ready!(clock.poll_expired(cx)),
            }
            clock.deadline = clock.deadline.expired();
        }
        this.inner.set(None);
        Poll::Ready(Err(cut_off(clock.deadline)))
    }
}

#[cold]
fn cut_off(deadline: Deadline) -> Error {
    let report = Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::Deadline));
    Error::new(deadline.timed_out()).with_report(report)
}
