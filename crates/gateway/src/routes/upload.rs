//! The limit on a caller that stops sending its request's body.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::Request;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tower_steady::BoxError;
use tower_steady_internal::{Timer, Timestamp};
use tower_steady_wire::headers;

/// A request's body, which fails if its caller is silent for too long.
pub(crate) struct CallerBody {
    body: Incoming,
    limit: Option<Duration>,
    fails_at: Option<Timestamp>,
    timer: Timer,
}

impl CallerBody {
    pub(crate) fn limit(request: Request<Incoming>, limit: Duration) -> Request<Self> {
        // A gRPC stream may rest between messages, unless it is keyed and so is read whole.
        let may_rest = headers::is_grpc(request.headers())
            && !headers::has(request.headers(), &headers::IDEMPOTENCY_KEY);
        let limit = (!may_rest).then_some(limit);
        request.map(|body| Self { body, limit, fails_at: None, timer: Timer::default() })
    }
}

impl Body for CallerBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, limit, fails_at, timer } = self.get_mut();
        match (Pin::new(body).poll_frame(cx), *limit) {
            (Poll::Pending, Some(limit)) => {
                ready!(
                    timer.poll_until(*fails_at.get_or_insert_with(|| Timestamp::now() + limit), cx)
                );
                let stalled = io::Error::new(io::ErrorKind::TimedOut, "the caller stopped sending");
                Poll::Ready(Some(Err(stalled.into())))
            }
            (polled, _) => {
                *fails_at = None;
                polled.map_err(Into::into)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
