use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_steady_core::BoxError;
use tower_steady_deadline::Expiry;

pin_project! {
    /// A response body under its call's deadline.
    ///
    /// Past it, the next poll gives a [`TimedOut`](tower_steady_core::TimedOut) error and lets the
    /// connection go. A body that nobody polls keeps its connection until it is dropped.
    pub struct Timed<B> {
        // `None` once time has run out.
        #[pin]
        body: Option<B>,
        expiry: Option<Expiry>,
    }
}

impl<B: Body> Timed<B> {
    #[inline]
    pub(crate) fn new(body: B, expiry: Option<Expiry>) -> Self {
        Self { expiry: expiry.filter(|_| !body.is_end_stream()), body: Some(body) }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for Timed<B> {
    type Data = B::Data;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, BoxError>>> {
        let mut this = self.project();
        let Some(mut body) = this.body.as_mut().as_pin_mut() else { return Poll::Ready(None) };
        let Some(expiry) = this.expiry else { return body.poll_frame(cx).map_err(Into::into) };
        match ready!(expiry.poll_next(cx, |cx| body.as_mut().poll_frame(cx))) {
            Ok(frame) => {
                if frame.is_none() || body.is_end_stream() {
                    *this.expiry = None;
                }
                Poll::Ready(frame).map_err(Into::into)
            }
            Err(timed_out) => {
                this.body.set(None);
                Poll::Ready(Some(Err(timed_out.into())))
            }
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_some_and(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(B::size_hint).unwrap_or_default()
    }
}

impl<B> fmt::Debug for Timed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timed").field("expiry", &self.expiry).finish_non_exhaustive()
    }
}
