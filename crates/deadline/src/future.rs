use std::{
    marker::PhantomData,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tower_steady_core::{
    BoxError, Error, Outcome, Report, Stop,
    layer::{CallScope, Timestamp},
};

use crate::{cover::CoverResponse, expiry::Expiry};

/// A retry layer that took the deadline ends the call itself, with a fuller report. This layer's
/// timer is then only for the layers in between, and fires this much later.
const GRACE: Duration = Duration::from_millis(2);

pin_project! {
    /// The future of a [`DeadlineService`](crate::DeadlineService).
    #[derive(Debug)]
    pub struct ResponseFuture<F, C> {
        // `None` if the deadline passed before the call could start.
        #[pin]
        pub(crate) inner: Option<F>,
        pub(crate) refusal: Option<Error>,
        pub(crate) expiry: Option<Expiry>,
        pub(crate) scope: CallScope,
        pub(crate) body_expiry: Option<Expiry>,
        pub(crate) retry_layer_took_it: bool,
        pub(crate) polled: bool,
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
        let (Some(inner), Some(expiry)) = (this.inner.as_mut().as_pin_mut(), &mut *this.expiry)
        else {
            return Poll::Ready(Err(this.refusal.take().expect("polled after completion")));
        };
        // Most transports send on the first poll, which a caller can put off past the deadline.
        let is_late = !*this.retry_layer_took_it
            && !mem::replace(this.polled, true)
            && Timestamp::now() >= expiry.deadline.at;
        let timed_out = if is_late {
            expiry.deadline.timed_out()
        } else {
            let entered = this.scope.enter();
            if let Poll::Ready(result) = inner.poll(cx) {
                *this.expiry = None;
                let expiry = this.body_expiry.take();
                return Poll::Ready(result.map(|res| C::cover(res, expiry)).map_err(Error::new));
            }
            drop(entered);
            let grace = if *this.retry_layer_took_it { GRACE } else { Duration::ZERO };
            ready!(expiry.poll_passed(grace, cx))
        };
        this.inner.set(None);
        let report = Report::new(Outcome::Unknown { key: None }, 1, Some(Stop::Deadline));
        Poll::Ready(Err(Error::new(timed_out).with_report(report)))
    }
}
