//! A connection's requests under way, and the limit on a caller that stops reading.
//!
//! hyper does not poll a body whose caller takes no more, so no timer inside that body can end it.
//! The connection checks its responses at intervals instead, and drops the body of a stalled one.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, Weak},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};
use tower_steady::BoxError;
use tower_steady_internal::lock;

use crate::{access_log::LogEntry, routes::Reply};

/// How many checks are made in one `caller_timeout`.
pub(crate) const CHECKS: u32 = 4;

#[derive(Default)]
pub(crate) struct Exchanges {
    open: Vec<Weak<Mutex<ExchangeState>>>,
    /// How many checks in a row have found the connection waiting only for its caller.
    idle: u32,
}

/// One request, from its head to its response's end. It is also that response's body.
#[derive(Clone)]
pub(crate) struct Exchange(Arc<Mutex<ExchangeState>>);

struct ExchangeState {
    /// `None` before the response's head, and once its caller has stalled.
    body: Option<Reply>,
    /// How many checks in a row have found the exchange waiting for its caller. `None` while it
    /// waits for the dependency.
    stalled: Option<u32>,
    entry: Option<LogEntry>,
}

impl Exchanges {
    pub(crate) fn begin(&mut self, entry: Option<LogEntry>) -> Exchange {
        let state = Arc::new(Mutex::new(ExchangeState { body: None, stalled: None, entry }));
        if self.open.len() == self.open.capacity() {
            self.open.retain(|state| state.strong_count() > 0);
        }
        self.open.push(Arc::downgrade(&state));
        self.idle = 0;
        Exchange(state)
    }

    /// Ends the responses that are stalled, and says for how many checks the whole connection has
    /// waited only for its caller.
    pub(crate) fn check(&mut self) -> u32 {
        let stalled = self.open.iter().filter_map(Weak::upgrade).map(|state| lock(&state).check());
        self.idle = stalled.min().unwrap_or(self.idle + 1);
        self.idle
    }
}

impl ExchangeState {
    fn check(&mut self) -> u32 {
        let Some(stalled) = &mut self.stalled else { return 0 };
        *stalled += 1;
        if *stalled > CHECKS {
            (self.body, self.entry) = (None, None);
        }
        *stalled
    }
}

impl Exchange {
    pub(crate) fn respond(self, response: Response<Reply>) -> Response<Self> {
        let mut state = lock(&self.0);
        if let Some(entry) = &mut state.entry {
            entry.answered(&response);
        }
        let (head, body) = response.into_parts();
        (state.body, state.stalled) = (Some(body), Some(0));
        drop(state);
        Response::from_parts(head, self)
    }
}

impl Body for Exchange {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let ExchangeState { body, stalled, entry } = &mut *lock(&self.0);
        let Some(body) = body else {
            return Poll::Ready(Some(Err("the caller stopped reading".into())));
        };
        *stalled = None;
        let next = ready!(Pin::new(&mut *body).poll_frame(cx));
        *stalled = Some(0);
        if let Some(entry) = entry {
            entry.sent(&next, body.is_end_stream());
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        lock(&self.0).body.as_ref().is_some_and(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        lock(&self.0).body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
