//! The connection that hyper's client gives a retry. First attempts are not watched, since that
//! would cost every call an allocation.

use std::io::{self, ErrorKind};

use http::Request;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use tower_steady_core::Error;

/// The connection of a call's latest retry. Only hyper-util's client fills it in.
#[derive(Default)]
pub(super) struct RetryConnection {
    capture: Option<CaptureConnection>,
    is_pooled: bool,
}

impl RetryConnection {
    /// Watches which connection the retry `request` gets. If the retry before it `timed_out`, that
    /// one's connection takes no more requests, since HTTP/2 would put every attempt on the same
    /// silent connection.
    pub(super) fn watch<B>(&mut self, request: &mut Request<B>, timed_out: bool) {
        let earlier = self.capture.replace(capture_connection(request));
        if let Some(earlier) = earlier.filter(|_| timed_out) {
            earlier.connection_metadata().iter().for_each(|connection| connection.poison());
        }
    }

    /// Notes whether the retry has a connection after its first poll. If so, the connection came
    /// from the pool, since a new one takes longer.
    #[inline]
    pub(super) fn check_pooled(&mut self) {
        self.is_pooled = self.capture.as_ref().is_some_and(|it| it.connection_metadata().is_some());
    }

    /// Whether `error` shows that the connection had died in the pool. A pool notices one that was
    /// closed in order, but not one whose peer has forgotten it.
    pub(super) fn was_dead(&self, error: &Error) -> bool {
        let kind = error.find::<io::Error>().map(io::Error::kind);
        self.is_pooled && matches!(kind, Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
    }
}
