//! Event streams and gRPC streams, which may rest for far longer than a response may stall.
//!
//! A request does not show that its response will be such a stream, so the stack cannot be told
//! beforehand. Like a tunnel, each may be silent for `tunnel_timeout`.

use std::{
    io, mem,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use http_body_util::Either::{self, Left, Right};
use tower_steady::BoxError;
use tower_steady_internal::{Activity, Timer, Timestamp, lock};

use crate::pool::PooledBody;

/// How often a quiet gRPC call is marked as active. It is well inside the stack's own limit on
/// silence, which is 30 s.
const TOUCH_EVERY: Duration = Duration::from_secs(10);

/// Times a stream's silence.
pub(crate) struct Silence {
    limit: Duration,
    /// A gRPC call's progress. It is marked as active until `tunnel_timeout` has passed, so that
    /// the stack's shorter limit does not end the call.
    activity: Option<Activity>,
    /// When the silence began, and when to look at it next.
    times: Option<(Timestamp, Timestamp)>,
    timer: Timer,
}

impl Silence {
    pub(crate) fn new(limit: Duration, activity: Option<Activity>) -> Box<Self> {
        Box::new(Self { limit, activity, times: None, timer: Timer::default() })
    }

    /// Passes on what was `polled`, or fails if an event stream has been silent for too long. A
    /// silent gRPC call is ended by the stack instead, because only the stack can see whether the
    /// call's upload is still moving.
    pub(crate) fn watch<T>(
        &mut self,
        polled: Poll<T>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<T>> {
        if polled.is_ready() {
            self.times = None;
            return polled.map(Ok);
        }
        loop {
            let (since, next) = self.times.get_or_insert_with(|| {
                let now = Timestamp::now();
                (now, now + TOUCH_EVERY.min(self.limit))
            });
            ready!(self.timer.poll_until(*next, cx));
            let (now, end) = (Timestamp::now(), *since + self.limit);
            match &self.activity {
                None if now >= end => {
                    return Poll::Ready(Err(io::Error::new(
                        io::ErrorKind::TimedOut,
                        "the stream fell silent",
                    )));
                }
                Some(_) if now >= end => return Poll::Pending,
                activity => activity.iter().for_each(Activity::touch),
            }
            *next = end.min(now + TOUCH_EVERY);
        }
    }
}

/// The body of a dependency's response. The default is empty.
#[derive(Default)]
pub(crate) struct DependencyBody {
    body: Option<PooledBody>,
    silence: Option<Box<Silence>>,
}

impl DependencyBody {
    pub(crate) fn new(body: PooledBody, silence: Option<Box<Silence>>) -> Self {
        Self { body: Some(body), silence }
    }
}

impl Body for DependencyBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body: Some(body), silence } = self.get_mut() else { return Poll::Ready(None) };
        let polled = Pin::new(body).poll_frame(cx);
        let Some(silence) = silence else { return polled };
        silence.watch(polled, cx).map(|next| next.unwrap_or_else(|error| Some(Err(error.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

/// An event stream's body, while it travels in the response's extensions and so bypasses the
/// stack's deadline.
#[derive(Clone)]
struct Detached(Arc<Mutex<DependencyBody>>);

/// Moves the body into the response's extensions, so that the call and its deadline end at the head.
pub(crate) fn detach(response: &mut Response<DependencyBody>) {
    let body = mem::take(response.body_mut());
    response.extensions_mut().insert(Detached(Arc::new(Mutex::new(body))));
}

/// Puts back a body that was [detached](detach).
pub(crate) fn reattach<B>(mut response: Response<B>) -> Response<Either<B, DependencyBody>> {
    match response.extensions_mut().remove::<Detached>() {
        Some(Detached(body)) => response.map(|_| Right(mem::take(&mut *lock(&body)))),
        None => response.map(Left),
    }
}
