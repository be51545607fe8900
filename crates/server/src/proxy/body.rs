use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, Error};
use tower_steady_http::Buffered;

use super::{
    Proxied,
    failure::{self, CallerSafety},
};

pin_project! {
    /// The response body of a [`ProxyService`](super::ProxyService). Where a gRPC call fails after
    /// its head, the trailers carry its outcome.
    pub struct ProxyBody<B> {
        #[pin]
        pub(super) body: Buffered<B>,
        // Where the report will be, while a gRPC status is still to come.
        pub(super) open: Option<Box<(Proxied, CallerSafety)>>,
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for ProxyBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut this = self.project();
        let next = ready!(this.body.as_mut().poll_frame(cx));
        let is_last = |_: &mut _| !matches!(&next, Some(Ok(frame)) if frame.is_data());
        let Some(open) = this.open.take_if(is_last) else { return Poll::Ready(next) };

        this.body.set(Buffered::from_bytes(Bytes::new()));
        let report = open.0.report();
        let last = next.unwrap_or_else(|| Err("the response ended with no status".into()));
        let mut trailers = match last {
            Ok(frame) => frame.into_trailers().unwrap_or_default(),
            Err(error) => {
                failure::error_response(&Error::new(error), &report, true).into_parts().0.headers
            }
        };
        trailers.remove(CONTENT_TYPE);
        failure::annotate(&mut trailers, &report, open.1);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.open.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.open.is_some() { SizeHint::new() } else { self.body.size_hint() }
    }
}

impl<B> fmt::Debug for ProxyBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyBody").finish_non_exhaustive()
    }
}
