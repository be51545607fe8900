//! The connection that hyper's client gives a retry. First attempts are not watched, since that
//! would cost every call an allocation.

use http::Request;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};

/// The connection of a call's latest retry. Other transports leave it empty.
#[derive(Default)]
pub(super) struct RetryConnection(Option<CaptureConnection>);

impl RetryConnection {
    /// Watches the retry `request`. If the one before it `timed_out`, its connection takes no more
    /// requests: HTTP/2 would put every attempt on the same silent one.
    pub(super) fn watch<B>(&mut self, request: &mut Request<B>, timed_out: bool) {
        if let Some(earlier) = self.0.replace(capture_connection(request)).filter(|_| timed_out) {
            earlier.connection_metadata().iter().for_each(|connection| connection.poison());
        }
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.as_ref().is_some_and(|capture| capture.connection_metadata().is_some())
    }
}
