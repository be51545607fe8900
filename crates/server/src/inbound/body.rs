use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower_steady_core::{BoxError, ChildEffects};
use tower_steady_http::Buffered;
use tower_steady_wire::{grpc, headers};

use super::{Permit, future::add_child_effects};
use crate::reset::is_refused_stream;

pin_project! {
    /// The response body of an [`InboundService`](super::InboundService). A gRPC failure in its
    /// trailers gets the same marks as one in the head.
    pub struct InboundBody<B> {
        #[pin]
        pub(super) body: Buffered<B>,
        // What the handler's calls had done, while its gRPC status is still to come.
        pub(super) calls: Option<ChildEffects>,
        // The request counts against the limit until this body ends or is dropped.
        pub(super) permit: Option<Arc<Permit>>,
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for InboundBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let mut this = self.project();
        let next = ready!(this.body.as_mut().poll_frame(cx));
        let has_more = |frame: &Frame<_>| frame.is_data() && !this.body.is_end_stream();
        this.permit.take_if(|_| !matches!(&next, Some(Ok(frame)) if has_more(frame)));
        Poll::Ready(next.map(|next| match (next, *this.calls) {
            (Ok(frame), Some(calls)) => match frame.into_trailers() {
                Ok(trailers) => Ok(Frame::trailers(annotate(trailers, calls))),
                Err(data) => Ok(data),
            },
            // A reset can overtake the response's head.
            (Err(error), _) if is_refused_stream(&error) => Err(error.to_string().into()),
            (next, _) => next,
        }))
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn annotate(mut trailers: HeaderMap, calls: ChildEffects) -> HeaderMap {
    if grpc::code(&trailers) == Some(grpc::OK) {
        return trailers;
    }
    // The handler has started, so any "not sent" here is about one of its calls, and not about this
    // request.
    headers::disown(&mut trailers);
    let mut failure = Response::new(());
    *failure.headers_mut() = trailers;
    add_child_effects(&mut failure, calls);
    failure.into_parts().0.headers
}

impl<B> Default for InboundBody<B> {
    fn default() -> Self {
        Self { body: Buffered::default(), calls: None, permit: None }
    }
}

impl<B> fmt::Debug for InboundBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InboundBody").finish_non_exhaustive()
    }
}
