//! A request's body, between tonic's type and ours.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use tonic::Status;
use tower_steady_core::BoxError;

use crate::Body;

type Next = Option<Result<Frame<Bytes>, Status>>;

/// tonic makes a stream even of one message. If the message and the stream's end are both ready,
/// they become a body in memory, which needs no recording and has no size limit. This never waits.
pub(super) fn from_tonic(mut body: tonic::body::Body) -> Body {
    let mut poll = || Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop()));
    let first = poll();
    let is_data = matches!(&first, Poll::Ready(Some(Ok(frame))) if frame.is_data());
    let second = if is_data { poll() } else { Poll::Pending };
    match (first, second) {
        (Poll::Ready(Some(Ok(data))), Poll::Ready(None)) => {
            data.into_data().unwrap_or_default().into()
        }
        (Poll::Ready(None), _) => Body::empty(),
        (first, second) => Body::new(Resumed { taken: [first, second], rest: body }),
    }
}

pub(super) fn to_tonic(body: Body) -> tonic::body::Body {
    tonic::body::Body::new(Unsized(body))
}

/// Hides a body's length, which would become a `content-length`. gRPC clients send none.
struct Unsized(Body);

impl http_body::Body for Unsized {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        // The body must still be asked, since that tells its call that the head may have gone.
        _ = self.0.size_hint();
        SizeHint::new()
    }
}

/// A stream, behind what was taken from it.
struct Resumed {
    taken: [Poll<Next>; 2],
    rest: tonic::body::Body,
}

impl http_body::Body for Resumed {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        match self.taken.iter_mut().find(|taken| taken.is_ready()) {
            Some(taken) => std::mem::replace(taken, Poll::Pending),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }
}
